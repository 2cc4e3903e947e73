//! Between the model and the agent protocol, which share no types so that each can change alone.

use std::collections::BTreeMap;

use towline_core::{
    Bytes, Cpus, Time,
    board::{Launch, Report},
    gpu::Gpu,
    job::Command,
    launch::{self, Position},
    node::Node,
    run::{Cause, End, Part},
};
use towline_protocol::message::{self as wire, Hello, Step, Task};

use super::Identity;

pub fn node(identity: &Identity, hello: Hello) -> Node {
    let machine = hello.machine;
    Node {
        id: identity.node.clone(),
        target: identity.target.clone(),
        hostname: machine.hostname,
        address: "127.0.0.1".into(),
        cpus: Cpus(machine.millicpus),
        memory: Bytes(machine.memory),
        gpus: machine
            .gpus
            .into_iter()
            .map(|gpu| Gpu { id: gpu.id, model: gpu.model, memory: gpu.memory.map(Bytes) })
            .collect(),
        notices: machine.notices,
        agent_pid: hello.pid,
        online: true,
    }
}

pub fn task(part: Part, launch: &Launch) -> Task {
    let job = &launch.submission.job;
    let step = |(name, command): (Option<&str>, Command)| Step {
        name: name.map(Into::into),
        command: match command {
            Command::Script(script) => wire::Command::Script(script),
            Command::Arguments(arguments) => wire::Command::Arguments(arguments),
        },
    };
    Task {
        key: part.to_string(),
        run: part.run.to_string(),
        lane: launch.lane,
        workdir: job.workdir.clone().unwrap_or_default(),
        env: variables(part, launch),
        port: launch.port,
        setup: job.setup.clone(),
        steps: launch::steps(job).map(step).collect(),
        limits: wire::Limits {
            max_duration_ms: job.limits.max_duration.map(|period| period.0),
            idle_timeout_ms: job.limits.idle_timeout.map(|period| period.0),
            grace_ms: job.limits.grace().0,
            millicpus: job.resources.cpus.map(|cpus| cpus.0),
            memory: job.resources.memory.map(|memory| memory.0),
            disk: job.resources.disk.map(|disk| disk.0),
        },
    }
}

/// Later ones win: the caller's, Towline's, the job's, the sweep's.
fn variables(part: Part, launch: &Launch) -> wire::Variables {
    let (job, caller) = (&launch.submission.job, &launch.submission.environment.0);
    let (addresses, gpus) = (&launch.addresses, &launch.claim.gpus);
    let position =
        Position { run: part.run, name: &launch.name, attempt: part.attempt, rank: part.rank, addresses, gpus };
    let own = launch::variables(job, &position);
    // A caller that is itself a job has these, and they are not this run's.
    let inherited = caller.iter().filter(|(name, _)| !name.starts_with("PET_") && *name != "MASTER_PORT");
    let mut all = BTreeMap::from([("PYTHONUNBUFFERED", "1")]);
    all.extend(inherited.map(|(name, value)| (name.as_str(), value.as_str())));
    all.extend(own.iter().map(|(name, value)| (*name, value.as_str())));
    all.extend(
        job.env.iter().filter_map(|(name, value)| Some((name.as_str(), value.as_ref().or(caller.get(name))?.as_str()))),
    );
    all.extend(launch.params.iter().map(|(name, value)| (name.as_str(), value.as_str())));
    let mut variables = wire::Variables::default();
    for (name, value) in all.into_iter().filter(|(name, _)| !wire::NODE_VARIABLES.contains(name)) {
        variables.add(name, value);
    }
    variables
}

pub fn report(report: wire::Report) -> Option<(Part, Report)> {
    let (key, report) = match report {
        wire::Report::Hello(_) => return None,
        wire::Report::Started { key, at, port } => (key, Report::Started { at: Time(at), port }),
        wire::Report::Step { key, at, name } => (key, Report::Step { at: Time(at), name }),
        wire::Report::Stopping { key, at, why } => (key, Report::Stopping { at: Time(at), why }),
        wire::Report::Ended { key, exit } => (key, Report::Ended(end(exit))),
        wire::Report::Withdrawn { key } => {
            (key, Report::Ended(End::because(Cause::Withdrawn, Time(towline_protocol::now()), None)))
        }
    };
    Some((key.parse().ok()?, report))
}

fn end(exit: wire::Exit) -> End {
    let cause = exit.cause.map(|cause| match cause {
        wire::Cause::Stopped => Cause::Stopped,
        wire::Cause::MaxDuration => Cause::MaxDuration,
        wire::Cause::IdleTimeout => Cause::IdleTimeout,
        wire::Cause::OutOfMemory => Cause::OutOfMemory,
        wire::Cause::NoDisk => Cause::NoDisk,
        wire::Cause::SetupFailed => Cause::SetupFailed,
        wire::Cause::StartFailed => Cause::StartFailed,
        wire::Cause::Lost => Cause::Lost,
    });
    End {
        at: Time(exit.at),
        code: exit.code,
        signal: exit.signal,
        cause,
        detail: exit.detail,
        step: exit.step,
        log_bytes: exit.log_bytes,
    }
}
