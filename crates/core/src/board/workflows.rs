//! What the board does for a workflow as a whole. Its stages wait for each other as any runs do.

use std::sync::Arc;

use super::Board;
use crate::{
    Run, State, Submission, Time,
    diagnosis::{Cause, Explanation},
};

/// A stage, or a sweep in one, with the runs that are to go again.
pub struct Resumed {
    pub submission: Arc<Submission>,
    pub top: Run,
    pub again: Vec<Run>,
    /// What it still waited for when it ended, as the store has those runs.
    pub after: Vec<Run>,
}

impl Board {
    /// `stages` has each after those that it needs.
    pub fn resume_workflow(&mut self, submission: &Arc<Submission>, workflow: Run, stages: Vec<Resumed>, now: Time) {
        self.reopen(submission, workflow, Vec::new(), &[], now);
        let mut reopened = Vec::new();
        for Resumed { submission, top, again, after } in stages {
            let after: Vec<Run> = after.into_iter().map(|run| self.runs.get(&run.id).cloned().unwrap_or(run)).collect();
            let id = top.id;
            self.reopen(&submission, top, again, &after, now);
            reopened.push((id, after));
        }
        // Only now, since the workflow ends with its last unfinished stage.
        for (id, after) in reopened {
            self.fail_if_doomed(id, &after, now);
            // A sweep that was cancelled as its last members succeeded has nothing to run again.
            let unfinished = Some(&self.runs[&id]).filter(|run| run.outcome.is_none());
            if let Some(outcome) = unfinished.and_then(|run| run.members.as_ref()?.outcome(now)) {
                self.update(id, now, |sweep, _| sweep.finish(outcome));
                self.announce(now);
            }
        }
    }

    /// By the stages that wait for no other, and of those by one that is held up.
    pub(super) fn explain_workflow(&self, workflow: &Run, now: Time) -> Explanation {
        let unfinished =
            workflow.stages().iter().filter_map(|id| self.runs.get(id)).filter(|run| run.outcome.is_none());
        let mut front: Vec<&Run> =
            unfinished.filter(|run| run.waits_for.iter().all(|id| !workflow.stages().contains(id))).collect();
        front.sort_by_key(|run| run.state() == State::Running);
        let mut each = front.into_iter().filter_map(|run| {
            let own = self.explain(run.id, now)?;
            Some(Explanation { summary: format!("Stage {}: {}", run.stage.as_ref()?.name, own.summary), ..own })
        });
        let mut first = each.next().unwrap_or(Explanation::new(Cause::Running, "It is ending.".into()));
        first.details.extend(each.map(|other| other.summary));
        first
    }
}
