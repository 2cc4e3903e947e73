//! The server: routes in front, one controller behind them, and the store under both.

mod agents;
mod auth;
mod batches;
mod budgets;
mod clouds;
mod controller;
mod dashboard;
mod endpoints;
mod error;
mod executor;
mod fleet;
mod gpus;
mod inputs;
mod listen;
mod logs;
mod memory;
mod metrics;
mod objectives;
mod owner_processes;
mod replacing;
mod retention;
mod routes;
mod scenarios;
mod schedules;
mod sign_on;
mod stacks;
mod standby;
mod team;
mod tenants;
mod usage;
mod view;
mod watches;
mod webhooks;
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
pub use endpoints::GatewayProgram;
pub use fleet::NodeProgram;
pub use listen::Listen;
pub use standby::SteppedDown;
use tokio::{
    net::UnixListener,
    signal::unix::{SignalKind, signal},
    sync::{mpsc, watch},
    task::JoinSet,
};
use towline_api::{Daemon, Home};
use towline_core::{Run, RunId, Time};
use towline_store::Store;
pub use towline_store::{backup, redact_url};

use crate::{
    auth::Listener,
    controller::{Controller, Published},
    fleet::Fleet,
    listen::{Peer, Port, Socket},
    logs::FileChanges,
    routes::Undialled,
    team::Team,
    watches::Watches,
};

/// How long requests that are under way get to finish when the server stops.
const DRAIN: Duration = Duration::from_secs(2);

pub struct Config {
    pub home: Home,
    /// A PostgreSQL URL. Without it the database is SQLite.
    pub database: Option<String>,
    /// Where servers that take over from each other keep their files. Without it, that is the home.
    pub shared: Option<std::path::PathBuf>,
    /// It has led before, so a database that does not answer is no mistake in its settings.
    pub has_led: bool,
    /// It was told to use another database than before, so that one may be empty.
    pub changes_database: bool,
    pub daemon: Daemon,
    pub listen: Option<Listen>,
    pub node_program: NodeProgram,
    pub gateway_program: GatewayProgram,
}

/// What every route has.
struct App {
    home: Home,
    /// Has the files that go with the database: the home, or the shared folder.
    folder: Home,
    store: Arc<Store>,
    controller: controller::Handle,
    published: Arc<Published>,
    fleet: Fleet,
    clouds: clouds::Clouds,
    generations: routes::OpenGenerations,
    endpoints: endpoints::Endpoints,
    team: Arc<Team>,
    lockout: auth::Lockout,
    one_time_tokens: auth::one_time_tokens::OneTimeTokens,
    sign_ons: sign_on::pending::Pending,
    /// Of the port that a personal daemon opens for it.
    dashboard_url: tokio::sync::OnceCell<String>,
    stalled: Arc<towline_gateway::connections::Stalled>,
    agents: agents::Agents,
    undialled: Undialled,
    owner_processes: owner_processes::OwnerProcesses,
    retention_changed: tokio::sync::Notify,
    scenario_added: tokio::sync::Notify,
    url: Option<String>,
    fingerprint: Option<String>,
    watches: Arc<Watches>,
    files: FileChanges,
    metrics: Arc<metrics::Metrics>,
    stopping: watch::Sender<bool>,
    started_at: Time,
}

impl App {
    /// A team's server takes no keys from its callers.
    fn personal(&self, environment: clouds::credentials::Environment) -> clouds::credentials::Environment {
        if self.url.is_none() { environment } else { [].into() }
    }

    /// The run as it is now, as after a change.
    async fn reread(&self, id: RunId) -> error::Result<Run> {
        self.store.run(id).await?.ok_or_else(|| error::Error::removed(id))
    }

    async fn stopped(&self) {
        let _ = self.stopping.subscribe().wait_for(|stopping| *stopping).await;
    }
}

fn new_id() -> RunId {
    RunId::from_random(fastrand::u64(..))
}

fn now() -> Time {
    std::time::SystemTime::now().into()
}

