//! What the controller does with a job that is handed in, or that is to run again.

use std::sync::Arc;

use towline_api::Effect;
use towline_core::{
    Reason, Run, RunId, State, Submission,
    attempt::outcome::Outcome,
    cluster_state::ClusterState,
    job::{
        Kind,
        submission::{GitState, OwnerProcess},
    },
    queue::placement::Request,
    team::User,
};
use towline_store::Lookup;

use super::Controller;
use crate::{
    error::{Error, Result, conflict},
    now,
};

/// A job that has passed every check that needs no queue.
pub struct Checked {
    pub submission: Arc<Submission>,
    pub git: Option<GitState>,
    pub after: Vec<RunId>,
    pub missing_secret: Option<String>,
}

pub struct Handing {
    pub own: Checked,
    /// A workflow's, by name, each after those that it needs.
    pub stages: Vec<(String, Checked)>,
    pub user: String,
    pub is_admin: bool,
    pub owner_process: Option<OwnerProcess>,
    /// For its endpoint, unless it has one.
    pub port: Option<u16>,
    /// The same job under the same name is not run again.
    pub is_applied: bool,
    /// The scenario that it is a stage of, and its name there.
    pub stage_of: Option<(RunId, String)>,
}

/// Why the job could never start.
pub fn objection(cluster_state: &ClusterState, submission: &Submission, user: &str) -> Option<String> {
    if submission.job.kind == Kind::Workflow || submission.job.schedule.is_some() {
        return None;
    }
    let too_large = cluster_state.never_fits(&Request::of(submission));
    let too_large = too_large.map(|why| format!("{why}; ask for less, or name another `--target`"));
    too_large.or_else(|| cluster_state.over_quota(&submission.job, user))
}

impl Controller {
    pub(super) async fn submit(&mut self, handing: Handing) -> Result<(RunId, Effect)> {
        let Handing { own, stages, user, is_admin, owner_process, port, is_applied, stage_of } = handing;
        let Checked { submission, git, after, missing_secret } = own;
        let (id, job) = (submission.id, &submission.job);
        let is_named = is_applied || job.kind.is_named();
        if is_named || self.planners.state.run(id).is_some() {
            self.commit().await;
        }
        if !self.current(&[id]).await?.is_empty() {
            let repeated = self.store.job(id).await?.is_some_and(|known| known == *job);
            let taken = Error::Conflict(format!("the id {id} is taken; send another, or none"));
            return repeated.then_some((id, Effect::Made)).ok_or(taken);
        }
        let namesake = if is_named { self.namesake(&submission, &user).await? } else { None };
        let known = self.team.roster().users.get(&user).cloned();
        let submitter = known.unwrap_or_else(|| User { name: user.clone(), ..User::default() });
        let is_own = |run: &Run| submitter.has_submitted(run.summary.user.as_deref(), run.submitted_at);
        let is_others = |run: &&Run| run.outcome.is_none() && run.summary.kind.keeps_files() && !is_own(run);
        if let Some(run) = namesake.as_ref().map(|(run, _)| run).filter(is_others) {
            let owner = run.summary.user.as_deref().unwrap_or("someone else");
            return Err(conflict(
                run,
                format!("belongs to {owner}; start your own with `--name {user}-{}`", run.summary.kind),
            ));
        }
        if let Some((run, _)) = namesake.as_ref().filter(|(run, before)| is_unchanged(run, before, &submission)) {
            return Ok((run.id, Effect::Unchanged));
        }
        let lacks = missing_secret.as_ref().filter(|_| job.kind.is_named()).map(|why| format!("it {why}"));
        let objection = objection(&self.planners, &submission, &user).or(lacks);
        if let Some(why) = objection.or_else(|| self.planners.state.overflow(job, &user)) {
            return Err(Error::Invalid(why));
        }
        let endpoint = port.map(|port| (job.service.protocol(), port));
        match namesake {
            Some((run, _)) if run.outcome.is_none() && run.timetable.is_some() && job.schedule.is_some() => {
                if run.summary.user.as_ref() != Some(&user) {
                    return Err(conflict(&run, "is another user's; cancel it, or apply yours under another `--name`"));
                }
                let changed = Submission { id: run.id, ..Submission::clone(&submission) };
                self.planners.state.reschedule(Arc::new(changed), now());
                return Ok((run.id, Effect::Changed));
            }
            Some((run, before)) if run.outcome.is_none() => {
                refuse_change(&run, &before, &submission)?;
                self.refuse_others_change(&run, &submission, &user, is_admin)?;
                let changed = Submission { id: run.id, ..Submission::clone(&submission) };
                self.planners.rollouts.apply(&mut self.planners.state, changed, false, now());
                return Ok((run.id, Effect::Changed));
            }
            Some((run, before)) if job.kind.keeps_files() && run.summary.kind == job.kind && is_own(&run) => {
                // Whoever has read its file may be about to approve it.
                if before.job != *job && run.approval.as_ref().is_some_and(|approval| approval.decision.is_none()) {
                    return Err(conflict(&run, "has asked for approval with other settings; use another `--name`"));
                }
                let id = run.id;
                let again = Submission { id, ..Submission::clone(&submission) };
                self.planners.rollouts.resume(&mut self.planners.state, again, Run { endpoint, ..run }, now());
                return Ok((id, Effect::Resumed));
            }
            _ => self.refuse_namesake(&submission)?,
        }
        let make = |submission: &Submission, sequence, git| {
            let mut runs = submission.runs(sequence, git, now(), submission.id.relatives(|| fastrand::u64(..)));
            for run in &mut runs {
                run.summary.user = Some(user.clone());
                run.summary.owner_process = owner_process.clone().map(Box::new);
            }
            runs
        };
        let mut runs = make(&submission, self.planners.state.next_sequence(), git);
        runs[0].endpoint = endpoint;
        let after = self.current(&after).await?;
        if let Some((scenario, name)) = stage_of {
            self.planners.state.add_stage(scenario, name, submission, runs, &after, now());
        } else if stages.is_empty() {
            self.planners.state.submit(submission, runs, &after, now());
        } else {
            self.submit_workflow(submission, runs.remove(0), stages, make).await?;
        }
        if let Some(why) = missing_secret {
            self.planners.state.refuse(id, &Outcome::failed(now(), Reason::MissingSecret, why));
        }
        Ok((id, Effect::Made))
    }

