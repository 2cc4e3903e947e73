//! Handing in a workflow with all its stages, and going on with one that has failed.

use std::sync::Arc;

use towline_core::{
    Run, RunId, State, Submission,
    cluster_state::workflows::Resumed,
    job::{submission::GitState, workflow::Stage},
};

use super::{Checked, Controller, objection, submit};
use crate::{
    error::{Error, Result, conflict},
    now,
};

impl Controller {
    /// All of it is queued, or nothing. `make` gives a submission its runs, numbered from the second argument.
    pub(super) async fn submit_workflow(
        &mut self,
        submission: Arc<Submission>,
        mut workflow: Run,
        stages: Vec<(String, Checked)>,
        make: impl Fn(&Submission, u64, Option<GitState>) -> Vec<Run>,
    ) -> Result<()> {
        let (mut made, mut sequence) = (Vec::new(), workflow.sequence + 1);
        for (name, Checked { submission, git, after, missing_secret }) in stages {
            let user = workflow.summary.user.as_deref().unwrap_or_default();
            let lacks = missing_secret.map(|why| format!("it {why}"));
            if let Some(why) = objection(&self.planners, &submission, user).or(lacks) {
                return Err(Error::Invalid(format!("in the stage `{name}`, {why}")));
            }
            let runs = make(&submission, sequence, git);
            sequence += runs.len() as u64;
            let stage = Stage { name, needs: submission.code.inputs.clone() };
            made.push((stage, submission, runs, self.current(&after).await?));
        }
        workflow.adopt(made.iter_mut().map(|(stage, _, runs, _)| (stage.clone(), &mut runs[0])));
        self.planners.state.submit(submission, vec![workflow], &[], now());
        for (stage, submission, runs, mut after) in made {
            after.extend(stage.needs.iter().filter_map(|need| self.planners.state.run(need.run).cloned()));
            self.planners.state.submit(submission, runs, &after, now());
        }
        Ok(())
    }

    /// Queues again every stage that has failed or was cancelled. Those that succeeded keep their outputs.
    pub(super) async fn resume_workflow(&mut self, id: RunId) -> Result<()> {
        let gone = || Error::removed(id);
        let workflow = self.store.run(id).await?.ok_or_else(gone)?;
        let submission = self.store.submission(id).await?.ok_or_else(gone)?;
        let refuse = |why: &str| Err(conflict(&workflow, why));
        if workflow.is_scenario() {
            return refuse("is a scenario, whose tests are judged together; submit it again with `towline run`");
        }
        let is_spent = submit::is_spent(&submission, &workflow);
        let mut stages = Vec::new();
        for top in self.store.members(id).await?.into_iter().filter(submit::can_be_retried) {
            let own = self.with_tenant(self.store.submission(top.id).await?.ok_or_else(gone)?, &top);
            let after = self.current(&top.waits_for).await?;
            if is_spent && own.rental.is_some() {
                return refuse("has used up its max_cost; submit it again with `towline run`");
            } else if after.len() < top.waits_for.len() {
                return refuse("waited for a run that was removed; submit it again with `towline run`");
            }
            self.refuse_renting_again(&own, &top).await?;
            let mut again = self.store.members(top.id).await?;
            again.retain(|member| submit::can_be_retried(member) && !member.was_stopped_early());
            stages.push(Resumed { submission: Arc::new(own), top, again, after });
        }
        if workflow.state() == State::Stopping {
            return refuse(&submit::stopping(id));
        } else if stages.is_empty() {
            return refuse("has no stage that failed or was cancelled, so there is nothing to retry");
        }
        self.refuse_namesake(&submission)?;
        self.planners.state.resume_workflow(&Arc::new(submission), workflow, stages, now());
        Ok(())
    }
}
