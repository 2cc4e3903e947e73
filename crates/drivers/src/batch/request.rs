//! Checks a job against a cluster's machines, and chooses nodes from named groups.

use std::collections::{BTreeSet, HashSet};

use towline_core::{
    BadValue, Bytes, Gpus, Job,
    job::options::{
        batch::Groups,
        hostlist::{self, NodeRequest},
    },
    target::Settings,
    value::words::{count, list, not_one_of},
};

use crate::inventory::{Inventory, Machine, Queue, Usage};

const LISTED: usize = 5;

pub struct Nodes<'a> {
    pub inventory: Option<&'a Inventory>,
    /// Chosen for runs that have not ended.
    pub taken: &'a HashSet<String>,
}

#[derive(Debug, Default)]
pub struct Chosen {
    pub hosts: Vec<String>,
    /// Those of the groups that were named.
    pub queues: Vec<String>,
}

impl Nodes<'_> {
    fn machine(&self, name: &str) -> Option<&Machine> {
        let machines = &self.inventory?.machines;
        machines.binary_search_by(|machine| machine.name.as_str().cmp(name)).ok().map(|at| &machines[at])
    }

    /// Where the cluster cannot be asked, every node counts as idle.
    fn usage(&self, host: &str) -> Usage {
        let usage =
            self.inventory.map_or(Usage::Idle, |_| self.machine(host).map_or(Usage::Unusable, |machine| machine.usage));
        if self.taken.contains(host) { usage.max(Usage::Allocated) } else { usage }
    }

    pub fn choose(&self, wanted: &[String], exclude: &[String], groups: &Groups) -> Result<Chosen, BadValue> {
        let (mut chosen, mut passed): (Chosen, HashSet<String>) =
            (Chosen::default(), hostlist::expand_all(exclude)?.into_iter().collect());
        for request in NodeRequest::read_all(wanted)? {
            let hosts = match request {
                NodeRequest::Hosts(hosts) => hosts,
                NodeRequest::Group { name, number } => {
                    let queue = name.split(':').next().unwrap_or_default().to_owned();
                    chosen.queues.extend((!chosen.queues.contains(&queue)).then_some(queue));
                    self.choose_in_group(&name, number, groups, &passed)?
                }
            };
            chosen.hosts.extend(hosts.into_iter().filter(|host| passed.insert(host.clone())));
        }
        if chosen.hosts.is_empty() && !wanted.is_empty() {
            return Err(BadValue("every node that the job names is also excluded; change one of the lists".into()));
        }
        Ok(chosen)
    }

    fn choose_in_group(
        &self,
        name: &str,
        number: Option<u32>,
        groups: &Groups,
        passed: &HashSet<String>,
    ) -> Result<Vec<String>, BadValue> {
        let Some(members) = groups.get(name) else {
            let known: Vec<&str> = groups.keys().map(String::as_str).collect();
            return Err(if known.is_empty() {
                BadValue(format!(
                    "the target has no node groups; define `{name}` with `towline targets update T --group {name}=HOSTS`"
                ))
            } else {
                not_one_of(name, "node group of this target", &known)
            });
        };
        let members = hostlist::expand_all(members)?;
        let fits = |usage| match number {
            Some(_) => usage != Usage::Unusable,
            None => matches!(usage, Usage::Idle | Usage::Completing | Usage::Reserved),
        };
        let mut hosts: Vec<String> =
            members.iter().filter(|host| !passed.contains(*host) && fits(self.usage(host))).cloned().collect();
        hosts.sort_by_key(|host| self.usage(host));
        if hosts.len() < number.unwrap_or(1) as usize {
            let (need, state) = number.map_or((1, "free"), |number| (number, "in service"));
            return Err(BadValue(format!(
                "the job needs {} of `{name}`, and {} of its {} are {state}; see `towline nodes`",
                count(need, "node"),
                hosts.len(),
                members.len()
            )));
        }
        hosts.truncate(number.map_or(usize::MAX, |number| number as usize));
        hosts.sort();
        Ok(hosts)
    }

    /// The queues that a comma-separated list names.
    pub fn queues(&self, names: &str, noun: &str) -> Result<Vec<&Queue>, BadValue> {
        let Some(inventory) = self.inventory else { return Ok(Vec::new()) };
        let known: Vec<&str> = inventory.queues.iter().map(|queue| queue.name.as_str()).collect();
        let unknown = |name| not_one_of(name, &format!("{noun} of this cluster"), &known);
        let find = |name| inventory.queues.iter().find(|queue| queue.name == name).ok_or_else(|| unknown(name));
        names.split(',').map(find).collect()
    }

    pub fn check_hosts(&self, hosts: &[String]) -> Result<(), BadValue> {
        match hosts.iter().find(|host| self.inventory.is_some() && self.machine(host).is_none()) {
            Some(host) => Err(BadValue(format!("the cluster has no node `{host}`; `towline nodes` lists them"))),
            None => Ok(()),
        }
    }
}

/// Refuses a job that too few of the machines could hold. `place` says which they are.
pub fn check_fit(job: &Job, machines: &[&Machine], counts_gpus: bool, place: &str) -> Result<(), BadValue> {
    let wanted = &job.resources;
    let could_hold = |machine: &&&Machine| {
        (!counts_gpus || machine.gpus.len() >= wanted.cards() as usize)
            && machine.cpus * 1000 >= wanted.cpus.map_or(0, |cpus| cpus.0)
            && (machine.memory.0 == 0 || wanted.memory.is_none_or(|memory| memory <= machine.memory))
    };
    if machines.iter().filter(could_hold).count() >= wanted.nodes as usize {
        return Ok(());
    }
    let kinds: BTreeSet<String> = machines.iter().map(|machine| machine.describe()).collect();
    let kinds: Vec<String> = kinds.into_iter().take(LISTED).collect();
    let with = if kinds.is_empty() { String::new() } else { format!(" with {}", kinds.join("; or ")) };
    let number = count(machines.len(), "machine");
    Err(BadValue(format!("the job asks for {}, but {place} has {number}{with}; ask for less", wanted.describe())))
}

