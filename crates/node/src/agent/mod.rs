//! The agent: takes orders on stdin, forks a runner for each task, and reports on stdout.
//!
//! It lives as long as one connection and keeps nothing that matters in memory. The next agent finds every task
//! again in the spools: one that is locked has a live runner, and one with an exit record has ended.

mod cores;
mod fitness;
mod gpus;
mod recovery;
mod shipping;
pub mod successes;

use std::{
    collections::{HashMap, VecDeque},
    fs::{self, File},
    io::{self, ErrorKind, Write},
    os::fd::{AsFd, OwnedFd},
    path::PathBuf,
    time::{Duration, Instant, SystemTime},
};

use nix::{
    poll::{PollFd, PollFlags, poll},
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use towline_protocol::{
    VERSION,
    folder::NodeFolder,
    gpu::GpuWatch,
    message::{self, Cause, Exit, Hello, Order, Report},
    now,
    spool::{Reader, Started},
    task::TaskSpec,
};

pub use self::recovery::follow;
use self::{fitness::Fitness, gpus::Gpus, shipping::Shipper, successes::Successes};
use crate::{
    handover::Line,
    inventory,
    ports::{self, Claim},
    runner::{self, Inheritance},
    system::{self, CommandLine, Reaped},
};

/// While this many tasks wait in a slot, reports are held back for a moment, so that the server commits them
/// as one group.
const WELL_SUPPLIED: usize = 24;
const REPORT_DELAY: Duration = Duration::from_millis(20);
/// For what cannot be waited on: a dead runner's processes, and an adopted runner on an old kernel.
const RECHECK: Duration = Duration::from_millis(100);
/// A task that was this short passes its port on to the next of its slot, which saves looking for one.
const FRESH_PORT_MS: i64 = 20;

/// Serves one connection, and returns when it closes. Running tasks go on. The process must have one thread.
///
/// Released spools go to `keep_logs_in`, if the server shares this disk. Otherwise they are shipped, and deleted.
pub fn serve(folder: NodeFolder, keep_logs_in: Option<PathBuf>, watch: Option<GpuWatch>) -> io::Result<()> {
    towline_system::name_process(c"towline-agent");
    let lock = recovery::take_over(&folder)?;
    let gpus = Gpus::new(&folder, watch).map_err(io::Error::other)?;
    let machine = inventory::survey(gpus.survey.devices.clone()).map_err(io::Error::other)?;
    nix::sys::prctl::set_child_subreaper(true)?;
    // A slot stands idle while its agent waits behind another slot's job.
    system::take_short_turns();
    let shipper = keep_logs_in.is_none().then(|| Shipper::new(&folder));
    let mut agent = Agent {
        successes: Successes::open(&folder),
        fitness: Fitness::default(),
        gpus,
        inheritance: Inheritance {
            signals: system::catch_signals()?,
            progress: recovery::open_progress(&folder)?,
            null: File::options().read(true).write(true).open("/dev/null")?,
            lease: Some(File::options().read(true).write(true).create(true).truncate(false).open(folder.lease())?),
            command_line: CommandLine::find(),
            rank: None,
            folder,
        },
        lock,
        shipper,
        keep_logs_in,
        live: HashMap::new(),
        ended: HashMap::new(),
        waiting: HashMap::new(),
        outbox: Vec::new(),
        send_at: None,
    };
    agent.check_fitness();
    agent.read_kernel_log();
    agent.recover()?;
    let holding = agent.live.keys().chain(agent.ended.keys()).cloned().collect();
    let hello = Hello {
        protocol: VERSION,
        version: env!("CARGO_PKG_VERSION").into(),
        pid: std::process::id(),
        at: now(),
        folder: agent.inheritance.folder.0.to_string_lossy().into(),
        machine,
        holding,
    };
    let mut first = Vec::new();
    message::encode(&Report::Hello(Box::new(hello)), &mut first);
    agent.outbox.splice(..0, first);
    agent.send_at = Some(Instant::now());
    match agent.run() {
        Err(error) if matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) => Ok(()),
        other => other,
    }
}

/// A task that holds its slot.
struct Live {
    started: Started,
    runner: Runner,
    port: Claim,
}

enum Runner {
    /// Without its line once it may get no further task.
    Child(Option<Line>),
    /// Forked by an earlier agent, and watched through this file where the kernel has such.
    Adopted(Option<OwnedFd>),
    /// It died without an exit record. The task ends once its processes are gone. Its session identifies them
    /// only if it died just now: later the number may be another's.
    Dead { just_now: bool },
    /// Its job failed at that time. A look at its GPUs comes first, so that the server knows whether one is to blame.
    Failed(Box<Exit>, Instant),
}

