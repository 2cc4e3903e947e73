//! Targets: named groups of machines that work is sent to.

use indexmap::IndexMap;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{
    BadValue, Period, Time,
    batch::{Lsf, Slurm},
    check::{Problem, check_image},
    cloud::Cloud,
    job::{LOCAL_TARGET, is_default},
    keywords,
    kubernetes::Kubernetes,
    name::{check_name, check_variable},
    network::check_url,
    runai::RunAi,
    words::{list, quoted},
};

/// The target's secret that holds `app_secret`. No job can be given it.
pub const APP_SECRET: &str = "app-secret";
const DEFAULT_CHECK_IN: Period = Period::seconds(10);
const DEFAULT_MONITOR_INTERVAL: Period = Period::seconds(20);
const DEFAULT_CHECKPOINT_EVERY: Period = Period::seconds(600);
/// A node is offline after this many check-ins' time without a word.
pub const MISSED_CHECK_INS: u64 = 3;

keywords! {
    #[derive(Default)]
    TargetType, "type of target" {
        #[default]
        Dedicated = "dedicated",
        Ssh = "ssh",
        Slurm = "slurm",
        Lsf = "lsf",
        Kubernetes = "kubernetes",
        RunAi = "runai",
        Aws = "aws",
        Gcp = "gcp",
        Azure = "azure",
        RunPod = "runpod",
        Lambda = "lambda",
        Vast = "vast",
        Local = "local",
    }
}

