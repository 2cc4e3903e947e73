//! Starts a scenario's tests as their dependencies allow, and judges each run.

use std::{
    fs::{self, File},
    io::Write,
    time::Duration,
};

use futures_util::future::{join_all, select_all};
use serde::Serialize;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::watch,
};
use towline_api::{
    Cancellation, Folder, Run,
    log::{Kind, LogQuery},
};
use towline_core::sweep::Params;
use towline_files::Manifest;
use towline_formats::scenario::{Case, Check, Dependency, Scenario, Step};

use super::{Launcher, Results, nccl};
use crate::{
    commands::transfers,
    follow::{Viewer, follow},
    output::{self, plain},
};

/// Time for a server to begin listening, before the test that waits for its start.
const HEAD_START: Duration = Duration::from_secs(5);
pub const STDOUT: &str = "stdout.txt";
const STDERR: &str = "stderr.txt";
const RECORD: &str = "test-run.json";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Passed,
    Failed,
    /// By the end of the test that it ends with.
    Stopped,
    Cancelled,
    #[default]
    Skipped,
}

#[derive(Default, Serialize)]
pub struct Judged {
    pub test: String,
    pub folder: String,
    pub params: Params,
    pub status: Status,
    pub detail: Option<String>,
    /// In GB/s, for a test of NCCL.
    pub bus_bandwidth: Option<f64>,
    pub run: Option<Run>,
    #[serde(skip)]
    pub table: Vec<nccl::Line>,
}

impl Judged {
    pub fn is_bad(&self) -> bool {
        matches!(self.status, Status::Failed | Status::Cancelled)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Waiting,
    Running,
    Over,
}

struct Driver<'a> {
    launcher: &'a Launcher<'a>,
    scenario: &'a Scenario,
    results: &'a Results,
    stages: Vec<watch::Sender<Stage>>,
    aborted: watch::Sender<bool>,
}

/// Also returns the number of the signal that ended it, if one did.
pub(super) async fn drive(
    launcher: &Launcher<'_>,
    scenario: &Scenario,
    results: &Results,
) -> anyhow::Result<(Vec<Judged>, Option<u8>)> {
    let kinds = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup(), SignalKind::quit()];
    let mut signals = kinds.into_iter().map(signal).collect::<Result<Vec<_>, _>>()?;
    let driver = Driver {
        launcher,
        scenario,
        results,
        stages: scenario.cases.iter().map(|_| watch::Sender::new(Stage::Waiting)).collect(),
        aborted: watch::Sender::new(false),
    };
    let mut caught = None;
    let interrupted = async {
        let mut next = async || {
            kinds[select_all(signals.iter_mut().map(|signal| Box::pin(signal.recv()))).await.1].as_raw_value() as u8
        };
        caught = Some(next().await);
        output::say("cancelling the scenario's runs");
        driver.aborted.send_replace(true);
        // A closed terminal may send more than one, so only a key or a kill ends the wait.
        while i32::from(next().await) == SignalKind::hangup().as_raw_value() {}
    };
    let judged = tokio::select! {
        judged = join_all((0..).zip(&scenario.cases).map(|(place, case)| driver.case(place, case))) => judged,
        () = interrupted => anyhow::bail!("interrupted again; `towline ps` lists the runs that are still stopping"),
    };
    Ok((judged.into_iter().flatten().collect(), caught))
}

