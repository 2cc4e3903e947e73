//! The runner: owns one task's whole process tree, spools its output, enforces its limits and records its end.

mod folders;
mod memory;
mod spawn;
mod stopping;

use std::{
    fs::File,
    io::{self, Read, Write},
    os::{fd::AsFd, unix::process::ExitStatusExt},
    process::ExitStatus,
    time::{Duration, Instant},
};

use nix::{
    fcntl::{FcntlArg, OFlag, fcntl},
    poll::{PollFd, PollFlags, poll},
    sched::{CpuSet, sched_setaffinity},
    sys::{signal::Signal, signalfd::SignalFd, statvfs::statvfs},
    unistd::{self, Pid},
};
use towline_protocol::{
    folder::NodeFolder,
    message::{self, Cause, Command, Exit, NODE_VARIABLES, Report, Task},
    now,
    spool::{Kind, Record, Started, Writer},
};

use self::{folders::Folders, memory::MemoryWatch, spawn::Spawner, stopping::Stopping};
use crate::{
    handover::Line,
    system::{self, CommandLine, Reaped},
};

/// What a finished job leaves behind gets this long to end by itself, as `tee` does once its input closes.
const LINGER: Duration = Duration::from_secs(1);
/// Shorter tasks are cheaper to run again after a power cut than to sync.
const WORTH_SYNCING: Duration = Duration::from_secs(1);
const DISK_FULL_PAUSE: Duration = Duration::from_millis(500);
const PIPE_SIZE: usize = 1 << 20;

/// What a runner takes over from its agent.
pub struct Inheritance {
    pub folder: NodeFolder,
    pub signals: SignalFd,
    /// A FIFO for reports that only matter while the task runs. They are dropped if it is full.
    pub progress: File,
    pub null: File,
    pub command_line: Option<CommandLine>,
}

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

