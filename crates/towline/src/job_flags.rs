//! Makes the job that `towline run` submits, from a file, flags and the caller's surroundings.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail};
use clap::Args;
use towline_core::{
    BadValue, Bytes, Cpus, Job, Period,
    cloud::Usd,
    job::{Command, GpuRequest, Priority, Runtime, StartIn},
    name::slug,
    sweep::{Axis, MAX_SWEEP},
    words::quoted,
};
use towline_formats::{Document, Draft, Source, env_file};

use crate::{
    args::{ClusterFlags, DEFAULT_FILE, Global, RunArgs, variable},
    output,
};

#[derive(Args)]
#[command(next_help_heading = "The job (these override the file)")]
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
    workdir: Option<PathBuf>,
    /// `image` starts it in the image's WORKDIR, and ships no code
    #[arg(long, value_name = "PLACE", conflicts_with = "workdir")]
    start_in: Option<StartIn>,
    /// A shell script that runs first
    #[arg(long, value_name = "SCRIPT")]
    setup: Option<String>,
    /// shell, torchrun, deepspeed, accelerate or mpi
    #[arg(long)]
    runtime: Option<Runtime>,
    /// Worker processes on each node [default: one for each GPU]
    #[arg(long, value_name = "N")]
    workers: Option<u32>,
    /// GPUs on each node: 2, or H100:2
    #[arg(long, value_name = "N")]
    gpus: Option<GpuRequest>,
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
    /// Set variables from a file. Their values are stored sealed
    #[arg(long, value_name = "FILE")]
    env_file: Vec<PathBuf>,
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
    /// One run for each value: K=a,b,c or K=1..1000
    #[arg(long, value_name = "K=VALUES", value_parser = sweep_axis)]
    sweep: Vec<(String, Axis)>,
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
    /// How long the earlier targets may have no room before a machine is rented [default: 10m]
    #[arg(long, value_name = "TIME")]
    spill_after: Option<Period>,
    #[command(flatten)]
    cluster: ClusterFlags,
}

fn sweep_axis(text: &str) -> Result<(String, Axis), BadValue> {
    let (name, values) = (text.split_once('=').filter(|(_, values)| !values.is_empty()))
        .ok_or_else(|| BadValue("write a name and its values, as in LR=1e-4,3e-4 or SEED=1..5".into()))?;
    let mut parts = values.split(',').map(Axis::from_scalar).collect::<Result<Vec<_>, _>>()?;
    if parts.len() == 1 {
        return Ok((name.into(), parts.remove(0)));
    }
    // One more than the limit is enough to be refused.
    let values =
        parts.iter().flat_map(|part| (0..part.size()).map(|index| part.value(index))).take(MAX_SWEEP as usize + 1);
    Ok((name.into(), Axis::Values(values.collect())))
}

/// A checked job with an absolute workdir, and the variables that go with it.
pub struct Prepared {
    pub job: Job,
    pub environment: BTreeMap<String, String>,
    /// The file or a flag says what the workdir is.
    pub named_workdir: bool,
    pub file: Option<PathBuf>,
}

/// What `run` was given.
pub struct Input {
    pub file: Option<PathBuf>,
    pub source: Source,
    pub document: Document,
}

impl Input {
    pub fn read(args: &RunArgs) -> anyhow::Result<Self> {
        let file = job_file(args)?;
        let source = file.as_deref().map(Source::open).transpose()?.unwrap_or_default();
        let mut documents = if file.is_some() {
            towline_formats::read_all(&source, args.format.dialect)?
        } else {
            vec![Document::Job(Box::<Draft>::default())]
        };
        if documents.len() > 1 {
            bail!("{} holds {} jobs, and `run` takes one; give each a file of its own", source.name(), documents.len());
        }
        Ok(Self { file, source, document: documents.remove(0) })
    }
}