/// Serves until it is told to stop, and calls `ready` with its port once it answers. Running jobs go on without it.
pub async fn serve(config: Config, ready: impl FnOnce(Option<SocketAddr>)) -> anyhow::Result<()> {
    memory::keep_little_in_reserve();
    // Each running task takes a file, and each agent about ten. Jobs on `local` would inherit the limit, and some programs fail under a high one.
    if config.listen.as_ref().is_some_and(|listen| !listen.local) || config.node_program.command.is_none() {
        towline_system::allow_many_open_files();
    }
    let (lock, mut ready) = (take_home(&config.home).await?, Some(ready));
    let mut say_ready = |address| ready.take().into_iter().for_each(|ready| ready(address));
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut signalled = std::pin::pin!(async {
        tokio::select! { _ = terminate.recv() => {} _ = interrupt.recv() => {} }
    });
    let folder = Home::at(config.shared.as_deref().unwrap_or(config.home.path()))?;
    let (home, database) = (&config.home, config.database.as_deref());
    if config.changes_database {
        match Store::begin(folder.path(), database).await {
            Ok(()) | Err(towline_store::Error::Taken(_)) => {}
            Err(error) => return Err(error.into()),
        }
    }
    // Nobody waits for the start of such a server, to hear that it has failed.
    let mut is_unwatched = config.has_led;
    let store = if config.shared.is_none() {
        Store::open(folder.path(), database).await?
    } else if let Some(store) = standby::try_to_lead(&folder, database, config.has_led).await? {
        store
    } else if !Store::belongs_together(folder.path(), database).await? {
        let folder = folder.path().display();
        bail!("{folder} is not the folder of the server that leads this database; give both the same `--shared`");
    } else {
        let waiting = standby::wait(&folder, database, open_socket(home)?, describe(home, "postgresql", now(), true));
        home.set_daemon(Some(&config.daemon))?;
        tracing::info!("another server leads, so this one stands by");
        say_ready(None);
        is_unwatched = true;
        let store = tokio::select! { store = waiting => store, () = &mut signalled => None };
        let Some(store) = store else { return leave_home(home, &lock) };
        store
    };
    let (home, mut has_begun) = (Home::at(home.path())?, false);
    let begun = |address| {
        has_begun = true;
        say_ready(address)
    };
    match lead(config, folder, Arc::new(store), &lock, &mut signalled, begun).await {
        Err(error) if is_unwatched && !has_begun => tokio::select! {
            stepped_down = standby::give_way(error) => Err(stepped_down.into()),
            () = signalled => leave_home(&home, &lock),
        },
        result => result,
    }
}

fn describe(home: &Home, database: &str, started_at: Time, standby: bool) -> towline_api::Server {
    towline_api::Server {
        pid: std::process::id(),
        version: towline_api::VERSION.into(),
        home: home.path().display().to_string(),
        socket: home.socket().display().to_string(),
        database: database.into(),
        started_at,
        standby,
        ..towline_api::Server::default()
    }
}

