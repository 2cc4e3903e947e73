//! What runs on a compute node: the agent, and one runner for each task.
//!
//! Both are single-threaded. A runner is a fork of the agent, which is what makes short tasks cheap, and it
//! needs neither the agent nor the server to finish its work.

pub mod agent;
pub mod inventory;
mod process;
mod runner;
mod system;

pub use system::{close_inherited_files, name_process};
pub use towline_protocol::folder::NodeFolder;