struct Agent {
    inheritance: Inheritance,
    lock: File,
    keep_logs_in: Option<PathBuf>,
    shipper: Option<Shipper>,
    live: HashMap<String, Live>,
    /// Tasks that wait to be released: whether their spool is worth keeping, and when they succeeded.
    ended: HashMap<String, (bool, Option<i64>)>,
    successes: Successes,
    fitness: Fitness,
    gpus: Gpus,
    waiting: HashMap<u64, VecDeque<TaskSpec>>,
    outbox: Vec<u8>,
    send_at: Option<Instant>,
}

impl Agent {
    fn run(&mut self) -> io::Result<()> {
        let (stdin, mut stdout) = (io::stdin(), io::stdout());
        let (mut orders, mut progress) = (Vec::new(), Vec::new());
        loop {
            if self.fitness.look_at.is_some_and(|at| at <= Instant::now()) {
                self.check_fitness();
            }
            let look_at = self.tend_gpus();
            let known = self.outbox.len();
            let ship_at = self.shipper.as_mut().and_then(|shipper| shipper.ship(&mut self.outbox));
            if self.outbox.len() > known {
                self.send_at = Some(Instant::now());
            }
            if self.send_at.take_if(|at| *at <= Instant::now()).is_some() {
                stdout.write_all(&self.outbox)?;
                stdout.flush()?;
                self.outbox.clear();
            }
            let mut files = vec![stdin.as_fd(), self.inheritance.signals.as_fd(), self.inheritance.progress.as_fd()];
            let mut recheck = None;
            let mut watched = Vec::new();
            for (key, live) in &self.live {
                match &live.runner {
                    Runner::Child(None) | Runner::Failed(..) => {}
                    Runner::Child(Some(line)) => watched.push((key, line.as_fd())),
                    Runner::Adopted(Some(watch)) => watched.push((key, watch.as_fd())),
                    Runner::Adopted(None) | Runner::Dead { .. } => recheck = Some(Instant::now() + RECHECK),
                }
            }
            files.extend(watched.iter().map(|(_, file)| *file));
            let look = self.gpus.pipe().map(|pipe| (files.len(), pipe));
            files.extend(look.map(|(_, pipe)| pipe));
            let look = look.map(|(place, _)| place);
            files.extend(self.shipper.as_ref().and_then(Shipper::changes));
            let mut files: Vec<PollFd<'_>> = files.into_iter().map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
            let _ = poll(
                &mut files,
                system::until(
                    [self.send_at, recheck, ship_at, self.fitness.look_at, look_at].into_iter().flatten().min(),
                ),
            );
            let ready: Vec<bool> = files.iter().map(|file| file.any().unwrap_or(false)).collect();
            let stirred = watched.iter().zip(&ready[3..]).filter(|(_, ready)| **ready);
            let stirred: Vec<String> = stirred.map(|((key, _), _)| (*key).clone()).collect();

            if ready[0] {
                let Some(lines) = read_lines(stdin.as_fd(), &mut orders)? else { return Ok(()) };
                for line in lines.split_inclusive(|byte| *byte == b'\n') {
                    // An order that only a later version knows is passed over.
                    if let Ok(order) = serde_json::from_slice(line) {
                        self.obey(order);
                    }
                }
            }
            if ready[2] {
                self.outbox.extend(read_lines(self.inheritance.progress.as_fd(), &mut progress)?.unwrap_or_default());
                self.send_at = Some(Instant::now());
            }
            if look.is_some_and(|place| ready[place]) {
                self.hear_look();
            }
            for key in &stirred {
                self.hear_runner(key);
            }
            if ready[1] && !self.take_signals() {
                return Ok(());
            }
            if recheck.is_some() || stirred.iter().any(|key| self.live.contains_key(key)) {
                self.recheck();
            }
        }
    }

