//! Machines that run a Towline agent. One protocol serves them all, over any [`Transport`].

mod folders;
mod link;
pub mod local;
mod render;
mod results;
mod spools;
pub mod ssh;
pub(crate) mod translate;
mod transport;
mod usage;

use std::{
    io,
    sync::{Arc, Weak},
    time::Duration,
};

pub(crate) use link::read_line;
pub(crate) use results::Results;
pub(crate) use spools::Spools;
use tokio::{sync::watch, time::Instant};
use towline_core::{RunId, board::Launch, target::Settings};
use towline_protocol::service::{CONNECTED, Service};
use towline_store::Store;
pub use transport::{Stream, Transport};

use crate::{Observations, batch::Session};

/// A node that keeps failing is tried no more often than the first of these, and no less than the second.
const RETRY: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(30));

/// One node, and the way to it.
pub struct Agent {
    pub node: String,
    pub target: Settings,
    pub transport: Arc<dyn Transport>,
    pub store: Arc<Store>,
    pub observations: Observations,
    /// Other targets that run their work on this node.
    guests: Vec<Settings>,
    /// On a cluster's login node, while it is connected.
    pub(crate) session: watch::Sender<Weak<Session>>,
}

impl Agent {
    pub fn new(
        node: String,
        target: Settings,
        guests: Vec<Settings>,
        transport: Arc<dyn Transport>,
        store: Arc<Store>,
        observations: Observations,
    ) -> Self {
        Self { node, target, transport, store, observations, guests, session: watch::Sender::default() }
    }

    fn settings_for(&self, launch: &Launch) -> &Settings {
        self.guests.iter().find(|guest| guest.name == launch.target).unwrap_or(&self.target)
    }

    pub(crate) fn session(&self) -> Option<Arc<Session>> {
        self.session.borrow().upgrade()
    }

    /// Waits until its cluster is connected, or the connection has `failed`.
    pub async fn await_session(&self, patience: Duration, failed: impl Future) {
        let mut session = self.session.subscribe();
        tokio::select! {
            _ = tokio::time::timeout(patience, session.wait_for(|session| session.strong_count() > 0)) => {}
            _ = failed => {}
        }
    }

    /// Starts the service where the task runs.
    pub async fn enter(&self, key: String, service: Service) -> io::Result<Stream> {
        if !self.target.is_cluster() {
            return self.transport.open(service).await;
        }
        let stream = self.transport.open(Service::Relay { key, service: Box::new(service) }).await?;
        match stream.line().await.unwrap_or("the job has ended".into()) {
            line if line == CONNECTED => Ok(stream),
            why => Err(io::Error::other(why)),
        }
    }

    /// For nodes that the server reaches out to. `ended` hears why each connection ended.
    pub async fn keep_connected(self: Arc<Self>, ended: impl Fn(String)) {
        let mut pause = RETRY.0;
        loop {
            let began = Instant::now();
            let result = self.converse().await;
            let was_brief = began.elapsed() < RETRY.1 && result.is_err() && !self.target.is_local();
            pause = if was_brief {
                (pause * 2).min(RETRY.1).min(self.target.check_in().into()).max(RETRY.0)
            } else {
                RETRY.0
            };
            ended(result.map_or_else(|error| error.to_string(), |()| "its agent ended".into()));
            tokio::time::sleep_until(began + pause).await;
        }
    }

    /// Deletes what the node has of these runs.
    pub async fn forget(&self, runs: &[RunId]) -> io::Result<()> {
        let ids: Vec<&str> = runs.iter().map(RunId::as_str).collect();
        let lines = ids.join("\n") + "\n\n";
        let tell = move |socket: &mut std::os::unix::net::UnixStream| {
            io::Write::write_all(socket, lines.as_bytes())?;
            io::Read::read_exact(socket, &mut [0])
        };
        self.transport.open(Service::Forget).await?.blocking(tell).await
    }
}
