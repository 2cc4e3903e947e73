//! Makes the job that `towline run` submits, from a file, flags and the caller's surroundings.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail};
use towline_core::{
    Job,
    job::{Kind, LOCAL_TARGET, StartIn, command::Command, inputs, wandb},
    value::{name::slug, words::quoted},
};
use towline_formats::{Caller, Document, Draft, Source};

use crate::{
    args::{DEFAULT_FILE, Global, RunArgs, variable},
    git,
    job_flags::JobFlags,
    output,
    snapshot::listing::Rules,
};

const GIT_TOKEN: &str = "GIT_TOKEN";

type Variables = BTreeMap<String, String>;

/// A checked job whose paths are whole, and the variables that go with it.
pub struct Prepared {
    pub job: Job,
    pub environment: Variables,
    /// The file or a flag says what the workdir is.
    pub named_workdir: bool,
    pub file: Option<PathBuf>,
    pub rules: Rules,
}

/// What `run` was given.
pub struct Input {
    pub file: Option<PathBuf>,
    pub source: Source,
    pub document: Document,
}

pub fn caller(flags: &JobFlags, words: &[String]) -> Caller {
    let variables =
        std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    Caller { variables: variables.collect(), overrides: flags.variables(), words: words.to_vec(), is_elsewhere: false }
}

impl Input {
    pub fn read(args: &RunArgs) -> anyhow::Result<Self> {
        let file = job_file(args)?;
        let source = file.as_deref().map(Source::open).transpose()?.unwrap_or_default();
        let mut documents = if file.is_some() {
            towline_formats::read_for(&source, args.format.dialect, caller(&args.job, &args.command))?
        } else {
            vec![Document::Job(Box::<Draft>::default())]
        };
        if documents.len() > 1 && documents.iter().all(|document| matches!(document, Document::Job(_))) {
            bail!("{} holds {} jobs, and `run` takes one; give each a file of its own", source.name(), documents.len());
        } else if documents.len() != 1 {
            bail!("{} does not hold one job; use `towline apply -f`", source.name());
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
    environment.append(&mut draft.sealed);
    let (job, words) = (&mut draft.job, if draft.takes_words { &[] } else { words });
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
        anyhow::ensure!(
            job.kind != Kind::Workflow,
            "each stage of a workflow has its own command; leave out what follows `--`"
        );
        warn_of_words(words, job);
        (job.run, job.steps, job.use_entrypoint) = (Some(command(words)), [].into(), false);
        overridden.push("run".into());
    }
    overridden.extend(global.project.as_ref().map(|_| "project".into()));
    job.project = global.project.clone().or(job.project.take()).or_else(|| global.project());
    let file = file.filter(|file| file.is_file() && !file.starts_with("/dev"));
    let start = file.as_deref().and_then(Path::parent).filter(|_| !draft.starts_with_caller).unwrap_or(Path::new(""));
    job.name = job.name.take().or_else(|| name_from(file.as_deref()?));
    let mut named_workdir = true;
    let is_workflow = job.kind == Kind::Workflow;
    for job in if is_workflow { job.stages.values_mut().collect() } else { vec![job] } {
        named_workdir &= job.workdir.is_some() || flags.workdir.is_some();
        if job.target.is_empty() {
            job.target.extend(variable("TOWLINE_TARGET").iter().flat_map(|targets| targets.split(',')).map(Into::into));
        }
        // The server reads any letter case, and what is shipped must agree with it.
        for target in job.target.iter_mut().filter(|target| target.eq_ignore_ascii_case(LOCAL_TARGET)) {
            target.make_ascii_lowercase();
        }
        find_code(job, start, flags.workdir.as_deref(), &mut environment)?;
        track(job, &environment);
    }
    let without = flags.env_file.iter().filter_map(|file| file.canonicalize().ok()).collect();
    let rules = Rules { without, ignore_file: draft.ignore_file, ships_git: draft.ships_git };
    Ok(Prepared { job: draft.check(&source, &overridden)?, environment, named_workdir, file, rules })
}

/// Makes the paths of its workdir, its repository and its files whole.
fn find_code(job: &mut Job, start: &Path, flag: Option<&Path>, environment: &mut Variables) -> anyhow::Result<()> {
    let written = |path: &str| match Path::new(path).strip_prefix("~").ok().zip(std::env::home_dir()) {
        Some((rest, home)) => home.join(rest),
        None => start.join(path),
    };
    if flag.is_some() {
        job.start_in = StartIn::Workdir;
    }
    if job.git.is_none() && job.start_in == StartIn::Workdir || job.workdir.is_some() || flag.is_some() {
        let path = flag.map_or_else(|| written(job.workdir.as_deref().unwrap_or(".")), Into::into);
        job.workdir = Some(whole(&path, "the workdir")?);
    }
    for source in job.files.values_mut().filter(|source| !source.contains("://")) {
        *source = whole(&written(source), "the file")?;
    }
    for source in job.inputs.values_mut().filter(|source| matches!(source.parse(), Ok(inputs::Source::Path(_)))) {
        *source = whole(&written(source), "the input")?;
    }
    if let Some((file, workdir)) = job.environment.as_ref().zip(job.workdir.as_ref()) {
        let is_there = Path::new(workdir).join(file).is_file();
        anyhow::ensure!(is_there, "`environment` names {}, which is not a file in the workdir {workdir}", quoted(file));
    }
    if let Some(repository) = job.git.as_mut().filter(|repository| repository.url == ".") {
        let stays_here = job.target.iter().all(|target| target == LOCAL_TARGET);
        *repository = git::own_repository(&written("."), repository.reference.as_deref(), stays_here)?;
        // The file itself names no key, so one in the repository's `origin` is sealed and not refused.
        if let Some((key, url)) = repository.key() {
            environment.insert(GIT_TOKEN.into(), key.into());
            repository.url = url;
            job.caller_secrets.push(GIT_TOKEN.into());
        }
    }
    Ok(())
}

fn whole(path: &Path, what: &str) -> anyhow::Result<String> {
    let whole = path.canonicalize().with_context(|| format!("{what} {} cannot be used", path.display()))?;
    whole
        .into_os_string()
        .into_string()
        .ok()
        .with_context(|| format!("the path of {what} {} is not UTF-8; rename it", path.display()))
}

/// A caller who has a key for Weights & Biases wants trainings tracked.
fn track(job: &mut Job, environment: &Variables) {
    let variable = |name: &str| environment.get(name).filter(|value| !value.is_empty()).cloned();
    let names_key = job.env.contains_key(wandb::KEY)
        || job.secrets.iter().chain(&job.caller_secrets).any(|name| name == wandb::KEY);
    let has_key = variable(wandb::KEY).is_some() && !names_key;
    if job.kind != Kind::Training || job.wandb.enabled == Some(false) || !has_key && !job.wandb.is_on() {
        return;
    }
    job.caller_secrets.extend(has_key.then(|| wandb::KEY.into()));
    let (project, entity, base_url) = (variable("WANDB_PROJECT"), variable("WANDB_ENTITY"), variable("WANDB_BASE_URL"));
    job.wandb = job.wandb.over(&wandb::Wandb { enabled: None, project, entity, base_url });
    if variable("WANDB_MODE").is_some() {
        job.env.entry("WANDB_MODE".into()).or_insert(None);
    }
}

/// The name and the project that [`prepare`] would give it.
pub fn identity(job: &Job, file: &Path, global: &Global) -> (String, Option<String>) {
    let name =
        job.name.clone().or_else(|| name_from(Some(file).filter(|file| file.is_file() && !file.starts_with("/dev"))?));
    (name.unwrap_or_else(|| job.name()), global.project.clone().or(job.project.clone()).or_else(|| global.project()))
}

/// The job file that `run` takes when none is named.
pub fn usual_file() -> Option<&'static str> {
    [DEFAULT_FILE, "towline.yml", "towline.json"].into_iter().find(|file| Path::new(file).exists())
}

