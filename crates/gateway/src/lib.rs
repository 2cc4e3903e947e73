//! The gateway: one port for each service and notebook, so that none shares an origin with another.
//!
//! It is a process of its own, and goes on with the server's last word while that is away.

mod admit;
mod balance;
pub mod connections;
mod dial_back;
mod endpoints;
mod forwarding;
mod handover;
mod health;
mod http;
mod link;
pub mod links;
mod load;
mod models;
mod ports;
mod read_ahead;
mod relay;
pub mod tls;
mod upstreams;
pub mod wire;

use std::{
    net::IpAddr,
    path::PathBuf,
    sync::{Arc, atomic::AtomicBool},
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;
use towline_api::{Client, Home};
use towline_core::{Period, Time};

pub use self::{handover::forward, ports::bind};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Settings {
    /// No other gateway has it, before or after.
    pub id: String,
    pub address: IpAddr,
    /// Where nodes reach it.
    pub host: String,
    /// The files of a certificate chain and its key.
    pub certificate: Option<(PathBuf, PathBuf)>,
    /// Their forwarding headers are believed.
    pub trusted_proxies: Vec<IpNet>,
    /// How long it serves without a word from the server, which may have revoked a token meanwhile.
    pub patience: Option<Period>,
}

struct Gateway {
    settings: Settings,
    client: Client,
    /// The server's, if that has started this gateway.
    home: Option<Home>,
    tls: Option<TlsAcceptor>,
    keys: watch::Sender<wire::Keys>,
    endpoints: endpoints::Endpoints,
    ports: ports::Ports,
    dial_back: dial_back::DialBack,
    reports: link::Reports,
    tokens: models::tokens::Counts,
    /// The gateway before it still has the ports.
    is_heir: AtomicBool,
}

fn now() -> Time {
    std::time::SystemTime::now().into()
}

/// One that the server has started, with its `home`, returns when nothing is left to serve. Any other only fails.
pub async fn serve(settings: Settings, client: Client, home: Option<Home>) -> anyhow::Result<()> {
    let tls =
        settings.certificate.as_ref().map(|(chain, key)| tls::acceptor(chain, key, &tls::ANY_HTTP)).transpose()?;
    let predecessor = handover::find_predecessor(home.as_ref()).await;
    let gateway = Arc::new(Gateway {
        ports: ports::Ports::new(settings.address),
        tls: tls.map(|(acceptor, _)| acceptor),
        keys: watch::Sender::default(),
        endpoints: endpoints::Endpoints::default(),
        dial_back: dial_back::DialBack::new()?,
        reports: link::Reports::default(),
        tokens: models::tokens::Counts::default(),
        is_heir: predecessor.is_some().into(),
        settings,
        client,
        home,
    });
    tokio::select! {
        ended = link::follow(&gateway) => ended,
        Err(error) = handover::serve(&gateway, predecessor) => Err(error.into()),
    }
}
