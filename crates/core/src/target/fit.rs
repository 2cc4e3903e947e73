//! What each kind of target can give a job. The rest is refused by name.

use super::{
    Settings,
    catalogue::{CATALOGUE, Traits},
};
use crate::{
    BadValue, Job,
    job::{DEFAULT_POOL, Kind, Runtime, StartIn, options::kubernetes::Kubernetes, service::Protocol},
    value::words::{list, quoted},
};

impl Job {
    pub fn image_on<'a>(&'a self, target: &'a Settings) -> Option<&'a str> {
        self.image.as_deref().or(target.image.as_deref())
    }

    pub fn kubernetes_on(&self, target: &Settings) -> Kubernetes {
        let mut options = self.kubernetes.over(target.kubernetes());
        options.node_selector.extend(self.resources.labels.clone());
        options
    }

    /// A cloud target's launcher is for jobs that name none, and whose `run` is a bare Python script.
    pub fn take_defaults_of(&mut self, target: &Settings) {
        if self.kind == Kind::Training {
            self.limits.idle_timeout = self.limits.idle_timeout.or(target.cloud().job_idle_timeout);
            self.wandb = self.wandb.over(&target.wandb);
            if self.secrets.iter().any(|name| name == crate::job::wandb::KEY) {
                self.wandb.enabled.get_or_insert(true);
            }
        }
        let script = self.run.as_ref().map(crate::job::command::Command::to_shell).unwrap_or_default();
        let is_python = script.split_whitespace().next().is_some_and(|first| first.ends_with(".py"));
        if self.runtime == Runtime::Shell && is_python {
            self.runtime = target.cloud().runtime.unwrap_or_default();
        }
    }

    /// Whether the target's cluster has the secret itself.
    pub fn finds_secret_on(&self, name: &str, target: &Settings) -> bool {
        target.has_pods()
            && [&self.kubernetes, target.kubernetes()].iter().any(|options| options.secrets.contains_key(name))
    }

    /// Refuses what this target cannot give.
    pub fn check_on(&self, target: &Settings) -> Result<(), BadValue> {
        self.lack_of_kind(target)
            .or_else(|| self.lack_on(target))
            .or_else(|| self.lack_of_slurm(target))
            .or_else(|| self.lack_on_cloud(target))
            .or_else(|| self.lack_of_image(target))
            .or_else(|| self.lack_of_runner(target))
            .map_or(Ok(()), |why| Err(BadValue(why)))
    }

    /// A notice for a job that may have been meant for a cluster. An sbatch script is made to run anywhere.
    pub fn unused_settings(&self, targets: &[Settings]) -> Option<String> {
        let has_some = self.slurm != <_>::default() || self.lsf != <_>::default();
        (has_some && self.runtime != Runtime::Sbatch && !targets.iter().any(Settings::is_cluster)).then(|| {
            format!(
                "`{}` is no cluster, so a partition, a time limit and other settings for Slurm or LSF do nothing; \
                 `--target` chooses one, and `--max-duration` holds everywhere",
                targets[0].name
            )
        })
    }

    /// The claim that has its checkpoints there.
    pub fn claim_on(&self, target: &Settings) -> Option<String> {
        match target.can() {
            can if can.takes_pod_specs => self.kubernetes_on(target).pvc,
            _ if target.has_pods() => self.runai.over(&target.backend.runai().runai).pvc,
            _ => None,
        }
    }

