//! The controller: the one owner of the cluster state.
//!
//! Each turn takes all that has come in, decides, commits once, and only then replies and gives orders.

mod change;
mod submit;
mod workflows;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures_util::future::OptionFuture;
use tokio::{
    sync::{Notify, mpsc, oneshot, watch},
    time::{Instant, sleep_until},
};
use towline_core::{
    Run, Submission, Time,
    attempt::effect::Action,
    cluster_state::ClusterState,
    fleet::node::Node,
    job::LOCAL_TARGET,
    planners::Planners,
    queue::shares::HALF_LIFE,
    renting::CloudAction,
    rollout::endpoints::Served,
    team::{User, tenant::Tenant},
    usage::HOUR,
};
use towline_drivers::site::{ConnectionId, Effects, Observation};
use towline_store::Store;

use crate::{
    clouds::Rented,
    error::{Error, Result},
    now,
    team::Team,
    watches::Watches,
    webhooks::{self, Outbox},
};

pub use self::{
    change::Change,
    submit::{Checked, Handing, objection},
};

/// The most messages of each kind in one turn, so that neither kind holds up the other.
const TURN: usize = 1024;
/// Past a lease: the time for a runner to notice, and to kill.
const LEASE_MARGIN: Duration = Duration::from_secs(3);
/// In milliseconds. The clock parts from the timers by more than this when it is set, or a laptop has slept.
const CLOCK_JUMP: u64 = 2000;
/// In milliseconds. Use from before that hardly counts for fair share any more.
const REMEMBERED: i64 = 7 * HALF_LIFE.0 as i64;
const BUSY_SPELL: usize = 1000;
const AFTER_FAILURE: Duration = Duration::from_secs(1);
const LONGEST_NAP: Duration = Duration::from_secs(30);
/// Longer than an agent waits for `nvidia-smi`.
const FIRST_CONTACT: Duration = Duration::from_secs(45);

enum Request {
    /// With the user who asks for it.
    Change(Change, Option<String>, oneshot::Sender<Result<()>>),
    Look(Box<dyn FnOnce(&Planners) + Send>),
}

/// What the controller keeps up to date, for anyone to read or to wait on.
#[derive(Default)]
pub struct Published {
    /// The nodes that are connected.
    pub online: watch::Sender<HashSet<String>>,
    /// The clusters whose scheduler does not answer, and why.
    pub stale: watch::Sender<HashMap<String, String>>,
    pub rented: watch::Sender<Rented>,
    pub served: watch::Sender<Vec<Served>>,
    /// A run waits while this machine has a GPU that may come back.
    pub awaits_local_gpu: watch::Sender<bool>,
    /// There is something new for webhooks.
    pub posted: Outbox,
    /// The budgets are to be looked at again.
    pub spending: Notify,
    /// A schedule has changed.
    pub scheduled: Notify,
}

pub struct Handle {
    requests: mpsc::Sender<Request>,
    contact: watch::Receiver<bool>,
}

impl Handle {
    /// Returns once the change is on disk.
    pub async fn change(&self, change: Change) -> Result<()> {
        self.request(change, None).await
    }

    /// Likewise, and the events that follow from it name the user.
    pub async fn change_for(&self, user: &str, change: Change) -> Result<()> {
        self.request(change, Some(user.into())).await
    }

    async fn request(&self, change: Change, user: Option<String>) -> Result<()> {
        let (reply, answer) = oneshot::channel();
        let _ = self.requests.send(Request::Change(change, user, reply)).await;
        answer.await.map_err(|_| stopping())?
    }

    pub async fn look<T: Send + 'static>(&self, look: impl FnOnce(&Planners) -> T + Send + 'static) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        let _ = self.requests.send(Request::Look(Box::new(|planners| drop(reply.send(look(planners)))))).await;
        answer.await.map_err(|_| stopping())
    }

    /// Waits until the local agent has said what this machine has.
    pub async fn knows_nodes(&self) -> Result<()> {
        let late = |_| Error::Internal("the local agent has not started; server.log in Towline's home says why".into());
        tokio::time::timeout(FIRST_CONTACT, self.contact.clone().wait_for(|made| *made)).await.map(drop).map_err(late)
    }
}

