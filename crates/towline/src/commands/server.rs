//! `server start`, `stop` and `status`, and the server's own process.

use std::{
    fs::{self, File},
    io::Write,
    path::Path,
    process::Command,
};

use anyhow::bail;
use serde_json::json;
use towline_api::{ClientError, Home, Server};
use towline_core::words::count;
use towline_server::Config;

use super::Exit;
use crate::{
    args::{ServerCommand, StartArgs, variable},
    connection::Connection,
    daemon::{self, READY},
    output,
};

/// The file in the home that remembers `--database`.
const DATABASE: &str = "database";
const SQLITE: &str = "sqlite";
const MOST_THREADS: usize = 4;

pub async fn manage(connection: &Connection, command: ServerCommand, json: bool) -> Exit {
    let home = &connection.home;
    match command {
        ServerCommand::Start(start) => {
            let started = daemon::ensure(home, start.database.as_deref()).await?;
            if start.database.is_some_and(|database| database != remembered_database(home)) {
                bail!("the server is running on another database; run `towline server stop` first");
            }
            let server = connection.call(async |client| client.server().await).await?;
            if json {
                show(Some(&server), true);
            } else {
                output::say(format!(
                    "the server {} (pid {})",
                    if started { "has started" } else { "is already running" },
                    server.pid
                ));
            }
        }
        ServerCommand::Stop if daemon::lives(home)? => {
            let unfinished = connection.client.server().await.map_or(0, |server| server.unfinished_runs);
            daemon::stop(home).await?;
            let left = format!(
                "; of its {}, those that have started go on and the others wait",
                count(unfinished, "unfinished run")
            );
            output::say(format!("the server has stopped{}", if unfinished > 0 { &left } else { "" }));
        }
        ServerCommand::Stop => {
            let _ = home.set_daemon(None);
            output::say("the server is not running");
        }
        ServerCommand::Status => {
            return match connection.client.server().await {
                Err(ClientError::Unreachable(_) | ClientError::Cut(_)) => Ok(show(None, json)),
                server => Ok(show(Some(&server?), json)),
            };
        }
    }
    Ok(0)
}

fn show(server: Option<&Server>, json: bool) -> u8 {
    match server {
        None if json => output::json(&json!({"running": false, "pid": null, "url": null})),
        None => output::print("not running"),
        Some(server) if json => {
            let mut fields = json!(server);
            fields["running"] = true.into();
            output::json(&fields);
        }
        Some(server) => output::facts([
            ("state", Some(output::state("running"))),
            ("version", Some(server.version.clone())),
            ("pid", Some(server.pid.to_string())),
            ("url", server.url.clone()),
            ("home", Some(server.home.clone())),
            ("database", Some(server.database.clone())),
            ("started", Some(output::moment(server.started_at))),
            ("unfinished runs", Some(server.unfinished_runs.to_string())),
        ]),
    }
    server.is_none().into()
}

fn remembered_database(home: &Home) -> String {
    fs::read_to_string(home.path().join(DATABASE)).map_or(SQLITE.into(), |url| url.trim().into())
}

/// Becomes the server. A detached one tells its starter, on stdout, that it is ready or why it is not.
pub fn serve(start: &StartArgs) -> Exit {
    if start.detached {
        towline_node::close_inherited_files();
        nix::unistd::setsid()?;
    }
    towline_node::name_process(c"towline-server");
    let level = variable("TOWLINE_LOG").and_then(|level| level.parse().ok()).unwrap_or(tracing::Level::INFO);
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_max_level(level).with_target(false).init();
    run_server(start).map(|()| 0).inspect_err(|error| {
        if start.detached {
            let _ = writeln!(std::io::stdout(), "{error:#}");
        }
    })
}

fn run_server(start: &StartArgs) -> anyhow::Result<()> {
    towline_node::inventory::check_settings().map_err(anyhow::Error::msg)?;
    let (home, own_home) = (Home::open()?, Home::open()?);
    let remembered = remembered_database(&home);
    let database = start.database.clone().filter(|url| !url.is_empty()).unwrap_or(remembered.clone());
    let place = towline_server::redact_url;
    let has_jobs = fs::read_dir(home.path().join("node/spool")).is_ok_and(|mut spools| spools.next().is_some());
    if place(&database) != place(&remembered) && has_jobs {
        bail!(
            "jobs of the present database are still on this machine; let them end, or use another TOWLINE_HOME for the new one"
        );
    }
    let ready = || {
        if database != remembered
            && let Err(error) = own_home.write(DATABASE, database.as_bytes())
        {
            tracing::warn!("the database cannot be remembered: {error}");
        }
        if start.detached {
            let _ = writeln!(std::io::stdout(), "{READY}");
            let _ = File::create("/dev/null").map(nix::unistd::dup2_stdout);
        }
    };
    let config = Config {
        home,
        database: Some(database.clone()).filter(|url| url != SQLITE),
        daemon: daemon::this_one(!start.detached),
        agent,
    };
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
    let result = runtime.block_on(towline_server::serve(config, ready));
    runtime.shutdown_background();
    result
}

fn agent(folder: &Path, logs: &Path) -> Command {
    let mut command = crate::node_program::command();
    command.arg("agent").arg(folder).arg(logs);
    command.env_remove("TOWLINE_DATABASE");
    command
}
