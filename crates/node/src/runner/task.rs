//! A task from its spool's first record to its last: what comes before and after the job itself.

use std::{
    fs::{DirEntry, File},
    io,
    path::Path,
    time::{Duration, Instant, SystemTime},
};

use nix::{
    sched::{CpuSet, sched_setaffinity},
    unistd::{self, Pid},
};
use towline_files::{folder::move_into, listing};
use towline_protocol::{
    batch::blank::Facts,
    folder::NodeFolder,
    message::{Cause, Exit},
    pod,
    points::Places,
    spool::{Record, Started, Writer},
    task::{CACHE, Code, INPUTS, NODE_VARIABLES, TaskSpec},
};

use super::{
    Inheritance, Runner,
    disk::{self, DiskWatch},
    folders::Folders,
    gpus::{self, ShareWatch},
    helpers,
    keeper::Keeper,
    memory, node_fault,
    outputs::{Before, Gathering},
    serving, spawn,
    stall::StallWatch,
    start_failed,
};
use crate::{
    cache::{self, Inputs},
    control_groups::ControlGroups,
    engine,
    gpus::names,
    handover::Line,
    peers::{Beacon, Terms},
    rented, system,
    tenancy::{self, Purpose},
    workdir::{Tree, Workdir, carried::Placed},
};

/// File systems take their times from a clock that lags by up to a tick.
const CLOCK_TICK: Duration = Duration::from_millis(10);
/// Shorter tasks are cheaper to run again after a power cut than to sync.
const WORTH_SYNCING: Duration = Duration::from_secs(1);
/// What a job on the host gets from its agent, unless it has its own.
const BASICS: [&str; 8] = ["PATH", "HOME", "USER", "LOGNAME", "SHELL", "LANG", "TMPDIR", "LD_LIBRARY_PATH"];

/// Runs the task, and those that the agent hands over after it. Each spool comes locked, and is let go when its task
/// has ended: that is how agents tell that a runner lives.
pub fn serve(first: (TaskSpec, Started, File), mut line: Line, inherited: &mut Inheritance) {
    if detach(inherited).is_err() {
        return;
    }
    let (task, started, _) = &first;
    if let Some(tenant) = &task.tenant {
        let (runs_engine, writes_to) = (task.container.is_some(), started.writes_to.clone());
        // A folder that is not there yet cannot be allowed.
        task.folders
            .iter()
            .filter(|_| !tenancy::has_other_ids())
            .for_each(|folder| drop(std::fs::create_dir_all(folder)));
        match tenancy::enter(
            &inherited.folder,
            tenant,
            &Purpose { runs_job: !runs_engine, runs_engine, writes_to, ..Purpose::default() },
        ) {
            Ok(own) => inherited.folder = own,
            Err(error) => {
                let mut spool = Writer::new(first.2);
                spool.record(&Record::Started(Started { pid: Pid::this().as_raw(), ..first.1 }));
                spool.record(&Record::Exit(*start_failed("it cannot run as its user")(error)));
                return drop(spool.flush());
            }
        }
    }
    let mut spare = None;
    for (task, started, spool) in std::iter::once(first).chain(std::iter::from_fn(|| line.ask_for_more())) {
        run(task, &started, spool, inherited, &mut spare);
    }
}

/// Runs a cluster's task, and kills it if its rank dies.
pub fn serve_one((task, started, spool): (TaskSpec, Started, File), inherited: &Inheritance) {
    if detach(inherited).is_ok() && nix::sys::prctl::set_pdeathsig(system::KILL_NOW).is_ok() {
        disk::keep_reserve(&inherited.folder);
        run(task, &started, spool, inherited, &mut None);
    }
}

/// Lets go of the agent's connection and session, and adopts every orphan of the job.
fn detach(inherited: &Inheritance) -> io::Result<()> {
    towline_system::name_process(c"towline-runner");
    unistd::dup2_stdin(&inherited.null)?;
    unistd::dup2_stdout(&inherited.null)?;
    unistd::dup2_stderr(&inherited.null)?;
    unistd::setsid()?;
    Ok(nix::sys::prctl::set_child_subreaper(true)?)
}

