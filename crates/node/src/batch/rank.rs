//! One node of a cluster's job. It does for one runner what an agent does, with files in place of a connection.

use std::{
    env,
    fs::{self, File},
    io::{self, BufRead, Read},
    os::fd::AsFd,
    time::{Duration, Instant},
};

use nix::{
    fcntl::OFlag,
    poll::{PollFd, PollFlags, poll},
    sys::{
        signal::{Signal, kill},
        signalfd::SignalFd,
    },
    unistd::{self, Pid},
};
use towline_protocol::{
    batch::{Halt, Progress, Spread, blank},
    folder::NodeFolder,
    message::{Cause, Exit, Report},
    network::{Endpoint, Reach, endpoints},
    now,
    spool::{Reader, Started},
    task::TaskSpec,
};

use super::{HOSTS, Place, launcher::Peers, pause, read_json, relay::Relay};
use crate::{
    engine,
    gpus::names,
    network,
    ports::{self, Claim},
    process::Processes,
    runner::{self, Inheritance},
    streams::usage::{self, Meter},
    system::{self, CommandLine, Reaped},
};

/// Between looks at the orders and the spool.
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// Likewise once the job has run for a minute, since every rank of a cluster loads one file server.
const SETTLED: (Duration, Duration) = (Duration::from_mins(1), Duration::from_secs(1));
/// With these, Lightning takes the one task on each node for the job's workers, and starts none. The last may
/// contradict the step's own CPUs, which a nested `srun` refuses.
const OF_THE_STEP: [&str; 3] = ["SLURM_NTASKS", "SLURM_NTASKS_PER_NODE", "SLURM_TRES_PER_TASK"];
const FIRST_SAMPLE: Duration = Duration::from_secs(1);
/// A scheduler signals a job's processes one after another, so the job may end a moment before its rank hears why.
const SAME_SIGNAL: Duration = Duration::from_millis(50);

struct Rank {
    place: Place,
    attempt: u32,
    key: String,
    progress: Progress,
    published: Progress,
    /// When the scheduler told it to end.
    signalled_at: Option<i64>,
    ends_by_usr2: bool,
}

/// `number` is given unless `srun` or `blaunch` sets a variable.
pub fn serve(node: &NodeFolder, array_task: &str, attempt: &str, number: Option<&str>) -> io::Result<()> {
    towline_system::name_process(c"towline-rank");
    let signals = system::catch_batch_signals()?;
    nix::sys::prctl::set_child_subreaper(true)?;
    let place = Place::open(node, array_task)?;
    let number = match &place.batch.spread {
        Spread::Together(variable) => env::var(variable).ok(),
        _ => number.map(Into::into),
    };
    let numbers = attempt.parse::<u32>().ok().zip(number.and_then(|number| number.parse::<u32>().ok()));
    let (attempt, number) = numbers
        .filter(|(_, number)| *number < place.batch.runners())
        .ok_or_else(|| io::Error::other("error: the launcher has not started one task on each node"))?;
    let mut task: TaskSpec = read_json(&place.array_task.task())?;
    let (key, relay) = (place.key(attempt, number), Relay::open(place.batch.network));
    let rendezvous = (number == 0).then(|| Claim::any(ports::RENDEZVOUS)).transpose()?;
    let progress = Progress {
        array_task: array_task.into(),
        reach: Reach {
            hostname: unistd::gethostname()?.to_string_lossy().into(),
            address: None,
            interfaces: network::interfaces(),
        },
        hosts: env::var(HOSTS)
            .iter()
            .filter(|_| place.batch.spread == Spread::Once)
            .flat_map(|hosts| hosts.split_whitespace())
            .map(Into::into)
            .collect(),
        gpus: names::of_allocation(place.batch.gpus),
        cpus: ["SLURM_CPUS_ON_NODE", "TOWLINE_SLOTS"]
            .into_iter()
            .find_map(|name| env::var(name).ok()?.parse().ok())
            .unwrap_or(1),
        port: rendezvous.as_ref().map_or(0, |claim| claim.port),
        relay: relay.as_ref().ok().map(Relay::address),
        lifetime_ms: (place.batch.is_replica && number == 0)
            .then(|| super::launcher::lifetime(&place))
            .flatten()
            .map(|own| own.as_millis() as u64),
        ..Progress::default()
    };
    let ends_by_usr2 = task.cluster.as_ref().is_some_and(|cluster| cluster.ends_by_usr2);
    let mut rank =
        Rank { place, attempt, key, progress, published: Progress::default(), signalled_at: None, ends_by_usr2 };
    let kills = runner::kernel_kills();
    let mut exit = match rank.meet(&signals)? {
        Some(peers) => {
            rank.fill_in(&mut task, number, &peers);
            rank.supervise(task, peers.port, signals, relay.ok())?
        }
        None => Exit { at: now(), cause: Some(Cause::Stopped), ..Exit::default() },
    };
    if rank.signalled_at.is_some_and(|at| at <= exit.at + SAME_SIGNAL.as_millis() as i64)
        && matches!(exit.cause, None | Some(Cause::SetupFailed))
    {
        exit.cause = Some(Cause::Stopped);
    }
    let has_failed = exit.cause != Some(Cause::Stopped) && (exit.cause.is_some() || exit.code != Some(0));
    (rank.progress.saw_memory_kill, rank.progress.exit) = (runner::kernel_kills() > kills, Some(exit));
    let give_up_at = Instant::now() + runner::disk::PATIENCE;
    while rank.publish().is_err() && rank.place.halt(attempt) != Some(Halt::Kill) && Instant::now() < give_up_at {
        runner::disk::free_reserve(node, 0);
        std::thread::sleep(LONGEST_PAUSE);
    }
    if has_failed {
        rank.place.order(attempt, Halt::RankFailed);
    }
    Ok(())
}

