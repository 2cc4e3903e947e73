//! The real program, used as its users do. Each test has a home and a daemon of its own.

mod api;
mod daemon;
mod job_files;
mod launchers;
mod logs;
mod processes;
mod queue;
mod sandbox;
mod sweeps;
mod terminal;
mod why;
