//! The flags that override a job's file.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Context, bail};
use clap::Args;
use towline_core::{
    BadValue, Bytes, Cpus, Job, Period,
    job::{
        GpuRequest, Priority, Runtime, StartIn, inputs,
        objective::{Goal, Objective},
        sweep::{Axis, Distribution, MAX_SWEEP},
        wandb::Wandb,
    },
    value::{money::Usd, words::quoted},
};
use towline_formats::{Source, env_file};

use crate::args::ClusterFlags;

#[derive(Args)]
#[command(next_help_heading = "The job (these override a job file)")]
pub struct JobFlags {
    /// Lowercase letters, digits and hyphens
    #[arg(long)]
    name: Option<String>,
    /// Free text, shown by `status`
    #[arg(long, value_name = "TEXT")]
    description: Option<String>,
    #[arg(long, value_delimiter = ',', value_name = "NAME", help = "Where to run [default: TOWLINE_TARGET, or local]")]
    pub target: Vec<String>,
    /// The folder to start in [default: the file's, or the current one]
    #[arg(long, value_name = "DIR")]
    pub workdir: Option<PathBuf>,
    /// `image` starts it in the image's WORKDIR, and `empty` in an empty folder; neither ships code
    #[arg(long, value_name = "PLACE", conflicts_with = "workdir")]
    start_in: Option<StartIn>,
    /// On `local`, run in the workdir as it is when the job starts, not on the code as it is now
    #[arg(long, num_args = 0, default_missing_value = "true")]
    in_place: Option<bool>,
    /// Read-only data in `$TOWLINE_INPUTS_DIR/NAME`: a folder, `run:RUN[/PATH]`, or an s3, gs, az or hf URL
    #[arg(long, value_name = "NAME=SOURCE")]
    input: Vec<String>,
    /// Build this uv.lock, requirements.txt, pyproject.toml or environment.yml once on each node, and run in it
    #[arg(long, value_name = "FILE")]
    environment: Option<String>,
    /// Start from another run's checkpoint, or with RUN/N from its generation N
    #[arg(long, value_name = "RUN")]
    resume_from: Option<String>,
    /// A shell script that runs first
    #[arg(long, value_name = "SCRIPT")]
    setup: Option<String>,
    /// shell, torchrun, deepspeed, accelerate, mpi or sbatch
    #[arg(long)]
    runtime: Option<Runtime>,
    /// Worker processes on each node [default: one for each GPU]
    #[arg(long, value_name = "N")]
    workers: Option<u32>,
    /// GPUs on each node: 2, H100:2, or 0.25 for a part of one
    #[arg(long, value_name = "N")]
    gpus: Option<GpuRequest>,
    /// That much of any one GPU, or with --gpus the least that each has: 20Gi
    #[arg(long, value_name = "SIZE")]
    gpu_memory: Option<Bytes>,
    /// Machines, all started together
    #[arg(long, value_name = "N")]
    nodes: Option<u32>,
    /// CPUs on each node: 8, or 0.5
    #[arg(long, value_name = "N")]
    cpus: Option<Cpus>,
    /// Memory on each node: 64Gi
    #[arg(long, value_name = "SIZE")]
    memory: Option<Bytes>,
    /// Free space that the workdir must have
    #[arg(long, value_name = "SIZE")]
    disk: Option<Bytes>,
    /// The set of machines to run on
    #[arg(long, value_name = "NAME")]
    pool: Option<String>,
    /// Run only on nodes with this label
    #[arg(long, value_name = "K=V")]
    label: Vec<String>,
    /// high, medium or low
    #[arg(long)]
    priority: Option<Priority>,
    /// Run the job again after a failure, this often
    #[arg(long, value_name = "N")]
    retries: Option<u32>,
    /// Have torchrun restart its workers, this often
    #[arg(long, value_name = "N")]
    worker_retries: Option<u32>,
    /// Set a variable. A name alone takes the caller's value
    #[arg(short, long, value_name = "K=V")]
    env: Vec<String>,
    /// Set variables from a file. Their values are stored sealed, and the file is never shipped
    #[arg(long, value_name = "FILE")]
    pub env_file: Vec<PathBuf>,
    /// The longest that one attempt may take: 12h
    #[arg(long, value_name = "TIME")]
    max_duration: Option<Period>,
    /// The longest that the job may go without output
    #[arg(long, value_name = "TIME")]
    idle_timeout: Option<Period>,
    /// The time from SIGTERM to SIGKILL [default: 30s]
    #[arg(long, value_name = "TIME")]
    grace: Option<Period>,
    /// Start only after this run has succeeded
    #[arg(long, value_name = "RUN", value_delimiter = ',')]
    after: Vec<String>,
    /// Submit it at these times: '0 3 * * *'
    #[arg(long, value_name = "CRON")]
    schedule: Option<String>,
    /// The schedule's time zone: Europe/Berlin [default: UTC]
    #[arg(long, value_name = "ZONE")]
    timezone: Option<String>,
    /// One run for each value: K=a,b,c or K=1..1000. The command gets it for a quoted `$K`
    #[arg(long, value_name = "K=VALUES", value_parser = sweep_axis)]
    sweep: Vec<(String, Axis)>,
    /// So many random members of the sweep, which then also takes 'K=uniform(0,1)' and 'K=log(1e-5,1e-2)'
    #[arg(long, value_name = "N")]
    samples: Option<u32>,
    /// Rank the sweep's members by this metric, the least first
    #[arg(long, value_name = "METRIC")]
    minimize: Option<String>,
    /// Likewise, the greatest first
    #[arg(long, value_name = "METRIC", conflicts_with = "minimize")]
    maximize: Option<String>,
    /// Stop the members that fall behind on that metric
    #[arg(long, num_args = 0, default_missing_value = "true")]
    early_stop: Option<bool>,
    /// The most runs of the sweep that go at once
    #[arg(long, value_name = "N")]
    max_parallel: Option<u32>,
    /// Run in a container of this image
    #[arg(long)]
    image: Option<String>,
    /// Give the job this secret
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    secret: Vec<String>,
    /// Collect this path of the workdir when the run ends
    #[arg(long, value_name = "PATH")]
    output: Vec<String>,
    /// The most dollars that rented machines may cost, for all attempts and a whole sweep
    #[arg(long, value_name = "USD")]
    max_cost: Option<Usd>,
    /// The most dollars an hour, for all nodes
    #[arg(long, value_name = "USD")]
    max_price: Option<Usd>,
    /// Rent machines that the cloud may take back
    #[arg(long, num_args = 0, default_missing_value = "true")]
    spot: Option<bool>,
    /// How long the earlier targets may have no capacity before a machine is rented [default: 10m]
    #[arg(long, value_name = "TIME")]
    spill_after: Option<Period>,
    /// Rent only in these regions or zones
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    region: Vec<String>,
    /// Rent only these instance types
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    instance_type: Vec<String>,
    /// Do not track it with Weights & Biases
    #[arg(long)]
    no_wandb: bool,
    /// Set any field of the job, with a value as in its file: resources.shm=8Gi
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    #[command(flatten)]
    cluster: ClusterFlags,
}

