//! A cluster's machines and queues, as its scheduler shows them.

use towline_core::{Bytes, Period, words::count};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Inventory {
    pub machines: Vec<Machine>,
    pub queues: Vec<Queue>,
    /// None where the scheduler's configuration cannot be read.
    pub(super) features: Option<Features>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Features {
    pub largest_array: usize,
    pub counts_gpus: bool,
    pub has_accounts: bool,
    pub has_pyxis: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Queue {
    pub name: String,
    pub is_default: bool,
    pub is_open: bool,
    pub time_limit: Option<Period>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Machine {
    pub name: String,
    pub queues: Vec<String>,
    /// The scheduler's own word.
    pub state: String,
    pub(super) usage: Usage,
    pub reason: Option<String>,
    pub cpus: u64,
    pub free_cpus: u64,
    /// Zero where it is not known.
    pub memory: Bytes,
    pub free_memory: Bytes,
    /// One model for each card. Empty text where the cluster does not name it.
    pub gpus: Vec<String>,
    pub free_gpus: usize,
    pub(super) tags: Vec<String>,
}

/// In the order that nodes are chosen in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Usage {
    Idle,
    Completing,
    Mixed,
    Allocated,
    Reserved,
    #[default]
    Unusable,
}

impl Machine {
    pub fn is_usable(&self) -> bool {
        self.usage != Usage::Unusable
    }

    pub(super) fn describe(&self) -> String {
        let model =
            self.gpus.first().filter(|model| !model.is_empty()).map(|model| format!(" ({model})")).unwrap_or_default();
        let memory = if self.memory.0 == 0 { String::new() } else { format!(", {} of memory", self.memory.rounded()) };
        format!("{}{model}{memory} and {}", count(self.gpus.len(), "GPU"), count(self.cpus, "CPU"))
    }
}