/// The CPUs and the memory that fall to the job's GPUs, on the poorest of the machines that have so many. A node keeps
/// a little of both for itself.
pub fn share_of_gpus<'a>(
    job: &Job,
    machines: impl Iterator<Item = &'a Machine> + Clone,
) -> (Option<u64>, Option<Bytes>) {
    let gpus = job.resources.gpus;
    let all = |machine: &Machine| Gpus::from(machine.gpus.len() as u32);
    let fitting = machines.filter(move |machine| gpus.0 > 0 && all(machine) >= gpus);
    let share = |of: fn(&Machine) -> u64| {
        let shares = fitting.clone().map(|machine| (of(machine) - of(machine) / 16) * gpus.0 / all(machine).0);
        shares.min().filter(|share| *share > 0)
    };
    (share(|machine| machine.cpus), share(|machine| machine.memory.0 >> 20).map(|mebibytes| Bytes(mebibytes << 20)))
}

pub fn no_such_gpu(job: &Job, machines: &[&Machine]) -> BadValue {
    let models: BTreeSet<&String> =
        machines.iter().flat_map(|machine| &machine.gpus).filter(|model| !model.is_empty()).collect();
    let cure = if models.is_empty() {
        "it names no GPU types, so leave the type out".into()
    } else {
        format!("it has {}", list(models, "and"))
    };
    BadValue(format!("the cluster has no GPU of the type {} there; {cure}", list(&job.resources.gpu_type, "or")))
}

/// The job, kept off those of the machines that it can do without.
pub fn avoiding(job: &Job, hosts: &[String], target: &Settings, inventory: Option<&Inventory>) -> Job {
    let (mut job, machines) = (job.clone(), inventory.map_or(&[][..], |inventory| &inventory.machines));
    for bad in machines.iter().filter(|machine| hosts.contains(&machine.name)) {
        let (slurm, lsf) = (job.slurm.over(target.backend.slurm()), job.lsf.over(target.backend.lsf()));
        let excluded = hostlist::expand_all(&[slurm.exclude.clone(), lsf.exclude.clone()].concat()).unwrap_or_default();
        let asked = slurm.partition.or(lsf.queue).unwrap_or_default();
        let is_meant = |queue: &&String| asked.is_empty() || asked.split(',').any(|name| name == *queue);
        let shares_a_queue = |other: &Machine| {
            bad.queues.is_empty() || bad.queues.iter().filter(is_meant).any(|queue| other.queues.contains(queue))
        };
        let could_replace = |other: &&Machine| {
            other.name != bad.name
                && other.is_usable()
                && !excluded.contains(&other.name)
                && other.gpus.first() == bad.gpus.first()
                && other.gpus.len() >= job.resources.cards() as usize
                && shares_a_queue(other)
        };
        if slurm.nodelist.is_empty()
            && lsf.hosts.is_empty()
            && machines.iter().filter(could_replace).count() >= job.resources.nodes as usize
        {
            job.slurm.exclude = [slurm.exclude, vec![bad.name.clone()]].concat();
            job.lsf.exclude = [lsf.exclude, vec![bad.name.clone()]].concat();
        }
    }
    job
}

/// A job that names no number of nodes gets as many as it names hosts.
pub fn take_number_of(job: &mut Job, hosts: &[String], by_group: bool) {
    if !hosts.is_empty() && (job.resources.nodes == 1 || by_group) {
        job.resources.nodes = hosts.len() as u32;
    }
}

/// Gives a job that asks for no GPU the usual number, and says so.
pub fn take_usual_gpus(job: &mut Job, own: Option<u32>, targets: Option<u32>) -> Option<String> {
    let usual = own.or(targets).filter(|usual| job.resources.cards() == 0 && *usual > 0)?;
    job.resources.gpus = usual.into();
    own.is_none().then(|| {
        format!(
            "it gets the target's {} on each node; `--gpus 0`, or `gpus_per_node: 0` among its scheduler's options, asks for none",
            count(usual, "GPU")
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_gives_its_freest_nodes_and_never_a_broken_one() {
        let states = [Usage::Allocated, Usage::Unusable, Usage::Mixed, Usage::Idle, Usage::Completing, Usage::Idle];
        let machine = |(number, usage)| Machine { name: format!("n{number}"), usage, ..Machine::default() };
        let inventory =
            Inventory { machines: states.into_iter().enumerate().map(machine).collect(), ..Inventory::default() };
        let nodes = Nodes { inventory: Some(&inventory), taken: &["n5".into()].into() };
        let groups: Groups = [("gpu:a".into(), vec!["n[0-6]".into()])].into();
        let choose = |wanted: &str, exclude: &[String]| {
            nodes
                .choose(&[wanted.into()], exclude, &groups)
                .map_or_else(|error| error.0, |chosen| chosen.hosts.join(" "))
        };
        assert_eq!(choose("gpu:a:1", &[]), "n3");
        assert_eq!(choose("gpu:a:3", &[]), "n2 n3 n4");
        assert_eq!(choose("gpu:a:1,gpu:a:1", &["n3".into()]), "n4 n2");
        assert_eq!(choose("gpu:a:max_avail", &[]), "n3 n4");
        assert!(choose("gpu:a:6", &[]).contains("5 of its 7 are in service"));
        assert!(choose("gpu:b:1", &[]).contains("`gpu:a`"));
    }
}
