//! Machines that run a Towline agent. One protocol serves them all, over any byte stream.

pub mod local;
mod translate;

use std::{
    io,
    sync::atomic::{AtomicU64, Ordering},
};

use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader},
    sync::mpsc,
};
use towline_core::{board::Launch, run::Part};
use towline_protocol::{
    VERSION,
    message::{self, Order, Report},
};

use crate::{Cancel, Observation, Observations, Scheduler};

/// Who is at the other end of a stream.
pub struct Identity {
    pub node: String,
    pub target: String,
}

/// An order as it waits to be sent. Starts are rendered only then, off the controller's task.
enum Outgoing {
    Start(Part, Box<Launch>),
    Other(Order),
}

struct Link(mpsc::UnboundedSender<Outgoing>);

impl Scheduler for Link {
    fn ensure(&self, part: Part, launch: Box<Launch>) {
        let _ = self.0.send(Outgoing::Start(part, launch));
    }

    fn cancel(&self, part: Part, how: Cancel) {
        let key = part.to_string();
        let _ = self.0.send(Outgoing::Other(match how {
            Cancel::Gently => Order::Stop { key },
            Cancel::Now => Order::Kill { key },
            Cancel::IfNotStarted => Order::Withdraw { key },
        }));
    }

    fn release(&self, part: Part) {
        let _ = self.0.send(Outgoing::Other(Order::Release { key: part.to_string() }));
    }
}

/// Speaks with one agent until the stream ends or the controller drops its [`Scheduler`].
pub async fn converse(
    from: impl AsyncRead + Unpin,
    to: impl AsyncWrite + Unpin,
    identity: &Identity,
    observations: &Observations,
) -> io::Result<()> {
    static CONNECTIONS: AtomicU64 = AtomicU64::new(0);
    let connection = CONNECTIONS.fetch_add(1, Ordering::Relaxed);
    let mut lines = BufReader::with_capacity(64 << 10, from).lines();
    let first = lines.next_line().await?.ok_or_else(|| io::Error::other("the agent ended before it said hello"))?;
    let Report::Hello(hello) = serde_json::from_str(&first)? else {
        return Err(io::Error::other("the agent did not say hello"));
    };
    if hello.protocol != VERSION {
        let older = if hello.protocol < VERSION { "agent" } else { "server" };
        let (theirs, ours) = (&hello.version, env!("CARGO_PKG_VERSION"));
        return Err(io::Error::other(format!(
            "agent {theirs} and server {ours} speak different protocols; upgrade the {older}"
        )));
    }
    let (link, orders) = mpsc::unbounded_channel();
    let holding = hello.holding.iter().filter_map(|key| key.parse().ok()).collect();
    let node = translate::node(identity, hello);
    let _ = observations.send(Observation::Connected { connection, node, holding, scheduler: Box::new(Link(link)) });
    let listen = async {
        while let Some(line) = lines.next_line().await? {
            // A report that only a later version knows is passed over.
            if let Some((part, report)) = serde_json::from_str(&line).ok().and_then(translate::report) {
                let _ = observations.send(Observation::Reported { connection, part, report });
            }
        }
        Ok(())
    };
    let result = tokio::select! {
        result = listen => result,
        result = speak(to, orders) => result,
    };
    let _ = observations.send(Observation::Disconnected { connection });
    result
}

async fn speak(mut to: impl AsyncWrite + Unpin, mut orders: mpsc::UnboundedReceiver<Outgoing>) -> io::Result<()> {
    let mut group = Vec::new();
    while orders.recv_many(&mut group, 64).await > 0 {
        let mut lines = Vec::new();
        for outgoing in group.drain(..) {
            let order = match outgoing {
                Outgoing::Start(part, launch) => Order::Start(Box::new(translate::task(part, &launch))),
                Outgoing::Other(order) => order,
            };
            message::encode(&order, &mut lines);
        }
        to.write_all(&lines).await?;
        to.flush().await?;
    }
    Ok(())
}
