//! What runs on a compute node: the agent, and one runner for each task.
//!
//! The agent has one thread. A runner is a fork of it, and it
//! needs neither the agent nor the server to finish its work.

mod agent;
mod batch;
mod builtins;
mod cache;
mod control_groups;
mod engine;
mod gpus;
mod handover;
pub mod inventory;
mod login;
mod network;
mod peers;
mod pod;
mod ports;
mod process;
mod rented;
mod runner;
mod stacks;
mod streams;
mod system;
mod tenancy;
mod terminal;
mod tool;
mod workdir;

use std::io;

pub use system::load_program;
use towline_protocol::{
    folder::NodeFolder,
    stream::{INSIDE, StreamRequest},
};

/// The node program. Its arguments are the node's folder and a [`Service`], or plain words in a script.
#[expect(clippy::print_stderr)]
pub fn main(arguments: &[String]) -> u8 {
    run(arguments).inspect_err(|error| eprintln!("towline-node: {error}")).unwrap_or(1)
}

fn run(arguments: &[String]) -> io::Result<u8> {
    let not_by_hand = || io::Error::other("this program is started by Towline; use `towline` instead");
    let (folder, rest) = arguments.split_first().ok_or_else(not_by_hand)?;
    let folder = NodeFolder(if folder == INSIDE { folder.into() } else { std::path::absolute(folder)? });
    match rest {
        [verb, array_task, job, hosts, spawner @ ..] if verb == "launcher" => {
            batch::launcher::serve(&folder, array_task, job, hosts, spawner)
        }
        [verb, array_task, attempt, number @ ..] if verb == "rank" => {
            batch::rank::serve(&folder, array_task, attempt, number.first().map(String::as_str)).map(|()| 0)
        }
        [verb, phase, key, live, terms] if verb == "shelve" => {
            runner::lone_keeper::serve(&folder, phase, key, live, terms).map(|()| 0)
        }
        [verb, names @ ..] if verb == "mask" => runner::lone_mask::serve(&folder, names).map(|()| 0),
        [verb, names @ ..] if verb == "metrics" => runner::metrics::lone::serve(&folder, names).map(|()| 0),
        [verb, arguments @ ..] if verb == "ssh" => peers::client::serve(&folder.0, arguments),
        [verb, words @ ..] if verb == "terminal" && !words.is_empty() => terminal::hold(words),
        [verb, builtin] if verb == builtins::VERB => builtins::serve(&serde_json::from_str(builtin)?).map(|()| 0),
        [verb, terms, program, arguments @ ..] if verb == tenancy::CONFINE => {
            tenancy::run_confined(&folder, terms, program, arguments)
        }
        [verb] if verb == "door" => peers::door::serve(&folder.0).map(|()| 0),
        [verb] if verb == "stay" => peers::stay(&folder.0).map(|()| 0),
        [verb] if verb == "keep" => pod::supervisor::serve(&folder),
        [verb, size] if verb == "install" => pod::install(&folder, size).map(|()| 0),
        [verb] if verb == "leave" => pod::leave_claim(&folder).map(|()| 0),
        [request] => {
            towline_system::name_process(c"towline-stream");
            let unknown = |_| {
                io::Error::other(format!(
                    "version {} cannot do {request}; upgrade this node",
                    env!("CARGO_PKG_VERSION")
                ))
            };
            serve(&folder, serde_json::from_str(request).map_err(unknown)?).map(|()| 0)
        }
        _ => Err(not_by_hand()),
    }
}

/// The server does not know where a user's home is, and writes `~ACCOUNT/` for it.
fn at_home(path: &str) -> std::path::PathBuf {
    let below = path.strip_prefix('~').and_then(|rest| rest.split_once('/'));
    below.zip(std::env::home_dir()).map_or(path.into(), |((_, below), home)| home.join(below))
}

fn serve(folder: &NodeFolder, request: StreamRequest) -> io::Result<()> {
    match request {
        StreamRequest::Agent { keep_logs_in, epoch, gpus } => {
            epoch.map_or(Ok(()), |(installation, epoch)| agent::follow(folder, &installation, epoch))?;
            agent::serve(folder.clone(), keep_logs_in.map(Into::into), gpus)
        }
        StreamRequest::As { tenant, request } => {
            let is_its = |(key, _): &(String, _)| key.split('.').next() == request.run();
            let runner = process::running_tasks(folder).into_iter().find(is_its);
            let beside = runner.map(|(_, started)| nix::unistd::Pid::from_raw(started.pid));
            match tenancy::enter(folder, &tenant, &tenancy::Purpose { beside, ..Default::default() }) {
                Ok(own) => serve(&own, *request),
                Err(error) => streams::files::refuse(&request, error),
            }
        }
        StreamRequest::Contained => runner::serve_inside(),
        StreamRequest::ReceiveCode => streams::files::receive_code(folder),
        StreamRequest::Checkpoint { run } => streams::checkpoint::serve(folder, &run),
        StreamRequest::ReceiveOutputs { run } => streams::files::receive_outputs(folder, &run),
        StreamRequest::SendOutputs { run, then_remove } => streams::files::send_outputs(folder, &run, then_remove),
        StreamRequest::ReceiveInputs { run, project } => streams::files::receive_inputs(folder, &run, &project),
        StreamRequest::SendFolder { path } => streams::files::send_folder(path.as_ref()),
        StreamRequest::Forget => streams::files::forget(folder),
        StreamRequest::Watch => streams::usage::watch(folder),
        StreamRequest::Exec { ref key }
        | StreamRequest::Tunnel { ref key }
        | StreamRequest::DialBack { ref key }
        | StreamRequest::Stacks { ref key }
        | StreamRequest::Connect { ref key, .. } => streams::within_task(folder, key, &request),
        StreamRequest::Login => login::serve(folder),
        StreamRequest::Relay { key, request } => batch::relay::relay(folder, &key, &request),
        StreamRequest::ListFolder { path } => streams::files::list_folder(&at_home(&path)),
        StreamRequest::ListLeftovers { key, snapshot } => {
            streams::files::list_leftovers(folder, &key, snapshot.as_deref())
        }
        StreamRequest::SendSpoolEnd { key } => streams::files::send_spool_end(folder, &key),
        StreamRequest::ListSuccesses => agent::successes::list(folder),
        StreamRequest::SendFile { folder, path, range } => streams::files::send_file(&at_home(&folder), &path, range),
        StreamRequest::ReceiveFile { path } => streams::files::receive_file(path.as_ref()),
    }
}