impl Rank {
    /// Waits for the other ranks. None if the attempt is stopped first.
    fn meet(&mut self, signals: &SignalFd) -> io::Result<Option<Peers>> {
        let (began, progress) = (Instant::now(), &self.progress);
        let named = |host: &String| Endpoint { address: host.clone(), interface: None };
        let mut peers = (self.place.batch.runners() == 1).then(|| Peers {
            endpoints: if progress.hosts.len() > 1 {
                progress.hosts.iter().map(named).collect()
            } else {
                endpoints(std::slice::from_ref(&progress.reach), None)
            },
            port: progress.port,
        });
        loop {
            self.take_signals(signals);
            self.hear_orders();
            if self.signalled_at.is_some() || self.progress.halted.is_some() {
                return Ok(None);
            }
            peers = peers.or_else(|| read_json(&self.place.array_task.peers(self.attempt)).ok());
            if peers.is_some() {
                return Ok(peers);
            }
            self.publish()?;
            system::wait_for(signals, Instant::now() + pause(began, LONGEST_PAUSE));
        }
    }

    fn fill_in(&self, task: &mut TaskSpec, number: u32, peers: &Peers) {
        let facts = blank::Facts {
            attempt: self.attempt,
            rank: &number.to_string(),
            addresses: peers.endpoints.iter().map(|endpoint| endpoint.address.as_str()).collect(),
            gpus: &self.progress.gpus,
            // The site knows its fast network better, and so does NCCL.
            interface: self
                .place
                .batch
                .network
                .and(peers.endpoints.get(number as usize))
                .and_then(|own| own.interface.as_deref()),
        };
        task.cluster.iter().for_each(|cluster| facts.fill(&cluster.late, &mut task.env));
        // The scheduler's variables and the login shell's, which `module` needs. An image has no use for the latter.
        let is_wanted = |name: &str| {
            let is_schedulers = name.starts_with("SLURM") || name.starts_with("LSB_") || name == "ROCR_VISIBLE_DEVICES";
            let misleads = OF_THE_STEP.contains(&name) && self.place.batch.spread != Spread::Once;
            !misleads && !name.starts_with("TOWLINE_") && name != "PWD" && (task.container.is_none() || is_schedulers)
        };
        for (name, value) in env::vars_os() {
            if let Some((name, value)) = name.to_str().filter(|name| is_wanted(name)).zip(value.to_str()) {
                task.env.add_missing(name, value);
            }
        }
        task.output_dir
            .iter_mut()
            .filter(|_| number > 0)
            .for_each(|folder| *folder = format!("{folder}/node-{number}"));
        task.key.clone_from(&self.key);
        task.has_terminal &= number == 0;
        task.checkpoints.sharers = self.place.batch.runners() - 1;
        task.gpus.clone_from(&self.progress.gpus);
    }

