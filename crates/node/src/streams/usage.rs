//! Measures what each running task uses.

use std::{
    collections::HashMap,
    fs::{self, File},
    io::{self, Write},
    os::fd::AsFd,
    time::{Duration, Instant},
};

use nix::{
    poll::{PollFd, PollFlags, poll},
    unistd::{Pid, SysconfVar, sysconf},
};
use towline_protocol::{
    folder::NodeFolder,
    message, now,
    service::{GpuSample, Sample},
    spool::{Reader, Started},
    task::MARKER,
};

use crate::{
    inventory,
    process::{Process, Processes},
    system,
};

const INTERVAL: Duration = Duration::from_secs(5);

/// Goes on until stdin closes.
pub fn watch(node: &NodeFolder) -> io::Result<()> {
    let ticks_a_second = sysconf(SysconfVar::CLK_TCK)?.unwrap_or(100) as f64;
    let mut before: HashMap<String, (i64, u64)> = HashMap::new();
    loop {
        let (tasks, processes, at) = (running_tasks(node), Processes::scan(), now());
        let cards = if tasks.iter().any(|(_, started)| !started.gpus.is_empty()) { cards() } else { Vec::new() };
        let (mut lines, earlier) = (Vec::new(), std::mem::take(&mut before));
        for (key, started) in tasks {
            let tree = tree(node, &key, &started, &processes);
            let ticks = tree.iter().map(|process| process.cpu_time).sum::<u64>();
            let (then, ticks_then) = earlier.get(&key).copied().unwrap_or((started.at, 0));
            let cpus = ticks.saturating_sub(ticks_then) as f64 / ticks_a_second * 1000.0 / (at - then).max(100) as f64;
            let card = |id: &String| {
                let found =
                    cards.iter().find(|(uuid, card)| card.id == *id || id.starts_with("GPU-") && uuid.starts_with(id));
                GpuSample { id: id.clone(), ..found.map(|(_, card)| card.clone()).unwrap_or_default() }
            };
            let (memory, gpus) = (tree.iter().map(Process::own_memory).sum(), started.gpus.iter().map(card).collect());
            before.insert(key.clone(), (at, ticks));
            message::encode(&Sample { key, at, cpus: (cpus * 100.0).round() / 100.0, memory, gpus }, &mut lines);
        }
        io::stdout().write_all(&lines)?;
        if poll(
            &mut [PollFd::new(io::stdin().as_fd(), PollFlags::POLLIN)],
            system::until(Some(Instant::now() + INTERVAL)),
        ) != Ok(0)
        {
            return Ok(());
        }
    }
}

fn running_tasks(node: &NodeFolder) -> Vec<(String, Started)> {
    let running = |item: fs::DirEntry| {
        let spool = File::open(item.path()).ok().filter(|spool| spool.try_lock_shared().is_err())?;
        Some((item.file_name().into_string().ok()?, Reader(&spool).started().ok()??))
    };
    fs::read_dir(node.spools()).into_iter().flatten().flatten().filter_map(running).collect()
}

/// A container's processes may be children of its engine's daemon instead of the runner.
fn tree(node: &NodeFolder, key: &str, started: &Started, processes: &Processes) -> Vec<Process> {
    if !node.container(key).exists() {
        return processes.descendants(Pid::from_raw(started.pid));
    }
    let marker = format!("{MARKER}={key}");
    processes.below(processes.all().filter(|process| process.has_variable(&marker)).collect(), |_| true)
}

/// Each with its UUID.
fn cards() -> Vec<(String, GpuSample)> {
    let query = ["--query-gpu=index,uuid,utilization.gpu,memory.used,memory.total", "--format=csv,noheader,nounits"];
    let card = |line: &str| {
        let [id, uuid, percent, used, total] = line.split(',').map(str::trim).collect::<Vec<_>>()[..] else {
            return None;
        };
        let bytes = |mebibytes: &str| mebibytes.parse::<u32>().ok().map(|mebibytes| u64::from(mebibytes) << 20);
        Some((
            uuid.into(),
            GpuSample {
                id: id.into(),
                percent: percent.parse().ok(),
                memory_used: bytes(used),
                memory_total: bytes(total),
            },
        ))
    };
    inventory::ask("nvidia-smi", &query).ok().flatten().unwrap_or_default().lines().filter_map(card).collect()
}