    /// A service that lives is changed only by its owner or an admin, and not if that would go round an approval.
    fn refuse_others_change(&self, run: &Run, submission: &Submission, user: &str, is_admin: bool) -> Result<()> {
        if let Some(owner) = run.summary.user.as_ref().filter(|owner| **owner != user && !is_admin) {
            return Err(conflict(run, format!("belongs to {owner}; cancel it, or apply yours under another `--name`")));
        }
        if run.approval.is_some() || self.planners.state.approval_for(submission).is_some() {
            let cure = "apply the file under another `--name`, or cancel it first";
            return Err(conflict(run, format!("needs approval, so it cannot change while it lives; {cure}")));
        }
        Ok(())
    }

    /// The unfinished run of that name, or else the user's newest. Only a run with an endpoint has its name to itself.
    async fn namesake(&mut self, Submission { job, .. }: &Submission, user: &str) -> Result<Option<(Run, Submission)>> {
        let name = job.name();
        let is_it = |run: &&Run| {
            let is_meant = run.summary.user.as_deref().is_none_or(|owner| owner == user)
                || run.endpoint.is_some()
                || job.kind.is_named();
            run.name == name && run.project == job.project() && run.parent.is_none() && is_meant
        };
        let unfinished = self.planners.state.unfinished().filter(is_it);
        let run = match unfinished.max_by_key(|run| (run.serving.is_some(), run.sequence)) {
            Some(run) => run.clone(),
            None => match self.store.find(&name, job.project(), user, |project| project == job.project()).await? {
                Lookup::Found(run) if is_it(&&*run) => *run,
                _ => return Ok(None),
            },
        };
        Ok(self.store.submission(run.id).await?.map(|submission| (run, submission)))
    }

    pub(super) fn refuse_namesake(&self, Submission { id, job, .. }: &Submission) -> Result<()> {
        let (name, wants_it_alone) = (job.name(), job.unique || job.kind.is_named() || job.schedule.is_some());
        let is_namesake = |run: &&Run| run.name == name && run.project == job.project() && run.submission() != *id;
        // A name means its newest run, and must go on meaning a service for as long as that lives.
        let other = if wants_it_alone {
            self.planners.state.unfinished().find(is_namesake)
        } else {
            self.planners.state.with_endpoints().chain(self.planners.state.named()).find(is_namesake)
        };
        let Some(other) = other else { return Ok(()) };
        Err(conflict(other, format!("is still {}; cancel it, or run this one under another `--name`", other.state())))
    }

