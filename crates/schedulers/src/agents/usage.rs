//! Keeps a node's samples of what its tasks use, for as long as any is running.

use std::{io, time::Duration};

use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use towline_protocol::service::{Sample, Service};

use super::{Agent, link::Running};

/// Shorter tasks are not measured.
const WORTH_MEASURING: Duration = Duration::from_secs(1);
const AFTER_FAILURE: Duration = Duration::from_secs(10);

pub async fn record(agent: &Agent, running: &Running) {
    let mut changes = running.subscribe();
    loop {
        let _ = changes.wait_for(|running| !running.is_empty()).await;
        tokio::time::sleep(WORTH_MEASURING).await;
        if !running.borrow().values().any(|going| going.since.elapsed() >= WORTH_MEASURING) {
            continue;
        }
        let all_ended = async { drop(changes.wait_for(std::collections::HashMap::is_empty).await) };
        let measure = async {
            let _ = copy_samples(agent, running)
                .await
                .inspect_err(|error| tracing::debug!("no samples from {}: {error}", agent.node));
            tokio::time::sleep(AFTER_FAILURE).await;
        };
        tokio::select! {
            () = all_ended => {}
            () = measure => {}
        }
    }
}

async fn copy_samples(agent: &Agent, running: &Running) -> io::Result<()> {
    let stream = agent.transport.open(Service::Watch).await?;
    let mut from = BufReader::new(stream.socket()?);
    loop {
        let mut line = Vec::new();
        (&mut from).take(1 << 20).read_until(b'\n', &mut line).await?;
        let sample: Sample = serde_json::from_slice(&line)?;
        if let Some(part) = sample.key.parse().ok().filter(|part| running.borrow().contains_key(part)) {
            agent.store.add_sample(part, sample);
        }
    }
}