pub fn is_sbatch_script(file: &Path) -> bool {
    file.is_file() && Source::open(file).is_ok_and(|source| towline_formats::is_sbatch_script(&source))
}

/// About words after `--` that will not do what they seem to.
fn warn_of_words(words: &[String], job: &Job) {
    let is_starter = |word: &&String| ["bash", "sh", "zsh", "source", "sbatch"].contains(&word.as_str());
    let parts: Vec<String> = words.iter().flat_map(|word| word.split_whitespace()).take(2).map(Into::into).collect();
    if let Some(file) = parts.iter().find(|word| !is_starter(word)).filter(|file| is_sbatch_script(file.as_ref())) {
        output::warn(format!("run like this, the #SBATCH lines of {file} do nothing; use `towline run {file}`"));
    }
    if !job.terminal
        && matches!(words, [word] if ["bash", "sh", "zsh", "python", "python3", "ipython"].contains(&word.as_str()))
    {
        output::warn(format!("without a terminal it ends at once; use `towline run -it -- {}`", words[0]));
    }
    if let Some(name) = job.sweep.0.keys().next().filter(|_| words.iter().any(String::is_empty)) {
        output::warn(format!("an argument is empty; if your shell has expanded ${name}, write it as '${name}'"));
    }
}

fn job_file(args: &RunArgs) -> anyhow::Result<Option<PathBuf>> {
    let is_program = |file: &Path| match file.extension() {
        Some(extension) => (extension == "py" || extension == "sh") && !is_sbatch_script(file),
        None => file != "-" && !file.exists(),
    };
    let usual = usual_file();
    match args.files.as_slice() {
        [] if !args.command.is_empty() => {
            usual.inspect(|file| output::say(format!("not using {file}; for its settings, run `towline run {file} -- COMMAND`")));
            Ok(None)
        }
        [] => usual.map(|file| Some(file.into())).with_context(|| {
            format!("there is no {DEFAULT_FILE} here; name a job file, or give a command as in `towline run -- python train.py`")
        }),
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
