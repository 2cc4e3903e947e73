//! Servers that share a database and a folder. One leads, and the others wait to take its place.

use std::{sync::Arc, time::Duration};

use axum::{
    Json, Router,
    routing::{get, post},
};
use tokio::{net::UnixListener, sync::Notify};
use towline_api::{Home, PREFIX, Server};
use towline_store::{LEASE, Store};

use crate::error::Error;

const BEAT: Duration = Duration::from_secs(2);

/// The server has stopped, since another may lead by now. It is to start afresh.
#[derive(Debug, thiserror::Error)]
#[error("this server no longer leads: {0}")]
pub struct SteppedDown(String);

/// Takes the lead if nobody has it. Unless `is_patient`, a database that does not answer is an error.
pub async fn try_to_lead(
    folder: &Home,
    database: Option<&str>,
    is_patient: bool,
) -> towline_store::Result<Option<Store>> {
    let lead = async {
        let store = Store::open(folder.path(), database).await?;
        store.lease().await.map(|()| store)
    };
    match lead.await {
        Err(towline_store::Error::Taken(_)) => Ok(None),
        Err(error) if is_patient => {
            tracing::warn!("{error}");
            tokio::time::sleep(BEAT).await;
            Ok(None)
        }
        result => result.map(Some),
    }
}

/// Answers only on its socket, and only about itself. Returns None if it is told to stop.
pub async fn wait(folder: &Home, database: Option<&str>, socket: UnixListener, own: Server) -> Option<Store> {
    let stop = Arc::new(Notify::new());
    let stopping = stop.clone();
    let refusal = "this server is a standby; send commands to the one that leads, with `towline login`";
    let router = Router::new()
        .route(&format!("{PREFIX}/server"), get(async move || Json(own)))
        .route(&format!("{PREFIX}/server/stop"), post(async move || stopping.notify_one()))
        .fallback(async move || Error::Conflict(refusal.into()));
    let lead = async {
        loop {
            if let Ok(Some(store)) = try_to_lead(folder, database, true).await {
                return store;
            }
        }
    };
    tokio::select! {
        store = lead => Some(store),
        _ = axum::serve(socket, router).with_graceful_shutdown(async move { stop.notified().await }) => None,
    }
}

/// For a server that could not take over, as when the database drops it meanwhile. The pause keeps it from spinning.
pub async fn give_way(error: anyhow::Error) -> SteppedDown {
    tokio::time::sleep(BEAT).await;
    SteppedDown(format!("{error:#}"))
}

/// Keeps the lead, and gives it up before the database could have given it to another.
pub async fn keep_lead(store: &Store) -> SteppedDown {
    loop {
        tokio::time::sleep(BEAT).await;
        match tokio::time::timeout(LEASE.saturating_sub(BEAT * 2), store.confirm()).await {
            Ok(Ok(())) => {}
            Ok(Err(error)) => return SteppedDown(error.to_string()),
            Err(_) => return SteppedDown("the database does not answer".into()),
        }
    }
}
