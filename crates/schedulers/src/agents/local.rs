//! The `local` target: an agent that the server starts as its own child.

use std::{io, process::Stdio, time::Duration};

use tokio::{process::Command, time::Instant};
use towline_core::job::LOCAL_TARGET;

use super::{Identity, converse};
use crate::Observations;

/// An agent that keeps failing is started no more often than this.
const RESTART_INTERVAL: Duration = Duration::from_millis(500);

/// Runs the agent, and starts another whenever it ends. The next one adopts the tasks of the last.
pub async fn keep_running(agent: std::process::Command, observations: Observations) {
    let mut agent = Command::from(agent);
    agent.stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0);
    loop {
        let began = Instant::now();
        match run_once(&mut agent, &observations).await {
            Ok(()) => tracing::info!("the local agent ended; starting another"),
            Err(error) => tracing::warn!("the local agent failed: {error}; starting another"),
        }
        tokio::time::sleep_until(began + RESTART_INTERVAL).await;
    }
}

async fn run_once(agent: &mut Command, observations: &Observations) -> io::Result<()> {
    let mut child = agent.spawn()?;
    let (from, to) = child.stdout.take().zip(child.stdin.take()).expect("both are piped");
    let identity = Identity { node: LOCAL_TARGET.into(), target: LOCAL_TARGET.into() };
    let result = converse(from, to, &identity, observations).await;
    let _ = child.kill().await;
    result
}
