//! All that a node is told about one task.

use serde::{Deserialize, Serialize};

use crate::gpu::GpuShare;

/// Marks every process of a task, so that an agent can find them if the runner dies.
pub const MARKER: &str = "TOWLINE_TASK";
/// Set for a dev machine. It is in use while someone is logged in, and what they leave running goes on.
pub const DEV: &str = "TOWLINE_DEV";
pub const INPUTS: &str = "TOWLINE_INPUTS_DIR";
pub const CACHE: &str = "TOWLINE_CACHE_DIR";
pub const METRICS: &str = "TOWLINE_METRICS";
/// The variables that the runner sets.
pub const NODE_VARIABLES: [&str; 5] = [MARKER, "PWD", "TOWLINE_CHECKPOINT_DIR", "TOWLINE_OUTPUT_DIR", METRICS];

/// Shell text that makes the current folder a checkout of `$REF` from `$URL`.
pub const CHECKOUT: &str = r#"
export GIT_TERMINAL_PROMPT=0
helper='!f() { test -z "$GIT_TOKEN" || printf "username=x-access-token\npassword=%s\n" "$GIT_TOKEN"; }; f'
git() { command git -c "credential.helper=$helper" -c advice.detachedHead=false "$@"; }
git clone --quiet --no-checkout -- "$URL" .
git checkout --quiet --force "$REF" -- 2>/dev/null || { git fetch --quiet origin "$REF"; git checkout --quiet --force FETCH_HEAD; }
git submodule --quiet update --init --recursive
echo "checked out $(git rev-parse HEAD)""#;

/// One node's part of one attempt.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TaskSpec {
    pub key: String,
    /// Tasks of one run share its checkpoint and output folders.
    pub run: String,
    /// Tasks of one slot run one at a time, in the order they came.
    #[serde(rename = "lane")]
    pub slot: u64,
    pub code: Code,
    /// Set by the node, unless the code is in place.
    pub workdir: String,
    /// Without [`NODE_VARIABLES`].
    pub env: Variables,
    /// `MASTER_PORT`. Without it the node picks a free one.
    pub port: Option<u16>,
    pub setup: Option<String>,
    pub steps: Vec<Step>,
    pub limits: Limits,
    pub gpus: Vec<String>,
    /// Patterns in the workdir that go to the output folder at the end.
    pub outputs: Vec<String>,
    /// The values that are kept out of its output.
    pub secrets: Variables,
    /// Its server is on another machine, so it keeps to the node's lease.
    pub remote: bool,
    pub container: Option<Box<Container>>,
    pub mounts: Vec<Mount>,
    /// It gets the node's InfiniBand devices, of which there must be this many.
    pub infiniband: Option<u32>,
    /// In place of the run's output folder in the node's.
    #[serde(default)]
    pub output_dir: Option<String>,
    /// Made before the job starts, unless they are there.
    #[serde(default)]
    pub folders: Vec<String>,
    #[serde(default)]
    pub cluster: Option<Box<OnCluster>>,
    #[serde(default)]
    pub pod: Option<Box<InPod>>,
    #[serde(default)]
    pub rented: Option<Box<crate::rented::Rented>>,
    #[serde(default)]
    pub serving: Option<Box<Serving>>,
    /// The name of its inputs on the node, if it has any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub inputs: Option<String>,
    /// The job's `files` of the caller's machine.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub carried: Vec<Carried>,
    /// Its node goes when it ends, so up to this many bytes of what it leaves in its workdir travel back.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub leftover_limit: Option<u64>,
    /// Its outputs are whatever the workdir holds at the end, whoever wrote that.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub collects_unchanged: bool,
    #[serde(default)]
    pub checkpoints: Checkpoints,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cache: Option<Cache>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub peers: Option<Box<Peers>>,
    /// Its steps run on a terminal.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_terminal: bool,
    /// Present if it is to be kept apart from other users' tasks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tenant: Option<Box<Tenant>>,
    /// Set by the node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub metrics: Option<Box<crate::points::Places>>,
}