async fn lead(
    Config { home, shared, daemon, listen, node_program, gateway_program, .. }: Config,
    folder: Home,
    store: Arc<Store>,
    lock: &File,
    signalled: impl Future<Output = ()>,
    ready: impl FnOnce(Option<SocketAddr>),
) -> anyhow::Result<()> {
    let port = match &listen {
        Some(listen) => Some(Port::open(listen, &folder, &daemon.hostname).await?),
        None => None,
    };
    let (files, started) = (store.files.clone(), std::time::SystemTime::now() - Duration::from_millis(10));
    std::thread::spawn(move || files.remove_partial(started));
    let (watches, team) = (Arc::new(Watches::default()), Arc::new(Team::load(store.clone()).await?));
    let (observer, observations) = mpsc::unbounded_channel();
    let fleet = Fleet::load(store.clone(), observer, node_program, listen.is_none_or(|listen| listen.local)).await?;
    let (cloud_actions, to_run) = mpsc::unbounded_channel();
    let (controller, handle) =
        Controller::load(store.clone(), (team.clone(), port.is_some()), watches.clone(), observations, cloud_actions)
            .await?;
    store.nodes().await?.iter().for_each(|node| fleet.reach(node));
    let published = controller.published.clone();
    let mut controller = tokio::spawn(controller.run());

    let socket = open_socket(&home)?;
    let endpoints = endpoints::Endpoints::new(port.as_ref(), &store, shared.is_some())?;
    let app = Arc::new(App {
        home,
        folder,
        metrics: fleet.executor.metrics.clone(),
        store,
        controller: handle,
        published,
        fleet,
        clouds: clouds::Clouds::default(),
        generations: <_>::default(),
        endpoints,
        team,
        lockout: auth::Lockout::default(),
        one_time_tokens: auth::one_time_tokens::OneTimeTokens::default(),
        sign_ons: <_>::default(),
        dashboard_url: tokio::sync::OnceCell::new(),
        stalled: Arc::default(),
        agents: agents::Agents::default(),
        undialled: Undialled::default(),
        owner_processes: owner_processes::OwnerProcesses::default(),
        retention_changed: tokio::sync::Notify::new(),
        scenario_added: tokio::sync::Notify::new(),
        url: port.as_ref().map(|port| port.url.clone()),
        fingerprint: port.as_ref().and_then(|port| port.fingerprint.clone()),
        watches,
        files: FileChanges::start(),
        stopping: watch::Sender::new(false),
        started_at: now(),
    });
    let (mut background, mut serving) = (JoinSet::new(), JoinSet::new());
    background.spawn(clouds::serve(app.clone(), to_run));
    background.spawn(owner_processes::watch(app.clone()));
    background.spawn(endpoints::serve(app.clone(), gateway_program));
    background.spawn(budgets::watch(app.clone()));
    background.spawn(gpus::watch_local(app.clone()));
    background.spawn(gpus::watch_loads(app.clone()));
    background.spawn(webhooks::serve(app.clone()));
    background.spawn(retention::keep(app.clone()));
    background.spawn(scenarios::serve(app.clone()));
    background.spawn(schedules::serve(app.clone()));
    background.spawn(objectives::stop_early(app.clone()));
    let address = port.as_ref().map(|port| port.address);
    if let Some(port) = port {
        auth::write_admin_token(&app).await?;
        serving.spawn(serve_port(app.clone(), port));
    }
    let router = routes::router(app.clone(), Listener::Socket).into_make_service_with_connect_info::<Peer>();
    let stopping = app.clone();
    let stopped = async move { stopping.stopped().await };
    serving.spawn(axum::serve(Socket(socket), router).with_graceful_shutdown(stopped).into_future());
    app.home.set_daemon(Some(&daemon))?;
    let place = app.url.clone().unwrap_or(app.home.path().display().to_string());
    tracing::info!("Towline {} is serving {place}", daemon.version);
    ready(address);
    memory::give_back();

    tokio::select! {
        () = app.stopped() => {}
        () = app.files.deleted(lock) => tracing::warn!("the home folder was deleted"),
        () = signalled => {}
        stepped_down = standby::keep_lead(&app.store), if shared.is_some() => return Err(stepped_down.into()),
        ended = &mut controller => bail!("the controller ended: {ended:?}"),
    }
    app.stopping.send_replace(true);
    leave_home(&app.home, lock)?;
    let _ = tokio::time::timeout(DRAIN, serving.join_all()).await;
    controller.abort();
    background.abort_all();
    app.fleet.disconnect_all();
    let _ = tokio::time::timeout(DRAIN, app.store.close()).await;
    tracing::info!("stopped");
    Ok(())
}

fn serve_port(app: Arc<App>, port: Port) -> futures_util::future::BoxFuture<'static, std::io::Result<()>> {
    let service = routes::router(app.clone(), Listener::Port).into_make_service_with_connect_info::<Peer>();
    Box::pin(axum::serve(port, service).with_graceful_shutdown(async move { app.stopped().await }).into_future())
}

fn leave_home(home: &Home, lock: &File) -> anyhow::Result<()> {
    // If the home was deleted, these may be another server's by now.
    if lock.metadata()?.nlink() > 0 {
        let _ = fs::remove_file(home.socket());
        let _ = home.set_daemon(None);
    }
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

fn open_socket(home: &Home) -> anyhow::Result<UnixListener> {
    let _ = fs::remove_file(home.socket());
    let listener = UnixListener::bind(home.short_socket())
        .with_context(|| format!("cannot listen on {}", home.socket().display()))?;
    fs::set_permissions(home.socket(), Permissions::from_mode(0o600))?;
    Ok(listener)
}
