//! The controller: the one owner of the board.
//!
//! Each turn takes all that has come in, decides, commits once, and only then replies and gives orders.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures_util::future::OptionFuture;
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::{Instant, sleep_until},
};
use towline_core::{
    Reason, Run, RunId, State, Submission,
    board::{Action, Answer, Board, Errand, Verb},
    cloud::{Account, Machine, Patience, Seen},
    job::LOCAL_TARGET,
    node::Node,
    placement::Request as Need,
    run::{Outcome, Stop},
    submission::GitState,
    target::Settings,
};
use towline_schedulers::{Cancel, ConnectionId, Observation, Scheduler};
use towline_store::{Filter, Store};

use crate::{
    clouds::Rented,
    error::{Error, Result},
    now,
    watches::Watches,
};

/// The most messages of each kind in one turn, so that neither kind holds up the other.
const TURN: usize = 1024;
/// Past a lease: the time for a runner to notice, and to kill.
const LEASE_MARGIN: Duration = Duration::from_secs(3);
const BUSY_SPELL: usize = 1000;
const AFTER_FAILURE: Duration = Duration::from_secs(1);
const LONGEST_NAP: Duration = Duration::from_secs(30);
/// Longer than an agent waits for `nvidia-smi`.
const FIRST_CONTACT: Duration = Duration::from_secs(45);

pub enum Change {
    Submit {
        submission: Arc<Submission>,
        git: Option<GitState>,
        after: Vec<RunId>,
        missing_secret: Option<String>,
    },
    Cancel(Vec<RunId>, Stop),
    Retry(RunId),
    Remove(RunId),
    /// Takes the run's parts on offline nodes as lost. With `must`, there have to be some.
    GiveUp {
        run: RunId,
        must: bool,
    },
    CancelOnlyFor(String),
    AddNode(Box<Node>),
    Drain(String, bool),
    Evict(String),
    /// With force, also those that have runs.
    RemoveNodes(Vec<String>, bool),
    /// All targets, of which the board keeps the clouds.
    Clouds(Vec<Settings>),
    Answer(Box<Answer>),
    Sweep {
        account: Account,
        listed: Vec<(Seen, Option<Machine>)>,
        patience: Patience,
        found: oneshot::Sender<Vec<String>>,
    },
    Terminate(Vec<String>),
    /// Of one target, or of all.
    TerminateAll(Option<String>),
    ResultsFetched(String, towline_core::run::Part),
}

enum Request {
    Change(Change, oneshot::Sender<Result<()>>),
    Look(Box<dyn FnOnce(&Board) + Send>),
}

pub struct Handle {
    requests: mpsc::Sender<Request>,
    contact: watch::Receiver<bool>,
    /// The nodes that are connected.
    pub online: watch::Receiver<HashSet<String>>,
    /// The clusters whose scheduler does not answer, and why.
    pub stale: watch::Receiver<HashMap<String, String>>,
    pub rented: watch::Receiver<Rented>,
}

impl Handle {
    /// Returns once the change is on disk.
    pub async fn change(&self, change: Change) -> Result<()> {
        let (reply, answer) = oneshot::channel();
        let _ = self.requests.send(Request::Change(change, reply)).await;
        answer.await.map_err(|_| stopping())?
    }