/// At the commas that are outside brackets and not after a backslash.
fn split_values(text: &str) -> Result<Vec<String>, BadValue> {
    let (mut values, mut value, mut depth, mut has_inner_comma) = (Vec::new(), String::new(), 0_usize, false);
    let mut signs = text.chars().peekable();
    while let Some(sign) = signs.next() {
        match sign {
            '\\' if signs.next_if_eq(&',').is_some() => value.push(','),
            ',' if depth == 0 => {
                values.push(std::mem::take(&mut value));
                while signs.next_if_eq(&' ').is_some() {}
            }
            _ => {
                depth = (depth + usize::from("[({".contains(sign))).saturating_sub(usize::from("])}".contains(sign)));
                has_inner_comma |= sign == ',';
                value.push(sign);
            }
        }
    }
    if depth > 0 && value.contains(',') {
        return Err(BadValue(format!("a bracket is not closed in {}; close it", quoted(&value))));
    } else if values.is_empty() && has_inner_comma {
        let cure = "for one run with each value, leave the brackets out, and for this one value use `--env`";
        return Err(BadValue(format!("{} is only one value; {cure}", quoted(text))));
    } else if value.is_empty() {
        let cure = "take that away, or list an empty value in the job file";
        return Err(BadValue(format!("{} ends in a comma; {cure}", quoted(text))));
    }
    values.push(value);
    Ok(values)
}

fn sweep_axis(text: &str) -> Result<(String, Axis), BadValue> {
    let (name, values) = (text.split_once('=').filter(|(_, values)| !values.is_empty()))
        .ok_or_else(|| BadValue("write a name and its values, as in LR=1e-4,3e-4 or SEED=1..5".into()))?;
    let call = values.strip_suffix(')').and_then(|call| call.split_once('('));
    if let Some((kind, ends)) =
        call.filter(|(kind, ends)| Distribution::KINDS.contains(kind) && !ends.contains([')', '\\']))
    {
        return Ok((name.into(), Axis::Random(Distribution::read(kind, &ends.split(',').collect::<Vec<_>>())?)));
    }
    let mut parts =
        split_values(values)?.iter().map(|value| Axis::from_scalar(value)).collect::<Result<Vec<_>, _>>()?;
    if parts.len() == 1 {
        return Ok((name.into(), parts.remove(0)));
    }
    // One more than the limit is enough to be refused.
    let values =
        parts.iter().flat_map(|part| (0..part.size()).map(|index| part.value(index))).take(MAX_SWEEP as usize + 1);
    Ok((name.into(), Axis::Values(values.collect())))
}