    fn lack_of_kind(&self, target: &Settings) -> Option<String> {
        let (kind, name, can) = (self.kind, &target.name, target.can());
        let has_several_pods = target.has_pods() && self.resources.nodes > 1;
        let what = if kind == Kind::Dev && !can.has_streams {
            "at all, since `towline ssh` cannot reach its jobs; use `kind: notebook`"
        } else if kind.has_endpoint() && has_several_pods && (kind.is_service() || !can.has_streams) {
            "on several nodes; ask for more GPUs on one"
        } else if kind.is_service() && target.has_pods() && !self.outputs.is_empty() {
            "with `outputs`; write them to a mount"
        } else if kind.is_service() && can.takes_pod_specs && self.kubernetes_on(target).is_volcano() {
            "under Volcano, since it is a Deployment; add `kubernetes: {scheduler: default}`"
        } else if kind.is_service() && !can.has_streams && self.service.protocol() == Protocol::Tcp {
            "over plain TCP; use another target"
        } else if kind == Kind::Notebook && target.has_pods() && self.use_entrypoint {
            "from an image's entrypoint; leave `run` out, or give it the whole command"
        } else if kind == Kind::Notebook && !can.has_streams && self.limits.idle_timeout.is_some() {
            "with an `idle_timeout`; use the Run:ai project's own idle limit"
        } else {
            return None;
        };
        Some(format!("`{name}` is of type {}, which cannot run `kind: {kind}` {what}", target.kind()))
    }

    fn lack_on(&self, target: &Settings) -> Option<String> {
        let name = &target.name;
        let lacks_pools = target.can().has_login_node || target.is_cloud();
        let pool = self.resources.pool.as_ref().filter(|pool| *pool != DEFAULT_POOL && lacks_pools);
        let claim = self.mounts.iter().find(|mount| mount.pvc.is_some() && !target.has_pods());
        Some(if self.resources.shares_a_card() && !target.can().shares_gpus {
            format!(
                "`{name}` is of type {}, which gives out no part of a GPU; ask for `gpus: 1`, or use another target",
                target.kind()
            )
        } else if self.resources.gpu_memory.is_some() && target.can().has_login_node {
            format!("`{name}` does not know its cards' memory; in place of `gpu_memory`, give `gpus` and `gpu_type`")
        } else if self.runtime == Runtime::Mpi && self.resources.nodes > 1 && !target.can().has_streams {
            format!(
                "on `{name}`, `runtime: mpi` runs on one node; for several, use torchrun, deepspeed or accelerate, or another target"
            )
        } else if self.terminal && !target.can().has_streams {
            format!("`{name}` has no way into a job, so a terminal cannot be reached; use another target")
        } else if self.ends_with_first_node && self.resources.nodes > 1 && target.is_cluster() {
            format!(
                "on `{name}` a run ends when all its nodes have; take `ends_with_first_node` out, or use agents or rented machines"
            )
        } else if self.privileged && !target.allow_privileged && !target.is_cloud() {
            format!(
                "`{name}` does not allow privileged containers; take `privileged` out, or have an admin set `--allow-privileged` on a target with Docker, Podman or Kubernetes"
            )
        } else if self.output_dir.is_some() && target.output_path.is_none() {
            format!("`output_dir` lies below the target's `output_path`, and `{name}` has none; leave it out")
        } else if let Some(pool) = pool {
            format!("`{name}` has no pool {}; to run on any of its machines, add `--pool {DEFAULT_POOL}`", quoted(pool))
        } else if !self.resources.labels.is_empty() && !target.can().has_labels {
            format!("the nodes of `{name}` have no labels to choose by; take `resources.labels` out")
        } else if let Some(mount) = claim {
            format!("the `pvc` at {} needs Kubernetes, which `{name}` is not; mount a folder with `from`", mount.path)
        } else if !self.kubernetes.init_containers.is_empty() && !target.can().takes_pod_specs {
            format!(
                "an init container needs Kubernetes, which `{name}` is not; take it out, and do its work with `--setup`"
            )
        } else {
            return None;
        })
    }

    fn lack_of_slurm(&self, target: &Settings) -> Option<String> {
        let (name, can) = (&target.name, target.can());
        let has_peers = can.has_streams && !can.has_login_node;
        Some(match self.sbatch.slurm_only.first() {
            _ if can.has_srun => return None,
            Some(option) => format!("{} needs Slurm, which `{name}` is not; take it out", quoted(option)),
            None if self.runtime == Runtime::Sbatch && self.resources.nodes > 1 && !has_peers => {
                format!("on `{name}` an sbatch script runs on one node; add `--nodes 1`, or use another target")
            }
            None => return None,
        })
    }