fn run(mut task: TaskSpec, started: &Started, spool: File, inherited: &Inheritance, spare: &mut Option<Box<Tree>>) {
    let mut spool = Writer::new(spool);
    let began = Instant::now();
    if let Some(command_line) = inherited.command_line {
        command_line.replace(&format!("towline-runner {}", task.key));
    }
    let owns_shm = task.pod.as_ref().is_some_and(|pod| pod.owns_shm);
    let (serves_on, _claims) = serving::choose_ports(&mut task, started.at);
    // Before the code is unpacked and the image pulled, in which time another node's script may end.
    let beacon = Terms::of(&task).filter(Terms::is_first).map(Beacon::light);
    let groups = confine(&mut task);
    spool.record(&Record::Started(Started {
        groups: groups.folders.clone(),
        pid: Pid::this().as_raw(),
        serves_on: serves_on.clone(),
        owns_shm,
        has_container: task.container.is_some(),
        snapshot: match &task.code {
            Code::Snapshot { id, .. } if task.leftover_limit.is_none() => Some(id.clone()),
            _ => None,
        },
        memory_kills: task.pod.as_ref().and_then(|_| memory::pod_kills()),
        ..started.clone()
    }));
    if spool.flush().is_err() {
        return;
    }
    let (node, key, is_on_cluster) = (&inherited.folder, task.key.clone(), task.cluster.is_some());
    let folders = Folders::of(&task, node);
    // In a tenant's folder an empty file stands for the spool, so that what the task uses is not taken for garbage.
    let stand_in = task.tenant.as_ref().map(|_| node.spools().join(&key));
    let _ = stand_in.as_ref().map(|path| engine::write_private(path, b""));
    let (is_rented, is_container) =
        (task.rented.is_some(), task.rented.as_ref().is_some_and(|terms| terms.is_container));
    // Nothing reaches a replica without the server, so it does not hold its machine.
    task.rented.take_if(|_| task.serving.as_ref().is_some_and(|serving| serving.notebook_token.is_none()));
    let terms = task.rented.clone().inspect(|terms| rented::begin(node, &key, terms));
    let notebook = serving::Notebook::of(&task, serves_on, node);
    let has_shells = notebook.is_some();
    if is_container {
        task.env = helpers::host_environment(std::mem::take(&mut task.env));
        task.env = task.env.iter().filter(|(name, _)| !NODE_VARIABLES.contains(name)).collect();
    }
    let exit = match Workdir::open(node, &mut task, spare.take()) {
        Ok(workdir) => {
            let (mut exit, task) =
                run_in(&workdir, task, notebook, (started, &groups), &folders, &mut spool, inherited);
            *spare = workdir.close(node, &task, &mut exit);
            exit
        }
        Err(error) if task.code.is_copy() || error.kind() == io::ErrorKind::StorageFull => {
            let _ = towline_files::remove(&node.workdirs().join(&key));
            *node_fault("its code cannot be unpacked")(error)
        }
        Err(error) => *start_failed(&format!("its workdir {} cannot be used", task.workdir))(error),
    };
    drop((beacon, groups));
    let _ = stand_in.map(std::fs::remove_file);
    if owns_shm {
        memory::clear_shm();
    }
    if terms.is_none() && has_shells {
        let _ = std::fs::remove_file(node.shells(&key));
    }
    folders.tidy(began.elapsed() < WORTH_SYNCING);
    let terms = terms.inspect(|terms| rented::hold(node, &key, terms, began.elapsed()));
    spool.record(&Record::Exit(exit));
    disk::flush_last(&mut spool, node, is_on_cluster || is_rented);
    if began.elapsed() > WORTH_SYNCING {
        let _ = spool.sync();
    }
    if let Some(terms) = terms {
        rented::offer_rescue(node, &key, &terms);
    }
}