    fn obey(&mut self, order: Order) {
        match order {
            Order::Start(task) => {
                if !self.live.contains_key(&task.key) && !self.ended.contains_key(&task.key) {
                    let slot = task.slot;
                    self.waiting.entry(slot).or_default().push_back(*task);
                    self.advance(slot, None);
                }
            }
            Order::Stop { key } => self.stop(key, Some(Signal::SIGTERM)),
            Order::Kill { key } => self.stop(key, Some(system::KILL_NOW)),
            Order::Withdraw { key } => self.stop(key, None),
            Order::Ship { key, from } => {
                if let Some(shipper) = &mut self.shipper {
                    shipper.resume(&key, from);
                }
            }
            Order::Hold { key } => self.shipper.iter_mut().for_each(|shipper| shipper.hold(&key)),
            Order::Ping { lease_until } => {
                // Written over in place, since a full disk takes no new file, and a stale lease kills every job.
                let _ = self.inheritance.lease.as_ref().map(|file| match lease_until {
                    Some(until) => std::os::unix::fs::FileExt::write_all_at(file, until.to_string().as_bytes(), 0),
                    None => file.set_len(0),
                });
                self.check_fitness();
                let _ = self.lock.set_modified(SystemTime::now());
                self.report(&Report::Pong { at: now() }, None);
            }
            Order::LookAtGpus => self.ask_about_gpus(),
            Order::Release { key } => {
                let Some((worth_keeping, succeeded_at)) = self.ended.remove(&key) else { return };
                succeeded_at.inspect(|at| self.successes.add(&self.inheritance.folder, &key, *at));
                if self.shipper.is_some() {
                    crate::rented::release(&self.inheritance.folder, &key);
                }
                // If this fails the spool stays, and the next agent reports it again.
                let _ = match self.keep_logs_in.as_ref().filter(|_| worth_keeping) {
                    Some(logs) => fs::rename(self.spool_path(&key), logs.join(&key)),
                    None => fs::remove_file(self.spool_path(&key)),
                };
            }
        }
    }

    /// Withdraws the task if it has not started, and otherwise sends the signal to its runner.
    fn stop(&mut self, key: String, signal: Option<Signal>) {
        let place =
            self.waiting.iter().find_map(|(slot, tasks)| Some((*slot, tasks.iter().position(|task| task.key == key)?)));
        if let Some((slot, at)) = place {
            self.waiting.entry(slot).or_default().remove(at);
            self.report(&Report::Withdrawn { key }, None);
        } else if let Some((live, signal)) = self.live.get(&key).zip(signal)
            && (matches!(live.runner, Runner::Child(_)) || self.runner_lives(&key))
        {
            let _ = kill(Pid::from_raw(live.started.pid), signal);
            // If the task has just ended, the signal is still pending, and must not meet the next one.
            if let Some(Live { runner: Runner::Child(line), .. }) = self.live.get_mut(&key) {
                *line = None;
            }
        }
    }

    /// A runner that has died instead is dealt with when it is reaped.
    fn hear_runner(&mut self, key: &str) {
        if let Some(Live { runner: Runner::Child(line), .. }) = self.live.get_mut(key) {
            line.take_if(|line| !line.is_asking());
            if line.is_some() {
                self.runner_ended(key.into());
            }
        }
    }

    /// Starts the slot's next task, if the slot is free. `idle` is the runner of its last.
    fn advance(&mut self, slot: u64, mut idle: Option<Live>) {
        while !self.live.values().any(|live| live.started.slot == slot) {
            let Some(tasks) = self.waiting.get_mut(&slot).filter(|tasks| !tasks.is_empty()) else {
                self.waiting.remove(&slot);
                return;
            };
            let Some(task) = tasks.pop_front_if(|task| self.gpus.are_known_for(task)) else { return };
            let key = task.key.clone();
            if !self.gpus.are_free_for(&task) {
                self.report(&Report::Withdrawn { key }, None);
            } else if let Err(error) = self.launch(task, idle.take()) {
                let detail = format!(
                    "could not start, since no runner could be made in {}: {error}",
                    self.inheritance.folder.0.display()
                );
                self.report_end(key, Exit::because(Cause::NodeFault, detail), slot);
            }
        }
    }

    /// The spool is made before the fork and never overwritten, which is what makes a task run only once.
    fn launch(&mut self, mut task: TaskSpec, idle: Option<Live>) -> io::Result<()> {
        let (key, near) = (task.key.clone(), self.gpus.equip(&mut task));
        task.limits.cpu_share.take_if(|share| share.only_beside_others && self.live.is_empty());
        let bound =
            task.limits.millicpus.or(task.limits.cpu_share.filter(|share| share.binds).map(|share| share.millicpus));
        let others = self.live.values().map(|live| &live.started);
        let (idle, last) = idle.map(|Live { started, runner, port }| ((started, runner), port)).unzip();
        let last = last.filter(|_| idle.as_ref().is_some_and(|(last, _)| now() - last.at < FRESH_PORT_MS));
        let port = task.port.map(Claim::on).or(last).map_or_else(|| Claim::any(ports::RENDEZVOUS), Ok)?;
        let mut started = Started {
            at: now(),
            pid: 0,
            slot: task.slot,
            gpus: task.gpus.clone(),
            gpu_share: task.limits.gpu_share,
            port: port.port,
            cores: bound.map(|millicpus| cores::choose(millicpus, &near, &others)).unwrap_or_default(),
            tenant: task.tenant.clone(),
            writes_to: (task.mounts.iter().filter(|mount| task.tenant.is_some() && !mount.read_only))
                .map(|mount| mount.from.clone().into())
                .collect(),
            ..Started::default()
        };
        let spool = File::create_new(self.spool_path(&key))?;
        spool.lock()?;
        let reused = idle.filter(|(last, _)| last.tenant == started.tenant).and_then(|(last, runner)| match runner {
            Runner::Child(Some(mut line)) => line.give(&task, &started, &spool).ok().map(|()| (last.pid, line)),
            _ => None,
        });
        let line;
        (started.pid, line) = reused.map_or_else(|| self.fork((task, started.clone(), spool)), Ok)?;
        self.report(&Report::Started { key: key.clone(), at: started.at, port: started.port }, Some(started.slot));
        if let Some(shipper) = &mut self.shipper {
            shipper.add(&key, Some(0));
        }
        self.live.insert(key, Live { started, runner: Runner::Child(Some(line)), port });
        Ok(())
    }

