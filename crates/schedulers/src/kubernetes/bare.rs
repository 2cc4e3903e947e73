//! An attempt whose pods run their image's own entrypoint. All that is known of it is what Kubernetes says.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::watch,
    task::JoinSet,
    time::{Instant, sleep},
};
use towline_core::{
    Time,
    run::{Cause, End, Part},
};
use towline_protocol::{now, task::Variables};

use super::{
    exec::PodDoor,
    logs,
    mirror::Known,
    objects::MAIN,
    reasons,
    workload::{Setback, Workload},
};
use crate::{
    Cancel,
    agents::Spools,
    cluster::{desk::end, log::LogCopy},
};

const AFTER_BREAK: Duration = Duration::from_secs(1);
/// Of reading a dead pod's log.
const TRIES: u32 = 3;
const LAST_LINES: Duration = Duration::from_mins(1);

#[derive(Default)]
struct Rank {
    pod: Option<String>,
    /// Tells the copier of its log that the container has ended.
    is_over: watch::Sender<bool>,
    end: Option<End>,
}

struct Bare {
    workload: Workload,
    ranks: Vec<Rank>,
    copiers: JoinSet<()>,
    last_output: Arc<watch::Sender<Instant>>,
    /// Why Towline has deleted the pods.
    stopped: Option<Cause>,
    has_killed: bool,
}

pub async fn follow(workload: Workload) {
    let ranks = workload.started.iter().map(|_| Rank::default()).collect();
    let last_output = Arc::new(watch::Sender::new(Instant::now()));
    let mut attempt = Bare { workload, ranks, copiers: JoinSet::new(), last_output, stopped: None, has_killed: false };
    let mut ends = loop {
        attempt.workload.look();
        if let Some(ends) = attempt.step().await.unwrap_or_else(|setback| attempt.workload.suffer(setback)) {
            break ends;
        }
        attempt.workload.changed().await;
    };
    let Bare { workload, copiers, ranks, .. } = attempt;
    drop(ranks);
    let _ = tokio::time::timeout(LAST_LINES, copiers.join_all()).await;
    for (rank, end) in (0..).zip(&mut ends) {
        end.log_bytes = Spools::length(&workload.session.agent.store.files.logs, Part { rank, ..workload.part });
    }
    workload.session.desk.finish(workload.part, ends).await;
    workload.close(Vec::new(), false).await;
}

pub async fn copy_log(
    door: PodDoor,
    mut copy: LogCopy,
    is_over: watch::Receiver<bool>,
    last_output: Arc<watch::Sender<Instant>>,
) {
    let mut tries = 0;
    while tries < TRIES {
        let (was_over, mut over) = (*is_over.borrow() || is_over.has_changed().is_err(), is_over.clone());
        let result = logs::follow(&door, &mut copy, || _ = last_output.send_replace(Instant::now())).await;
        if was_over && !result.is_err_and(|error| error.kind() == std::io::ErrorKind::Other) {
            break;
        }
        tries += u32::from(was_over);
        tokio::select! {
            () = sleep(AFTER_BREAK) => {}
            _ = over.wait_for(|is_over| *is_over), if !was_over => {}
        }
    }
    let _ = copy.close();
}

impl Bare {
    async fn step(&mut self) -> Result<Option<Vec<End>>, Setback> {
        if !self.workload.hold().await? {
            return Ok(None);
        }
        for rank in 0..self.ranks.len() {
            self.tend(rank)?;
        }
        let idle_timeout = self.workload.plan.job().limits.idle_timeout.filter(|_| self.workload.has_begun());
        let quiet_since = *self.last_output.borrow();
        let is_idle = idle_timeout.is_some_and(|most| self.workload.has_passed(quiet_since + most.into()));
        let has_failed = self.ranks.iter().filter_map(|rank| rank.end.as_ref()).any(|end| !end.is_success());
        let is_deleted = self.workload.is_deleted();
        if self.workload.stop.is_some() || has_failed || is_idle || is_deleted {
            self.stop(if is_idle { Cause::IdleTimeout } else { Cause::Stopped }).await?;
        } else if self.ranks.iter().any(|rank| rank.pod.is_none()) {
            self.workload.await_pods(None, true).await?;
        }
        let mut ends: Option<Vec<End>> = self.ranks.iter().map(|rank| rank.end.clone()).collect();
        if let Some(ends) = &mut ends {
            reasons::reconcile(ends, is_deleted && self.workload.stop.is_none());
        }
        Ok(ends)
    }

    fn tend(&mut self, rank: usize) -> std::io::Result<()> {
        let (workload, own) = (&mut self.workload, &mut self.ranks[rank]);
        let has_run = |pod: &Known| pod.object.is_running(MAIN) || pod.died_first || pod.object.termination().is_some();
        let pod = match &own.pod {
            Some(uid) => workload.known(uid).cloned(),
            None => workload.pods(rank as u32).into_iter().rev().find(has_run),
        };
        let Some(pod) = pod.filter(|_| own.end.is_none()) else {
            if workload.started[rank] && own.end.is_none() {
                own.end = Some(end(Cause::Preempted, Some("lost its pod while the server was away")));
            }
            return Ok(());
        };
        let state = pod.object.state_of(MAIN).and_then(|state| state.running.as_ref().or(state.terminated.as_ref()));
        if own.pod.is_none() && state.is_some_and(|state| state.reason != "StartError") {
            let (part, secrets): (_, Variables) =
                (Part { rank: rank as u32, ..workload.part }, workload.plan.secrets.iter().collect());
            let copy = LogCopy::open(&workload.session.agent.store.files.logs, part, &secrets)?;
            self.copiers.spawn(copy_log(
                workload.door(&pod.object),
                copy,
                own.is_over.subscribe(),
                self.last_output.clone(),
            ));
            self.last_output.send_replace(Instant::now());
            workload.report_start(
                rank as u32,
                &pod.object,
                state.and_then(|state| state.started_at).unwrap_or(Time(now())),
            );
        }
        own.pod = Some(pod.object.metadata.uid.clone());
        if pod.is_gone || pod.object.is_dead() {
            let end = reasons::of_death(&pod, workload.plan.job(), &workload.mirror);
            let stopped = self.stopped.filter(|_| !pod.died_first).map(|cause| End {
                cause: Some(cause),
                detail: None,
                ..end.clone()
            });
            own.end = Some(stopped.unwrap_or(end));
            own.is_over.send_replace(true);
        }
        Ok(())
    }

    /// Only the pods that are left are deleted, since the Job would take a dead one's log with it.
    async fn stop(&mut self, cause: Cause) -> Result<(), Setback> {
        let must_kill = self.workload.stop == Some(Cancel::Now);
        if self.stopped.is_none() || must_kill && !self.has_killed {
            for rank in self.ranks.iter().filter(|rank| rank.end.is_none()) {
                if let Some(pod) = rank.pod.as_ref().and_then(|uid| self.workload.known(uid)) {
                    self.workload.delete_pod(&pod.object, must_kill.then_some(1)).await?;
                }
            }
            (self.stopped, self.has_killed) = (self.stopped.or(Some(cause)), must_kill);
        }
        for rank in self.ranks.iter_mut().filter(|rank| rank.pod.is_none() && rank.end.is_none()) {
            rank.end = Some(end(Cause::Withdrawn, None));
        }
        Ok(())
    }
}