/// `words` replace the file's command, if there are any.
pub fn prepare(
    Input { file, source, document }: Input,
    flags: &JobFlags,
    words: &[String],
    global: &Global,
) -> anyhow::Result<Prepared> {
    let (mut draft, mut environment) = (document.into_job(&source)?, caller_environment());
    draft.warnings.iter().for_each(output::warn);
    let job = &mut draft.job;
    let written = job.env.clone();
    let mut overridden = flags.apply(job, &mut environment)?;
    let is_changed = |name: &&String| {
        written.contains_key(*name) && (job.env.get(*name) != written.get(*name) || job.sweep.0.contains_key(*name))
    };
    for name in draft.substitutes.iter().filter(is_changed).filter(|_| words.is_empty()) {
        output::warn(format!(
            "`$({name})` keeps the file's own value; to change it there too, give the command after `--`"
        ));
    }
    if !words.is_empty() {
        (job.run, job.steps, job.use_entrypoint) = (Some(command(words)), [].into(), false);
        overridden.push("run".into());
    }
    overridden.extend(global.project.as_ref().map(|_| "project".into()));
    job.project = global.project.clone().or(job.project.take()).or_else(|| global.project());
    if job.target.is_empty() {
        job.target.extend(variable("TOWLINE_TARGET").iter().flat_map(|targets| targets.split(',')).map(Into::into));
    }
    let file = file.filter(|file| file.is_file() && !file.starts_with("/dev"));
    let named_workdir = job.workdir.is_some() || flags.workdir.is_some();
    if flags.workdir.is_some() {
        job.start_in = StartIn::Workdir;
    }
    if job.git.is_none() && job.start_in == StartIn::Workdir || named_workdir {
        job.workdir = Some(workdir(job, file.as_deref(), flags.workdir.as_deref())?);
    }
    job.name = job.name.take().or_else(|| name_from(file.as_deref()?));
    Ok(Prepared { job: draft.check(&source, &overridden)?, environment, named_workdir, file })
}

/// The name and the project that [`prepare`] would give it.
pub fn identity(job: &Job, file: &Path, global: &Global) -> (String, Option<String>) {
    let name =
        job.name.clone().or_else(|| name_from(Some(file).filter(|file| file.is_file() && !file.starts_with("/dev"))?));
    (name.unwrap_or_else(|| job.name()), global.project.clone().or(job.project.clone()).or_else(|| global.project()))
}

fn job_file(args: &RunArgs) -> anyhow::Result<Option<PathBuf>> {
    let is_program = |file: &Path| match file.extension() {
        Some(extension) => extension == "py" || extension == "sh",
        None => file != "-" && !file.exists(),
    };
    match args.files.as_slice() {
        [] if !args.command.is_empty() => Ok(None),
        [] => {
            match [DEFAULT_FILE, "towline.yml", "towline.json"].iter().map(PathBuf::from).find(|file| file.exists()) {
                None => bail!(
                    "there is no {DEFAULT_FILE} here; name a job file, or give a command as in `towline run -- python train.py`"
                ),
                found => Ok(found),
            }
        }
        [file] if !is_program(file) => Ok(Some(file.clone())),
        words => {
            let words: Vec<_> = words.iter().map(|word| word.to_string_lossy()).collect();
            bail!(
                "{} is not a job file; a command goes after two hyphens, as in `towline run -- python train.py`",
                quoted(&words.join(" "))
            )
        }
    }
}

/// One word with spaces or shell signs in it is a script, unless a program has that very name.
fn command(words: &[String]) -> Command {
    match words {
        [script]
            if script.contains(|c: char| c.is_whitespace() || "$;|&<>".contains(c)) && !Path::new(script).is_file() =>
        {
            Command::Script(script.clone())
        }
        _ => Command::Arguments(words.to_vec()),
    }
}

fn workdir(job: &Job, file: Option<&Path>, flag: Option<&Path>) -> anyhow::Result<String> {
    let written = Path::new(job.workdir.as_deref().unwrap_or("."));
    let path = match (flag, written.strip_prefix("~").ok().zip(std::env::home_dir())) {
        (Some(flag), _) => flag.to_owned(),
        (None, Some((rest, home))) => home.join(rest),
        (None, None) => file.and_then(Path::parent).unwrap_or(Path::new("")).join(written),
    };
    let whole = path.canonicalize().with_context(|| format!("the workdir {} cannot be used", path.display()))?;
    whole
        .into_os_string()
        .into_string()
        .ok()
        .with_context(|| format!("the path of the workdir {} is not UTF-8; rename it", path.display()))
}

