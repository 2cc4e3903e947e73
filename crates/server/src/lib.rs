//! The server: routes in front, one controller behind them, and the store under both.

mod controller;
mod error;
mod logs;
mod routes;
mod view;
mod watches;
mod why;

use std::{
    fs::{self, File, Permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
    process::Command,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, bail};
use tokio::{
    net::UnixListener,
    signal::unix::{SignalKind, signal},
    sync::{mpsc, watch},
};
use towline_api::{Daemon, Home};
use towline_core::Time;
use towline_schedulers::agents::local;
use towline_store::Store;
pub use towline_store::redact_url;

use crate::{controller::Controller, logs::FileChanges, watches::Watches};

/// How long requests that are under way get to finish when the server stops.
const DRAIN: Duration = Duration::from_secs(2);

pub struct Config {
    pub home: Home,
    /// A PostgreSQL URL. Without it the database is SQLite.
    pub database: Option<String>,
    pub daemon: Daemon,
    /// The command that runs an agent, given its folder and the folder for finished logs.
    pub agent: fn(&Path, &Path) -> Command,
}

/// What every route has.
struct App {
    home: Home,
    store: Arc<Store>,
    controller: controller::Handle,
    watches: Arc<Watches>,
    files: FileChanges,
    stopping: watch::Sender<bool>,
    started_at: Time,
}

impl App {
    async fn stopped(&self) {
        let _ = self.stopping.subscribe().wait_for(|stopping| *stopping).await;
    }
}

fn now() -> Time {
    std::time::SystemTime::now().into()
}

/// Serves until it is told to stop, and calls `ready` once it answers. Running jobs go on without it.
pub async fn serve(config: Config, ready: impl FnOnce()) -> anyhow::Result<()> {
    let Config { home, database, daemon, agent } = config;
    let _lock = take_home(&home).await?;
    let store = Arc::new(Store::open(home.path(), database.as_deref()).await?);
    let watches = Arc::new(Watches::default());
    let (observer, observations) = mpsc::unbounded_channel();
    let local_agent = tokio::spawn(local::keep_running(agent(&store.logs.local.0, &store.logs.kept), observer));
    let (controller, handle) = Controller::load(store.clone(), watches.clone(), observations).await?;
    let mut controller = tokio::spawn(controller.run());

    let listener = listen(&home).with_context(|| format!("cannot listen on {}", home.socket().display()))?;
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    home.set_daemon(Some(&daemon))?;
    let stopping = watch::Sender::new(false);
    let app = Arc::new(App {
        home,
        store,
        controller: handle,
        watches,
        files: FileChanges::start(),
        stopping,
        started_at: now(),
    });
    let draining = app.clone();
    let serving = axum::serve(listener, routes::router(app.clone()))
        .with_graceful_shutdown(async move { draining.stopped().await });
    let serving = tokio::spawn(serving.into_future());
    tracing::info!("Towline {} is serving {}", daemon.version, app.home.path().display());
    ready();

    tokio::select! {
        () = app.stopped() => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
        ended = &mut controller => bail!("the controller ended: {ended:?}"),
    }
    app.stopping.send_replace(true);
    let _ = fs::remove_file(app.home.socket());
    let _ = app.home.set_daemon(None);
    let _ = tokio::time::timeout(DRAIN, serving).await;
    local_agent.abort();
    controller.abort();
    let _ = tokio::time::timeout(DRAIN, app.store.close()).await;
    tracing::info!("stopped");
    Ok(())
}

async fn take_home(home: &Home) -> anyhow::Result<File> {
    let lock = home.server_lock().with_context(|| format!("cannot write in {}", home.path().display()))?;
    // Clients hold it for an instant, to see whether a server lives.
    for _ in 0..20 {
        if lock.try_lock().is_ok() {
            return Ok(lock);
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    let holder = home.daemon().map(|other| format!(" (pid {} on {})", other.pid, other.hostname)).unwrap_or_default();
    bail!("another server{holder} is using {}; stop it, or set TOWLINE_HOME to another folder", home.path().display())
}

fn listen(home: &Home) -> std::io::Result<UnixListener> {
    let _ = fs::remove_file(home.socket());
    let listener = UnixListener::bind(home.short_socket())?;
    fs::set_permissions(home.socket(), Permissions::from_mode(0o600))?;
    Ok(listener)
}