    fn fork(&mut self, first: (TaskSpec, Started, File)) -> io::Result<(i32, Line)> {
        let (ours, theirs) = Line::pair()?;
        let mut ours = Some(ours);
        let pid = system::fork(|| {
            // A line closes only when no process holds the agent's end.
            ours = None;
            self.live.clear();
            runner::serve(first, theirs, &mut self.inheritance);
        })?;
        Ok((pid.as_raw(), ours.expect("only the child drops it")))
    }

    /// Returns false if the agent was told to end.
    fn take_signals(&mut self) -> bool {
        while let Ok(Some(signal)) = self.inheritance.signals.read_signal() {
            if signal.ssi_signo == Signal::SIGTERM as u32 && self.shipper.is_some() {
                // The server saves what it can, and then closes the connection.
                self.report(&Report::Leaving, None);
            } else if signal.ssi_signo != Signal::SIGCHLD as u32 {
                return false;
            }
        }
        while let Reaped::Child(pid, _) = system::reap() {
            let runner = self
                .live
                .iter()
                .find(|(_, live)| matches!(live.runner, Runner::Child(_)) && live.started.pid == pid.as_raw());
            if let Some((key, _)) = runner {
                self.runner_ended(key.clone());
            }
        }
        true
    }

    fn runner_ended(&mut self, key: String) {
        match File::open(self.spool_path(&key)).and_then(|spool| Reader(&spool).exit()) {
            Ok(Some(exit)) => self.finish(key, exit),
            _ => drop(self.live.entry(key).and_modify(|live| live.runner = Runner::Dead { just_now: true })),
        }
    }

    fn finish(&mut self, key: String, exit: Exit) {
        let (is_suspect, at) = (!exit.is_success() && exit.cause != Some(Cause::Stopped), Instant::now());
        match self.live.get_mut(&key).filter(|live| is_suspect && !live.started.gpus.is_empty()) {
            Some(live) if !self.gpus.has_looked_since(at) => live.runner = Runner::Failed(Box::new(exit), at),
            _ => self.close(key, exit),
        }
    }

    fn close(&mut self, key: String, exit: Exit) {
        if let Some(live) = self.live.remove(&key) {
            self.report_end(key, exit, live.started.slot);
            self.advance(live.started.slot, Some(live));
        }
    }

    fn report_end(&mut self, key: String, exit: Exit, slot: u64) {
        if matches!(exit.cause, Some(Cause::NodeFault | Cause::DiskFull)) {
            self.check_fitness();
        }
        self.ended.insert(key.clone(), (exit.log_bytes > 0, exit.is_success().then_some(exit.at)));
        match &mut self.shipper {
            Some(shipper) => shipper.end(key, exit),
            None => self.report(&Report::Ended { key, exit }, Some(slot)),
        }
    }

    fn report(&mut self, report: &Report, slot: Option<u64>) {
        message::encode(report, &mut self.outbox);
        let supplied = slot.and_then(|slot| self.waiting.get(&slot)).is_some_and(|tasks| tasks.len() >= WELL_SUPPLIED);
        let due = Instant::now() + if supplied { REPORT_DELAY } else { Duration::ZERO };
        self.send_at = Some(self.send_at.map_or(due, |at| at.min(due)));
    }

    fn spool_path(&self, key: &str) -> PathBuf {
        self.inheritance.folder.spools().join(key)
    }
}

/// Reads once, and returns the lines that are now whole. None at the end of the input.
fn read_lines(file: impl AsFd, partial: &mut Vec<u8>) -> io::Result<Option<Vec<u8>>> {
    let known = partial.len();
    partial.resize(known + 32 * 1024, 0);
    let length = nix::unistd::read(file, &mut partial[known..])?;
    partial.truncate(known + length);
    let whole = partial[known..].iter().rposition(|byte| *byte == b'\n').map_or(0, |last| known + last + 1);
    Ok((length > 0).then(|| partial.drain(..whole).collect()))
}