fn run(task: Task, started: &Started, spool: File, inherited: &Inheritance) {
    let mut spool = Writer::new(spool);
    let began = Instant::now();
    if let Some(command_line) = inherited.command_line {
        command_line.replace(&format!("towline-runner {}", task.key));
    }
    spool.record(&Record::Started(Started { pid: Pid::this().as_raw(), ..started.clone() }));
    if spool.flush().is_err() {
        return;
    }
    let folders = Folders::of(&task, &inherited.folder);
    let exit = prepare(&task, started, &folders)
        .and_then(|()| Runner::new(task, started.port, &folders, &mut spool, inherited))
        .map_or_else(|exit| *exit, Runner::supervise);
    folders.tidy(began.elapsed() < WORTH_SYNCING);
    spool.record(&Record::Exit(exit));
    while spool.flush().is_err() {
        std::thread::sleep(DISK_FULL_PAUSE);
    }
    if began.elapsed() > WORTH_SYNCING {
        let _ = spool.sync();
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

fn start_failed(what: &str) -> impl Fn(io::Error) -> Box<Exit> {
    move |error| Box::new(Exit::because(Cause::StartFailed, format!("could not start, since {what}: {error}")))
}

fn prepare(task: &Task, started: &Started, folders: &Folders) -> Result<(), Box<Exit>> {
    std::env::set_current_dir(&task.workdir)
        .map_err(start_failed(&format!("its workdir {} cannot be entered", task.workdir)))?;
    if let Some(wanted) = task.limits.disk {
        let free = statvfs(".").map_or(u64::MAX, |disk| disk.blocks_available() * disk.fragment_size());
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
    folders.make().map_err(start_failed("its checkpoint and output folders cannot be made"))?;
    let mut cores = CpuSet::new();
    if !started.cores.is_empty() && started.cores.iter().all(|core| cores.set(*core).is_ok()) {
        let _ = sched_setaffinity(Pid::from_raw(0), &cores);
    }
    Ok(())
}

struct Runner<'a> {
    task: Task,
    spool: &'a mut Writer,
    inherited: &'a Inheritance,
    spawner: Spawner,
    pipes: [(Kind, File); 2],
    buffer: Vec<u8>,
    began: Instant,
    last_output: Instant,
    /// The process of the current step.
    current: Option<Pid>,
    has_children: bool,
    /// The job's own result is in, and nothing that follows can change it.
    decided: bool,
    on_last_step: bool,
    linger_until: Option<Instant>,
    stopping: Option<Stopping>,
    memory: MemoryWatch,
    exit: Exit,
}

impl<'a> Runner<'a> {
    fn new(
        mut task: Task,
        port: u16,
        folders: &Folders,
        spool: &'a mut Writer,
        inherited: &'a Inheritance,
    ) -> Result<Self, Box<Exit>> {
        let pipe = || {
            let (read, write) = unistd::pipe2(OFlag::O_CLOEXEC)?;
            fcntl(&read, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
            Ok((File::from(read), write))
        };
        let no_pipe = start_failed("no pipe can be made");
        let ((stdout, stdout_end), (stderr, stderr_end)) = (pipe().map_err(&no_pipe)?, pipe().map_err(&no_pipe)?);
        let mut env = std::mem::take(&mut task.env);
        let port = env.get("MASTER_PORT").map_or_else(|| port.to_string(), Into::into);
        for (name, value) in [("MASTER_PORT", port.as_str()), ("PET_MASTER_PORT", &port), ("PATH", spawn::DEFAULT_PATH)]
        {
            if env.get(name).is_none() {
                env.add(name, value);
            }
        }
        let values =
            [&*task.key, &task.workdir, &folders.checkpoint.to_string_lossy(), &folders.output.to_string_lossy()];
        for (name, value) in NODE_VARIABLES.into_iter().zip(values) {
            env.add(name, value);
        }
        let began = Instant::now();
        Ok(Self {
            spawner: Spawner::new(env, [stdout_end, stderr_end]),
            pipes: [(Kind::Stdout, stdout), (Kind::Stderr, stderr)],
            memory: MemoryWatch::new(task.limits.memory, began),
            task,
            spool,
            inherited,
            buffer: Vec::new(),
            began,
            last_output: began,
            current: None,
            has_children: false,
            decided: false,
            on_last_step: false,
            linger_until: None,
            stopping: None,
            exit: Exit::default(),
        })
    }

    fn supervise(mut self) -> Exit {
        if let Some(setup) = self.task.setup.take() {
            self.run_setup(&setup);
        }
        let steps = std::mem::take(&mut self.task.steps);
        let has_setup = self.exit.step.is_some();
        for (number, step) in steps.iter().enumerate() {
            self.on_last_step = number + 1 == steps.len();
            let name = step.name.as_ref().map(|name| format!("step {name}"));
            if self.run_step(name.as_deref().or(has_setup.then_some("run")), &step.command) {
                self.exit.step = name;
            }
        }
        self.decided = true;
        self.linger_until = Some(Instant::now() + LINGER);
        while self.has_children {
            self.wait_for_event();
        }
        self.drain();
        Exit { at: now(), ..self.exit }
    }

    fn run_setup(&mut self, setup: &str) {
        match spawn::Exports::new() {
            Ok(exports) => {
                self.run_step(Some("setup"), &exports.capturing(setup));
                self.spawner.adopt(exports, &self.task.workdir);
                if self.exit.code != Some(0) {
                    self.exit.cause.get_or_insert(Cause::SetupFailed);
                }
            }
            Err(error) => {
                (self.exit, self.decided) = (*start_failed("the exports of setup cannot be kept")(error), true)
            }
        }
        self.exit.step = Some("setup".into());
    }

    /// Runs one step to its end. Returns false if the task was over before it.
    fn run_step(&mut self, name: Option<&str>, command: &Command) -> bool {
        self.take_signals();
        if self.decided {
            return false;
        }
        if let Some(name) = name {
            self.spool.record(&Record::Step { name: name.into() });
            let _ = self.spool.flush();
            self.tell(&Report::Step { key: self.task.key.clone(), at: now(), name: name.into() });
        }
        match self.spawner.spawn(command) {
            Ok(pid) => (self.current, self.has_children) = (Some(pid), true),
            Err(failure) => {
                self.keep(Kind::Stderr, format!("towline: {}\n", failure.message).as_bytes());
                (self.exit.code, self.decided) = (Some(failure.code), true);
            }
        }
        while self.current.is_some() {
            self.wait_for_event();
        }
        self.drain();
        true
    }

    /// Sleeps until there is output, a signal or a deadline, and deals with it.
    fn wait_for_event(&mut self) {
        let deadline = self.enforce();
        let mut files = [self.inherited.signals.as_fd(), self.pipes[0].1.as_fd(), self.pipes[1].1.as_fd()]
            .map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        // While the disk is full the pipes are left unread: the job waits, and no line is lost.
        let watched = if self.spool.is_flushed() { 3 } else { 1 };
        let _ = poll(&mut files[..watched], system::until(deadline));
        let [signals, stdout, stderr] = files.map(|file| file.any().unwrap_or(false));
        for (pipe, _) in [stdout, stderr].into_iter().enumerate().filter(|(_, ready)| *ready) {
            self.read_pipe(pipe);
        }
        if signals {
            self.take_signals();
        }
    }

    /// Acts on every deadline that has passed, and returns the next.
    fn enforce(&mut self) -> Option<Instant> {
        let now = Instant::now();
        let mut blocked = None;
        if !self.spool.is_flushed() {
            self.last_output = now;
            blocked = self.spool.flush().is_err().then(|| now + DISK_FULL_PAUSE);
        }
        if let Some(detail) = self.memory.check(now) {
            self.stop(Cause::OutOfMemory, Some(detail), Duration::ZERO);
        }
        let limits = &self.task.limits;
        let grace = Duration::from_millis(limits.grace_ms);
        let after = |from: Instant, millis: Option<u64>| millis.map(|millis| from + Duration::from_millis(millis));
        let due = [
            (after(self.began, limits.max_duration_ms), Cause::MaxDuration),
            (after(self.last_output, limits.idle_timeout_ms), Cause::IdleTimeout),
            (self.linger_until, Cause::Stopped),
        ];
        if let Some((_, cause)) = due.iter().find(|(at, _)| self.stopping.is_none() && at.is_some_and(|at| at <= now)) {
            self.stop(*cause, None, grace);
        }
        let next = match &mut self.stopping {
            Some(stopping) => Some(stopping.advance(now)),
            None => due.iter().filter_map(|(at, _)| *at).min(),
        };
        [next, blocked, self.memory.next_check()].into_iter().flatten().min()
    }

    fn stop(&mut self, cause: Cause, detail: Option<String>, grace: Duration) {
        if !std::mem::replace(&mut self.decided, true) {
            let why = match cause {
                Cause::MaxDuration => "max_duration reached: SIGTERM sent",
                Cause::IdleTimeout => "idle_timeout reached: SIGTERM sent",
                Cause::OutOfMemory => "memory limit passed: SIGKILL sent",
                _ => "the job was signalled",
            };
            self.tell(&Report::Stopping { key: self.task.key.clone(), at: now(), why: why.into() });
            (self.exit.cause, self.exit.detail) = (Some(cause), detail);
        }
        self.stopping.get_or_insert_with(|| Stopping::new(grace)).hasten(grace);
    }

    /// Reaps first, so that a job that has just ended by itself keeps its own result.
    fn take_signals(&mut self) {
        let mut grace = None;
        while let Ok(Some(signal)) = self.inherited.signals.read_signal() {
            match Signal::try_from(signal.ssi_signo as i32) {
                Ok(Signal::SIGCHLD) => {}
                Ok(system::KILL_NOW) => grace = Some(0),
                _ => grace = grace.or(Some(self.task.limits.grace_ms)),
            }
        }
        while self.has_children {
            match system::reap() {
                Reaped::Child(pid, status) if Some(pid) == self.current => self.step_ended(status),
                Reaped::Child(..) => {}
                Reaped::AllRunning => break,
                Reaped::NoChildren => self.has_children = false,
            }
        }
        if let Some(grace) = grace {
            self.stop(Cause::Stopped, None, Duration::from_millis(grace));
        }
    }

    fn step_ended(&mut self, status: ExitStatus) {
        self.current = None;
        self.exit.code = status.code().or(status.signal().map(|signal| 128 + signal));
        self.exit.signal = status
            .signal()
            .map(|number| Signal::try_from(number).map_or(format!("signal {number}"), |signal| signal.as_str().into()));
        if !self.decided && self.exit.code == Some(128 + Signal::SIGKILL as i32) && self.memory.kernel_has_killed() {
            self.exit.cause = Some(Cause::OutOfMemory);
            self.exit.detail = Some("was killed by the kernel, since the host ran out of memory".into());
        }
        self.decided |= self.on_last_step || !status.success();
    }

    fn read_pipe(&mut self, pipe: usize) {
        let (kind, file) = &self.pipes[pipe];
        self.buffer.clear();
        // Ends with an error when the pipe is empty, and keeps what it has read by then.
        let _ = file.take(PIPE_SIZE as u64).read_to_end(&mut self.buffer);
        if self.buffer.len() >= 1 << 16 && self.exit.log_bytes < 16 << 20 {
            let _ = fcntl(file, FcntlArg::F_SETPIPE_SZ(PIPE_SIZE as i32));
        }
        let (kind, buffer) = (*kind, std::mem::take(&mut self.buffer));
        self.keep(kind, &buffer);
        self.buffer = buffer;
    }

    /// One read takes all that a pipe can hold, so a background process that never stops writing cannot hold this up.
    fn drain(&mut self) {
        self.read_pipe(0);
        self.read_pipe(1);
    }

    fn keep(&mut self, kind: Kind, output: &[u8]) {
        if !output.is_empty() {
            self.last_output = Instant::now();
            self.exit.log_bytes += output.len() as u64;
            self.spool.output(kind, output);
            let _ = self.spool.flush();
        }
    }

    fn tell(&self, report: &Report) {
        let mut line = Vec::new();
        message::encode(report, &mut line);
        let _ = (&self.inherited.progress).write(&line);
    }
}