impl Driver<'_> {
    async fn reached(&self, place: usize, stage: Stage) {
        let _ = self.stages[place].subscribe().wait_for(|now| *now >= stage).await;
    }

    /// Why the case must end, once it must.
    async fn ending(&self, case: &Case) -> (Status, String) {
        let mut aborted = self.aborted.subscribe();
        let others = case.dependencies.iter().filter(|(kind, _)| *kind == Dependency::EndsWith);
        let others: Vec<_> = others
            .map(|(_, other)| {
                Box::pin(async move {
                    self.reached(*other, Stage::Over).await;
                    *other
                })
            })
            .collect();
        tokio::select! {
            biased;
            _ = aborted.wait_for(|aborted| *aborted) => (Status::Cancelled, "the scenario was ended".into()),
            other = async { select_all(others).await.0 }, if !others.is_empty() => (Status::Stopped, format!("{} ended", self.scenario.cases[other].id)),
        }
    }

    async fn case(&self, place: usize, case: &Case) -> Vec<Judged> {
        let ready = join_all(case.dependencies.iter().map(async |(kind, other)| match kind {
            Dependency::StartsAfterStart => {
                self.reached(*other, Stage::Running).await;
                let _ = tokio::time::timeout(HEAD_START, self.reached(*other, Stage::Over)).await;
            }
            Dependency::StartsAfterEnd => self.reached(*other, Stage::Over).await,
            Dependency::EndsWith => {}
        }));
        tokio::select! {
            _ = ready => {}
            _ = self.ending(case) => {}
        }
        let mut all = Vec::new();
        for step in &case.steps {
            let (mut hosts, mut may_run) = (Vec::new(), true);
            for (one, is_main) in step
                .before
                .iter()
                .map(|hook| (hook, false))
                .chain([(step, true)])
                .chain(step.after.iter().map(|hook| (hook, false)))
            {
                let mut judged = Judged {
                    test: case.id.clone(),
                    folder: one.folder.clone(),
                    params: one.params.clone(),
                    ..Judged::default()
                };
                if let Some((_, why)) = futures_util::FutureExt::now_or_never(self.ending(case))
                    .or((!may_run).then(|| (Status::Skipped, "a hook before it failed".into())))
                {
                    judged.detail = Some(why);
                } else if let Err(error) = self.step(case, one, is_main.then_some(place), &mut hosts, &mut judged).await
                {
                    (judged.status, judged.detail) = (Status::Failed, Some(format!("{error:#}")));
                }
                may_run &= is_main || judged.status == Status::Passed;
                if judged.status != Status::Skipped {
                    let detail =
                        judged.detail.as_ref().map(|detail| format!(": {}", plain(detail))).unwrap_or_default();
                    output::say(format!("{} {}{detail}", plain(&one.folder), output::state(judged.status.word())));
                }
                if judged.status == Status::Failed && self.scenario.stops_on_failure {
                    self.aborted.send_replace(true);
                }
                all.push(judged);
            }
        }
        self.stages[place].send_replace(Stage::Over);
        all
    }

    /// `hosts` are those of the run before it in the same step, and become this one's.
    async fn step(
        &self,
        case: &Case,
        step: &Step,
        place: Option<usize>,
        hosts: &mut Vec<String>,
        judged: &mut Judged,
    ) -> anyhow::Result<()> {
        let (connection, folder, mut job) =
            (self.launcher.connection, self.results.here.join(&step.folder), step.job.clone());
        fs::create_dir_all(&folder)?;
        let mut files = Files {
            streams: [File::create(folder.join(STDOUT))?, File::create(folder.join(STDERR))?],
            stage: place.map(|place| &self.stages[place]),
            name: &step.folder,
            said: None,
        };
        if self.launcher.target.is_batch() && !hosts.is_empty() {
            (job.slurm.nodelist, job.lsf.hosts, job.resources.nodes) =
                (hosts.clone(), hosts.clone(), hosts.len() as u32);
        }
        let request = self.launcher.request(&job)?;
        let submitted = connection.call(async |client| client.submit(&request).await).await?.run;
        output::say(format!("{} is run {}", plain(&step.folder), submitted.id));
        let mut ended_by = None;
        let cancel = async {
            ended_by = Some(self.ending(case).await);
            let cancellation = Cancellation { runs: vec![submitted.id.clone()], ..Cancellation::default() };
            connection.call(async |client| client.cancel(&cancellation).await).await?;
            std::future::pending().await
        };
        let run = tokio::select! {
            run = follow(connection, &submitted.id, LogQuery { follow: Some(true), ..LogQuery::default() }, &mut files) => run?,
            error = cancel => return error,
        };
        *hosts = run.placement.iter().map(|placement| placement.node.clone()).collect();
        let flaw = match step.check {
            // Such programs may fail as they clear up, and their table says whether the test ran.
            Check::Nccl { least_bandwidth } if run.succeeded() || run.reason.as_deref() == Some("exit_code") => {
                let read = nccl::read(&folder.join(STDOUT))?;
                (judged.bus_bandwidth, judged.table) = (read.bandwidth, read.table.clone());
                read.flaw(least_bandwidth).map(|flaw| {
                    run.message
                        .as_ref()
                        .filter(|_| !run.succeeded())
                        .map_or(flaw.clone(), |message| format!("{flaw}, and it {message}"))
                })
            }
            _ => run.message.clone().filter(|_| !run.succeeded()),
        };
        (judged.status, judged.detail) = match (ended_by.filter(|_| run.state == "cancelled"), flaw) {
            (Some((status, why)), _) => (status, Some(why)),
            (None, Some(flaw)) => (Status::Failed, Some(flaw)),
            (None, None) => (Status::Passed, None),
        };
        if !self.results.is_shared
            && run.started_at.is_some()
            && (self.results.temporary.is_none() || judged.status == Status::Failed)
        {
            let manifest =
                Manifest::new(connection.call(async |client| client.outputs(&run.id, Folder::default()).await).await?)?;
            transfers::download(connection, &run, Folder::default(), &manifest, &folder).await?;
        }
        judged.run = Some(run);
        fs::write(folder.join(RECORD), serde_json::to_vec_pretty(&serde_json::json!({"result": judged, "job": job}))?)?;
        for name in [STDOUT, STDERR, RECORD] {
            self.results.send(self.launcher, &format!("{}/{name}", step.folder)).await;
        }
        Ok(())
    }
}

impl Status {
    pub fn word(self) -> &'static str {
        match self {
            Self::Passed => "passed",
            Self::Failed => "failed",
            Self::Stopped => "stopped",
            Self::Cancelled => "cancelled",
            Self::Skipped => "skipped",
        }
    }
}

/// Writes a run's output into its folder, and tells the tests that wait for its start.
struct Files<'a> {
    streams: [File; 2],
    stage: Option<&'a watch::Sender<Stage>>,
    name: &'a str,
    said: Option<String>,
}

impl Viewer for Files<'_> {
    async fn output(&mut self, kind: Kind, bytes: &[u8]) {
        if let Err(error) = self.streams[usize::from(kind == Kind::Stderr)].write_all(bytes) {
            output::warn(format!("the output of {} cannot be written: {error}", plain(self.name)));
        }
    }

    async fn note(&mut self, _: &str) {}

    async fn run(&mut self, run: &Run) {
        if run.started_at.is_some() {
            self.stage.inspect(|stage| _ = stage.send_replace(Stage::Running));
        } else if run.reason.is_some() && std::mem::replace(&mut self.said, run.message.clone()) != run.message {
            output::say(format!(
                "{} is queued: {}",
                plain(self.name),
                plain(run.message.as_deref().unwrap_or_default())
            ));
        }
    }
}
