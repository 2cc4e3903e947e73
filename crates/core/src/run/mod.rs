//! A run and its life. The serialised form is what the store keeps: add fields with defaults, and rename none.

pub mod approval;
pub mod diagnosis;
pub mod gpu_time;
pub mod halving;
mod making;
pub mod members;
pub mod serving;
pub mod timetable;

use serde::{Deserialize, Serialize};

use self::{
    members::Members,
    serving::{Replica, Serving},
};
use crate::{
    Bytes, Gpus, Reason, RunId, State, Time,
    attempt::{
        end::Leftovers,
        outcome::Outcome,
        record::{Attempt, Health, Task, TaskId},
        wait::Wait,
    },
    job::{Kind, Priority, submission::GitState, sweep::Params, workflow::Stage},
    value::{
        macros::keywords,
        money::{Meter, Usd},
        schema::is_default,
    },
};

/// The oldest events after the first are dropped past this many.
pub(crate) const MAX_EVENTS: usize = 1000;

keywords! {
    EventKind, "kind of event" {
        Submitted = "submitted",
        Ready = "ready",
        Queued = "queued",
        Started = "started",
        Step = "step",
        Held = "held",
        Stalled = "stalled",
        Idle = "idle",
        Approval = "approval",
        Cluster = "cluster",
        Rental = "rental",
        Service = "service",
        Stopping = "stopping",
        Retrying = "retrying",
        Finished = "finished",
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    pub at: Time,
    pub kind: EventKind,
    pub attempt: u32,
    pub message: String,
    /// The user whose request it follows from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub by: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hold {
    pub by: String,
    /// An admin has held another's run, so only an admin may release it.
    pub is_imposed: bool,
}

/// What listings show of the job, kept with the run so that they need not load the job.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[expect(clippy::struct_excessive_bools, reason = "each is a fact of its own")]
pub struct Summary {
    /// The first choice. An attempt says where it really went.
    pub target: String,
    pub priority: Priority,
    pub nodes: u32,
    pub gpus: Gpus,
    pub gpu_memory: Option<Bytes>,
    pub git: Option<GitState>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub kind: Kind,
    /// Who submitted it.
    pub user: Option<String>,
    pub snapshot: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_steps: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_shell: bool,
    /// It has `inputs` or `resume_from`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reads_data: bool,
    /// Present if it is tracked.
    pub wandb: Option<Box<crate::job::wandb::Wandb>>,
    /// Of a sweep, and of each of its members.
    pub objective: Option<Box<crate::job::objective::Objective>>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub stops_early: bool,
    #[serde(rename = "tie")]
    pub owner_process: Option<Box<crate::job::submission::OwnerProcess>>,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub id: RunId,
    /// Grows with each run that is submitted.
    pub sequence: u64,
    /// Grows with each change to this run.
    pub revision: u64,
    pub name: String,
    pub project: String,
    pub description: Option<String>,
    pub summary: Summary,
    pub submitted_at: Time,
    pub parent: Option<RunId>,
    #[serde(default, skip_serializing_if = "Params::is_empty")]
    pub params: Params,
    /// Present on a sweep and a workflow, which have no attempts of their own.
    pub members: Option<Box<Members>>,
    /// The runs in `after` that have not succeeded yet.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub waits_for: Vec<RunId>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub retries_used: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub requeues_used: u32,
    /// Its next attempt waits until then, since the last failed at once.
    pub paused_until: Option<Time>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub attempts: Vec<Attempt>,
    pub outcome: Option<Outcome>,
    /// What a run or a sweep waits for on its way to a rented machine.
    pub renting: Option<Box<Wait>>,
    /// A sweep's counts for its members.
    pub meter: Option<Box<Meter>>,
    /// The owner of the quota that a run or a sweep waits for.
    pub short_of_quota: Option<String>,
    /// Present while it is kept in the queue on request. A sweep's holds for its members.
    pub hold: Option<Box<Hold>>,
    /// The priority that an admin has given another's run, and who. Only an admin may go above it.
    pub priority_limit: Option<Box<(Priority, String)>>,
    /// The step and value of its objective's metric, once retention has taken the metrics. None for NaN or infinity.
    pub kept_score: Option<Box<(i64, Option<f64>)>>,
    /// Present if a target requires it. A sweep's and a service's holds for their members.
    pub approval: Option<Box<crate::run::approval::Approval>>,
    /// Present on a service, which has no attempts of its own.
    pub serving: Option<Box<Serving>>,
    /// Present on a schedule.
    pub timetable: Option<Box<timetable::Timetable>>,
    /// A replica has a submission of its own, and its service as its parent.
    pub replica: Option<Box<Replica>>,
    /// A stage has a submission of its own, and its workflow as its parent.
    pub stage: Option<Box<crate::job::workflow::Stage>>,
    /// The server's port for a service or a notebook.
    pub endpoint: Option<(crate::job::service::Protocol, u16)>,
    pub events: Vec<Event>,
}

impl Run {
    /// When its newest checkpoint was saved.
    pub fn checkpoint_at(&self) -> Option<Time> {
        self.attempts.iter().rev().find_map(|attempt| attempt.saved.as_ref()?.at)
    }

    pub fn new(id: RunId, sequence: u64, name: String, project: String, summary: Summary, now: Time) -> Self {
        Self {
            id,
            sequence,
            revision: 0,
            name,
            project,
            description: None,
            summary,
            submitted_at: now,
            parent: None,
            params: Params::new(),
            members: None,
            waits_for: Vec::new(),
            retries_used: 0,
            requeues_used: 0,
            paused_until: None,
            attempts: Vec::new(),
            outcome: None,
            renting: None,
            meter: None,
            short_of_quota: None,
            hold: None,
            priority_limit: None,
            kept_score: None,
            approval: None,
            serving: None,
            timetable: None,
            replica: None,
            stage: None,
            endpoint: None,
            events: Vec::new(),
        }
    }

    pub fn submission(&self) -> RunId {
        self.sweep().unwrap_or(self.id)
    }

    pub fn sweep(&self) -> Option<RunId> {
        self.parent.filter(|_| self.replica.is_none() && self.stage.is_none())
    }

    pub fn awaits_approval(&self) -> bool {
        self.outcome.is_none() && self.approval.as_ref().is_some_and(|approval| approval.decision.is_none())
    }

    /// It is not to be given capacity yet.
    pub fn is_held(&self) -> bool {
        !self.waits_for.is_empty() || self.awaits_approval() || self.hold.is_some()
    }

    /// Other runs do its work.
    pub fn is_group(&self) -> bool {
        self.members.is_some() || self.serving.is_some() || self.timetable.is_some()
    }

    /// `train (k7m2x9q4ab)`
    pub fn label(&self) -> String {
        format!("{} ({})", self.name, self.id)
    }

    /// `train-2 (k7m2x9q4ab) with LR=1e-4`
    pub fn label_with_params(&self) -> String {
        let shown = |value: &str| value.chars().take(40).collect::<String>().escape_debug().to_string();
        let params: Vec<String> = self.params.iter().map(|(name, value)| format!("{name}={}", shown(value))).collect();
        if params.is_empty() { self.label() } else { format!("{} with {}", self.label(), params.join(" ")) }
    }

    pub fn state(&self) -> State {
        match (&self.outcome, &self.members, self.live_attempt()) {
            (Some(outcome), ..) => outcome.state,
            (_, Some(members), _) => members.state(),
            _ if let Some(serving) = &self.serving => serving.state,
            (.., Some(attempt)) => attempt.state(),
            _ if self.renting.as_ref().is_some_and(|wait| wait.reason().is_none()) => State::Provisioning,
            _ => State::Queued,
        }
    }

    /// Why it failed or what it waits for, and that in words.
    pub fn standing(&self) -> (Option<Reason>, Option<String>) {
        let (state, attempt) = (self.state(), self.live_attempt());
        let handle = attempt.and_then(|attempt| attempt.handle.as_ref());
        let renting = self.renting.as_deref().filter(|_| matches!(state, State::Queued | State::Provisioning));
        match (&self.outcome, self.waits_for.first()) {
            (Some(outcome), _) if state == State::Cancelled => (outcome.reason, Some(outcome.summary())),
            (Some(outcome), _) => (outcome.reason, Some(outcome.message.clone())),
            _ if self.awaits_approval() => (Some(Reason::Approval), Some("waits for approval".into())),
            _ if let Some(hold) = self.hold.as_ref().filter(|_| state == State::Queued || self.is_group()) => {
                (Some(Reason::Held), Some(format!("held by {}", hold.by)))
            }
            _ if let Some(until) = attempt.filter(|own| own.stop.is_none()).and_then(|own| own.idle_until) => (
                Some(Reason::GpuIdle),
                Some(format!("its GPUs do nothing, so it is stopped at {:.0}", until.timestamp())),
            ),
            (None, Some(first)) => {
                let need = self.stage.iter().flat_map(|stage| &stage.needs).find(|need| need.run == *first);
                let name = need.map_or(first.as_str(), |need| &need.stage);
                (Some(Reason::Dependency), Some(format!("waits for {name}")))
            }
            _ if let Some(timetable) = &self.timetable => (Some(Reason::Schedule), Some(timetable.describe())),
            _ if self.paused_until.is_some() => {
                (Some(Reason::RetryPause), Some("pauses before its retry, since it failed at once".into()))
            }
            _ if let Some(holdup) = attempt.and_then(|attempt| attempt.tasks.iter().find_map(Task::holdup)) => {
                (Some(Reason::DiskFull), Some(holdup))
            }
            _ if let Some(member) = self.members.as_ref().and_then(|members| members.held.first()) => {
                (Some(Reason::DiskFull), Some(format!("the output of {member} is held back: a disk is nearly full")))
            }
            _ if self.stalled_since().is_some() => {
                (Some(Reason::Stalled), Some("stalled: it writes nothing, and its stacks do not move".into()))
            }
            _ if let Some(member) = self.members.as_ref().and_then(|members| members.stalled.first()) => {
                (Some(Reason::Stalled), Some(format!("{member} has stalled")))
            }
            _ if self.is_workflow() => (None, None),
            _ if let Some(serving) = &self.serving => {
                (serving.waits.as_ref().map(|(reason, _)| *reason), Some(serving.describe()))
            }
            _ if let Some(wait) = handle.and_then(|handle| handle.wait.as_ref()).or(renting) => {
                (wait.reason(), Some(wait.meaning.clone()))
            }
            _ if handle.is_some() && state == State::Queued => (None, Some("handed to the cluster".into())),
            _ if let (State::Queued, Some(owner)) = (state, &self.short_of_quota) => {
                (Some(Reason::Quota), Some(format!("waits for the quota of {owner}")))
            }
            _ if state == State::Queued => (Some(Reason::NoCapacity), Some("waits for capacity".into())),
            _ if state == State::Running && self.summary.kind.has_endpoint() => {
                let trouble = self.health().and_then(|health| health.trouble.as_ref());
                let words = match trouble {
                    _ if self.is_retired() => "draining".into(),
                    _ if self.is_ready() => "ready".into(),
                    Some(trouble) => format!("not ready: {trouble}"),
                    None => "not ready yet".into(),
                };
                (None, Some(words))
            }
            _ => (None, attempt.and_then(|attempt| attempt.tasks[0].step.clone())),
        }
    }

    /// A sweep's member is counted with its part of its machines, while it has that.
    pub fn cost(&self, now: Time) -> Usd {
        let cost = |attempt: &Attempt| {
            let end = attempt.outcome.as_ref().map_or(now, |outcome| outcome.at);
            Some(attempt.rent.as_ref()?.price.over(end.since(attempt.started_at()?)).0)
        };
        let by_attempts = || Usd(self.attempts.iter().filter_map(cost).sum::<f64>() + 0.0);
        self.meter.as_ref().map_or_else(by_attempts, |meter| meter.at(now))
    }

    /// Whether its last attempt has ended for falling behind in its sweep.
    pub fn was_stopped_early(&self) -> bool {
        let last = self.attempts.last().and_then(|attempt| attempt.outcome.as_ref());
        last.is_some_and(|outcome| outcome.reason == Some(Reason::EarlyStop))
    }

    /// When its output stopped, if it has stalled.
    pub fn stalled_since(&self) -> Option<Time> {
        let first = &self.live_attempt().filter(|attempt| attempt.stop.is_none())?.tasks[0];
        first.stalled_since.filter(|_| first.end.is_none() && !first.stopping)
    }

    pub fn live_attempt(&self) -> Option<&Attempt> {
        self.attempts.last().filter(|attempt| attempt.outcome.is_none())
    }

    pub fn ended_attempts(&self) -> &[Attempt] {
        &self.attempts[..self.attempts.len() - usize::from(self.live_attempt().is_some())]
    }

    pub(crate) fn live_attempt_mut(&mut self) -> Option<&mut Attempt> {
        self.attempts.last_mut().filter(|attempt| attempt.outcome.is_none())
    }

    /// The attempt that is going, that comes next, or that was the last.
    pub fn attempt_number(&self) -> u32 {
        let waits_for_next = self.outcome.is_none() && self.live_attempt().is_none();
        (self.attempts.len() as u32 + u32::from(waits_for_next)).max(1)
    }

    pub fn started_at(&self) -> Option<Time> {
        match (&self.members, &self.serving) {
            (Some(members), _) => members.started_at,
            (_, Some(serving)) => serving.started_at,
            _ => self.attempts.iter().find_map(Attempt::started_at),
        }
    }

    pub fn target(&self) -> &str {
        self.attempts.last().map_or(&self.summary.target, |attempt| &attempt.target)
    }

    pub fn keyed_tasks(&self) -> impl Iterator<Item = (TaskId, &Task)> {
        self.attempts.iter().flat_map(|attempt| attempt.keyed_tasks(self.id))
    }

    pub(crate) fn note(&mut self, at: Time, kind: EventKind, message: String) {
        if self.events.len() >= MAX_EVENTS {
            self.events.remove(1);
        }
        let attempt = self.attempt_number();
        self.events.push(Event { at, kind, attempt, message, by: None });
    }

    pub(crate) fn finish(&mut self, outcome: Outcome) {
        let (at, message) = (outcome.at, outcome.summary());
        (self.outcome, self.paused_until) = (Some(outcome), None);
        self.note(at, EventKind::Finished, message);
    }

    pub fn leftovers(&self) -> impl Iterator<Item = (TaskId, &Task, &Leftovers)> {
        self.keyed_tasks().filter_map(|(task, rank)| Some((task, rank, rank.end.as_ref()?.leftovers.as_deref()?)))
    }

    /// Of a sweep or a workflow, those of its members that have ended.
    pub fn leftovers_in_all(&self) -> Option<Leftovers> {
        let own = self.leftovers().map(|(.., own)| own.clone());
        own.chain(self.members.iter().filter_map(|members| members.leftovers.clone())).reduce(Leftovers::and)
    }

    /// Makes a finished run unfinished, with all its retries back.
    pub(crate) fn reopen(&mut self, now: Time) {
        self.outcome = None;
        self.hold.take_if(|hold| !hold.is_imposed);
        (self.retries_used, self.requeues_used) = (0, 0);
        (self.short_of_quota, self.summary.owner_process) = (None, None);
        if let Some(members) = &mut self.members {
            members.cancelled = false;
            members.first_failure = None;
        }
        if let Some(serving) = &mut self.serving {
            (serving.ending, serving.failures, serving.state) = (None, 0, State::Queued);
        }
        self.timetable.iter_mut().for_each(|timetable| timetable.move_on(now));
        self.note(now, EventKind::Retrying, "queued again on request".into());
    }

    pub fn health(&self) -> Option<&Health> {
        self.live_attempt()?.health.as_deref()
    }

    pub fn is_ready(&self) -> bool {
        self.state() == State::Running
            && self.health().is_some_and(|health| health.ready_at.is_some() && health.lost_at.is_none())
    }

    pub fn is_retired(&self) -> bool {
        self.replica.as_ref().is_some_and(|replica| replica.retired_at.is_some())
    }

    /// Makes these its stages. Each is given by its own run.
    pub fn adopt<'a>(&mut self, stages: impl Iterator<Item = (Stage, &'a mut Self)>) {
        let (mut ids, mut targets) = (Vec::new(), indexmap::IndexSet::new());
        for (stage, run) in stages {
            (run.parent, run.stage) = (Some(self.id), Some(Box::new(stage)));
            ids.push(run.id);
            targets.insert(run.summary.target.clone());
        }
        self.summary.target = Vec::from_iter(targets).join(",");
        let counted = Members::new(ids.len() as u64);
        self.members = Some(Box::new(Members { stages: ids, ..counted }));
    }

    /// A workflow's, each after those that it needs. None for any other run.
    pub fn stages(&self) -> &[RunId] {
        self.members.as_ref().map_or(&[], |members| &members.stages)
    }

    pub fn is_workflow(&self) -> bool {
        self.summary.kind == Kind::Workflow && self.timetable.is_none()
    }

    pub fn is_scenario(&self) -> bool {
        self.members.as_ref().is_some_and(|members| members.is_scenario)
    }

    pub fn workflow(&self) -> Option<RunId> {
        self.parent.filter(|_| self.stage.is_some())
    }
}
