//! Holding, releasing and reordering runs that wait.

use std::sync::Arc;

use super::ClusterState;
use crate::{
    BadValue, Run, RunId, State, Submission, Time,
    attempt::record::Stop,
    job::Priority,
    queue::order::Order,
    run::{EventKind, Hold},
};

impl ClusterState {
    /// The submissions that a request about this run is for: its own, or a workflow's stages.
    fn submissions_of(&self, id: RunId) -> Result<Vec<RunId>, BadValue> {
        let run = self.run(id).filter(|run| run.outcome.is_none());
        let run = run.ok_or_else(|| BadValue(format!("{id} has ended; `towline retry {id}` queues it again")))?;
        if let Some(sweep) = run.sweep() {
            return Err(BadValue(format!("{} is a member of a sweep; name the whole, {sweep}", run.label())));
        } else if run.serving.is_some() || run.replica.is_some() {
            return Err(BadValue(format!(
                "{} is a service or a replica; use `towline scale`, or apply a changed file",
                run.label()
            )));
        }
        let stages = run.stages().iter().copied().filter(|stage| self.live_entry(*stage).is_some());
        Ok(if run.is_workflow() { stages.collect() } else { vec![id] })
    }

    /// Those of them with a run that has not begun.
    fn waiting_submissions(&self, id: RunId) -> Result<Vec<RunId>, BadValue> {
        let mut all = self.submissions_of(id)?;
        all.retain(|id| {
            self.entries[id].queued() + self.entries[id].paused.len() > 0 || !self.in_cluster_queues(*id).is_empty()
        });
        let run = &self.runs[&id];
        let refusal = || {
            BadValue(format!(
                "{} is {}, and nothing of it is queued; `towline cancel {id}` ends it",
                run.label(),
                run.state()
            ))
        };
        Some(all).filter(|all| !all.is_empty()).ok_or_else(refusal)
    }

    fn in_cluster_queues(&self, submission: RunId) -> Vec<RunId> {
        let is_queued =
            |run: &&Run| run.state() == State::Queued && run.live_attempt().is_some_and(|own| own.handle.is_some());
        self.slots_of(&submission).map(|(_, slot)| self.front(slot)).filter(is_queued).map(|run| run.id).collect()
    }

    fn recall(&mut self, submission: RunId, now: Time) {
        for run in self.in_cluster_queues(submission) {
            self.stop(run, Stop::Resubmit, now);
        }
    }

    /// Runs that have begun go on. It keeps its age.
    pub fn hold(&mut self, id: RunId, hold: &Hold, now: Time) -> Result<(), BadValue> {
        let is_schedule = self.run(id).is_some_and(|run| run.timetable.is_some());
        let mut all = if is_schedule { self.submissions_of(id)? } else { self.waiting_submissions(id)? };
        all.extend((!all.contains(&id)).then_some(id));
        for id in all {
            if self.runs[&id].hold.as_ref().is_none_or(|known| hold.is_imposed && !known.is_imposed) {
                self.update(id, now, |run| {
                    run.hold = Some(Box::new(hold.clone()));
                    run.note(now, EventKind::Held, "held on request".into());
                });
                self.recall(id, now);
            }
        }
        Ok(())
    }

    pub fn release(&mut self, id: RunId, is_admin: bool, now: Time) -> Result<(), BadValue> {
        let mut all = self.submissions_of(id)?;
        all.extend((!all.contains(&id)).then_some(id));
        all.retain(|id| self.runs[id].hold.is_some());
        let label = self.runs[&id].label();
        if all.is_empty() {
            return Err(BadValue(format!("{label} is not held; `towline why {id}` says how it stands")));
        } else if let Some(hold) =
            all.iter().filter_map(|id| self.runs[id].hold.as_ref()).find(|own| own.is_imposed && !is_admin)
        {
            return Err(BadValue(format!("{label} was held by the admin {}; ask an admin to release it", hold.by)));
        }
        for id in all {
            self.update(id, now, |run| {
                run.hold = None;
                run.note(now, EventKind::Ready, "released".into());
            });
        }
        Ok(())
    }

    /// [`Self::set_priority`] on a user's request.
    pub fn reorder(
        &mut self,
        id: RunId,
        priority: Priority,
        (user, is_admin): (&str, bool),
        now: Time,
    ) -> Result<(), BadValue> {
        let mut all = self.waiting_submissions(id)?;
        let limits = all.iter().filter_map(|id| self.runs[id].priority_limit.as_deref());
        // Priorities sort as the queue does, the highest first.
        if let Some((most, by)) = limits.filter(|(most, _)| priority < *most && !is_admin).max() {
            let label = self.runs[&id].label();
            return Err(BadValue(format!("the admin {by} has set {label} to {most}; ask an admin to raise it")));
        }
        all.retain(|id| is_admin && self.runs[id].summary.user.as_deref() != Some(user));
        for id in all {
            self.update(id, now, |run| run.priority_limit = Some(Box::new((priority, user.into()))));
        }
        self.set_priority(id, priority, now)
    }

    /// A run in a cluster's queue is submitted there anew.
    pub fn set_priority(&mut self, id: RunId, priority: Priority, now: Time) -> Result<(), BadValue> {
        for id in self.waiting_submissions(id)? {
            let entry = self.entries.get_mut(&id).expect("it is unfinished");
            let (before, after) = (entry.order, Order { priority, ..entry.order });
            if before == after {
                continue;
            }
            let mut submission = Submission::clone(&entry.submission);
            submission.job.priority = priority;
            (entry.submission, entry.order) = (Arc::new(submission), after);
            self.submissions.push(entry.submission.clone());
            // The update below files it anew.
            self.queue.keep_if(false, before, &entry.class);
            self.holding.remove(&before);
            if self.renters.remove(&before) {
                self.renters.insert(after);
            }
            for slot in &entry.slots {
                self.slots.get_mut(slot).expect("an entry's slots exist").order = after;
            }
            self.update(id, now, |run| {
                run.summary.priority = priority;
                run.note(now, EventKind::Queued, format!("its priority is {priority} now"));
            });
            for member in self.unfinished_runs_of(id).into_iter().filter(|member| *member != id) {
                self.update(member, now, |run| run.summary.priority = priority);
            }
            self.recall(id, now);
        }
        if self.runs[&id].summary.priority != priority {
            self.update(id, now, |workflow| workflow.summary.priority = priority);
        }
        Ok(())
    }
}