/// One user of a node that several share.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tenant {
    pub user: String,
    /// The name of their folder among the node's [tenants](crate::folder::NodeFolder::tenants).
    pub folder: String,
    /// Their own account on the node.
    pub account: Option<String>,
    /// Theirs too, in a folder that an admin has named and that has one for each user.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cache: Option<std::path::PathBuf>,
}

/// What the nodes of a run need to start commands on each other.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Peers {
    /// `KEY`, which only this run has.
    pub secret: Variables,
    /// By rank.
    pub addresses: Vec<String>,
    /// Workers on each node.
    pub slots: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Checkpoints {
    pub custody: Custody,
    /// So many other runners use the same folder.
    #[serde(skip_serializing_if = "is_default")]
    pub sharers: u32,
    /// The run that it goes on from, and the number of a generation. The server sends what the node does not have.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resume_from: Option<(String, Option<u32>)>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Who makes generations of a checkpoint folder, and keeps them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Custody {
    /// Nobody. It holds a notebook's files, on a disk that lasts.
    #[default]
    Unwatched,
    /// The server copies a notebook's files as they are, and they are never put back to an earlier state.
    AsItIs,
    /// The node, whose disk lasts.
    Node,
    /// The node makes them, and the server copies them.
    Copied,
    /// The server, from the folders of several nodes.
    Joint,
}

/// The folder that a project's runs share on a node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cache {
    pub project: String,
    /// The job's home goes with its container, so downloads go to the cache.
    pub has_image: bool,
}

/// One of a job's `files`. The first lines of its `setup` copy it from `from`, in the workdir, to its place.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Carried {
    pub from: String,
    pub place: String,
    /// What it is called inside `place`, if that turns out to be a folder.
    pub name: String,
    /// Small files may be keys, so they come with the task and stay out of the node's store of code.
    pub inline: Vec<InlineFile>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct InlineFile {
    /// In the workdir.
    pub path: String,
    pub executable: bool,
    pub bytes: Vec<u8>,
}

impl std::fmt::Debug for InlineFile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "InlineFile({})", self.path)
    }
}

/// A workdir on the node itself, and its code as it was at submission.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Frozen {
    pub snapshot: Option<String>,
    /// The time of the submission. A file of the workdir that has changed since is never replaced.
    pub at: i64,
    pub commit: Option<String>,
    /// The id of its sweep.
    pub sweep: Option<String>,
    /// It gets a folder of its own even if nothing has changed.
    pub is_apart: bool,
    /// It follows other runs or an earlier attempt, whose files it must see as they are now.
    pub follows: bool,
    /// The snapshot names every source file that the workdir had, so any other has been added since.
    pub lists_all_source: bool,
}

/// What is different for a replica or a notebook. Its runner gives it a free `PORT`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Serving {
    /// Where it may listen instead.
    pub fixed_port: Option<u16>,
    /// Present for a notebook, which is idle when Jupyter says so.
    pub notebook_token: Option<Variables>,
}

/// What is different for a task in a Kubernetes pod, whose variables and mounts it finds in place.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct InPod {
    /// Variables with [`crate::batch::blank`]s, so that one task serves every attempt and rank. Those in `env` win.
    pub late: Variables,
    /// Of its run's pods, by rank.
    pub addresses: Vec<String>,
    /// Variables of the pod's own that are kept out of its output.
    pub masked: Vec<String>,
    pub is_privileged: bool,
    /// Nothing but its attempts writes to `/dev/shm`.
    #[serde(default)]
    pub owns_shm: bool,
}

/// What is different for a task that a cluster's scheduler starts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct OnCluster {
    /// Variables with [`crate::batch::blank`]s. Those in `env` win.
    pub late: Variables,
    /// A program that kills its tasks when it gets SIGTERM, and the script that signals them instead.
    pub relay: Option<(String, String)>,
    /// The scheduler sends SIGUSR2 to every process at the time limit, which few programs survive.
    pub ends_by_usr2: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    #[default]
    InPlace,
    Frozen(Box<Frozen>),
    Empty,
    /// Snapshots of one `lineage` come from the same folder, so they differ little.
    Snapshot {
        id: String,
        lineage: String,
    },
    Git {
        url: String,
        reference: String,
    },
}

