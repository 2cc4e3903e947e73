//! One attempt at a run, made of one rank for each node.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use super::{Outcome, Reason, State};
use crate::{BadValue, Job, RunId, Time, job::is_default, node::Claim};

/// Names one rank of one attempt. Back ends key their work by it, so that none is started twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Part {
    pub run: RunId,
    pub attempt: u32,
    pub rank: u32,
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.run, self.attempt, self.rank)
    }
}

impl FromStr for Part {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let mut fields = text.splitn(3, '.');
        let mut read = || {
            Some(Self {
                run: fields.next()?.parse().ok()?,
                attempt: fields.next()?.parse().ok()?,
                rank: fields.next()?.parse().ok()?,
            })
        };
        read().ok_or_else(|| BadValue(format!("`{text}` does not name a part of a run")))
    }
}

/// Why the server wants an attempt stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stop {
    RankFailed,
    Cancel,
    /// Cancel without the grace period.
    Kill,
}

impl Stop {
    pub fn is_cancel(self) -> bool {
        self >= Self::Cancel
    }
}

/// What ended a rank, where it did not simply exit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// Its runner was told to stop, by the server or by a signal from outside.
    Stopped,
    MaxDuration,
    IdleTimeout,
    OutOfMemory,
    NoDisk,
    SetupFailed,
    StartFailed,
    ImagePull,
    MissingSecret,
    Lost,
    /// It was taken back before anything of it ran.
    Withdrawn,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct End {
    pub at: Time,
    /// 128 + N after signal N.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub code: Option<i32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub signal: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cause: Option<Cause>,
    /// The node's own account of the cause.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub step: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub log_bytes: u64,
    /// What went wrong with its outputs or its checkpoint.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub warning: Option<String>,
    /// Its outputs could not be fetched from its node.
    #[serde(default, skip_serializing_if = "is_default")]
    pub outputs_left: bool,
    /// The URL that its outputs went to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub artifacts: Option<String>,
}

impl End {
    pub fn because(cause: Cause, at: Time, detail: Option<&str>) -> Self {
        Self { at, cause: Some(cause), detail: detail.map(Into::into), ..Self::default() }
    }

    pub fn is_success(&self) -> bool {
        self.cause.is_none() && self.code == Some(0)
    }

