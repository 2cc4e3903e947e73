//! What the controller can be asked to change.

use std::collections::HashMap;

use tokio::sync::oneshot;
use towline_api::Effect;
use towline_core::{
    Run, RunId,
    attempt::record::Stop,
    cloud::machine::{Account, Machine, Patience, Seen},
    fleet::{node::Node, pool::LabelChanges},
    job::service::Replicas,
    planners::Planners,
    queue::quota::Quota,
    renting::Answer,
    rollout::Finding,
    target::Settings,
};

use super::{Controller, Handing};
use crate::{
    error::{Error, Result},
    now,
};

pub enum Change {
    Submit(Box<Handing>, oneshot::Sender<(RunId, Effect)>),
    /// An event of a scenario, and at its end its outcome.
    Scenario(RunId, String, Option<towline_core::attempt::outcome::Outcome>),
    /// A schedule's time has brought this run, or none for this reason.
    Turn(RunId, std::result::Result<towline_core::run::timetable::Due, String>),
    Scale(RunId, Replicas),
    Autoscale(RunId, u32),
    Checked(towline_core::attempt::record::TaskId, Finding),
    Label(String, LabelChanges),
    /// With false, it is deleted.
    Quota(Quota, bool),
    Budgets(Vec<towline_core::team::Budget>),
    Decide(Vec<RunId>, towline_core::run::approval::Decision),
    Cancel(Vec<RunId>, Stop),
    /// Their owner process has ended.
    Abandon(Vec<RunId>),
    Hold(RunId, towline_core::run::Hold),
    /// With whether an admin asks.
    Release(RunId, bool),
    /// With who asks, and whether that is an admin.
    Priority(RunId, towline_core::job::Priority, String, bool),
    /// Of a finished run whose metrics are about to be deleted.
    KeepScore(RunId, towline_api::Score),
    /// The weight of a project or a user has changed.
    Weights,
    /// For how long each task's GPUs have done nothing, where that is long.
    IdleGpus(HashMap<towline_core::attempt::record::TaskId, towline_core::Period>),
    StopEarly(Vec<towline_core::run::halving::Behind>),
    Retry(RunId),
    Remove(RunId),
    /// Takes the run's tasks on offline nodes as lost. With `must`, there have to be some.
    GiveUp {
        run: RunId,
        must: bool,
    },
    CancelOnlyFor(String),
    AddNode(Box<Node>),
    Drain(String, bool),
    /// Of one GPU, or of all.
    DrainGpu(String, Option<String>, bool),
    Evict(String),
    /// With force, also those that have runs.
    RemoveNodes(Vec<String>, bool),
    /// None removes it.
    Target(String, Option<Box<Settings>>),
    Answer(Box<Answer>),
    CollectOrphans {
        account: Account,
        listed: Vec<(Seen, Option<Machine>)>,
        patience: Patience,
        found: oneshot::Sender<Vec<String>>,
    },
    Terminate(Vec<String>),
    /// Of one target, or of all.
    TerminateAll(Option<String>),
    ResultsFetched(String, towline_core::attempt::record::TaskId),
}

fn as_conflict(refusal: towline_core::BadValue) -> Error {
    Error::Conflict(refusal.0)
}

impl Controller {
    fn remove_nodes(&mut self, nodes: &[String], force: bool) -> Result<()> {
        let holder = self.planners.state.holders().find(|(_, allocation)| !force && nodes.contains(&allocation.node));
        if let Some((run, allocation)) = holder {
            let (run, node) = (run.label(), &allocation.node);
            return Err(Error::Unforced(format!(
                "{run} is on {node}; drain the node and wait, or add `--force`, which kills its runs, or gives them up if it is offline"
            )));
        }
        for node in nodes {
            self.disconnect(node);
            self.lease_ends.remove(node);
            self.planners.remove_node(node, now());
        }
        Ok(())
    }