/// Counted from now, which is no earlier than the node's last word.
fn lease_end(node: &Node) -> Option<(String, Instant)> {
    Some((node.id.clone(), Instant::now() + Duration::from(node.lease?) + LEASE_MARGIN))
}

fn stopping() -> Error {
    Error::Unavailable("the server is stopping".into())
}

pub struct Controller {
    planners: Planners,
    store: Arc<Store>,
    team: Arc<Team>,
    /// It is a team's server, whose users are kept apart.
    is_shared: bool,
    pub published: Arc<Published>,
    watches: Arc<Watches>,
    requests: mpsc::Receiver<Request>,
    observations: mpsc::UnboundedReceiver<Observation>,
    contact: watch::Sender<bool>,
    cloud_actions: mpsc::UnboundedSender<CloudAction>,
    /// For offline nodes with a lease: when their runners have surely killed their jobs.
    lease_ends: HashMap<String, Instant>,
    /// The connected drivers by node, and the node of each current connection.
    drivers: HashMap<String, Effects>,
    connections: HashMap<ConnectionId, String>,
    /// Runs written since memory was last given back.
    written: usize,
    /// What waits for the next commit.
    replies: Vec<oneshot::Sender<Result<()>>>,
}

impl Controller {
    pub async fn load(
        store: Arc<Store>,
        (team, is_shared): (Arc<Team>, bool),
        watches: Arc<Watches>,
        observations: mpsc::UnboundedReceiver<Observation>,
        cloud_actions: mpsc::UnboundedSender<CloudAction>,
    ) -> towline_store::Result<(Self, Handle)> {
        let (sender, requests) = mpsc::channel(TURN);
        // A server that another may take over from has no local agent to wait for.
        let (contact, contact_made) = watch::channel(store.epoch().is_some());
        let mut controller = Self {
            planners: Planners::default(),
            store,
            team,
            is_shared,
            published: Arc::default(),
            watches,
            requests,
            observations,
            contact,
            cloud_actions,
            lease_ends: HashMap::new(),
            drivers: HashMap::new(),
            connections: HashMap::new(),
            written: 0,
            replies: Vec::new(),
        };
        controller.reload().await?;
        Ok((controller, Handle { requests: sender, contact: contact_made }))
    }

    async fn reload(&mut self) -> towline_store::Result<()> {
        let mut planners = Planners::default();
        let Planners { state, renting, rollouts } = &mut planners;
        for (submission, runs) in self.store.unfinished().await? {
            state.restore(Arc::new(self.with_tenant(submission, &runs[0])), runs);
        }
        for node in self.store.nodes().await? {
            self.lease_ends.extend(lease_end(&node));
            state.know_node(node);
        }
        for (service, replica) in state.proven_replicas() {
            if let Some(submission) = self.store.submission(replica).await? {
                let submission =
                    state.run(service).map(|run| self.with_tenant(submission.clone(), run)).unwrap_or(submission);
                rollouts.restore_proven(state, service, submission, now());
            }
        }
        for target in self.store.targets().await? {
            state.set_target(&target.settings.name.clone(), Some(target.settings));
        }
        state.set_quotas(self.store.quotas().await?, now());
        state.set_weights(self.team.weights());
        state.restore_use(self.store.tallies(Time(now().0 - REMEMBERED), HOUR).await?, now());
        renting.set_budgets(&crate::budgets::standings(&self.store, &self.team).await?.0);
        renting.restore_machines(state, self.store.installation().await?, self.store.live_machines().await?, now());
        let last_sequence = self.store.last_sequence().await?.max(self.planners.state.next_sequence() - 1);
        state.restore_counters(last_sequence, fastrand::u64(..));
        self.store.restored_at().await?.inspect(|at| state.set_restored(*at, now()));
        self.published.served.send_replace(state.endpoints());
        self.planners = planners;
        Ok(())
    }

