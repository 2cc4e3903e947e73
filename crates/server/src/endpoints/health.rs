//! Checks one replica along the way that its requests take, and says when a retired one has drained.

use std::{
    io,
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use hyper::{Request, header::HOST};
use tokio::time::{sleep, timeout};
use towline_core::board::Finding;
use towline_protocol::locked;
use towline_schedulers::way::Way;

use super::{
    balance::{Balancer, Replica},
    http,
};
use crate::{App, controller::Change};

/// In a row, before one that was healthy gets no more requests.
const FAILURES: u32 = 3;
/// Between the checks of one that gets no requests.
const EAGER: Duration = Duration::from_millis(250);
const LEAST_PATIENCE: Duration = Duration::from_secs(5);

pub async fn watch(app: Arc<App>, balancer: Arc<Balancer>, replica: Arc<Replica>) {
    let tell = async |finding| drop(app.controller.change(Change::Checked(replica.backend.part, finding)).await);
    let every = Duration::from(replica.backend.check_every);
    let patience = (every * 2).max(LEAST_PATIENCE);
    let (mut known, mut failures): (Option<Arc<dyn Way>>, u32) = (None, 0);
    while !replica.is_retired.load(SeqCst) {
        let look = async {
            let way = if let Some(way) = known.take().filter(|way| !way.is_broken()) {
                way
            } else {
                let is_slow = async {
                    sleep(patience).await;
                    tell(Finding::Unhealthy("it listens on no port".into())).await;
                    std::future::pending().await
                };
                tokio::select! { way = find_way(&app, &replica) => way, never = is_slow => never }?
            };
            known = Some(way.clone());
            let late = |_| io::Error::other(format!("its health check has not answered within {patience:?}"));
            timeout(patience, check(&*way, replica.backend.health_check.as_deref())).await.map_err(late)?.map(|()| way)
        };
        let found = tokio::select! { found = look => found, () = retirement(&replica) => break };
        failures = if found.is_ok() { 0 } else { failures + 1 };
        match found {
            Ok(way) => {
                *locked(&replica.way) = Some(way.clone());
                balancer.changed.notify_waiters();
                tell(Finding::Healthy { takes_any_port: way.takes_any_port() }).await;
            }
            Err(error) if failures >= FAILURES => {
                *locked(&replica.way) = None;
                tell(Finding::Unhealthy(error.to_string())).await;
            }
            Err(_) => {}
        }
        replica.idle.drop_old();
        let pause = if locked(&replica.way).is_some() { every } else { (EAGER * (1 + failures / 20)).min(every) };
        let _ = timeout(pause, replica.poke.notified()).await;
    }
    while replica.load.load(SeqCst) > 0 && !replica.is_gone.load(SeqCst) {
        replica.poke.notified().await;
    }
    replica.idle.drop_all();
    if !replica.is_gone.load(SeqCst) {
        tell(Finding::Drained).await;
    }
}

async fn retirement(replica: &Replica) {
    while !replica.is_retired.load(SeqCst) {
        replica.poke.notified().await;
    }
}

async fn find_way(app: &App, replica: &Replica) -> io::Result<Arc<dyn Way>> {
    let node = &replica.backend.node;
    let agent = app.fleet.agent(node).filter(|_| app.controller.online.borrow().contains(node));
    agent.ok_or_else(|| io::Error::other(format!("{node} is offline")))?.way_to(replica.backend.part).await
}

async fn check(way: &dyn Way, path: Option<&str>) -> io::Result<()> {
    let (socket, gateway) = (way.dial().await?, way.headers());
    // A gateway takes connections whether or not the replica does.
    let Some(asked) = path.or(gateway.as_ref().map(|_| "/")) else { return Ok(()) };
    let mut request = Request::get(asked).header(HOST, "localhost").body(http::no_body()).map_err(io::Error::other)?;
    if let Some(headers) = gateway {
        request.headers_mut().extend(headers.await?);
    }
    let answer = async { http::handshake(socket).await?.send_request(request).await };
    let status = answer.await.map_err(|_| io::Error::other(format!("it gives no HTTP answer to {asked}")))?.status();
    let is_well = status.as_u16() < if path.is_some() { 400 } else { 500 };
    is_well.then_some(()).ok_or_else(|| io::Error::other(format!("{asked} answers {status}")))?;
    way.is_published().then_some(()).ok_or_else(|| io::Error::other("the cluster does not count its pod as ready"))
}