    fn lack_on_cloud(&self, target: &Settings) -> Option<String> {
        let (traits, resources, name) = (target.kind().cloud()?, &self.resources, &target.name);
        let nodes = resources.nodes;
        let (title, most) = (traits.title, target.cloud().max_instances(nodes));
        let of_engines = if self.mounts.is_empty() { self.container_field() } else { Some("`mounts`") };
        Some(if nodes > 1 && !traits.has_private_network {
            format!(
                "machines on {title} share no private network, so a run there has one node; ask for more GPUs on one, or use {}",
                clouds_that(|other| other.has_private_network)
            )
        } else if resources.spot && !traits.has_spot {
            format!("{title} has no spot machines; take `spot` out, or use {}", clouds_that(|other| other.has_spot))
        } else if nodes > most {
            format!("the job needs {nodes} nodes, and `{name}` may have {most}; raise its `--max-instances`")
        } else if matches!(resources.ib, Some(crate::job::InfiniBand::Devices(1..))) {
            format!(
                "{title} does not say which offers have InfiniBand; write `ib: auto`, and name an instance type that has it"
            )
        } else if traits.has_deadline && self.limits.max_duration.is_some_and(|longest| longest.0 > 100 * 86_400_000) {
            format!(
                "a machine on {title} has a deadline, so `max_duration` may be 100d at most; lower it, and set `retries`"
            )
        } else if let Some(what) = of_engines.filter(|_| traits.is_container) {
            format!(
                "a machine on {title} is the job's container, which cannot have {what}; take that out, or rent a virtual machine"
            )
        } else {
            return None;
        })
    }

    /// The first field that only a container engine can honour, mounts aside.
    fn container_field(&self) -> Option<&'static str> {
        let fields = [
            (self.resources.shm.is_some(), "`resources.shm`"),
            (self.image_pull_secret.is_some(), "`image_pull_secret`"),
            (self.use_entrypoint, "`use_entrypoint`"),
            (self.privileged, "`privileged`"),
            (self.start_in == StartIn::Image, "`start_in: image`"),
        ];
        fields.into_iter().find_map(|(is_set, what)| is_set.then_some(what))
    }

    fn lack_of_image(&self, target: &Settings) -> Option<String> {
        let needs_engine = self.mounts.iter().any(|mount| mount.source() != mount.path || mount.read_only);
        let mount = needs_engine.then_some("a mount with `from` or `read_only`");
        let what = target.has_pods().then_some("a pod").or(mount).or(self.container_field());
        let what = what.filter(|_| self.image_on(target).is_none())?;
        Some(format!("{what} needs a container, and the job has none on `{}`; set `image`", target.name))
    }

    /// Only a node can tell an image's entrypoint, so a pod that is to run it gets nothing of Towline's.
    fn lack_of_runner(&self, target: &Settings) -> Option<String> {
        let needs = [
            (self.setup.is_some(), "take out `setup`"),
            (self.start_in != StartIn::Image, "add `start_in: image`"),
            (!self.files.is_empty(), "take out `files`"),
            (!self.inputs.is_empty(), "take out `inputs`"),
            (self.environment.is_some(), "take out `environment`"),
            (self.resume_from.is_some(), "take out `resume_from`"),
        ];
        let (_, cure) = needs.iter().find(|(is_set, _)| *is_set && self.use_entrypoint && target.has_pods())?;
        Some(format!(
            "on `{}`, `use_entrypoint` runs the image as it is, with no code or setup; {cure}, or give `run` the whole command",
            target.name
        ))
    }
}

fn clouds_that(can: impl Fn(&Traits) -> bool) -> String {
    list(CATALOGUE.iter().filter(|traits| can(traits)).map(|traits| traits.title), "or")
}
