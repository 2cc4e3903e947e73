//! Picks the cores for a task.

use nix::{
    sched::{CpuSet, sched_getaffinity},
    unistd::Pid,
};
use towline_protocol::spool::Started;

/// The cores that the fewest other tasks are held to, and of those the ones that are `near` its GPUs.
pub fn choose<'a>(millicpus: u64, near: &[usize], others: &(impl Iterator<Item = &'a Started> + Clone)) -> Vec<usize> {
    let Ok(allowed) = sched_getaffinity(Pid::from_raw(0)) else { return Vec::new() };
    let mut cores: Vec<usize> = (0..CpuSet::count()).filter(|core| allowed.is_set(*core) == Ok(true)).collect();
    cores.sort_by_cached_key(|core| {
        (others.clone().filter(|other| other.cores.contains(core)).count(), !near.contains(core))
    });
    cores.truncate(millicpus.div_ceil(1000) as usize);
    cores
}
