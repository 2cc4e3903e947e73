//! A task from its spool's first record to its last: what comes before and after the job itself.

use std::{
    fs::File,
    io,
    path::Path,
    time::{Duration, Instant, SystemTime},
};

use nix::{
    sched::{CpuSet, sched_setaffinity},
    unistd::{self, Pid},
};
use towline_files::Digest;
use towline_protocol::{
    batch::blank::Facts,
    folder::NodeFolder,
    message::{Cause, Exit},
    pod,
    spool::{Record, Started, Writer},
    task::{Code, INPUTS, NODE_VARIABLES, Task},
};

use super::{
    DISK_FULL_PAUSE, Inheritance, Runner, folders::Folders, helpers, memory, outputs, serving, spawn, start_failed,
};
use crate::{engine, handover::Line, rented, system, workdir};

/// Shorter tasks are cheaper to run again after a power cut than to sync.
const WORTH_SYNCING: Duration = Duration::from_secs(1);
/// What a job on the host gets from its agent, unless it has its own.
const BASICS: [&str; 8] = ["PATH", "HOME", "USER", "LOGNAME", "SHELL", "LANG", "TMPDIR", "LD_LIBRARY_PATH"];

/// Runs the task, and those that the agent hands over after it. Each spool comes locked, and is let go when its task
/// has ended: that is how agents tell that a runner lives.
pub fn serve(first: (Task, Started, File), mut line: Line, inherited: &Inheritance) {
    if detach(inherited).is_err() {
        return;
    }
    for (task, started, spool) in std::iter::once(first).chain(std::iter::from_fn(|| line.ask_for_more())) {
        run(task, &started, spool, inherited);
    }
}

/// Runs a cluster's task, and kills it if its rank dies.
pub fn serve_one((task, started, spool): (Task, Started, File), inherited: &Inheritance) {
    if detach(inherited).is_ok() && nix::sys::prctl::set_pdeathsig(system::KILL_NOW).is_ok() {
        run(task, &started, spool, inherited);
    }
}

/// Lets go of the agent's connection and session, and adopts every orphan of the job.
fn detach(inherited: &Inheritance) -> io::Result<()> {
    system::name_process(c"towline-runner");
    unistd::dup2_stdin(&inherited.null)?;
    unistd::dup2_stdout(&inherited.null)?;
    unistd::dup2_stderr(&inherited.null)?;
    unistd::setsid()?;
    Ok(nix::sys::prctl::set_child_subreaper(true)?)
}

fn run(mut task: Task, started: &Started, spool: File, inherited: &Inheritance) {
    let mut spool = Writer::new(spool);
    let began = Instant::now();
    if let Some(command_line) = inherited.command_line {
        command_line.replace(&format!("towline-runner {}", task.key));
    }
    let serves_on = serving::choose_ports(&mut task, started.at);
    spool.record(&Record::Started(Started {
        pid: Pid::this().as_raw(),
        serves_on: serves_on.clone(),
        ..started.clone()
    }));
    if spool.flush().is_err() {
        return;
    }
    let (node, key, code) = (&inherited.folder, task.key.clone(), task.code.clone());
    let folders = Folders::of(&task, node);
    let is_container = task.rented.as_ref().is_some_and(|terms| terms.is_container);
    // Nothing reaches a replica without the server, so it does not hold its machine.
    task.rented.take_if(|_| task.serving.as_ref().is_some_and(|serving| serving.notebook_token.is_none()));
    let terms = task.rented.clone().inspect(|terms| rented::begin(node, &key, terms));
    let notebook = serving::Notebook::of(&task, serves_on, node);
    let (has_shells, is_one_node) =
        (notebook.is_some(), task.inputs.is_some() && task.env.get("TOWLINE_NUM_NODES") == Some("1"));
    if is_container {
        task.env = helpers::host_environment(std::mem::take(&mut task.env));
        task.env = task.env.iter().filter(|(name, _)| !NODE_VARIABLES.contains(name)).collect();
    }
    let runner = prepare(&mut task, started, &folders, node).and_then(|()| Runner::new(task, &mut spool, inherited));
    // A shipped workdir gives the file system's own clock, which is what the job's files get their times from.
    let made_at = if code == Code::InPlace { SystemTime::now() } else { workdir::touch(node, &key) };
    let exit = runner.map_or_else(
        |exit| *exit,
        |runner| {
            let (exit, task) = Runner { notebook, ..runner }.supervise();
            let warning = outputs::gather(&task, &folders.output, made_at);
            if matches!(code, Code::Git { .. }) && Path::new(".git").exists() && helpers::is_clean_checkout() {
                let _ = towline_files::remove(&node.workdirs().join(&key));
            }
            // One that was stopped has little time.
            let largest = if exit.cause.is_none() { Digest::LARGEST } else { 1 << 30 };
            let outputs = Digest::of(&folders.output, largest).map(|digest| (digest.files, digest.bytes, digest.hash));
            // On a cluster, another node or a requeued attempt may want them.
            let is_alone = task.pod.is_none()
                && (task.cluster.is_none() || exit.code == Some(0) && exit.cause.is_none() && is_one_node);
            if task.inputs.as_ref() == Some(&task.run) && is_alone {
                let _ = towline_files::remove(&node.inputs(&task.run));
            }
            Exit { warning, outputs, ..exit }
        },
    );
    if terms.is_none() && has_shells {
        let _ = std::fs::remove_file(node.shells(&key));
    }
    if code != Code::InPlace {
        workdir::touch(node, &key);
        let _ = workdir::put_away(node, &key, &code, made_at);
    }
    folders.tidy(began.elapsed() < WORTH_SYNCING);
    let terms = terms.inspect(|terms| rented::hold(node, &key, terms, began.elapsed()));
    spool.record(&Record::Exit(exit));
    while spool.flush().is_err() {
        std::thread::sleep(DISK_FULL_PAUSE);
    }
    if began.elapsed() > WORTH_SYNCING {
        let _ = spool.sync();
    }
    if let Some(terms) = terms {
        rented::offer_rescue(node, &key, &terms);
    }
}

