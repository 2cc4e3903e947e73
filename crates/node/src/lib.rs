//! What runs on a compute node: the agent, and one runner for each task.
//!
//! The agent has one thread. A runner is a fork of it, and it
//! needs neither the agent nor the server to finish its work.

mod agent;
mod engine;
mod handover;
pub mod inventory;
mod network;
mod process;
mod runner;
mod streams;
mod system;
mod workdir;

use std::io;

pub use system::{close_inherited_files, name_process, terminal_size};
use towline_protocol::{folder::NodeFolder, service::Service};

/// The node program. Its arguments are the node's folder and a [`Service`].
#[expect(clippy::print_stderr)]
pub fn main(arguments: &[String]) -> u8 {
    let result = match arguments {
        [folder, service] => match serde_json::from_str(service) {
            Ok(service) => serve(&NodeFolder(folder.into()), service),
            Err(_) => Err(io::Error::other(format!(
                "version {} cannot do {service}; upgrade this node",
                env!("CARGO_PKG_VERSION")
            ))),
        },
        _ => Err(io::Error::other("this program is started by Towline; use `towline` instead")),
    };
    result.inspect_err(|error| eprintln!("towline-node: {error}")).is_err().into()
}

fn serve(folder: &NodeFolder, service: Service) -> io::Result<()> {
    match service {
        Service::Agent { keep_logs_in } => agent::serve(folder.clone(), keep_logs_in.map(Into::into)),
        Service::Contained => runner::serve_inside(),
        Service::ReceiveCode => streams::files::receive_code(folder),
        Service::ReceiveCheckpoint { run } => streams::files::receive_checkpoint(folder, &run),
        Service::SendCheckpoint { run, in_use } => streams::files::send_checkpoint(folder, &run, in_use),
        Service::SendOutputs { run, then_remove } => streams::files::send_outputs(folder, &run, then_remove),
        Service::Forget => streams::files::forget(folder),
        Service::Watch => streams::usage::watch(folder),
        Service::Exec { ref key } => streams::within_task(folder, key, &service, || streams::exec::serve(key)),
        Service::Connect { ref key, port } => streams::within_task(folder, key, &service, || streams::connect(port)),
    }
}