/// Runs the job and gathers its outputs. It gives back what the workdir needs to know of the task.
fn run_in(
    workdir: &Workdir,
    mut task: TaskSpec,
    notebook: Option<serving::Notebook>,
    (started, groups): (&Started, &ControlGroups),
    folders: &Folders,
    spool: &mut Writer,
    inherited: &Inheritance,
) -> (Exit, TaskSpec) {
    let (node, began, mut placed) = (&inherited.folder, SystemTime::now() - CLOCK_TICK, Placed::default());
    let (keeper, mut inputs) = (Keeper::new(&task, &folders.checkpoint), None);
    let resume = || {
        keeper
            .as_ref()
            .map_or(Ok(None), |keeper| keeper.begin(node))
            .map_err(start_failed("its checkpoint cannot be restored"))
    };
    let mut said = None;
    let prepared = prepare(&mut task, started, folders)
        .and_then(|()| share(&mut task, node).map(|own| inputs = own))
        .and_then(|()| resume().map(|line| said = line))
        .and_then(|()| placed.prepare(node, &mut task).map_err(start_failed("its `files` cannot be put in place")));
    let searched = vec![
        (folders.output.clone(), folders.is_output_of(&task.run)),
        (folders.checkpoint.clone(), true),
        (task.workdir.clone().into(), matches!(workdir, Workdir::Apart(_) | Workdir::Shipped(_))),
    ];
    task.metrics = Some(Box::new(Places { file: folders.metrics.clone(), folders: searched }));
    let own_folders = Gathering::own_folders(&task, &folders.checkpoint);
    let mut watched = vec![node.spools().join(&task.key), folders.checkpoint.clone(), folders.output.clone()];
    watched.extend(matches!(workdir, Workdir::Apart(_) | Workdir::Shipped(_)).then(|| task.workdir.clone().into()));
    let (pipes, mut before) = (prepared.and_then(|()| super::pipes()), Before::default());
    let pipes = match pipes {
        Ok(pipes) => pipes,
        Err(mut exit) => {
            placed.clear(&mut exit);
            return (*exit, task);
        }
    };
    let disk = Some(DiskWatch::new(watched));
    let idle_timeout =
        task.limits.idle_timeout_ms.filter(|_| task.rented.as_ref().is_some_and(|terms| terms.counts_work));
    let work = idle_timeout.map(|most| {
        super::work::WorkWatch::new(task.key.clone(), started.clone(), std::time::Duration::from_millis(most))
    });
    // The other nodes of a run often write nothing, and a service writes only when it is asked.
    let stall = (task.serving.is_none() && task.key.ends_with(".0")).then(|| StallWatch::new(Instant::now()));
    let gpu_share = ShareWatch::new(started);
    let mut runner =
        Runner { disk, notebook, keeper, work, gpu_share, stall, ..Runner::new(task, pipes, spool, inherited) };
    runner.spawner.groups.clone_from(&groups.folders);
    runner.memory.events.clone_from(&groups.memory_events);
    let (mut exit, task) = runner.supervise(|task, starts_afresh| {
        let aside = starts_afresh.then(|| set_outputs_aside(task, folders, node)).flatten();
        before = Before::scan(task, &folders.output);
        said.into_iter().chain(aside).collect()
    });
    if !exit.is_success() && spool.flush().is_ok() {
        gpus::note_fault(&mut exit, &task, spool.reader());
    }
    Gathering { task: &task, workdir, before: &before, to: &folders.output, own_folders, began }.gather(&mut exit);
    placed.clear(&mut exit);
    // In a pod or on a cluster, the next attempt may begin without the server.
    if let Some(name) =
        task.inputs.as_ref().filter(|name| **name == task.run && task.pod.is_none() && task.cluster.is_none())
    {
        let _ = towline_files::remove(&node.inputs(name));
    }
    if let Some(cache) = &task.cache {
        let _ =
            towline_files::remove(&node.cache(&cache.project).join(format!("shared/environments/run-{}", task.key)));
    }
    drop(inputs);
    (exit, task)
}

/// Gives the task its inputs, and its project's cache.
fn share(task: &mut TaskSpec, node: &NodeFolder) -> Result<Option<Inputs>, Box<Exit>> {
    if let Some(own) = &task.cache {
        let folder = node.cache(&own.project).join("shared");
        std::fs::create_dir_all(&folder).map_err(node_fault("its cache has no folder"))?;
        task.env.add_missing(CACHE, &folder.to_string_lossy());
        if own.has_image && task.container.is_none() {
            cache::keep_downloads(&mut task.env);
        }
    }
    let open = |name: &String| Inputs::open(node, name, task.container.is_none());
    let inputs = task.inputs.as_ref().map(open).transpose().map_err(node_fault("its inputs are gone"))?;
    inputs.as_ref().inspect(|inputs| task.env.add_missing(INPUTS, &inputs.tree.to_string_lossy()));
    Ok(inputs)
}

