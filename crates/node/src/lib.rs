//! What runs on a compute node: the agent, and one runner for each task.
//!
//! Both are single-threaded. A runner is a fork of the agent, and it
//! needs neither the agent nor the server to finish its work.

mod agent;
mod handover;
pub mod inventory;
mod process;
mod runner;
mod system;

pub use system::{close_inherited_files, name_process};

use towline_protocol::folder::NodeFolder;

/// The node program. Only Towline itself runs it, so its arguments are plain and in a fixed order.
#[expect(clippy::print_stderr)]
pub fn main(arguments: &[String]) -> u8 {
    let result = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["agent", folder, logs] => {
            agent::serve(agent::Settings { folder: NodeFolder(folder.into()), keep_logs_in: Some(logs.into()) })
        }
        _ => Err(std::io::Error::other("this program is started by Towline; use `towline` instead")),
    };
    result.inspect_err(|error| eprintln!("towline-node: {error}")).is_err().into()
}
