//! Which waiting run goes where.
//!
//! Runs are offered room in queue order. A later run may pass a blocked one while the blocked one could not
//! start anyway. Once only later runs stand in its way, the room it needs is set aside, so it waits at most
//! for the runs that are going at that moment.

use std::collections::BTreeMap;

use crate::{
    RunId,
    gpu::Gpu,
    job::{Priority, Resources},
    node::{Claim, Node},
};

/// A submission's place in the queue: priority, then age.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Order {
    pub priority: Priority,
    pub sequence: u64,
    pub submission: RunId,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Request {
    pub resources: Resources,
    pub targets: Vec<String>,
    /// One that it needs to itself on its nodes.
    pub port: Option<u16>,
}

impl Request {
    /// Whether it would fit on these nodes if nothing else ran.
    pub fn could_fit<'a>(&self, nodes: impl Iterator<Item = &'a Node>) -> bool {
        Rooms::empty(nodes).find(self, None).is_some()
    }
}

/// What is left of one node. Room that is set aside can take the amounts below zero.
#[derive(Clone, Debug)]
pub struct Room<'a> {
    pub node: &'a Node,
    pub cpus: i64,
    pub memory: i64,
    pub gpus: Vec<&'a Gpu>,
    pub taken_ports: Vec<u16>,
}

impl Room<'_> {
    /// Takes the GPUs that are also in `preferred` first.
    fn claim(&self, Request { resources: request, port, .. }: &Request, preferred: Option<&Self>) -> Option<Claim> {
        let (cpus, memory) = self.node.reservation(request);
        if self.node.is_cluster
            || self.cpus < cpus.0 as i64
            || self.memory.max(0) < memory.0 as i64
            || !self.node.is_meant_by(request)
            || port.is_some_and(|port| self.taken_ports.contains(&port))
        {
            return None;
        }
        let mut gpus: Vec<&Gpu> =
            self.gpus.iter().copied().filter(|gpu| self.node.has_as(gpu, &request.gpu_type)).collect();
        gpus.sort_by_key(|gpu| preferred.is_some_and(|room| !room.gpus.contains(gpu)));
        let gpus = gpus.get(..request.gpus as usize)?.iter().map(|gpu| gpu.id.clone()).collect();
        Some(Claim { node: self.node.id.clone(), cpus, memory, gpus, folder: self.node.folder.clone(), port: *port })
    }
}

#[derive(Clone, Debug)]
pub struct Rooms<'a>(BTreeMap<&'a str, Room<'a>>);

impl<'a> Rooms<'a> {
    pub fn empty(nodes: impl Iterator<Item = &'a Node>) -> Self {
        let room = |node: &'a Node| Room {
            node,
            cpus: node.cpus.0 as i64,
            memory: node.memory.0 as i64,
            gpus: node.gpus.iter().collect(),
            taken_ports: Vec::new(),
        };
        Self(nodes.map(|node| (node.id.as_str(), room(node))).collect())
    }

    pub fn iter(&self) -> impl Iterator<Item = &Room<'a>> {
        self.0.values()
    }

    pub fn only(&self, keep: impl Fn(&str) -> bool) -> Self {
        Self(self.0.iter().filter(|(name, _)| keep(name)).map(|(name, room)| (*name, room.clone())).collect())
    }

    pub fn take(&mut self, claims: &[Claim]) {
        for claim in claims {
            if let Some(room) = self.0.get_mut(claim.node.as_str()) {
                room.taken_ports.extend(claim.port);
                room.cpus -= claim.cpus.0 as i64;
                room.memory -= claim.memory.0 as i64;
                room.gpus.retain(|gpu| !claim.gpus.contains(&gpu.id));
            }
        }
    }

    /// Claims on the first target that has room on enough nodes. It fills the fullest nodes first, to keep whole
    /// ones free; or, given the `present` rooms, it takes the nodes that are nearest to being free.
    pub fn find(&self, request: &Request, present: Option<&Self>) -> Option<Vec<Claim>> {
        let wanted = request.resources.nodes as usize;
        // A cluster takes every run, so the targets after it get none.
        let is_cluster = |target: &String| self.0.get(target.as_str()).is_some_and(|room| room.node.is_cluster);
        request.targets.iter().take_while(|target| !is_cluster(target)).find_map(|target| {
            let mut choices: Vec<((i64, i64), Claim)> = (self.iter())
                .filter(|room| room.node.serves(target))
                .filter_map(|room| {
                    let now = present.and_then(|rooms| rooms.0.get(room.node.id.as_str()));
                    let rank =
                        now.map_or((room.gpus.len() as i64, room.cpus), |now| (-(now.gpus.len() as i64), -now.cpus));
                    Some((rank, room.claim(request, now)?))
                })
                .collect();
            choices.sort_by_key(|(rank, _)| *rank);
            (choices.len() >= wanted).then(|| choices.into_iter().take(wanted).map(|(_, claim)| claim).collect())
        })
    }
}

/// One pass over the queue. `place` must be called in queue order.
pub struct Planner<'a> {
    whole: Rooms<'a>,
    free: Rooms<'a>,
    held: Vec<(Order, &'a [Claim])>,
    /// What this pass has given out or set aside.
    promised: Vec<Claim>,
    /// The submissions that room is set aside for.
    pub reserved_for: Vec<RunId>,
    blocked: std::collections::HashSet<&'a Request>,
}

impl<'a> Planner<'a> {
    pub fn new(nodes: impl Iterator<Item = &'a Node>, held: Vec<(Order, &'a [Claim])>) -> Self {
        let whole = Rooms::empty(nodes);
        let mut free = whole.clone();
        for (_, claims) in &held {
            free.take(claims);
        }
        Self {
            whole,
            free,
            held,
            promised: Vec::new(),
            reserved_for: Vec::new(),
            blocked: std::collections::HashSet::new(),
        }
    }

    /// Every run reserves some CPU, so nothing more can start once none is left.
    pub fn is_full(&self) -> bool {
        self.free.iter().all(|room| room.cpus <= 0)
    }

    /// Sets nothing aside if there is no room.
    pub fn place_now(&mut self, request: &Request) -> Option<Vec<Claim>> {
        self.free.find(request, None).inspect(|claims| self.promise(claims))
    }

    pub fn place(&mut self, order: Order, request: &'a Request) -> Option<Vec<Claim>> {
        if self.blocked.contains(request) {
            return None;
        }
        if let Some(claims) = self.place_now(request) {
            return Some(claims);
        }
        self.blocked.insert(request);
        let mut without_later = self.whole.clone();
        without_later.take(&self.promised);
        for (_, claims) in self.held.iter().filter(|(holder, _)| *holder <= order) {
            without_later.take(claims);
        }
        if let Some(claims) = without_later.find(request, Some(&self.free)) {
            self.promise(&claims);
            self.reserved_for.push(order.submission);
        }
        None
    }

    fn promise(&mut self, claims: &[Claim]) {
        self.free.take(claims);
        self.promised.extend_from_slice(claims);
    }
}
