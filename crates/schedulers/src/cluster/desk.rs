//! A cluster's side of its connection to the controller.

use std::{
    any::Any,
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex},
};

use futures_util::future::{BoxFuture, OptionFuture};
use tokio::{
    sync::{mpsc, oneshot, watch},
    task::JoinSet,
};
use towline_core::{
    Cpus, Run, RunId, Time,
    board::{Launch, Report},
    job::Resources,
    node::Node,
    run::{Cause, End, Part},
};
use towline_protocol::locked;

use crate::{Cancel, ConnectionId, Observation, Scheduler, agents::Agent};

pub enum Message {
    Start(Part, Box<Launch>),
    Cancel(Part, Cancel),
    Release(Part),
    Chore(BoxFuture<'static, ()>),
    Close,
}

struct Handle(mpsc::UnboundedSender<Message>);

impl Scheduler for Handle {
    fn ensure(&self, part: Part, launch: Box<Launch>) {
        let _ = self.0.send(Message::Start(part, launch));
    }

    fn cancel(&self, part: Part, how: Cancel) {
        let _ = self.0.send(Message::Cancel(part, how));
    }

    fn release(&self, part: Part) {
        let _ = self.0.send(Message::Release(part));
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let _ = self.0.send(Message::Close);
    }
}

pub struct Desk {
    agent: Arc<Agent>,
    connection: ConnectionId,
    messages: mpsc::UnboundedSender<Message>,
    releases: Mutex<HashMap<Part, oneshot::Sender<()>>>,
}

/// Tells of the end of the connection, also when the conversation is dropped in the middle.
pub struct Presence(Arc<Agent>, ConnectionId);

impl Drop for Presence {
    fn drop(&mut self) {
        self.0.session.send_replace(None);
        let _ = self.0.observations.send(Observation::Disconnected { connection: self.1 });
    }
}

/// An attempt that the controller wants here.
pub struct Handed {
    pub part: Part,
    pub launch: Box<Launch>,
    pub stop: watch::Receiver<Option<Cancel>>,
}

impl Desk {
    pub fn new(agent: &Arc<Agent>) -> (Self, mpsc::UnboundedReceiver<Message>) {
        let (messages, inbox) = mpsc::unbounded_channel();
        (
            Self { agent: agent.clone(), connection: crate::new_connection(), messages, releases: Mutex::default() },
            inbox,
        )
    }

    pub fn open<T: Any + Send + Sync>(&self, session: &Arc<T>, node: Node, holding: HashSet<Part>) -> Presence {
        let node = Node {
            id: self.agent.node.clone(),
            target: self.agent.target.name.clone(),
            is_cluster: true,
            version: env!("CARGO_PKG_VERSION").into(),
            ..node
        };
        let _ = self.agent.observations.send(Observation::Connected {
            connection: self.connection,
            node: Box::new(node),
            holding,
            scheduler: Box::new(Handle(self.messages.clone())),
        });
        self.agent.session.send_replace(Some(Arc::<T>::downgrade(session)));
        Presence(self.agent.clone(), self.connection)
    }

    /// Gives each attempt to `follow`, once that is done with the run's attempt before.
    pub async fn hand_out<F: Future<Output = ()> + Send + 'static>(
        &self,
        mut inbox: mpsc::UnboundedReceiver<Message>,
        follow: impl Fn(Handed) -> F,
    ) {
        let (mut chores, mut latest) = (JoinSet::new(), HashMap::<RunId, (u32, watch::Sender<Option<Cancel>>)>::new());
        while let Some(message) = inbox.recv().await {
            while let Some(done) = chores.try_join_next() {
                if let Ok(Some(run)) = done
                    && latest.get(&run).is_some_and(|(_, stop)| stop.is_closed())
                {
                    latest.remove(&run);
                }
            }
            match message {
                Message::Start(part, launch) => {
                    let (order, stop) = watch::channel(None);
                    let (before, turn) = (latest.insert(part.run, (part.attempt, order)), stop.clone());
                    let (following, busy) = (follow(Handed { part, launch, stop }), self.agent.busy.subscribe());
                    chores.spawn(async move {
                        OptionFuture::from(before.as_ref().map(|(_, stop)| stop.closed())).await;
                        following.await;
                        drop((turn, busy));
                        Some(part.run)
                    });
                }
                Message::Cancel(part, how) => {
                    if let Some((_, stop)) = latest.get(&part.run).filter(|(attempt, _)| *attempt == part.attempt) {
                        stop.send_modify(|stop| *stop = stop.filter(|stop| *stop == Cancel::Now).or(Some(how)));
                    }
                }
                Message::Release(part) => self.release(part),
                Message::Chore(chore) => drop(chores.spawn(async {
                    chore.await;
                    None
                })),
                Message::Close => return,
            }
        }
    }

