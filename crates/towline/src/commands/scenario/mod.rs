//! `run` with a scenario: its tests become runs, which this command starts in order and judges.

mod drive;
mod nccl;
mod reports;

use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use towline_api::{Plan, Submit};
use towline_core::{Job, job::LOCAL_TARGET, target::Settings};
use towline_formats::{
    Source,
    scenario::{File, Scenario, Setting},
};

use super::{Exit, targets::settings_of};
use crate::{
    args::{Global, RunArgs, variable},
    connection::Connection,
    output::{self, DIM, paint},
    prepare::caller_environment,
};

/// What every run of the scenario is submitted with.
struct Launcher<'a> {
    connection: &'a Connection,
    args: &'a RunArgs,
    project: Option<String>,
    target: Settings,
    /// The current folder, if the target's nodes have it too.
    start_in: Option<String>,
}

impl Launcher<'_> {
    fn request(&self, job: &Job) -> anyhow::Result<Submit> {
        let (mut job, mut environment) = (job.clone(), caller_environment());
        self.args.job.apply(&mut job, &mut environment)?;
        environment.retain(|name, _| self.connection.remote.is_none() || job.takes_from_caller(name));
        (job.project, job.workdir) = (self.project.clone(), self.start_in.clone().filter(|_| self.target.is_local()));
        Ok(Submit { environment, ..Submit::of(&job, fastrand::u64(..))? })
    }

    async fn plan(&self, job: &Job) -> anyhow::Result<Plan> {
        let request = self.request(job)?;
        self.connection.call(async |client| client.plan(&request).await).await
    }
}

/// Where the results go.
struct Results {
    /// The name of the scenario's own folder.
    name: String,
    /// That folder on this machine, which may be temporary.
    here: PathBuf,
    /// The target's, if it is on another machine or in another place.
    there: Option<String>,
    /// The jobs write their outputs straight into `here`.
    is_shared: bool,
    temporary: Option<tempfile::TempDir>,
}

impl Results {
    fn new(name: String, launcher: &Launcher<'_>) -> anyhow::Result<Self> {
        let (root, wanted) = (launcher.target.output_path.as_ref(), launcher.args.output_dir.as_deref());
        let shared = root.filter(|_| launcher.start_in.is_some() && wanted.is_none());
        let temporary = (root.is_some() && shared.is_none() && wanted.is_none()).then(tempfile::tempdir).transpose()?;
        let here = shared
            .map(Path::new)
            .or(temporary.as_ref().map(tempfile::TempDir::path))
            .or(wanted)
            .unwrap_or("results".as_ref())
            .join(&name);
        Ok(Self {
            there: root.filter(|_| shared.is_none()).map(|root| format!("{root}/{name}")),
            name,
            here,
            is_shared: shared.is_some(),
            temporary,
        })
    }

    /// Copies a file of `here` to the target, if it is not there already.
    async fn send(&self, launcher: &Launcher<'_>, path: &str) {
        let send = async {
            let (bytes, place) =
                (bytes::Bytes::from(std::fs::read(self.here.join(path))?), format!("{}/{path}", self.name));
            let place = path.strip_prefix("../").unwrap_or(&place);
            launcher
                .connection
                .call(async |client| client.put_result(&launcher.target.name, place, bytes.clone()).await)
                .await
        };
        if self.there.is_some()
            && let Err(error) = send.await
        {
            output::warn(format!("{path} did not reach the target: {error:#}"));
        }
    }

    fn describe(&self, target: &str) -> String {
        let here = self.temporary.is_none().then(|| self.here.display().to_string());
        here.into_iter()
            .chain(self.there.as_ref().map(|there| format!("{there} on `{target}`")))
            .collect::<Vec<_>>()
            .join(" and ")
    }
}

pub async fn run(file: &File, source: &Source, args: &RunArgs, global: &Global) -> Exit {
    let target = match args.job.target.as_slice() {
        _ if args.detach => bail!(
            "this command starts a scenario's tests in their order, so it cannot detach; run it under tmux or nohup"
        ),
        _ if !args.command.is_empty() => {
            bail!("a scenario's tests have their own commands; leave out what follows `--`")
        }
        [] => variable("TOWLINE_TARGET").unwrap_or(LOCAL_TARGET.into()),
        [one] => one.clone(),
        _ => bail!("a scenario runs on one target; name only that"),
    };
    let connection = Connection::open(global).await?;
    let target = settings_of(&connection.call(async |client| client.target(&target).await).await?)?;
    let is_here = connection.remote.is_none() && (target.is_local() || target.is_batch() && target.hosts.is_empty());
    let start_in = is_here.then(std::env::current_dir).transpose()?.map(|folder| folder.to_string_lossy().into());
    let launcher = Launcher { connection: &connection, args, project: global.project(), target, start_in };

    let stem = format!("{}_{}", file.name, output::moment(output::now()).replace(' ', "_").replace(':', "-"));
    let mut results = Results::new(stem.clone(), &launcher)?;
    for number in (2..).take_while(|_| !args.dry_run) {
        if !results.here.exists() {
            break;
        }
        results = Results::new(format!("{stem}_{number}"), &launcher)?;
    }
    let setting = Setting {
        tests: args.scenario.tests_dir.as_deref(),
        hooks: &args.scenario.hook_dir,
        target: &launcher.target,
        results: &results.name,
        start_in: launcher.start_in.as_deref(),
    };
    let scenario = file.load(source, setting)?;
    scenario.warnings.iter().for_each(output::warn);
    if args.dry_run {
        return show(&launcher, &scenario, global.json).await;
    }
    std::fs::create_dir_all(&results.here).with_context(|| format!("cannot write in {}", results.here.display()))?;
    let (judged, signal) = drive::drive(&launcher, &scenario, &results).await?;
    reports::write(&launcher, &file.name, &scenario, &results, &judged, global.json).await?;
    output::say(format!("the results are in {}", results.describe(&launcher.target.name)));
    Ok(signal.map_or(judged.iter().any(drive::Judged::is_bad).into(), |signal| 128 + signal))
}

async fn show(launcher: &Launcher<'_>, scenario: &Scenario, json: bool) -> Exit {
    let mut plans = Vec::new();
    let steps = scenario.cases.iter().flat_map(|case| &case.steps);
    for step in steps.flat_map(|step| step.before.iter().chain([step]).chain(&step.after)) {
        let plan = launcher.plan(&step.job).await.with_context(|| format!("{} cannot run", step.folder))?;
        if !json {
            output::print(paint(
                DIM,
                format!("{}### {}", if plans.is_empty() { "" } else { "\n" }, output::plain(&step.folder)),
            ));
            super::run::show_plan(&plan, None, false);
        }
        plans.push(plan);
    }
    output::json_or(json, &plans, || {});
    Ok(0)
}