    /// A run from a personal daemon, or from before users were kept apart, has none yet.
    fn with_tenant(&self, mut submission: Submission, run: &Run) -> Submission {
        if self.is_shared && submission.code.tenant.is_none() {
            let user = run.summary.user.clone().unwrap_or_else(|| self.team.own_user().name.clone());
            let known = self
                .team
                .roster()
                .users
                .get(&user)
                .filter(|known| known.created_at <= run.submitted_at)
                .map(User::as_tenant);
            submission.code.tenant = Some(known.unwrap_or(Tenant { user, ..Tenant::default() }));
        }
        submission
    }

    /// Never far ahead, since a timer stands still while a laptop sleeps.
    fn wake_at(&self) -> Option<Instant> {
        let rentals =
            self.planners.wake_at().map(|at| Instant::now() + Duration::from(at.since(now())).min(LONGEST_NAP));
        self.lease_ends.values().copied().chain(rentals).min()
    }

    pub async fn run(mut self) {
        loop {
            let wake_at = self.wake_at();
            let (mut requests, mut observations, before) = (Vec::new(), Vec::new(), (Instant::now(), now()));
            tokio::select! {
                Some(request) = self.requests.recv() => requests.push(request),
                Some(observation) = self.observations.recv() => observations.push(observation),
                Some(()) = OptionFuture::from(wake_at.map(sleep_until)) => {}
                else => return,
            }
            if (now().0 - before.1.0).abs_diff(before.0.elapsed().as_millis() as i64) > CLOCK_JUMP {
                self.planners.state.clock_jumped(now());
            }
            requests.extend(std::iter::from_fn(|| self.requests.try_recv().ok()).take(TURN));
            observations.extend(std::iter::from_fn(|| self.observations.try_recv().ok()).take(TURN));
            for observation in observations {
                self.observe(observation);
            }
            for (node, _) in self.lease_ends.extract_if(|_, end| *end <= Instant::now()) {
                let why = "was lost: its node was out of contact for longer than the target's lease";
                self.planners.state.give_up_node(&node, why, now());
            }
            let mut looks = Vec::new();
            for request in requests {
                match request {
                    Request::Look(look) => looks.push(look),
                    Request::Change(change, user, reply) => {
                        self.planners.state.act_for(user);
                        match self.apply(change).await {
                            Ok(()) => self.replies.push(reply),
                            Err(error) => drop(reply.send(Err(error))),
                        }
                        self.planners.state.act_for(None);
                    }
                }
            }
            self.commit().await;
            for look in looks {
                look(&self.planners);
            }
        }
    }

    fn observe(&mut self, observation: Observation) {
        match observation {
            // It was removed while it was connecting.
            Observation::Connected { node, .. } if self.planners.state.node(&node.id).is_none() => {}
            Observation::Connected { connection, node, holding, effects } => {
                self.lease_ends.remove(&node.id);
                self.published.online.send_modify(|online| _ = online.insert(node.id.clone()));
                self.contact.send_modify(|made| *made |= node.id == LOCAL_TARGET);
                self.connections.retain(|_, other| *other != node.id);
                self.connections.insert(connection, node.id.clone());
                self.drivers.insert(node.id.clone(), effects);
                self.planners.node_connected(*node, &holding, now());
            }
            Observation::Reported { connection, task, report } => {
                if let Some(node) = self.connections.get(&connection) {
                    self.planners.state.report(node, task, report, now());
                }
            }
            Observation::Stale { connection, why } => {
                if let Some(node) = self.connections.get(&connection) {
                    self.published.stale.send_modify(|stale| {
                        drop(why.clone().map_or(stale.remove(node), |why| stale.insert(node.clone(), why)))
                    });
                    self.planners.state.set_stale(node, why, now());
                }
            }
            Observation::Unfit { connection, why } => {
                self.connections.get(&connection).inspect(|node| self.planners.state.set_unfit(node, why));
            }
            Observation::Gpus { connection, gpus, notices } => {
                self.connections.get(&connection).inspect(|node| self.planners.gpus_seen(node, gpus, notices, now()));
            }
            Observation::GpuFault { connection, gpu, sickness } => {
                self.connections
                    .get(&connection)
                    .inspect(|node| self.planners.state.sideline_gpu(node, &gpu, sickness, now()));
            }
            Observation::Succeeded { node, tasks } => {
                for (task, at) in tasks {
                    self.planners.state.learn_of_success(&node, task, at, now());
                }
            }
            Observation::Disconnected { connection } => {
                if let Some(node) = self.connections.get(&connection).cloned() {
                    self.disconnect(&node);
                }
            }
        }
    }