    pub async fn look<T: Send + 'static>(&self, look: impl FnOnce(&Board) -> T + Send + 'static) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        let _ = self.requests.send(Request::Look(Box::new(|board| drop(reply.send(look(board)))))).await;
        answer.await.map_err(|_| stopping())
    }

    /// Waits until the local agent has said what this machine has.
    pub async fn knows_nodes(&self) -> Result<()> {
        match tokio::time::timeout(FIRST_CONTACT, self.contact.clone().wait_for(|made| *made)).await {
            Ok(_) => Ok(()),
            Err(_) => {
                Err(Error::Internal("the local agent has not started; server.log in Towline's home says why".into()))
            }
        }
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
    board: Board,
    store: Arc<Store>,
    watches: Arc<Watches>,
    requests: mpsc::Receiver<Request>,
    observations: mpsc::UnboundedReceiver<Observation>,
    contact: watch::Sender<bool>,
    online: watch::Sender<HashSet<String>>,
    stale: watch::Sender<HashMap<String, String>>,
    rented: watch::Sender<Rented>,
    errands: mpsc::UnboundedSender<Errand>,
    /// For offline nodes with a lease: when their runners have surely killed their jobs.
    lease_ends: HashMap<String, Instant>,
    /// By node, and the node of each current connection.
    schedulers: HashMap<String, Box<dyn Scheduler>>,
    connections: HashMap<ConnectionId, String>,
    last_sequence: u64,
    /// Runs written since memory was last given back.
    written: usize,
    /// What waits for the next commit.
    submissions: Vec<Arc<Submission>>,
    replies: Vec<oneshot::Sender<Result<()>>>,
}

impl Controller {
    pub async fn load(
        store: Arc<Store>,
        watches: Arc<Watches>,
        observations: mpsc::UnboundedReceiver<Observation>,
        errands: mpsc::UnboundedSender<Errand>,
    ) -> towline_store::Result<(Self, Handle)> {
        let (sender, requests) = mpsc::channel(TURN);
        let (contact, contact_made) = watch::channel(false);
        let mut controller = Self {
            board: Board::default(),
            store,
            watches,
            requests,
            observations,
            contact,
            online: watch::Sender::default(),
            stale: watch::Sender::default(),
            rented: watch::Sender::default(),
            errands,
            lease_ends: HashMap::new(),
            schedulers: HashMap::new(),
            connections: HashMap::new(),
            last_sequence: 0,
            written: 0,
            submissions: Vec::new(),
            replies: Vec::new(),
        };
        controller.reload().await?;
        let (online, stale, rented) =
            (controller.online.subscribe(), controller.stale.subscribe(), controller.rented.subscribe());
        Ok((controller, Handle { requests: sender, contact: contact_made, online, stale, rented }))
    }

    async fn reload(&mut self) -> towline_store::Result<()> {
        let mut board = Board::default();
        for (submission, runs) in self.store.unfinished().await? {
            board.restore(Arc::new(submission), runs);
        }
        for node in self.store.nodes().await? {
            self.lease_ends.extend(lease_end(&node));
            board.know_node(node);
        }
        board.set_clouds(self.store.targets().await?.into_iter().map(|target| target.settings));
        board.restore_machines(
            self.store.installation().await?,
            self.store.live_machines().await?,
            fastrand::u64(..),
            now(),
        );
        self.last_sequence = self.last_sequence.max(self.store.last_sequence().await?);
        self.board = board;
        Ok(())
    }

    /// Never far ahead, since a timer stands still while a laptop sleeps.
    fn wake_at(&self) -> Option<Instant> {
        let rentals = self.board.wake_at().map(|at| Instant::now() + Duration::from(at.since(now())).min(LONGEST_NAP));
        self.lease_ends.values().copied().chain(rentals).min()
    }

    pub async fn run(mut self) {
        loop {
            let wake_at = self.wake_at();
            let (mut requests, mut observations) = (Vec::new(), Vec::new());
            tokio::select! {
                Some(request) = self.requests.recv() => requests.push(request),
                Some(observation) = self.observations.recv() => observations.push(observation),
                Some(()) = OptionFuture::from(wake_at.map(sleep_until)) => {}
                else => return,
            }
            requests.extend(std::iter::from_fn(|| self.requests.try_recv().ok()).take(TURN));
            observations.extend(std::iter::from_fn(|| self.observations.try_recv().ok()).take(TURN));
            for observation in observations {
                self.observe(observation);
            }
            for (node, _) in self.lease_ends.extract_if(|_, end| *end <= Instant::now()) {
                self.board.give_up_node(
                    &node,
                    "was lost: its node was out of contact for longer than the target's lease",
                    now(),
                );
            }
            let mut looks = Vec::new();
            for request in requests {
                match request {
                    Request::Look(look) => looks.push(look),
                    Request::Change(change, reply) => match self.apply(change).await {
                        Ok(()) => self.replies.push(reply),
                        Err(error) => drop(reply.send(Err(error))),
                    },
                }
            }
            self.commit().await;
            for look in looks {
                look(&self.board);
            }
        }
    }