    pub(super) async fn retry(&mut self, id: RunId) -> Result<()> {
        let gone = || Error::removed(id);
        let run = self.store.run(id).await?.ok_or_else(gone)?;
        let needs_approval = |own: &Arc<Submission>| self.planners.state.approval_for(own).is_some();
        if self.planners.state.submission(run.submission()).is_some_and(needs_approval)
            && (run.is_group() || run.sweep().is_some())
        {
            return Err(conflict(&run, "needs approval, which it can ask for again only when all of it has ended"));
        } else if let Some(service) = run.parent.filter(|_| run.replica.is_some()) {
            let cure = format!("`towline retry {service}` restarts them all");
            return Err(conflict(&run, format!("is a replica, which its service replaces; {cure}")));
        } else if let Some(submission) =
            self.planners.state.submission(id).filter(|_| run.serving.is_some() && run.state() != State::Stopping)
        {
            let submission = Submission::clone(submission);
            self.planners.rollouts.apply(&mut self.planners.state, submission, true, now());
            return Ok(());
        }
        let top = self.store.run(run.submission()).await?.ok_or_else(gone)?;
        if let Some(workflow) = top.workflow().or(top.is_workflow().then_some(top.id)) {
            return self.resume_workflow(workflow).await;
        }
        let mut again = if run.members.is_some() { self.store.members(id).await? } else { vec![run.clone()] };
        again.retain(|member| can_be_retried(member) && (member.id == id || !member.was_stopped_early()));
        if top.state() == State::Stopping {
            return Err(conflict(&top, stopping(top.id)));
        } else if again.is_empty() && run.state() == State::Succeeded {
            return Err(conflict(&run, "succeeded, so there is nothing to retry; submit it again with `towline run`"));
        } else if again.is_empty() {
            let why = format!("is {}; only what failed or was cancelled can be retried", run.state());
            return Err(conflict(&run, why));
        }
        let submission = self.with_tenant(self.store.submission(top.id).await?.ok_or_else(gone)?, &top);
        let after = self.current(&top.waits_for).await?;
        if let Some(removed) = top.waits_for.iter().find(|id| after.iter().all(|run| run.id != **id)) {
            let why = format!("waited for {removed}, which was removed; submit it again with `towline run`");
            return Err(conflict(&top, why));
        }
        self.refuse_namesake(&submission)?;
        let has_its_port = |other: &&Run| top.endpoint.zip(other.endpoint).is_some_and(|(own, its)| own.1 == its.1);
        if let Some(other) = self.planners.state.unfinished().find(has_its_port) {
            return Err(conflict(other, "has its port now; apply its file again"));
        }
        self.refuse_renting_again(&submission, &top).await?;
        self.planners.state.retry(&Arc::new(submission), top, again, &after, now());
        Ok(())
    }

    pub(super) async fn refuse_renting_again(&mut self, submission: &Submission, top: &Run) -> Result<()> {
        let Some(rental) = &submission.rental else { return Ok(()) };
        let stored = self.store.credentials().await?;
        if is_spent(submission, top) {
            return Err(conflict(top, "has used up its max_cost; submit it again with `towline run`"));
        } else if rental.credentials.values().any(|name| stored.iter().all(|known| known.name != *name)) {
            let cure = "export that key again, or submit it anew with `towline run`";
            return Err(conflict(top, format!("rents with a key that the server no longer has; {cure}")));
        }
        Ok(())
    }

    /// The runs as they are now, without those that do not exist.
    pub(super) async fn current(&mut self, ids: &[RunId]) -> Result<Vec<Run>> {
        let mut runs = Vec::new();
        for &id in ids {
            match self.planners.state.run(id) {
                Some(run) => runs.push(run.clone()),
                None => runs.extend(self.store.run(id).await?),
            }
        }
        Ok(runs)
    }
}

pub(super) fn can_be_retried(run: &Run) -> bool {
    matches!(run.state(), State::Failed | State::Cancelled)
}

pub(super) fn is_spent(submission: &Submission, run: &Run) -> bool {
    // What was kept for its grace may be left.
    let was_stopped = run.outcome.as_ref().is_some_and(|outcome| outcome.reason == Some(towline_core::Reason::MaxCost));
    was_stopped || submission.job.limits.max_cost.is_some_and(|most| run.cost(now()).0 >= most.0 - 1e-9)
}

/// A notebook has its own copy of the code, and a service that has ended is started again.
fn is_unchanged(run: &Run, before: &Submission, after: &Submission) -> bool {
    let is_there = run.state() != State::Stopping
        && (run.outcome.is_none() || run.state() != State::Cancelled && !after.job.kind.is_named());
    let code_counts = after.job.kind.is_service() || run.outcome.is_some();
    let code_of = |own: &Submission| own.code.scheduled.as_ref().map(|scheduled| scheduled.request.clone());
    is_there
        && before.job == after.job
        && code_of(before) == code_of(after)
        && (!code_counts || before.has_code_of(after))
}

pub(super) fn stopping(id: RunId) -> String {
    format!("is stopping; wait for that with `towline wait {id}`, or see why with `towline why {id}`")
}

fn refuse_change(run: &Run, before: &Submission, after: &Submission) -> Result<()> {
    let (label, id, kind) = (run.label(), run.id, before.job.kind);
    Err(Error::Conflict(if run.state() == State::Stopping {
        format!("{label} {}", stopping(id))
    } else if !kind.is_service() || kind != after.job.kind {
        let cure = format!("end it with `towline cancel {id}`, or use another `--name`");
        format!("{label} is {} with other settings, as `kind: {kind}`; {cure}", run.state())
    } else if before.job.service.protocol() != after.job.service.protocol() {
        format!("the protocol of {label} cannot change; end it with `towline cancel {id}` first")
    } else {
        return Ok(());
    }))
}