/// The file's stem, or for `towline.yaml` its folder's name.
fn name_from(file: &Path) -> Option<String> {
    let whole = file.canonicalize().ok()?;
    let stem = file.file_stem().filter(|stem| !stem.eq_ignore_ascii_case("towline"));
    Some(slug(&stem.or(whole.parent()?.file_name())?.to_string_lossy())).filter(|name| !name.is_empty())
}

pub fn caller_environment() -> BTreeMap<String, String> {
    let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
        let pair = name.to_str().map(String::from).zip(value.into_string().ok());
        if pair.is_none() {
            output::warn(format!("the job will not get the variable {}, which is not UTF-8", name.display()));
        }
        pair
    };
    std::env::vars_os().filter_map(text).collect()
}

impl JobFlags {
    /// Returns the keys that it set, with dots between their parts.
    pub fn apply(&self, job: &mut Job, environment: &mut BTreeMap<String, String>) -> anyhow::Result<Vec<String>> {
        let mut keys: Vec<String> = Vec::new();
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
            pool => resources.pool, start_in => start_in,
            max_duration => limits.max_duration, idle_timeout => limits.idle_timeout, grace => limits.grace,
            max_cost => limits.max_cost, max_price => limits.max_price, spot => resources.spot, spill_after => spill_after,
        );
        if let Some(GpuRequest { count, model }) = self.gpus.clone() {
            job.resources.gpus = count;
            if model.is_some() || count == 0 {
                job.resources.gpu_type = model.into_iter().collect();
            }
            if count == 0 {
                (job.slurm.gpus_per_node, job.lsf.gpus_per_node) = (Some(0), Some(0));
            }
            keys.push("resources.gpus".into());
        }
        let (slurm, lsf) = (self.cluster.slurm(true), self.cluster.lsf(true));
        keys.extend(
            ["slurm".into(), "lsf".into()].into_iter().filter(|_| !slurm.flaws().is_empty() || !lsf.flaws().is_empty()),
        );
        // Most of these are in both, and one complaint is enough.
        (job.slurm, job.lsf) =
            (slurm.over(&job.slurm), if slurm.flaws().is_empty() { lsf.over(&job.lsf) } else { job.lsf.clone() });
        // A partition may have a name that no queue of Kubernetes could.
        let mut kubernetes = self.cluster.kubernetes(true);
        kubernetes.queue = kubernetes.queue.filter(|queue| towline_core::kubernetes::check_object_name(queue).is_ok());
        keys.extend((!kubernetes.flaws().is_empty()).then(|| "kubernetes".into()));
        if kubernetes.flaws().is_empty() {
            job.runai = self.cluster.runai(true).over(&job.runai);
        }
        job.kubernetes = kubernetes.over(&job.kubernetes);
        if !self.target.is_empty() {
            job.target.clone_from(&self.target);
        }
        if self.secret.iter().any(|name| name.contains('=')) {
            bail!("`--secret` takes a name alone; give it its value with `towline secrets set`");
        }
        job.secrets.extend(self.secret.iter().cloned());
        job.outputs.extend(self.output.iter().cloned());
        keys.extend(
            self.secret
                .first()
                .map(|_| "secrets".into())
                .into_iter()
                .chain(self.output.first().map(|_| "outputs".into())),
        );
        if let Some((name, _)) =
            self.sweep.iter().find(|(name, _)| self.sweep.iter().filter(|(other, _)| other == name).count() > 1)
        {
            bail!("`--sweep {name}` is given twice; list all its values in one, with commas");
        }
        job.after.extend(self.after.iter().cloned());
        job.sweep.0.extend(self.sweep.iter().cloned());
        keys.extend(self.sweep.first().map(|_| "sweep".into()));
        // Such files hold keys, so their values travel with the caller's variables, which are sealed.
        for file in &self.env_file {
            for (name, value) in env_file::read(&Source::open(file)?)? {
                environment.extend(value.map(|value| (name.clone(), value)));
                keys.push(format!("env.{name}"));
                job.env.insert(name, None);
            }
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
        Ok(keys)
    }
}