/// What earlier attempts have written is no part of the result of one that starts afresh. Returns a line for the log.
fn set_outputs_aside(task: &TaskSpec, folders: &Folders, node: &NodeFolder) -> Option<String> {
    // A job in the user's own workdir may go on from what it has left there.
    let is_own = (task.code.is_copy() || task.outputs.is_empty()) && folders.is_output_of(&task.run);
    let is_other_ranks =
        |item: &DirEntry| task.checkpoints.sharers > 0 && item.file_name().to_string_lossy().starts_with("node-");
    let earlier: Vec<DirEntry> = listing(&folders.output).filter(|item| is_own && !is_other_ranks(item)).collect();
    let aside = node.earlier_outputs(&task.run).join(format!("before-{}", task.key));
    let move_aside = |item: &DirEntry| {
        std::fs::create_dir_all(&aside).and_then(|()| move_into(&item.path(), &aside.join(item.file_name())))
    };
    earlier.first().map(|_| match earlier.iter().try_for_each(move_aside) {
        Ok(()) => format!("it starts afresh, so its earlier attempts' outputs are set aside in {}", aside.display()),
        Err(error) => format!("its earlier attempts' outputs cannot be set aside: {error}"),
    })
}

fn prepare(task: &mut TaskSpec, started: &Started, folders: &Folders) -> Result<(), Box<Exit>> {
    if task.pod.as_ref().is_some_and(|pod| pod.is_privileged) && !task.gpus.is_empty() {
        let why = "could not start, since a privileged pod sees all GPUs of its node, and nothing says which are its own; \
                   ask for all of them, or take `privileged` out";
        task.gpus =
            names::of_privileged_pod(task.gpus.len()).ok_or_else(|| Exit::because(Cause::StartFailed, why.into()))?;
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
    folders.make().map_err(node_fault("its checkpoint and output folders cannot be made"))?;
    task.limits.cores.clone_from(&started.cores);
    if task.container.is_none() {
        keep_to(&started.cores);
    }
    complete_variables(task, started.port, folders);
    Ok(())
}

pub(super) fn keep_to(cores: &[usize]) {
    let mut set = CpuSet::new();
    if !cores.is_empty() && cores.iter().all(|core| set.set(*core).is_ok()) {
        let _ = sched_setaffinity(Pid::from_raw(0), &set);
    }
}

/// Engines and clusters make control groups of their own.
fn confine(task: &mut TaskSpec) -> ControlGroups {
    if task.container.is_some() || task.pod.is_some() || task.cluster.is_some() {
        return ControlGroups::default();
    }
    let groups = ControlGroups::make(&task.key, &task.limits);
    // A runtime counts only the cards that it can open.
    if groups.hides_devices && !task.gpus.is_empty() && task.gpus.iter().all(|id| id.parse::<u32>().is_ok()) {
        let from_zero = (0..task.gpus.len()).map(|number| number.to_string()).collect::<Vec<_>>().join(",");
        for name in ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"] {
            if task.env.get(name).is_some() {
                task.env.set(name, &from_zero);
            }
        }
    }
    groups
}

/// Fills in its blanks, and takes over the pod's variables and the image's WORKDIR.
fn join_pod(task: &mut TaskSpec) {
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

fn check_machine(task: &TaskSpec) -> Result<(), Box<Exit>> {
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

fn complete_variables(task: &mut TaskSpec, port: u16, folders: &Folders) {
    let env = &mut task.env;
    let port = env.get("MASTER_PORT").map_or_else(|| port.to_string(), Into::into);
    env.add_missing("MASTER_PORT", &port);
    env.add_missing("PET_MASTER_PORT", &port);
    if let Some(share) = task.limits.cpu_share {
        let real = || std::thread::available_parallelism().map_or(1, usize::from) as u64;
        let cores = if share.millicpus < 2000 { 1 } else { real().min(share.millicpus / 1000) };
        // MKL, OpenBLAS and NumExpr follow it too. Their own variables would win over a job that sets this one.
        env.add_missing("OMP_NUM_THREADS", &(cores / u64::from(share.workers.max(1))).max(1).to_string());
    }
    if task.container.is_none() {
        tenancy::variables().for_each(|(name, value)| env.add_missing(name, value));
        if task.code.is_copy() || env.get("PATH").is_none() {
            for (name, value) in BASICS.into_iter().filter_map(|name| Some((name, std::env::var(name).ok()?))) {
                env.add_missing(name, &value);
            }
        }
        env.add_missing("PATH", spawn::DEFAULT_PATH);
    }
    let [checkpoint, output, metrics] =
        [&folders.checkpoint, &folders.output, &folders.metrics].map(|path| path.to_string_lossy());
    let values = [&*task.key, &task.workdir, &checkpoint, &output, &metrics];
    for (name, value) in NODE_VARIABLES.into_iter().zip(values) {
        env.add(name, value);
    }
}
