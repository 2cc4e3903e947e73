//! The server: routes in front, one controller behind them, and the store under both.

mod auth;
mod clouds;
mod controller;
mod endpoints;
mod error;
mod fleet;
mod listen;
mod logs;
mod memory;
mod routes;
mod ties;
mod view;
mod watches;
mod why;

use std::{
    fs::{self, File, Permissions},
    net::SocketAddr,
    os::unix::fs::{MetadataExt, PermissionsExt},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, bail};
pub use auth::ADMIN_TOKEN;
pub use fleet::NodeProgram;
pub use listen::Listen;
use tokio::{
    net::UnixListener,
    signal::unix::{SignalKind, signal},
    sync::{mpsc, watch},
    task::JoinSet,
};
use towline_api::{Daemon, Home};
use towline_core::Time;
use towline_store::Store;
pub use towline_store::redact_url;

use crate::{
    controller::Controller, fleet::Fleet, listen::Port, logs::FileChanges, routes::Undialled, watches::Watches,
};

/// How long requests that are under way get to finish when the server stops.
const DRAIN: Duration = Duration::from_secs(2);

pub struct Config {
    pub home: Home,
    /// A PostgreSQL URL. Without it the database is SQLite.
    pub database: Option<String>,
    pub daemon: Daemon,
    pub listen: Option<Listen>,
    pub node_program: NodeProgram,
}

/// What every route has.
struct App {
    home: Home,
    store: Arc<Store>,
    controller: controller::Handle,
    fleet: Fleet,
    clouds: clouds::Clouds,
    endpoints: endpoints::Endpoints,
    /// Who a caller on the Unix socket is.
    own_user: String,
    undialled: Undialled,
    ties: ties::Ties,
    url: Option<String>,
    fingerprint: Option<String>,
    watches: Arc<Watches>,
    files: FileChanges,
    stopping: watch::Sender<bool>,
    started_at: Time,
}

impl App {
    /// A team's server takes no keys from its callers.
    fn personal(&self, environment: clouds::credentials::Environment) -> clouds::credentials::Environment {
        if self.url.is_none() { environment } else { [].into() }
    }

    fn user(&self, caller: Option<&auth::Caller>) -> String {
        caller.and_then(|caller| caller.0.name()).unwrap_or(&self.own_user).into()
    }

    async fn stopped(&self) {
        let _ = self.stopping.subscribe().wait_for(|stopping| *stopping).await;
    }
}

fn now() -> Time {
    std::time::SystemTime::now().into()
}

/// Serves until it is told to stop, and calls `ready` with its port once it answers. Running jobs go on without it.
pub async fn serve(config: Config, ready: impl FnOnce(Option<SocketAddr>)) -> anyhow::Result<()> {
    let Config { home, database, daemon, listen, node_program } = config;
    memory::keep_little_in_reserve();
    let lock = take_home(&home).await?;
    let port = match &listen {
        Some(listen) => Some(Port::open(listen, &home, &daemon.hostname).await?),
        None => None,
    };
    let store = Arc::new(Store::open(home.path(), database.as_deref()).await?);
    let (files, started) = (store.files.clone(), std::time::SystemTime::now() - Duration::from_millis(10));
    std::thread::spawn(move || files.remove_partial(started));
    let watches = Arc::new(Watches::default());
    let (observer, observations) = mpsc::unbounded_channel();
    let fleet = Fleet::load(store.clone(), observer, node_program, listen.is_none_or(|listen| listen.local)).await?;
    let (errands, to_run) = mpsc::unbounded_channel();
    let (controller, handle) = Controller::load(store.clone(), watches.clone(), observations, errands).await?;
    store.nodes().await?.iter().for_each(|node| fleet.reach(node));
    let mut controller = tokio::spawn(controller.run());

    let socket = open_socket(&home).with_context(|| format!("cannot listen on {}", home.socket().display()))?;
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let app = Arc::new(App {
        home,
        store,
        controller: handle,
        fleet,
        clouds: clouds::Clouds::default(),
        endpoints: endpoints::Endpoints::new(port.as_ref())?,
        own_user: nix::unistd::User::from_uid(nix::unistd::getuid())
            .ok()
            .flatten()
            .map_or("admin".into(), |user| towline_core::name::slug(&user.name)),
        undialled: Undialled::default(),
        ties: ties::Ties::default(),
        url: port.as_ref().map(|port| port.url.clone()),
        fingerprint: port.as_ref().and_then(|port| port.fingerprint.clone()),
        watches,
        files: FileChanges::start(),
        stopping: watch::Sender::new(false),
        started_at: now(),
    });
    let renting = tokio::spawn(clouds::serve(app.clone(), to_run));
    let watching = tokio::spawn(ties::watch(app.clone()));
    let proxying = tokio::spawn(endpoints::serve(app.clone()));
    let stopped = |app: Arc<App>| async move { app.stopped().await };
    let (router, address, mut serving) =
        (routes::router(app.clone()), port.as_ref().map(|port| port.address), JoinSet::new());
    if let Some(port) = port {
        auth::write_admin_token(&app).await?;
        let guarded = router.clone().layer(axum::middleware::from_fn_with_state(app.clone(), auth::require_token));
        serving.spawn(axum::serve(port, guarded).with_graceful_shutdown(stopped(app.clone())).into_future());
    }
    serving.spawn(axum::serve(socket, router).with_graceful_shutdown(stopped(app.clone())).into_future());
    app.home.set_daemon(Some(&daemon))?;
    tracing::info!(
        "Towline {} is serving {}",
        daemon.version,
        app.url.clone().unwrap_or(app.home.path().display().to_string())
    );
    ready(address);

    tokio::select! {
        () = app.stopped() => {}
        () = app.files.deleted(&lock) => tracing::warn!("the home folder was deleted"),
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
        ended = &mut controller => bail!("the controller ended: {ended:?}"),
    }
    app.stopping.send_replace(true);
    // If the home was deleted, these may be another server's by now.
    if lock.metadata()?.nlink() > 0 {
        let _ = fs::remove_file(app.home.socket());
        let _ = app.home.set_daemon(None);
    }
    let _ = tokio::time::timeout(DRAIN, serving.join_all()).await;
    controller.abort();
    renting.abort();
    proxying.abort();
    watching.abort();
    app.fleet.disconnect_all();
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

fn open_socket(home: &Home) -> std::io::Result<UnixListener> {
    let _ = fs::remove_file(home.socket());
    let listener = UnixListener::bind(home.short_socket())?;
    fs::set_permissions(home.socket(), Permissions::from_mode(0o600))?;
    Ok(listener)
}
