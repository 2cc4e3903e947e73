//! Calls to the server that ride out its absence, its death and its replacement.

use std::{sync::Arc, time::Duration};

use anyhow::bail;
use towline_api::{Client, ClientError, Home};

use crate::{
    args::{Global, variable},
    daemon, output,
};

const TRIES: u32 = 5;
const WHILE_STOPPED: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub struct Connection {
    pub home: Arc<Home>,
    pub client: Client,
}

impl Connection {
    /// Does not start the server.
    pub fn passive(global: &Global) -> anyhow::Result<Self> {
        if variable("TOWLINE_SERVER").is_some() {
            bail!("TOWLINE_SERVER is set, but this version of Towline runs jobs only on this machine; unset it");
        }
        let home = Home::open()?;
        Ok(Self { client: Client::on_socket(&home.short_socket(), global.project()), home: Arc::new(home) })
    }

    pub async fn open(global: &Global) -> anyhow::Result<Self> {
        let connection = Self::passive(global)?;
        if connection.home.daemon().is_none_or(|daemon| daemon::is_outdated(&daemon)) {
            daemon::ensure(&connection.home, None).await?;
        }
        Ok(connection)
    }

    /// For a request that does no harm when it arrives twice.
    pub async fn call<T>(&self, request: impl AsyncFn(&Client) -> Result<T, ClientError>) -> anyhow::Result<T> {
        self.attempt(request, is_passing).await
    }

    /// For a request that is sent again only if it surely did not arrive.
    pub async fn call_once<T>(&self, request: impl AsyncFn(&Client) -> Result<T, ClientError>) -> anyhow::Result<T> {
        self.attempt(request, |error| matches!(error, ClientError::Unreachable(_))).await
    }

    async fn attempt<T>(
        &self,
        request: impl AsyncFn(&Client) -> Result<T, ClientError>,
        again: fn(&ClientError) -> bool,
    ) -> anyhow::Result<T> {
        for tried in 1..TRIES {
            match request(&self.client).await {
                Err(error) if again(&error) => {
                    tokio::time::sleep(daemon::LOOK_AGAIN * (tried - 1) * tried).await;
                    daemon::ensure(&self.home, None).await?;
                }
                other => return Ok(other?),
            }
        }
        Ok(request(&self.client).await?)
    }

    /// For commands that wait on a run. It brings back a server that died, and waits for one that was stopped on
    /// purpose, since starting that would undo `server stop`.
    pub async fn recover(&self, error: ClientError) -> anyhow::Result<()> {
        if !is_passing(&error) {
            return Err(error.into());
        }
        for round in 0.. {
            tokio::time::sleep(if round == 0 { daemon::LOOK_AGAIN * 5 } else { WHILE_STOPPED }).await;
            if !self.home.path().exists() {
                bail!("{} was deleted", self.home.path().display());
            } else if self.home.daemon().is_some() {
                break;
            } else if round == 5 {
                output::say("the server was stopped, and the job goes on; waiting for `towline server start`");
            }
        }
        daemon::ensure(&self.home, None).await.map(drop)
    }
}

fn is_passing(error: &ClientError) -> bool {
    match error {
        ClientError::Unreachable(_) | ClientError::Cut(_) => true,
        ClientError::Refused(failure) => failure.error == "unavailable",
        ClientError::Garbled(_) => false,
    }
}
