//! The real program, used as its users do. Each test has a home and a daemon of its own.

mod access;
mod api;
mod cloudai;
mod cluster;
mod conformance;
mod containers;
mod daemon;
mod job_files;
mod launchers;
mod logs;
mod lsf;
mod machines;
mod network;
mod processes;
mod queue;
mod sandbox;
mod shipping;
mod slurm;
mod slurm_faults;
mod sweeps;
mod team;
mod terminal;
mod why;