impl Code {
    /// Whether the job starts in a folder that the node makes and fills for it.
    pub fn is_copy(&self) -> bool {
        !matches!(self, Self::InPlace | Self::Frozen(_))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[expect(clippy::struct_excessive_bools, reason = "each is a fact of its own")]
pub struct Container {
    pub image: String,
    /// `docker`, `podman` or `apptainer`. Otherwise the first that works.
    pub engine: Option<String>,
    /// For the engine's own commands.
    pub engine_env: Variables,
    /// For a private registry: `CONFIG` (Docker's JSON), and `USERNAME` and `PASSWORD` where they are known.
    pub login: Variables,
    pub shared_memory: u64,
    #[serde(default)]
    pub always_pulls: bool,
    /// The job starts in the image's WORKDIR.
    #[serde(default)]
    pub starts_in_image: bool,
    /// The task's one step, or else the image's CMD, follows the image's ENTRYPOINT.
    #[serde(default)]
    pub uses_entrypoint: bool,
    #[serde(default)]
    pub is_privileged: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mount {
    pub from: String,
    pub path: String,
    pub read_only: bool,
}

/// `NAME=value` entries, each ended by a NUL. One block, since every page that a forked runner touches is copied,
/// and a map's many small strings lie on many pages. Values may be secret, so they are never printed.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Variables(pub String);

impl Variables {
    /// The name must be new. What no program could be given is left out.
    pub fn add(&mut self, name: &str, value: &str) {
        if memchr::memchr2(0, b'=', name.as_bytes()).or(memchr::memchr(0, value.as_bytes())).is_none() {
            self.0.extend([name, "=", value, "\0"]);
        }
    }

    pub fn set(&mut self, name: &str, value: &str) {
        *self = self.iter().filter(|(other, _)| *other != name).chain([(name, value)]).collect();
    }

    pub fn add_missing(&mut self, name: &str, value: &str) {
        if self.get(name).is_none() {
            self.add(name, value);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.split('\0').filter_map(|entry| entry.split_once('='))
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        // A sweep asks a dozen times for each task, and a search is faster than a split.
        let bytes = self.0.as_bytes();
        let is_whole = |at: &usize| (*at == 0 || bytes[at - 1] == 0) && bytes.get(at + name.len()) == Some(&b'=');
        let at = memchr::memmem::find_iter(bytes, name).find(is_whole)?;
        self.0[at + name.len() + 1..].split('\0').next()
    }
}

impl<N: AsRef<str>, V: AsRef<str>> FromIterator<(N, V)> for Variables {
    fn from_iter<T: IntoIterator<Item = (N, V)>>(pairs: T) -> Self {
        let mut variables = Self::default();
        for (name, value) in pairs {
            variables.add(name.as_ref(), value.as_ref());
        }
        variables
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
#[serde(default)]
pub struct Limits {
    pub max_duration_ms: Option<u64>,
    pub idle_timeout_ms: Option<u64>,
    pub grace_ms: u64,
    pub millicpus: Option<u64>,
    pub memory: Option<u64>,
    pub disk: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_share: Option<GpuShare>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_share: Option<CpuShare>,
    /// Set by the node: the cores that it is held to, and the major and minor numbers of the GPUs that it may not open.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub cores: Vec<usize>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub hidden_devices: Vec<(u32, u32)>,
}

/// The CPUs that are a task's own, which decide how many threads its libraries start.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct CpuShare {
    pub millicpus: u64,
    pub workers: u32,
    /// It is also held to that many cores.
    pub binds: bool,
    /// It has asked for nothing, so it may have the whole node if that is idle.
    pub only_beside_others: bool,
}
