//! Checks one replica along the way that its requests take, and says when a retired one has drained.

use std::{
    io::{self, ErrorKind::TimedOut},
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use tokio::time::{sleep, timeout};
use towline_core::rollout::Finding;
use towline_drivers::upstream::Upstream;
use towline_protocol::locked;

use crate::{
    Gateway,
    balance::{Balancer, Replica},
    relay, upstreams,
};

/// In a row, before one that was healthy gets no more requests.
const FAILURES: u32 = 3;
/// Between the checks of one that gets no requests.
const EAGER: Duration = Duration::from_millis(250);
const LEAST_PATIENCE: Duration = Duration::from_secs(5);

/// While requests have waited this long for a byte, the replica's node is asked for a sign of life, and has that long to give it.
const SILENCE: (Duration, Duration) = (Duration::from_millis(500), Duration::from_millis(1500));

pub async fn watch(gateway: Arc<Gateway>, balancer: Arc<Balancer>, replica: Arc<Replica>) {
    tokio::select! {
        () = check_until_drained(&gateway, &balancer, &replica) => {}
        () = watch_node(&replica) => {}
    }
}

/// Failed checks would take half a minute to show that a node has frozen.
async fn watch_node(replica: &Replica) {
    loop {
        sleep(EAGER).await;
        let is_silent = replica.load.load(SeqCst) > 0 && !replica.has_spoken_within(SILENCE.0);
        let upstream = locked(&replica.upstream).clone().filter(|_| is_silent);
        if let Some(upstream) = upstream
            && timeout(SILENCE.1, upstream.ping()).await.is_err()
            && !replica.has_spoken_within(SILENCE.1)
        {
            replica.sideline();
        }
    }
}

async fn check_until_drained(gateway: &Gateway, balancer: &Balancer, replica: &Replica) {
    let tell = |finding| gateway.reports.found(replica.backend.task, finding);
    let every = Duration::from(replica.backend.check_every);
    let patience = (every * 2).max(LEAST_PATIENCE);
    let (mut known, mut failures): (Option<Arc<dyn Upstream>>, u32) = (None, 0);
    while !replica.is_retired.load(SeqCst) {
        let look = async {
            let upstream = if let Some(upstream) = known.take().filter(|upstream| !upstream.is_broken()) {
                upstream
            } else {
                let is_slow = async {
                    sleep(patience).await;
                    tell(Finding::Unhealthy { why: "it listens on no port".into(), is_answering: false });
                    std::future::pending().await
                };
                tokio::select! { upstream = upstreams::find(gateway, replica.backend.task) => upstream, never = is_slow => never }?
            };
            known = Some(upstream.clone());
            let late = |_| io::Error::new(TimedOut, format!("its health check has not answered within {patience:?}"));
            let checking = check(&*upstream, replica.backend.health_check.as_deref());
            timeout(patience, checking).await.map_err(late)?.map(|()| upstream)
        };
        let found = tokio::select! { found = look => found, () = retirement(replica) => break };
        let is_answering = replica.has_spoken_within(patience);
        // One that answers requests and has no time for its check is only busy.
        let is_busy = is_answering && found.as_ref().is_err_and(|error| error.kind() == TimedOut);
        failures = if found.is_ok() || is_busy { 0 } else { failures + 1 };
        match found {
            Ok(upstream) => {
                *locked(&replica.upstream) = Some(upstream.clone());
                balancer.note_healthy();
                tell(Finding::Healthy { takes_any_port: upstream.takes_any_port() });
            }
            Err(error) if failures >= FAILURES => {
                *locked(&replica.upstream) = None;
                tell(Finding::Unhealthy {
                    why: error.to_string(),
                    is_answering: is_answering && replica.load.load(SeqCst) > 0,
                });
                // A connection that the network has dropped without a word never shows as broken.
                if let Some(upstream) = &known
                    && timeout(SILENCE.1, upstream.ping()).await.is_err()
                {
                    known = None;
                }
            }
            Err(_) => {}
        }
        replica.idle.drop_old();
        let pause = if locked(&replica.upstream).is_some() { every } else { (EAGER * (1 + failures / 20)).min(every) };
        let _ = timeout(pause, replica.poke.notified()).await;
    }
    while replica.load.load(SeqCst) > 0 && !replica.is_gone.load(SeqCst) {
        replica.poke.notified().await;
    }
    replica.idle.drop_all();
    if !replica.is_gone.load(SeqCst) {
        tell(Finding::Drained);
    }
}

async fn retirement(replica: &Replica) {
    while !replica.is_retired.load(SeqCst) {
        replica.poke.notified().await;
    }
}

async fn check(upstream: &dyn Upstream, path: Option<&str>) -> io::Result<()> {
    let socket = upstream.dial().await?;
    // A cluster's ingress takes connections whether or not the replica does.
    let Some(asked) = path.or(upstream.headers().map(|_| "/")) else { return Ok(()) };
    let status = relay::get(upstream, socket, asked).await?.status();
    let is_well = status.as_u16() < if path.is_some() { 400 } else { 500 };
    is_well.then_some(()).ok_or_else(|| io::Error::other(format!("{asked} answers {status}")))?;
    upstream
        .is_published()
        .await
        .then_some(())
        .ok_or_else(|| io::Error::other("the cluster does not count its pod as ready"))
}