    fn explain(&self, job: &Job) -> (Reason, String) {
        let status = match (&self.signal, self.code) {
            (Some(signal), _) => format!("was killed by {signal}"),
            (None, Some(code)) => format!("exited with code {code}"),
            (None, None) => "ended without an exit code".into(),
        };
        let detail = |fallback: &str| self.detail.clone().unwrap_or_else(|| fallback.into());
        let limit = |limit: Option<crate::Period>| limit.unwrap_or_default();
        match self.cause {
            None if self.signal.is_some() => (Reason::Signal, status),
            None => (Reason::ExitCode, status),
            Some(Cause::SetupFailed) => (Reason::SetupFailed, status),
            Some(Cause::Stopped) => (Reason::Signal, "was stopped by a signal from outside Towline".into()),
            Some(Cause::MaxDuration) => {
                (Reason::MaxDuration, format!("reached its max_duration of {}", limit(job.limits.max_duration)))
            }
            Some(Cause::IdleTimeout) => {
                (Reason::IdleTimeout, format!("wrote nothing for {}, its idle_timeout", limit(job.limits.idle_timeout)))
            }
            Some(Cause::OutOfMemory) => (Reason::OutOfMemory, detail("ran out of memory")),
            Some(Cause::NoDisk) => (Reason::NoCapacity, detail("has too little disk space")),
            Some(Cause::StartFailed | Cause::Withdrawn) => (Reason::StartFailed, detail("could not start")),
            Some(Cause::ImagePull) => (Reason::ImagePull, detail("could not pull its image")),
            Some(Cause::MissingSecret) => (Reason::MissingSecret, detail("needs a secret that is not set")),
            Some(Cause::Lost) => (Reason::NodeLost, detail("was lost with its node")),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rank {
    pub claim: Claim,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub started_at: Option<Time>,
    /// `setup` or `step NAME`, while one runs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub step: Option<String>,
    /// The step is a checkout or a pull, and nothing of the job has run yet.
    #[serde(default, skip_serializing_if = "is_default")]
    pub preparing: bool,
    /// Its runner has begun to stop it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub stopping: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub end: Option<End>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    pub number: u32,
    pub target: String,
    /// Attempts in one lane share its claims and run one after another.
    pub lane: u64,
    /// Handed to its node early, to start when the lane is free. Until then it can be taken back.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ahead: bool,
    /// `MASTER_PORT`, chosen by rank 0's node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    pub ranks: Vec<Rank>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stop: Option<Stop>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub outcome: Option<Outcome>,
}

impl Attempt {
    pub fn new(number: u32, target: String, lane: u64, ahead: bool, claims: Vec<Claim>) -> Self {
        let ranks = claims.into_iter().map(|claim| Rank {
            claim,
            started_at: None,
            step: None,
            preparing: false,
            stopping: false,
            end: None,
        });
        Self { number, target, lane, ahead, port: None, ranks: ranks.collect(), stop: None, outcome: None }
    }

    pub fn parts(&self, run: RunId) -> impl Iterator<Item = (Part, &Rank)> {
        (0..).zip(&self.ranks).map(move |(rank, state)| (Part { run, attempt: self.number, rank }, state))
    }

    pub fn started_at(&self) -> Option<Time> {
        self.ranks.iter().filter_map(|rank| rank.started_at).min()
    }

    pub fn is_waiting_ahead(&self) -> bool {
        self.ahead && self.started_at().is_none()
    }

    pub(super) fn state(&self) -> State {
        if self.stop.is_some() || self.ranks.iter().any(|rank| rank.stopping) {
            State::Stopping
        } else if self.is_waiting_ahead() {
            State::Queued
        } else if self.ranks.iter().all(|rank| rank.started_at.is_some() && !rank.preparing) {
            State::Running
        } else {
            State::Starting
        }
    }

    pub(super) fn has_ended(&self) -> bool {
        self.ranks.iter().all(|rank| rank.end.is_some())
    }

    pub(super) fn never_began(&self) -> bool {
        self.ranks.iter().all(|rank| rank.end.as_ref().is_some_and(|end| end.cause == Some(Cause::Withdrawn)))
    }

    /// The rank that failed first. Ranks that the server stopped count only if no other failed.
    pub fn culprit(&self) -> Option<(u32, &End)> {
        (0..)
            .zip(&self.ranks)
            .filter_map(|(number, rank)| Some((number, rank.end.as_ref().filter(|end| !end.is_success())?)))
            .min_by_key(|(_, end)| (end.cause == Some(Cause::Withdrawn), self.was_stopped(end), end.at))
    }

    fn was_stopped(&self, end: &End) -> bool {
        self.stop.is_some() && matches!(end.cause, Some(Cause::Stopped | Cause::Withdrawn))
    }

    pub(super) fn conclude(&self, job: &Job) -> Outcome {
        let at = self.ranks.iter().filter_map(|rank| Some(rank.end.as_ref()?.at)).max().unwrap_or_default();
        let Some((rank, end)) = self.culprit() else {
            let message = "exited with code 0".into();
            return Outcome { at, state: State::Succeeded, reason: None, message, exit_code: Some(0), signal: None };
        };
        let outcome = if self.was_stopped(end) && self.stop.is_some_and(Stop::is_cancel) {
            Outcome::cancelled(at, "on request")
        } else {
            let (reason, what) = end.explain(job);
            let node = (self.ranks.len() > 1).then(|| format!("node {rank}"));
            let step = end.step.clone().filter(|_| matches!(end.cause, None | Some(Cause::SetupFailed)));
            let subject: Vec<String> = node.into_iter().chain(step).collect();
            Outcome::failed(at, reason, format!("{} {what}", subject.join(", ")).trim_start().into())
        };
        Outcome { exit_code: end.code, signal: end.signal.clone(), ..outcome }
    }
}