keywords! {
    Engine, "container engine" {
        Docker = "docker",
        Podman = "podman",
        Apptainer = "apptainer",
        Singularity = "singularity",
        Pyxis = "pyxis",
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Target {
    pub id: String,
    pub created_at: Time,
    pub settings: Settings,
}

/// What an admin says about a target.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: TargetType,
    #[serde(skip_serializing_if = "is_default")]
    pub description: Option<String>,
    /// As `ssh` takes them.
    #[serde(skip_serializing_if = "is_default")]
    pub hosts: Vec<String>,
    /// On the server's machine.
    #[serde(skip_serializing_if = "is_default")]
    pub ssh_config: Option<String>,
    /// On the server's machine: the private key for its hosts, or one that may also log in to its rented machines.
    #[serde(skip_serializing_if = "is_default")]
    pub ssh_key: Option<String>,
    /// On the server's machine. Several have colons between them.
    #[serde(skip_serializing_if = "is_default")]
    pub kubeconfig: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub context: Option<String>,
    /// In place of the one that is named like a run's project.
    #[serde(skip_serializing_if = "is_default")]
    pub namespace: Option<String>,
    /// Run:ai's control plane, and who Towline is there.
    #[serde(skip_serializing_if = "is_default")]
    pub base_url: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub app_id: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub project_id: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub cluster_id: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub user_email: Option<String>,
    /// On the server's machine: the authority that signed Run:ai's certificates.
    #[serde(skip_serializing_if = "is_default")]
    pub ca_file: Option<String>,
    /// Where Run:ai's pods reach the server.
    #[serde(skip_serializing_if = "is_default")]
    pub server_url: Option<String>,
    /// Where an SSH host or a cluster keeps code, checkpoints and logs.
    #[serde(skip_serializing_if = "is_default")]
    pub folder: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub env: IndexMap<String, String>,
    #[serde(skip_serializing_if = "is_default")]
    pub image: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub engine: Option<Engine>,
    #[serde(skip_serializing_if = "is_default")]
    pub artifact_store: Option<String>,
    /// The network that the nodes of a run talk over.
    #[serde(skip_serializing_if = "is_default")]
    pub network: Option<IpNet>,
    #[serde(skip_serializing_if = "is_default")]
    pub check_in: Option<Period>,
    /// How long a job may run out of contact, after which it is killed and may be started elsewhere.
    #[serde(skip_serializing_if = "is_default")]
    pub lease: Option<Period>,
    /// A `high` run may take the room of `low` ones.
    #[serde(skip_serializing_if = "is_default")]
    pub preempt: bool,
    /// A job may ask for a container with every right over its node.
    #[serde(skip_serializing_if = "is_default")]
    pub allow_privileged: bool,
    /// Only these may use it. Default: all.
    #[serde(skip_serializing_if = "is_default")]
    pub projects: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub approval: Option<crate::policy::ApprovalRule>,
    /// Besides admins. Default: the members of the run's project.
    #[serde(skip_serializing_if = "is_default")]
    pub approvers: Vec<String>,
    /// The folders of its nodes that the jobs of others than admins may mount.
    #[serde(skip_serializing_if = "is_default")]
    pub allowed_mounts: Vec<String>,
    /// Likewise the keys of a pod that they may set.
    #[serde(skip_serializing_if = "is_default")]
    pub allowed_patches: Vec<String>,
    /// Zero for never.
    #[serde(skip_serializing_if = "is_default")]
    pub checkpoint_every: Option<Period>,
    /// How often a cluster's scheduler is asked about its jobs.
    #[serde(skip_serializing_if = "is_default")]
    pub monitor_interval: Option<Period>,
    /// Where runs get their output folders, which then outlive them.
    #[serde(skip_serializing_if = "is_default")]
    pub output_path: Option<String>,
    /// Every job's `HF_HOME`, which containers see too.
    #[serde(skip_serializing_if = "is_default")]
    pub hf_home: Option<String>,
    /// Which reports a scenario leaves. Those that are not named are on.
    #[serde(skip_serializing_if = "is_default")]
    pub reports: IndexMap<String, bool>,
    /// Where a scenario's results are sent.
    #[serde(skip_serializing_if = "is_default")]
    pub data_repository: Option<Repository>,
    #[serde(skip_serializing_if = "is_default")]
    pub wandb: crate::wandb::Wandb,
    #[serde(skip_serializing_if = "is_default")]
    pub slurm: Slurm,
    #[serde(skip_serializing_if = "is_default")]
    pub lsf: Lsf,
    #[serde(skip_serializing_if = "is_default")]
    pub kubernetes: Kubernetes,
    #[serde(skip_serializing_if = "is_default")]
    pub runai: RunAi,
    #[serde(skip_serializing_if = "is_default")]
    pub cloud: Box<Cloud>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Repository {
    pub endpoint: String,
    pub verify_certs: bool,
}

impl Settings {
    pub fn check_in(&self) -> Period {
        self.check_in.unwrap_or(DEFAULT_CHECK_IN)
    }

    pub fn checkpoint_every(&self) -> Option<Period> {
        Some(self.checkpoint_every.unwrap_or(DEFAULT_CHECKPOINT_EVERY))
            .filter(|every| every.0 > 0 && self.kubernetes.pvc.is_none())
    }

    pub fn is_local(&self) -> bool {
        self.kind == TargetType::Local
    }

    /// It has a queue and a scheduler of its own.
    pub fn is_cluster(&self) -> bool {
        self.is_batch() || self.has_pods()
    }

    /// It is reached through a login node, and its nodes share a file system.
    pub fn is_batch(&self) -> bool {
        matches!(self.kind, TargetType::Slurm | TargetType::Lsf)
    }

    pub fn has_pods(&self) -> bool {
        matches!(self.kind, TargetType::Kubernetes | TargetType::RunAi)
    }

    /// Towline can open a stream to where its jobs run.
    pub fn has_streams(&self) -> bool {
        self.kind != TargetType::RunAi
    }

    /// Towline signs in to it as an application.
    pub fn has_app_secret(&self) -> bool {
        self.kind == TargetType::RunAi
    }

    pub fn carries_files(&self) -> bool {
        self.has_streams() || self.server_url.is_some() || self.artifact_store.is_some()
    }

    /// The files of the server's machine that it names.
    pub fn files(&mut self) -> impl Iterator<Item = &mut String> {
        [&mut self.ssh_config, &mut self.ssh_key, &mut self.kubeconfig, &mut self.ca_file].into_iter().flatten()
    }

    pub fn monitor_interval(&self) -> Period {
        self.monitor_interval.unwrap_or(DEFAULT_MONITOR_INTERVAL)
    }

    /// Makes the relative paths among its settings whole.
    pub fn anchor(&mut self, start: &str, home: &str) {
        for path in [&mut self.folder, &mut self.output_path, &mut self.hf_home].into_iter().flatten() {
            let (base, rest) = path.strip_prefix("~/").map_or((start, path.as_str()), |rest| (home, rest));
            let whole: std::path::PathBuf = std::path::Path::new(base).join(rest).components().collect();
            *path = whole.to_string_lossy().into();
        }
    }

    /// The first rule that is broken, with the keys that lead to the setting.
    pub fn check(&self) -> Result<(), Problem> {
        at("name", check_name(&self.name))?;
        for name in self.env.keys() {
            at("env", check_variable(name))?;
            let is_reserved = crate::launch::RUN_VARIABLES.contains(&name.as_str())
                || name == "CUDA_VISIBLE_DEVICES" && !self.is_batch();
            need("env", !is_reserved, format!("Towline sets `{name}` for each run; leave it out"))?;
        }
        at("image", self.image.as_deref().map_or(Ok(()), check_image))?;
        self.check_kind()?;
        self.check_places()?;
        self.check_times()?;
        self.check_service()?;
        self.check_policy()?;
        let flaws = [
            ("slurm", self.slurm.flaws()),
            ("lsf", self.lsf.flaws()),
            ("kubernetes", self.kubernetes.flaws()),
            ("runai", self.runai.flaws()),
            ("cloud", self.kind.cloud().map(|traits| self.cloud.flaws(traits)).unwrap_or_default()),
        ];
        let first = flaws.into_iter().find_map(|(system, flaws)| Some((system, flaws.into_iter().next()?)));
        first.map_or(Ok(()), |(system, (key, flaw))| {
            Err(Problem { path: vec![system.into(), key.into()], message: flaw.0 })
        })
    }

    fn check_kind(&self) -> Result<(), Problem> {
        use TargetType::{Dedicated, Kubernetes, Local, Lsf, RunAi, Slurm, Ssh};
        let rules: [(&str, bool, &[TargetType]); _] = [
            ("hosts", !self.hosts.is_empty(), &[Ssh, Slurm, Lsf]),
            ("ssh_config", self.ssh_config.is_some(), &[Ssh, Slurm, Lsf]),
            ("ssh_key", self.ssh_key.is_some(), &[Ssh, Slurm, Lsf]),
            ("folder", self.folder.is_some(), &[Ssh, Slurm, Lsf]),
            ("check_in", self.check_in.is_some(), &[Dedicated, Ssh, Slurm, Lsf, Kubernetes, RunAi]),
            ("lease", self.lease.is_some(), &[Dedicated, Ssh]),
            ("preempt", self.preempt, &[Dedicated, Ssh, Local]),
            ("allow_privileged", self.allow_privileged, &[Dedicated, Ssh, Local, Kubernetes]),
            ("checkpoint_every", self.checkpoint_every.is_some(), &[Dedicated, Ssh, Kubernetes]),
            (
                "artifact_store",
                self.artifact_store.is_some(),
                if self.output_path.is_some() || self.is_local() && self.name != LOCAL_TARGET {
                    &[Dedicated, Ssh]
                } else {
                    &[Dedicated, Ssh, Local, Kubernetes, RunAi]
                },
            ),
            ("monitor_interval", self.monitor_interval.is_some(), &[Slurm, Lsf, RunAi]),
            ("output_path", self.output_path.is_some(), &[Local, Slurm, Lsf]),
            ("slurm", !is_default(&self.slurm), &[Slurm]),
            ("engine", self.engine == Some(Engine::Pyxis), &[Slurm]),
            ("lsf", !is_default(&self.lsf), &[Lsf]),
            ("engine", self.engine.is_some(), &[Dedicated, Ssh, Local, Slurm, Lsf]),
            ("network", self.network.is_some(), &[Dedicated, Ssh, Local, Slurm, Lsf]),
            ("kubeconfig", self.kubeconfig.is_some(), &[Kubernetes]),
            ("context", self.context.is_some(), &[Kubernetes]),
            ("namespace", self.namespace.is_some(), &[Kubernetes]),
            ("kubernetes", !is_default(&self.kubernetes), &[Kubernetes]),
            ("base_url", self.base_url.is_some(), &[RunAi]),
            ("app_id", self.app_id.is_some(), &[RunAi]),
            ("project_id", self.project_id.is_some(), &[RunAi]),
            ("cluster_id", self.cluster_id.is_some(), &[RunAi]),
            ("user_email", self.user_email.is_some(), &[RunAi]),
            ("ca_file", self.ca_file.is_some(), &[RunAi]),
            ("server_url", self.server_url.is_some(), &[RunAi]),
            ("runai", !is_default(&self.runai), &[RunAi]),
        ];
        let shared =
            ["ssh_config", "ssh_key", "check_in", "checkpoint_every", "artifact_store", "monitor_interval", "engine"];
        let is_shared = |key| {
            self.is_cloud()
                && shared.contains(&key)
                && self.engine != Some(Engine::Pyxis)
                && (key != "engine" || !self.rents_containers())
        };
        let clouds: Vec<TargetType> = crate::cloud::CATALOGUE.iter().map(|traits| traits.kind).collect();
        let rules = rules.into_iter().chain([("cloud", !is_default(&self.cloud), clouds.as_slice())]);
        for (key, is_set, kinds) in rules.filter(|(key, ..)| !is_shared(*key)) {
            let cure = format!("leave it out, or use the type {}", list(kinds, "or"));
            need(
                key,
                !is_set || kinds.contains(&self.kind),
                format!("this `{key}` is not for a target of type {}; {cure}", self.kind),
            )?;
        }
        need(
            "hosts",
            self.kind != Ssh || !self.hosts.is_empty(),
            "an ssh target needs a host; add `--host NAME`".into(),
        )?;
        need(
            "hosts",
            !self.is_cluster() || self.hosts.len() < 2,
            "a cluster is reached through one login node; keep one host".into(),
        )
    }

    fn check_policy(&self) -> Result<(), Problem> {
        at("projects", self.projects.iter().try_for_each(|name| check_name(name)))?;
        at("approvers", self.approvers.iter().try_for_each(|name| check_name(name)))?;
        let is_by_cost = matches!(self.approval, Some(crate::policy::ApprovalRule::Above(_)));
        need("approval", !is_by_cost || self.is_cloud(), "only a cloud's runs have a cost; write `always`".into())?;
        let are_whole = self.allowed_mounts.iter().all(|folder| folder.starts_with('/'));
        need("allowed_mounts", are_whole, "a folder to mount must be a whole path; write /data, or /data:ro".into())?;
        let is_key = |key: &String| ["spec", "metadata", "*"].contains(&key.split('.').next().unwrap_or_default());
        let cure = "this is no key of a pod; write it as spec.runtimeClassName, or * for all";
        need("allowed_patches", self.allowed_patches.iter().all(is_key), cure.into())
    }

    fn check_service(&self) -> Result<(), Problem> {
        at("namespace", self.namespace.as_deref().map_or(Ok(()), check_name))?;
        for (key, url) in [("base_url", &self.base_url), ("server_url", &self.server_url)] {
            at(key, url.as_deref().map_or(Ok(()), check_url))?;
        }
        for (key, value) in [("base_url", &self.base_url), ("app_id", &self.app_id), ("project_id", &self.project_id)] {
            let is_there =
                self.kind != TargetType::RunAi || value.as_ref().is_some_and(|value| !value.trim().is_empty());
            need(key, is_there, format!("a runai target needs `{key}`; add `--{}`", key.replace('_', "-")))?;
        }
        Ok(())
    }

    fn check_places(&self) -> Result<(), Problem> {
        for (place, host) in self.hosts.iter().enumerate() {
            let plain = !host.is_empty()
                && !host.starts_with('-')
                && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"@.:_-/[]%+".contains(&byte));
            need(
                "hosts",
                plain,
                format!("{} is not a host; write it as for ssh, such as gpu-1 or me@10.0.0.5", quoted(host)),
            )?;
            need(
                "hosts",
                !self.hosts[..place].contains(host),
                format!("{} is listed twice; take one out", quoted(host)),
            )?;
        }
        let paths = [
            ("ssh_config", &self.ssh_config),
            ("ssh_key", &self.ssh_key),
            ("kubeconfig", &self.kubeconfig),
            ("ca_file", &self.ca_file),
            ("folder", &self.folder),
            ("output_path", &self.output_path),
            ("hf_home", &self.hf_home),
        ];
        for (key, path) in paths.into_iter().filter_map(|(key, path)| Some((key, path.as_ref()?))) {
            // On a login node, a relative path starts in the home folder.
            let has_home = self.is_cluster() && !self.hosts.is_empty() && !key.starts_with("ssh_");
            let whole = path.starts_with('/') || has_home && !path.is_empty() && !path.starts_with('-');
            need(
                key,
                whole && !path.contains(char::is_control),
                format!("{} is not a whole path; begin it with /", quoted(path)),
            )?;
        }
        let schemes = ["s3://", "gs://", "az://"];
        let is_bucket = |url: &String| {
            schemes.iter().any(|scheme| url.strip_prefix(scheme).is_some_and(|rest| !rest.is_empty()))
                && !url.contains(['@', '?'])
        };
        let message = format!(
            "the artifact store must be a bucket's URL that begins with {}, without keys in it",
            list(schemes, "or")
        );
        need("artifact_store", self.artifact_store.as_ref().is_none_or(is_bucket), message)
    }

    fn check_times(&self) -> Result<(), Problem> {
        for (key, period) in [("check_in", self.check_in()), ("monitor_interval", self.monitor_interval())] {
            need(key, (100..=3_600_000).contains(&period.0), format!("`{key}` must be from 100ms to 1h"))?;
        }
        let least = Period(self.check_in().0 * (MISSED_CHECK_INS + 1));
        let message = format!("a lease under {least} would end healthy jobs; raise it, or lower `check_in`");
        need("lease", self.lease.is_none_or(|lease| lease >= least), message)
    }
}

fn need(key: &str, holds: bool, message: String) -> Result<(), Problem> {
    if holds { Ok(()) } else { Err(Problem { path: vec![key.into()], message }) }
}

fn at(key: &str, result: Result<(), BadValue>) -> Result<(), Problem> {
    result.or_else(|error| need(key, false, error.0))
}