fn prepare(task: &mut Task, started: &Started, folders: &Folders, node: &NodeFolder) -> Result<(), Box<Exit>> {
    if task.code != Code::InPlace {
        let path = workdir::make(node, &task.key, &task.code).map_err(start_failed("its code cannot be unpacked"))?;
        task.workdir = path.to_string_lossy().into();
    }
    if task.pod.is_some() {
        join_pod(task);
    }
    std::env::set_current_dir(&task.workdir)
        .map_err(start_failed(&format!("its workdir {} cannot be entered", task.workdir)))?;
    for folder in task.folders.iter().filter(|folder| !Path::new(folder).exists()) {
        std::fs::create_dir_all(folder).map_err(start_failed(&format!("{folder} cannot be made")))?;
    }
    check_machine(task)?;
    folders.make().map_err(start_failed("its checkpoint and output folders cannot be made"))?;
    let mut cores = CpuSet::new();
    if task.container.is_none()
        && !started.cores.is_empty()
        && started.cores.iter().all(|core| cores.set(*core).is_ok())
    {
        let _ = sched_setaffinity(Pid::from_raw(0), &cores);
    }
    if let Some(inputs) = task.inputs.as_ref().map(|stage| node.inputs(stage)) {
        std::fs::create_dir_all(&inputs).map_err(start_failed("its inputs have no folder"))?;
        task.env.add_missing(INPUTS, &inputs.to_string_lossy());
    }
    complete_variables(task, started.port, folders);
    Ok(())
}

/// Fills in its blanks, and takes over the pod's variables and the image's WORKDIR.
fn join_pod(task: &mut Task) {
    let Some((pod, (attempt, rank))) = task.pod.as_ref().zip(pod::read_key(&task.key)) else { return };
    let addresses = pod.addresses.iter().map(String::as_str).collect();
    Facts { attempt, rank: &rank.to_string(), addresses, gpus: &task.gpus, interface: None }
        .fill(&pod.late, &mut task.env);
    for (name, value) in pod.masked.iter().filter_map(|name| Some((name, std::env::var(name).ok()?))) {
        task.secrets.add_missing(name, &value);
    }
    let all = helpers::image_environment(std::mem::take(&mut task.env));
    task.env = all.iter().filter(|(name, _)| *name != pod::KEEPING && !NODE_VARIABLES.contains(name)).collect();
    if task.code == Code::InPlace {
        task.workdir = std::env::current_dir().unwrap_or("/".into()).to_string_lossy().into();
    }
}

fn check_machine(task: &Task) -> Result<(), Box<Exit>> {
    if let Some(wanted) = task.limits.disk {
        let free = towline_files::space(Path::new(".")).map_or(u64::MAX, |disk| disk.free);
        if free < wanted {
            let detail = format!(
                "asks for {} of disk, but {} has {} free",
                memory::size(wanted),
                task.workdir,
                memory::size(free)
            );
            return Err(Box::new(Exit::because(Cause::NoDisk, detail)));
        }
    }
    // Docker would make a missing folder, empty and owned by root.
    for mount in &task.mounts {
        std::fs::metadata(&mount.from).map_err(start_failed(&format!("{} cannot be mounted", mount.from)))?;
    }
    match task.infiniband.map(|wanted| (wanted, engine::infiniband_adapters())) {
        Some((wanted, found)) if found < wanted as usize => {
            let detail =
                format!("could not start, since it asks for {wanted} InfiniBand devices and the node has {found}");
            Err(Box::new(Exit::because(Cause::StartFailed, detail)))
        }
        _ => Ok(()),
    }
}

fn complete_variables(task: &mut Task, port: u16, folders: &Folders) {
    let env = &mut task.env;
    let port = env.get("MASTER_PORT").map_or_else(|| port.to_string(), Into::into);
    env.add_missing("MASTER_PORT", &port);
    env.add_missing("PET_MASTER_PORT", &port);
    if task.container.is_none() {
        if task.code != Code::InPlace || env.get("PATH").is_none() {
            for (name, value) in BASICS.into_iter().filter_map(|name| Some((name, std::env::var(name).ok()?))) {
                env.add_missing(name, &value);
            }
        }
        env.add_missing("PATH", spawn::DEFAULT_PATH);
    }
    let values = [&*task.key, &task.workdir, &folders.checkpoint.to_string_lossy(), &folders.output.to_string_lossy()];
    for (name, value) in NODE_VARIABLES.into_iter().zip(values) {
        env.add(name, value);
    }
}