    pub(super) async fn apply(&mut self, change: Change) -> Result<()> {
        let Planners { state, renting, rollouts } = &mut self.planners;
        match change {
            Change::Submit(handing, answer) => drop(answer.send(self.submit(*handing).await?)),
            Change::Scenario(id, message, outcome) => state.note_of_scenario(id, message, outcome, now()),
            Change::Turn(id, made) => state.note_turn(id, made, now()),
            Change::Scale(id, replicas) => {
                let Some(service) = state.run(id).filter(|run| run.outcome.is_none() && run.serving.is_some()) else {
                    return Err(Error::Conflict(format!("{id} is not a service that runs; `towline ps` lists those")));
                };
                let most = state.submission(id).map_or(0, |own| own.job.service.replicas.bounds().1);
                if service.approval.is_some() && replicas.bounds().1 > most {
                    return Err(Error::Conflict(format!(
                        "its approval is for {most} at most; cancel it, and apply a file with more"
                    )));
                }
                rollouts.scale(state, id, replicas, now());
            }
            Change::Autoscale(id, wanted) => rollouts.autoscale(state, id, wanted, now()),
            Change::Checked(task, finding) => rollouts.checked(state, task, finding, now()),
            Change::Label(node, changes) => state.label(&node, changes),
            Change::Quota(quota, is_kept) => state.change_quota(quota, is_kept, now()),
            Change::Budgets(budgets) => renting.set_budgets(&budgets),
            Change::Decide(runs, decision) => {
                if runs.into_iter().filter(|id| state.decide(*id, &decision)).count() == 0 {
                    return Err(Error::Conflict(
                        "it does not wait for approval; `towline approvals` lists those that do".into(),
                    ));
                }
            }
            Change::Cancel(runs, stop) => runs.into_iter().for_each(|id| state.cancel(id, stop, now())),
            Change::Abandon(runs) => runs.into_iter().for_each(|id| state.abandon(id, now())),
            Change::Hold(id, hold) => state.hold(id, &hold, now()).map_err(as_conflict)?,
            Change::Release(id, is_admin) => state.release(id, is_admin, now()).map_err(as_conflict)?,
            Change::Priority(id, priority, user, is_admin) => {
                state.reorder(id, priority, (&user, is_admin), now()).map_err(as_conflict)?
            }
            Change::Weights => state.set_weights(self.team.weights()),
            Change::IdleGpus(idle) => state.weigh_idleness(&idle, now()),
            Change::StopEarly(members) => members.into_iter().for_each(|member| state.stop_early(member, now())),
            Change::CancelOnlyFor(target) => {
                for id in state.only_for(&target).map(|run| run.id).collect::<Vec<_>>() {
                    state.cancel(id, Stop::Cancel, now());
                }
            }
            Change::GiveUp { run, must } => {
                if !state.give_up_run(run, now()) && must {
                    return Err(Error::Conflict(format!(
                        "{run} is on no node that is out of contact, so there is nothing to force"
                    )));
                }
            }
            Change::AddNode(node) => state.add_node(*node),
            Change::Evict(node) => state.evict(&node, now()),
            Change::Drain(node, drained) => state.drain(&node, drained),
            Change::DrainGpu(node, gpu, drained) => state.drain_gpu(&node, gpu.as_deref(), drained),
            Change::RemoveNodes(nodes, force) => self.remove_nodes(&nodes, force)?,
            Change::Target(name, target) => state.set_target(&name, target.map(|target| *target)),
            Change::Answer(answer) => renting.answer(state, *answer, now()),
            Change::CollectOrphans { account, listed, patience, found } => {
                drop(found.send(renting.collect_orphans(&account, listed, patience, now())))
            }
            Change::Terminate(names) => names.iter().for_each(|name| renting.terminate_machine(state, name, now())),
            Change::TerminateAll(target) => renting.terminate_all(state, target.as_deref(), now()),
            Change::ResultsFetched(node, task) => renting.results_fetched(state, &node, task),
            // These work from the store, so it must be up to date.
            Change::Retry(id) => {
                self.commit().await;
                self.retry(id).await?;
            }
            Change::Remove(id) => {
                self.commit_ended(id).await?;
                self.store.remove(id).await?;
            }
            Change::KeepScore(id, score) => {
                self.commit_ended(id).await?;
                self.store.keep_score(id, (score.step, score.value)).await?;
            }
        }
        Ok(())
    }

    /// Fails unless the store then has the run's last word.
    async fn commit_ended(&mut self, id: RunId) -> Result<()> {
        self.commit().await;
        let refusal = |run: &Run| Error::Conflict(format!("{} is {}; cancel it first", run.label(), run.state()));
        self.planners.state.run(id).map_or(Ok(()), |run| Err(refusal(run)))
    }
}