    fn observe(&mut self, observation: Observation) {
        match observation {
            // It was removed while it was connecting.
            Observation::Connected { node, .. } if self.board.node(&node.id).is_none() => {}
            Observation::Connected { connection, node, holding, scheduler } => {
                self.lease_ends.remove(&node.id);
                self.online.send_modify(|online| _ = online.insert(node.id.clone()));
                self.contact.send_modify(|made| *made |= node.id == LOCAL_TARGET);
                self.connections.retain(|_, other| *other != node.id);
                self.connections.insert(connection, node.id.clone());
                self.schedulers.insert(node.id.clone(), scheduler);
                self.board.node_connected(*node, &holding, now());
            }
            Observation::Reported { connection, part, report } => {
                if let Some(node) = self.connections.get(&connection) {
                    self.board.report(node, part, report, now());
                }
            }
            Observation::Stale { connection, why } => {
                if let Some(node) = self.connections.get(&connection) {
                    self.stale.send_modify(|stale| {
                        drop(why.clone().map_or(stale.remove(node), |why| stale.insert(node.clone(), why)))
                    });
                    self.board.set_stale(node, why);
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
        self.schedulers.remove(node);
        self.online.send_modify(|online| _ = online.remove(node));
        self.stale.send_modify(|stale| drop(stale.remove(node)));
        self.lease_ends.extend(self.board.node(node).and_then(lease_end));
        self.board.node_disconnected(node, now());
    }

    fn remove_nodes(&mut self, nodes: &[String], force: bool) -> Result<()> {
        if let Some((run, claim)) = self.board.holders().find(|(_, claim)| !force && nodes.contains(&claim.node)) {
            let (run, node) = (run.label(), &claim.node);
            return Err(Error::Conflict(format!(
                "{run} is on {node}; drain the node and wait, or add `--force`, which kills its runs, or gives them up if it is offline"
            )));
        }
        for node in nodes {
            self.disconnect(node);
            self.lease_ends.remove(node);
            self.board.remove_node(node, now());
        }
        Ok(())
    }

    async fn apply(&mut self, change: Change) -> Result<()> {
        match change {
            Change::Submit { submission, git, after, missing_secret } => {
                return self.submit(submission, git, &after, missing_secret).await;
            }
            Change::Cancel(runs, stop) => runs.into_iter().for_each(|id| self.board.cancel(id, stop, now())),
            Change::CancelOnlyFor(target) => {
                let runs: Vec<RunId> = self.board.only_for(&target).map(|run| run.id).collect();
                for id in runs {
                    self.board.cancel(id, Stop::Cancel, now());
                }
            }
            Change::GiveUp { run, must } => {
                if !self.board.give_up_run(run, now()) && must {
                    return Err(Error::Conflict(format!(
                        "{run} is on no node that is out of contact, so there is nothing to force"
                    )));
                }
            }
            Change::AddNode(node) => self.board.add_node(*node),
            Change::Evict(node) => self.board.evict(&node),
            Change::Drain(node, drained) => self.board.drain(&node, drained),
            Change::RemoveNodes(nodes, force) => self.remove_nodes(&nodes, force)?,
            Change::Clouds(targets) => self.board.set_clouds(targets),
            Change::Answer(answer) => self.board.answer(*answer, now()),
            Change::Sweep { account, listed, patience, found } => {
                drop(found.send(self.board.sweep(&account, listed, patience, now())))
            }
            Change::Terminate(names) => names.iter().for_each(|name| self.board.terminate_machine(name, now())),
            Change::TerminateAll(target) => self.board.terminate_all(target.as_deref(), now()),
            Change::ResultsFetched(node, part) => self.board.results_fetched(&node, part),
            // These two work from the store, so it must be up to date.
            Change::Retry(id) => {
                self.commit().await;
                self.retry(id).await?;
            }
            Change::Remove(id) => {
                self.commit().await;
                if let Some(run) = self.board.run(id) {
                    return Err(Error::Conflict(format!("{} is {}; cancel it first", run.label(), run.state())));
                }
                self.store.remove(id).await?;
            }
        }
        Ok(())
    }

    async fn submit(
        &mut self,
        submission: Arc<Submission>,
        git: Option<GitState>,
        after: &[RunId],
        missing_secret: Option<String>,
    ) -> Result<()> {
        let id = submission.id;
        if self.submissions.iter().any(|pending| pending.id == id) {
            self.commit().await;
        }
        if !self.current(&[id]).await?.is_empty() {
            let repeated = self.store.job(id).await?.is_some_and(|job| job == submission.job);
            return if repeated {
                Ok(())
            } else {
                Err(Error::Conflict(format!("the id {id} is taken; send another, or none")))
            };
        }
        if let Some(why) = self.board.never_fits(&Need::of(&submission)) {
            return Err(Error::Invalid(why));
        }
        self.refuse_namesake(&submission)?;
        let after = self.current(after).await?;
        let runs = submission.runs(self.last_sequence + 1, git, now(), || RunId::from_random(fastrand::u64(..)));
        self.last_sequence += runs.len() as u64;
        self.submissions.push(submission.clone());
        self.board.submit(submission, runs, &after, now());
        if let Some(why) = missing_secret {
            self.board.refuse(id, &Outcome::failed(now(), Reason::MissingSecret, why));
        }
        Ok(())
    }

    fn refuse_namesake(&self, Submission { id, job, .. }: &Submission) -> Result<()> {
        if !job.unique {
            return Ok(());
        }
        let name = job.name();
        let is_namesake = |run: &&Run| run.name == name && run.project == job.project() && run.submission() != *id;
        self.board.unfinished().find(is_namesake).map_or(Ok(()), |other| {
            let (label, state) = (other.label(), other.state());
            Err(Error::Conflict(format!("{label} is still {state}; cancel it, or run this one under another `--name`")))
        })
    }

    async fn retry(&mut self, id: RunId) -> Result<()> {
        let gone = || Error::NotFound(format!("run {id} was removed"));
        let run = self.store.run(id).await?.ok_or_else(gone)?;
        let top = self.store.run(run.submission()).await?.ok_or_else(gone)?;
        let mut again = vec![run.clone()];
        if run.members.is_some() {
            again = self
                .store
                .list(&Filter { parent: Some(id), finished_too: true, limit: u32::MAX, ..Filter::default() })
                .await?;
        }
        again.retain(|run| matches!(run.state(), State::Failed | State::Cancelled));
        if top.state() == State::Stopping {
            return Err(Error::Conflict(format!(
                "{} is stopping; wait for it with `towline wait {}`",
                top.label(),
                top.id
            )));
        } else if again.is_empty() && run.state() == State::Succeeded {
            return Err(Error::Conflict(format!(
                "{} succeeded, so there is nothing to retry; submit it again with `towline run`",
                run.label()
            )));
        } else if again.is_empty() {
            return Err(Error::Conflict(format!(
                "{} is {}; only what failed or was cancelled can be retried",
                run.label(),
                run.state()
            )));
        }
        let submission = self.store.submission(top.id).await?.ok_or_else(gone)?;
        let after = self.current(&top.waits_for).await?;
        if let Some(removed) = top.waits_for.iter().find(|id| after.iter().all(|run| run.id != **id)) {
            return Err(Error::Conflict(format!(
                "{} waited for {removed}, which was removed; submit it again with `towline run`",
                top.label()
            )));
        }
        self.refuse_namesake(&submission)?;
        self.refuse_renting_again(&submission, &top).await?;
        self.board.retry(&Arc::new(submission), top, again, &after, now());
        Ok(())
    }

    async fn refuse_renting_again(&mut self, submission: &Submission, top: &Run) -> Result<()> {
        let Some(rental) = &submission.rental else { return Ok(()) };
        let stored = self.store.credentials().await?;
        let why = if submission.job.limits.max_cost.is_some_and(|most| top.cost(now()).0 >= most.0 - 1e-9) {
            "has used up its max_cost"
        } else if rental.credentials.values().any(|name| stored.iter().all(|known| known.name != *name)) {
            "rented with a key that the server no longer has"
        } else {
            return Ok(());
        };
        Err(Error::Conflict(format!("{} {why}; submit it again with `towline run`", top.label())))
    }

    /// The runs as they are now, without those that do not exist.
    async fn current(&mut self, ids: &[RunId]) -> Result<Vec<Run>> {
        let mut runs = Vec::new();
        for &id in ids {
            match self.board.run(id) {
                Some(run) => runs.push(run.clone()),
                None => runs.extend(self.store.run(id).await?),
            }
        }
        Ok(runs)
    }

    async fn commit(&mut self) {
        self.board.dispatch(now());
        let changes = self.board.take_changes();
        let submissions = std::mem::take(&mut self.submissions);
        let result = if changes.runs.is_empty() && changes.nodes.is_empty() && changes.rentals.machines.is_empty() {
            Ok(())
        } else {
            self.store.commit(&submissions, &changes).await.map_err(Error::from)
        };
        let failed = result.is_err();
        self.written += changes.runs.len();
        if !failed {
            changes.actions.into_iter().for_each(|action| self.act(action));
            for errand in changes.rentals.errands {
                if let Errand::Forget(machine) = &errand {
                    self.disconnect(&machine.name);
                }
                let _ = self.errands.send(errand);
            }
            let rented = Rented::of(&self.board);
            self.rented.send_if_modified(|known| std::mem::replace(known, rented) != *known);
            self.watches.publish(changes.runs);
        }
        for reply in self.replies.drain(..) {
            let _ = reply.send(result.clone());
        }
        if failed {
            self.start_over().await;
        } else if self.written > BUSY_SPELL && self.board.shrink_if_small() {
            self.written = 0;
            crate::memory::give_back();
        }
    }

    /// After a failed commit the board is ahead of the store. It is read again, and every node is made to connect
    /// afresh, which repeats the reports that were lost.
    async fn start_over(&mut self) {
        self.schedulers.clear();
        self.connections.clear();
        self.online.send_replace(HashSet::new());
        self.stale.send_replace(HashMap::new());
        while let Err(error) = self.reload().await {
            let error = Error::from(error);
            let pause = Instant::now() + AFTER_FAILURE;
            while let Ok(Some(request)) = tokio::time::timeout_at(pause, self.requests.recv()).await {
                match request {
                    Request::Change(_, reply) => drop(reply.send(Err(error.clone()))),
                    Request::Look(look) => look(&self.board),
                }
            }
        }
    }

    fn act(&self, Action { node, part, verb }: Action) {
        let Some(scheduler) = self.schedulers.get(&node) else { return };
        match verb {
            Verb::Start(launch) => scheduler.ensure(part, launch),
            Verb::Stop => scheduler.cancel(part, Cancel::Gently),
            Verb::Kill => scheduler.cancel(part, Cancel::Now),
            Verb::Withdraw => scheduler.cancel(part, Cancel::IfNotStarted),
            Verb::Release => scheduler.release(part),
        }
    }
}
