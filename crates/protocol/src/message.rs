//! The messages between server and agent: one JSON object on each line, over any byte stream.

use serde::{Deserialize, Serialize};

/// From the server to an agent. A `key` names one task; repeating an order does no harm.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    Start(Box<Task>),
    /// SIGTERM, and SIGKILL after the grace period. A task that has not started is withdrawn.
    Stop {
        key: String,
    },
    Kill {
        key: String,
    },
    /// Gives the task back if it has not started.
    Withdraw {
        key: String,
    },
    /// The server has recorded the task's end.
    Release {
        key: String,
    },
}

/// From an agent to the server. `Hello` comes first, followed by all that is known of each task it holds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Report {
    Hello(Hello),
    Started { key: String, at: i64, port: u16 },
    Step { key: String, at: i64, name: String },
    Stopping { key: String, at: i64, why: String },
    Ended { key: String, exit: Exit },
    Withdrawn { key: String },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    pub protocol: u32,
    pub version: String,
    pub pid: u32,
    pub machine: Machine,
    /// Every task that was started here and has not been released.
    pub holding: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Machine {
    pub hostname: String,
    pub millicpus: u64,
    pub memory: u64,
    pub gpus: Vec<Gpu>,
    pub notices: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gpu {
    /// What `CUDA_VISIBLE_DEVICES` calls it.
    pub id: String,
    pub model: String,
    pub memory: Option<u64>,
}

/// Marks every process of a task, so that an agent can find them if the runner dies.
pub const MARKER: &str = "TOWLINE_TASK";
/// The variables that the runner sets.
pub const NODE_VARIABLES: [&str; 4] = [MARKER, "PWD", "TOWLINE_CHECKPOINT_DIR", "TOWLINE_OUTPUT_DIR"];

/// One node's part of one attempt.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Task {
    pub key: String,
    /// Tasks of one run share its checkpoint and output folders.
    pub run: String,
    /// Tasks of one lane run one at a time, in the order they came.
    pub lane: u64,
    pub workdir: String,
    /// Without [`NODE_VARIABLES`].
    pub env: Variables,
    /// `MASTER_PORT`. Without it the node picks a free one.
    pub port: Option<u16>,
    pub setup: Option<String>,
    pub steps: Vec<Step>,
    pub limits: Limits,
}

/// `NAME=value` entries, each ended by a NUL. One block, since every page that a forked runner touches is copied,
/// and a map's many small strings lie on many pages. Values may be secret, so they are never printed.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Variables(pub String);

impl Variables {
    /// The name must be new. What no program could be given is left out.
    pub fn add(&mut self, name: &str, value: &str) {
        if !name.contains(['\0', '=']) && !value.contains('\0') {
            self.0.extend([name, "=", value, "\0"]);
        }
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.split('\0').find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
    }
}

impl std::fmt::Debug for Variables {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Variables(..)")
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    /// None for a job's one command.
    pub name: Option<String>,
    pub command: Command,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Command {
    Script(String),
    Arguments(Vec<String>),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    pub max_duration_ms: Option<u64>,
    pub idle_timeout_ms: Option<u64>,
    pub grace_ms: u64,
    pub millicpus: Option<u64>,
    pub memory: Option<u64>,
    pub disk: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Exit {
    pub at: i64,
    /// 128 + N after signal N. None if no process ended.
    pub code: Option<i32>,
    pub signal: Option<String>,
    pub cause: Option<Cause>,
    pub detail: Option<String>,
    /// The step that was running last.
    pub step: Option<String>,
    pub log_bytes: u64,
}

impl Exit {
    pub fn because(cause: Cause, detail: String) -> Self {
        Self { at: crate::now(), cause: Some(cause), detail: Some(detail), ..Self::default() }
    }
}

/// What ended a task, where it did not simply exit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Stopped,
    MaxDuration,
    IdleTimeout,
    OutOfMemory,
    NoDisk,
    SetupFailed,
    StartFailed,
    /// Its runner died without writing an exit record.
    Lost,
}

/// Appends a message as one line.
pub fn encode(message: &impl Serialize, line: &mut Vec<u8>) {
    serde_json::to_writer(&mut *line, message).expect("messages are plain data");
    line.push(b'\n');
}