    fn disconnect(&mut self, node: &str) {
        self.connections.retain(|_, other| other != node);
        self.drivers.remove(node);
        self.published.online.send_modify(|online| _ = online.remove(node));
        self.published.stale.send_modify(|stale| drop(stale.remove(node)));
        self.lease_ends.extend(self.planners.state.node(node).and_then(lease_end));
        self.planners.state.node_disconnected(node, now());
    }

    async fn commit(&mut self) {
        // What the queue does with the capacity that a request has freed is not that user's doing.
        let actor = self.planners.state.act_for(None);
        self.planners.turn(now());
        self.planners.state.act_for(actor);
        let (changes, cloud_actions) = self.planners.take_changes();
        let deliveries = webhooks::deliveries(&self.team, &changes);
        let has_changed = !changes.runs.is_empty() || !changes.nodes.is_empty() || !changes.machines.is_empty();
        let result = if has_changed {
            self.store.commit_with(&changes, &deliveries).await.inspect(|()| self.watches.stir())
        } else if !changes.actions.is_empty() || !cloud_actions.is_empty() {
            self.store.confirm().await
        } else {
            Ok(())
        };
        let result = result.map_err(Error::from);
        let failed = result.is_err();
        self.written += changes.runs.len();
        if !failed {
            if !deliveries.is_empty() {
                self.published.posted.add(&deliveries);
            }
            if !changes.machines.is_empty() {
                self.published.spending.notify_one();
            }
            if changes.runs.iter().any(|run| run.timetable.is_some()) {
                self.published.scheduled.notify_one();
            }
            for Action { node, task, effect } in changes.actions {
                self.drivers.get(&node).inspect(|driver| _ = driver.send((task, effect)));
            }
            for cloud_action in cloud_actions {
                if let CloudAction::Forget(machine) = &cloud_action {
                    self.disconnect(&machine.name);
                }
                let _ = self.cloud_actions.send(cloud_action);
            }
            let awaits = self.planners.awaits_local_gpu();
            self.published.awaits_local_gpu.send_if_modified(|known| std::mem::replace(known, awaits) != awaits);
            let rented = Rented::of(&self.planners);
            self.published.rented.send_if_modified(|known| std::mem::replace(known, rented) != *known);
            if ClusterState::touches_endpoints(&changes.runs) {
                let served = self.planners.state.endpoints();
                self.published.served.send_if_modified(|known| std::mem::replace(known, served) != *known);
            }
            self.watches.publish(changes.runs);
        }
        for reply in self.replies.drain(..) {
            let _ = reply.send(result.clone());
        }
        if failed {
            self.start_over().await;
        } else if self.written > BUSY_SPELL && self.planners.state.shrink_if_small() {
            self.written = 0;
            crate::memory::give_back();
        }
    }

    /// After a failed commit the cluster state is ahead of the store. It is read again, and every node is made to connect
    /// afresh, which repeats the reports that were lost.
    async fn start_over(&mut self) {
        self.drivers.clear();
        self.connections.clear();
        self.published.online.send_replace(HashSet::new());
        self.published.stale.send_replace(HashMap::new());
        while let Err(error) = self.reload().await {
            let error = Error::from(error);
            let pause = Instant::now() + AFTER_FAILURE;
            while let Ok(Some(request)) = tokio::time::timeout_at(pause, self.requests.recv()).await {
                match request {
                    Request::Change(.., reply) => drop(reply.send(Err(error.clone()))),
                    Request::Look(look) => look(&self.planners),
                }
            }
        }
    }
}