impl JobFlags {
    /// Those that `--env` gives a value.
    pub fn variables(&self) -> BTreeMap<String, String> {
        let pairs = self.env.iter().filter_map(|pair| pair.split_once('='));
        pairs.map(|(name, value)| (name.into(), value.into())).collect()
    }

    fn settings(&self) -> impl Iterator<Item = (&str, &str)> {
        self.set.iter().map(|pair| pair.split_once('=').unwrap_or((pair, "")))
    }

    /// Returns the keys that it set, with dots between their parts. What is not a workflow's own goes to each stage.
    pub fn apply(&self, job: &mut Job, environment: &mut BTreeMap<String, String>) -> anyhow::Result<Vec<String>> {
        for (key, value) in self.settings() {
            if let Some(rest) = key.strip_prefix("stages.") {
                let stage = rest.split_once('.').and_then(|(name, key)| Some((job.stages.get_mut(name)?, key)));
                let (stage, rest) =
                    stage.with_context(|| format!("`--set {key}` names no field of a stage; write stages.NAME.KEY"))?;
                towline_formats::set(stage, rest, value).with_context(|| format!("`--set {key}` cannot be used"))?;
            }
        }
        if job.stages.is_empty() {
            return self.apply_to_one(job, environment);
        }
        let swap_own = |one: &mut Job, other: &mut Job| {
            std::mem::swap(&mut one.name, &mut other.name);
            std::mem::swap(&mut one.description, &mut other.description);
            std::mem::swap(&mut one.after, &mut other.after);
            std::mem::swap(&mut one.schedule, &mut other.schedule);
            std::mem::swap(&mut one.limits.max_cost, &mut other.limits.max_cost);
        };
        let mut own = Job::default();
        swap_own(job, &mut own);
        let mut keys = self.apply_to_one(&mut own, environment)?;
        swap_own(job, &mut own);
        for (name, stage) in &mut job.stages {
            swap_own(stage, &mut own);
            let set = self.apply_to_one(stage, environment)?;
            swap_own(stage, &mut own);
            keys.extend(set.iter().map(|key| format!("stages.{name}.{key}")));
        }
        Ok(keys)
    }

    fn apply_to_one(&self, job: &mut Job, environment: &mut BTreeMap<String, String>) -> anyhow::Result<Vec<String>> {
        let mut keys: Vec<String> = Vec::new();
        for (key, value) in self.settings().filter(|(key, _)| !key.starts_with("stages.")) {
            towline_formats::set(job, key, value).with_context(|| format!("`--set {key}` cannot be used"))?;
            keys.push(key.into());
        }
        macro_rules! set {
            ($($flag:ident => $($key:ident).+),+ $(,)?) => {$(
                if let Some(value) = self.$flag.clone() {
                    job.$($key).+ = value.into();
                    keys.push([$(stringify!($key)),+].join("."));
                }
            )+};
        }
        set!(
            name => name, image => image, description => description, setup => setup, runtime => runtime, workers => workers,
            priority => priority, retries => retries, worker_retries => worker_retries, max_parallel => max_parallel,
            nodes => resources.nodes, cpus => resources.cpus, memory => resources.memory, disk => resources.disk,
            gpu_memory => resources.gpu_memory, pool => resources.pool, start_in => start_in, in_place => in_place, environment => environment, resume_from => resume_from,
            max_duration => limits.max_duration, idle_timeout => limits.idle_timeout, grace => limits.grace,
            max_cost => limits.max_cost, max_price => limits.max_price, spot => resources.spot, spill_after => spill_after,
            samples => samples, early_stop => early_stop,
        );
        if let Some(GpuRequest { count, model }) = self.gpus.clone() {
            (job.resources.gpus, job.resources.all_gpus) = (count, false);
            if model.is_some() || count.0 == 0 && self.gpu_memory.is_none() {
                job.resources.gpu_type = model.into_iter().collect();
            }
            if count.0 == 0 {
                job.resources.gpu_memory = self.gpu_memory;
                (job.slurm.gpus_per_node, job.lsf.gpus_per_node) = (Some(0), Some(0));
            }
            keys.push("resources.gpus".into());
        }
        let (slurm, lsf) = (self.cluster.slurm(true), self.cluster.lsf(true));
        if !slurm.flaws().is_empty() || !lsf.flaws().is_empty() {
            keys.extend(["slurm".into(), "lsf".into()]);
        }
        // Most of these are in both, and one complaint is enough.
        (job.slurm, job.lsf) =
            (slurm.over(&job.slurm), if slurm.flaws().is_empty() { lsf.over(&job.lsf) } else { job.lsf.clone() });
        // A partition may have a name that no queue of Kubernetes could.
        let mut kubernetes = self.cluster.kubernetes(true);
        kubernetes.queue =
            kubernetes.queue.filter(|queue| towline_core::job::options::kubernetes::check_object_name(queue).is_ok());
        keys.extend((!kubernetes.flaws().is_empty()).then(|| "kubernetes".into()));
        if kubernetes.flaws().is_empty() {
            job.runai = self.cluster.runai(true).over(&job.runai);
        }
        job.kubernetes = kubernetes.over(&job.kubernetes);
        let lists = [
            (&self.target, &mut job.target),
            (&self.region, &mut job.resources.regions),
            (&self.instance_type, &mut job.resources.instance_types),
        ];
        for (given, own) in lists {
            if !given.is_empty() {
                own.clone_from(given);
            }
        }
        if self.no_wandb {
            job.wandb = Wandb::OFF;
        }
        if self.secret.iter().any(|name| name.contains('=')) {
            bail!("`--secret` takes a name alone; give it its value with `towline secrets set`");
        }
        job.secrets.extend(self.secret.iter().cloned());
        job.outputs.extend(self.output.iter().cloned());
        keys.extend(self.secret.first().map(|_| "secrets".into()));
        keys.extend(self.output.first().map(|_| "outputs".into()));
        self.apply_repeats(job, &mut keys)?;
        job.after.extend(self.after.iter().cloned());
        // Such files hold keys, so their values travel with the caller's variables, which are sealed.
        for file in &self.env_file {
            for (name, value) in env_file::read(&Source::open(file)?)? {
                environment.extend(value.map(|value| (name.clone(), value)));
                keys.push(format!("env.{name}"));
                job.env.insert(name, None);
            }
        }
        self.apply_pairs(job, &mut keys).map(|()| keys)
    }

