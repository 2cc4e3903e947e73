//! Machines that run a Towline agent. One protocol serves them all, over any [`Transport`].

mod link;
pub mod local;
mod render;
mod results;
mod spools;
pub mod ssh;
mod translate;
mod transport;
mod usage;

use std::{io, sync::Arc, time::Duration};

use tokio::time::Instant;
use towline_core::{RunId, target::Settings};
use towline_protocol::service::Service;
use towline_store::Store;
pub use transport::{Stream, Transport};

use crate::Observations;

/// A node that keeps failing is tried no more often than the first of these, and no less than the second.
const RETRY: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(30));

/// One node, and the way to it.
pub struct Agent {
    pub node: String,
    pub target: Settings,
    pub transport: Arc<dyn Transport>,
    pub store: Arc<Store>,
    pub observations: Observations,
}

impl Agent {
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