    /// The chore ends with the connection. The next one does its work again.
    pub fn spawn(&self, chore: impl Future<Output = ()> + Send + 'static) {
        let _ = self.messages.send(Message::Chore(Box::pin(chore)));
    }

    pub fn report(&self, part: Part, report: Report) {
        let _ = self.agent.observations.send(Observation::Reported { connection: self.connection, part, report });
    }

    pub fn set_stale(&self, why: Option<String>) {
        let _ = self.agent.observations.send(Observation::Stale { connection: self.connection, why });
    }

    pub fn release(&self, part: Part) {
        locked(&self.releases).remove(&part);
    }

    /// Reports the end of each rank, and returns once they are on disk, unless nothing of the attempt has run.
    pub async fn finish(&self, part: Part, ends: Vec<End>) {
        let mut ends: Vec<(Part, End)> = (0..).zip(ends).map(|(rank, end)| (Part { rank, ..part }, end)).collect();
        for (_, end) in &mut ends {
            end.resumes = self.agent.target.has_pods() && end.cause == Some(Cause::Preempted);
        }
        let is_released = |end: &End| end.cause != Some(Cause::Withdrawn);
        ends.sort_by_key(|(_, end)| is_released(end));
        let (release, released) = oneshot::channel();
        locked(&self.releases)
            .extend(ends.last().filter(|(_, end)| is_released(end)).map(|(last, _)| (*last, release)));
        for (part, end) in ends {
            self.report(part, Report::Ended(end));
        }
        let _ = released.await;
    }

    /// By rank: whether the attempt's start is recorded. Also the retries that are used.
    pub async fn progress(&self, part: Part, nodes: u32) -> (Vec<bool>, u32) {
        let run = self.live(part.run).await;
        let attempt = run.as_ref().and_then(Run::live_attempt).filter(|attempt| attempt.number == part.attempt);
        let has_started = |rank| attempt.is_some_and(|attempt| attempt.ranks[rank as usize].started_at.is_some());
        ((0..nodes).map(has_started).collect(), run.as_ref().map_or(0, |run| run.retries_used))
    }

    /// For a rank in a pod, which sees its cards as the only ones.
    pub fn report_place(&self, part: Part, wanted: &Resources, host: &str) {
        let gpus = (0..wanted.gpus).map(|index| index.to_string()).collect();
        self.report(part, Report::Placed { host: host.into(), gpus, cpus: wanted.cpus.unwrap_or(Cpus::ONE) });
    }

    pub fn report_start(&self, part: Part, wanted: &Resources, host: &str, at: Time) {
        self.report_place(part, wanted, host);
        self.report(part, Report::Started { at, port: 0 });
    }

    /// The run as it is recorded, if it has an attempt going on this cluster.
    pub async fn live(&self, run: RunId) -> Option<Run> {
        loop {
            match self.agent.store.run(run).await {
                Ok(run) => {
                    let is_here = |attempt: &towline_core::run::Attempt| attempt.target == self.agent.target.name;
                    return run.filter(|run| run.live_attempt().is_some_and(is_here));
                }
                Err(_) => tokio::time::sleep(std::time::Duration::from_secs(1)).await,
            }
        }
    }
}

pub fn end(cause: Cause, detail: Option<&str>) -> End {
    End::because(cause, Time(towline_protocol::now()), detail)
}