    /// The flags that make several runs of one job: a sweep's and a schedule's.
    fn apply_repeats(&self, job: &mut Job, keys: &mut Vec<String>) -> anyhow::Result<()> {
        let is_repeated = |name: &str| self.sweep.iter().filter(|(other, _)| other == name).count() > 1;
        if let Some((name, _)) = self.sweep.iter().find(|(name, _)| is_repeated(name)) {
            bail!("`--sweep {name}` is given twice; list all its values in one, with commas");
        }
        if let Some((name, _)) =
            self.sweep.iter().find(|(name, _)| matches!(job.sweep.0.get(name), Some(Axis::Column(_))))
        {
            bail!("`{name}` is in the file's combinations already; change it there");
        }
        job.sweep.0.extend(self.sweep.iter().cloned());
        keys.extend(self.sweep.first().map(|_| "sweep".into()));
        for (metric, goal) in [(&self.minimize, Goal::Min), (&self.maximize, Goal::Max)] {
            if let Some(metric) = metric.clone() {
                job.objective = Some(Objective { metric, goal });
                keys.push("objective".into());
            }
        }
        if let Some(cron) = self.schedule.clone() {
            job.schedule.get_or_insert_default().cron = cron;
            keys.push("schedule".into());
        }
        if let Some(zone) = self.timezone.clone() {
            job.schedule.as_mut().context("`--timezone` is a schedule's; add `--schedule`")?.timezone = Some(zone);
            keys.push("schedule".into());
        }
        Ok(())
    }

    /// The flags that take `NAME=VALUE`.
    fn apply_pairs(&self, job: &mut Job, keys: &mut Vec<String>) -> anyhow::Result<()> {
        for pair in &self.input {
            let (name, source) =
                pair.split_once('=').with_context(|| format!("`--input {pair}` has no name; write NAME=SOURCE"))?;
            let key = format!("inputs.{name}");
            anyhow::ensure!(!keys.contains(&key), "`--input {name}` is given twice; give each input a name of its own");
            keys.push(key);
            // A path in a flag starts in the current folder, and one in a file beside that.
            let is_relative = matches!(source.parse(), Ok(inputs::Source::Path(path)) if !path.starts_with('~'));
            let source =
                if is_relative { std::path::absolute(source)?.to_string_lossy().into() } else { source.into() };
            job.inputs.insert(name.into(), source);
        }
        for pair in &self.label {
            let (key, value) =
                pair.split_once('=').with_context(|| format!("`--label {pair}` has no value; write KEY=VALUE"))?;
            keys.push(format!("resources.labels.{key}"));
            job.resources.labels.insert(key.into(), value.into());
        }
        for pair in &self.env {
            let (name, value) =
                pair.split_once('=').map_or((pair.as_str(), None), |(name, value)| (name, Some(value.into())));
            keys.push(format!("env.{name}"));
            job.env.insert(name.into(), value);
        }
        Ok(())
    }
}