    fn supervise(
        &mut self,
        task: TaskSpec,
        port: u16,
        signals: SignalFd,
        mut relay: Option<Relay>,
    ) -> io::Result<Exit> {
        let (node, own_output) =
            (self.place.node.clone(), task.output_dir.clone().filter(|_| !self.key.ends_with(".0")));
        let path = node.spools().join(&self.key);
        let spool =
            File::options().read(true).write(true).create_new(true).open(&path).map_err(towline_files::at(&path))?;
        let (heard, told) = unistd::pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
        let (mut heard, null) = (File::from(heard), File::options().read(true).write(true).open("/dev/null")?);
        let inherited = Inheritance {
            folder: node.clone(),
            signals,
            progress: told.into(),
            null,
            lease: None,
            command_line: CommandLine::find(),
            rank: Some(Pid::this()),
        };
        let mut started = Started {
            at: now(),
            port,
            gpus: task.gpus.clone(),
            gpu_share: task.limits.gpu_share,
            ..Started::default()
        };
        let first = (task, started.clone(), spool.try_clone()?);
        let runner = system::fork(|| {
            relay = None;
            runner::serve_one(first, &inherited);
        })?;
        started.pid = runner.as_raw();
        self.progress.reports.push(Report::Started { key: self.key.clone(), at: started.at, port });

        let (mut meter, mut sample_at, mut stirred) = (Meter::default(), Instant::now() + FIRST_SAMPLE, Instant::now());
        let (mut is_running, began) = (true, Instant::now());
        while is_running {
            // A full disk holds the runner up too, and the next round tries again.
            let _ = self.note_output(&spool, &mut heard).and_then(|()| self.publish());
            let files = [inherited.signals.as_fd(), heard.as_fd()].into_iter().chain(relay.as_ref().map(AsFd::as_fd));
            let mut files: Vec<PollFd<'_>> = files.map(|file| PollFd::new(file, PollFlags::POLLIN)).collect();
            let longest = if began.elapsed() < SETTLED.0 { LONGEST_PAUSE } else { SETTLED.1 };
            if poll(&mut files, system::until(Some(Instant::now() + pause(stirred, longest)))) != Ok(0) {
                stirred = Instant::now();
            }
            let before = (self.signalled_at, self.progress.halted);
            self.take_signals(&inherited.signals);
            self.hear_orders();
            if (self.signalled_at, self.progress.halted) != before {
                let halt = self
                    .progress
                    .halted
                    .map(|halt| if halt == Halt::Kill { system::KILL_NOW } else { system::STOP_ALL });
                if halt.is_none() {
                    // A scheduler that signals every process has then reached the runner first.
                    std::thread::sleep(SAME_SIGNAL * 10);
                }
                let _ = kill(runner, halt.unwrap_or(Signal::SIGTERM));
            }
            while let Reaped::Child(pid, _) = system::reap() {
                is_running &= pid != runner;
                if let Some(relay) = &mut relay {
                    relay.left(pid);
                }
            }
            if let Some(relay) = &mut relay {
                relay.admit(&node, &self.key);
            }
            if sample_at <= Instant::now() {
                self.progress.sample = meter.sample(&node, vec![(self.key.clone(), started.clone())]).pop();
                sample_at = Instant::now() + usage::INTERVAL;
            }
        }
        drop(relay);
        Processes::kill_own_descendants();
        engine::remove_container(&node, &self.key);
        let _ = own_output.map(fs::remove_dir);
        std::thread::sleep(SAME_SIGNAL);
        self.take_signals(&inherited.signals);
        self.note_output(&spool, &mut heard)?;
        let lost = || Exit {
            log_bytes: self.progress.length,
            ..Exit::because(Cause::Lost, "was lost: its runner was killed".into())
        };
        Ok(Reader(&spool).exit()?.unwrap_or_else(lost))
    }

    fn take_signals(&mut self, signals: &SignalFd) {
        while let Ok(Some(signal)) = signals.read_signal() {
            match Signal::try_from(signal.ssi_signo as i32) {
                Ok(Signal::SIGTERM | Signal::SIGINT | Signal::SIGHUP) => _ = self.signalled_at.get_or_insert_with(now),
                Ok(Signal::SIGUSR2) if self.ends_by_usr2 => self.place.order(self.attempt, Halt::TimeLimit),
                _ => {}
            }
        }
    }

    /// Once the scheduler has signalled it, only it knows why, and an order that follows does not change that.
    fn hear_orders(&mut self) {
        let halt = self.place.halt(self.attempt).filter(|halt| self.signalled_at.is_none() || *halt == Halt::Kill);
        self.progress.halted = self.progress.halted.max(halt);
    }

    /// Another host may read zeros where a write has not arrived yet, so only what is synced is announced.
    fn note_output(&mut self, spool: &File, heard: &mut File) -> io::Result<()> {
        let mut lines = Vec::new();
        let _ = heard.read_to_end(&mut lines);
        for report in lines.lines().map_while(Result::ok).filter_map(|line| serde_json::from_str(&line).ok()) {
            match report {
                Report::Saved { saved, .. } => self.progress.saved = Some(saved),
                report => self.progress.reports.push(report),
            }
        }
        let length = spool.metadata()?.len();
        if length > self.progress.length {
            spool.sync_data()?;
            self.progress.length = length;
        }
        Ok(())
    }

    fn publish(&mut self) -> io::Result<()> {
        if self.progress != self.published {
            let folder = self.place.node.progress();
            let draft = folder.join(format!(".{}", self.key));
            engine::write_private(&draft, &serde_json::to_vec(&self.progress)?)?;
            fs::rename(draft, folder.join(&self.key))?;
            self.published = self.progress.clone();
        }
        Ok(())
    }
}
