//! Taking over from an earlier agent, and clearing up after a runner that died.

use std::{
    fs::{self, DirBuilder, File},
    io,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    time::Duration,
};

use nix::{
    errno::Errno,
    fcntl::{FcntlArg, fcntl},
    libc,
    sys::{
        signal::{Signal, kill},
        stat::Mode,
    },
    unistd::{Pid, mkfifo},
};
use towline_protocol::{
    folder::NodeFolder,
    message::{Cause, Exit, Report},
    spool::{Reader, Record, Started, Writer},
    task::MARKER,
};

use super::{Agent, Live, Runner};
use crate::{
    control_groups, engine,
    ports::Claim,
    process::Processes,
    system, tenancy,
    workdir::{self, leftovers},
};

/// Refuses a server that another has taken over from. Each agent ends the one before, so that covers all its orders.
pub fn follow(folder: &NodeFolder, installation: &str, epoch: u64) -> io::Result<()> {
    let path = folder.0.join(format!("epoch-{installation}"));
    let known = fs::read_to_string(&path).ok().and_then(|text| text.parse().ok()).unwrap_or(0);
    if epoch < known {
        return Err(io::Error::other("another server has taken this one's place"));
    }
    DirBuilder::new().recursive(true).mode(0o700).create(&folder.0)?;
    if epoch > known { fs::write(path, epoch.to_string()) } else { Ok(()) }
}

/// Makes this the folder's only agent. An earlier one has lost its connection without noticing, and is killed.
/// The lock is of the kind that a fork does not inherit.
pub fn take_over(folder: &NodeFolder) -> io::Result<File> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder.spools())?;
    let file = File::create(folder.agent_lock())?;
    let whole = libc::flock { l_type: libc::F_WRLCK as i16, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
    let mut holder = whole;
    fcntl(&file, FcntlArg::F_GETLK(&mut holder))?;
    if holder.l_type != libc::F_UNLCK as i16 && is_agent(holder.l_pid) {
        let _ = kill(Pid::from_raw(holder.l_pid), Signal::SIGKILL);
    }
    fcntl(&file, FcntlArg::F_SETLKW(&whole))?;
    Ok(file)
}

/// On a shared disk the lock's holder may be on another machine, where its number means something else.
fn is_agent(pid: i32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| name.trim() == "towline-agent")
}

/// Runners hold the FIFO open too, so what they write while there is no agent waits in it for the next.
pub fn open_progress(folder: &NodeFolder) -> io::Result<File> {
    let path = folder.0.join("progress");
    match mkfifo(&path, Mode::S_IRUSR | Mode::S_IWUSR) {
        Ok(()) | Err(Errno::EEXIST) => File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(path),
        Err(errno) => Err(errno.into()),
    }
}

impl Agent {
    /// Finds every task that earlier agents started.
    pub(super) fn recover(&mut self) -> io::Result<()> {
        for entry in fs::read_dir(self.inheritance.folder.spools())? {
            let key = entry?.file_name().to_string_lossy().into_owned();
            let Ok(spool) = File::open(self.spool_path(&key)) else { continue };
            let Some(started) = self.await_started(&key, &spool)? else {
                // Its agent died before the fork, so nothing ran, and the server will send it again.
                fs::remove_file(self.spool_path(&key))?;
                continue;
            };
            self.report(&Report::Started { key: key.clone(), at: started.at, port: started.port }, None);
            if let Some(shipper) = &mut self.shipper {
                shipper.add(&key, None);
            }
            // The watch comes before the check, so that it cannot be on another process with the same number.
            let watch = system::watch_process(Pid::from_raw(started.pid));
            let lives = self.runner_lives(&key);
            let runner = if lives { Runner::Adopted(watch) } else { Runner::Dead { just_now: false } };
            self.live.insert(key.clone(), Live { port: Claim::on(started.port), started, runner });
            if let Some(exit) = Reader(&spool).exit()?.filter(|_| !lives) {
                self.finish(key, exit);
            }
        }
        Ok(())
    }

    /// A runner that was forked a moment ago may not have written its first record yet.
    fn await_started(&self, key: &str, spool: &File) -> io::Result<Option<Started>> {
        loop {
            let lives = self.runner_lives(key);
            match Reader(spool).started()? {
                None if lives => std::thread::sleep(Duration::from_millis(1)),
                started => return Ok(started),
            }
        }
    }

    pub(super) fn runner_lives(&self, key: &str) -> bool {
        File::open(self.spool_path(key)).is_ok_and(|spool| spool.try_lock_shared().is_err())
    }

    /// Looks at the runners that are not this agent's children.
    pub(super) fn recheck(&mut self) {
        let adopted =
            self.live.iter().filter(|(key, live)| matches!(live.runner, Runner::Adopted(_)) && !self.runner_lives(key));
        for key in adopted.map(|(key, _)| key.clone()).collect::<Vec<_>>() {
            self.runner_ended(key);
        }
        let dead = self.live.iter().filter(|(_, live)| matches!(live.runner, Runner::Dead { .. }));
        for key in dead.map(|(key, _)| key.clone()).collect::<Vec<_>>() {
            if self.kill_leftovers(&key) == 0 && engine::remove_container(&self.inheritance.folder, &key) {
                let exit = self.record_loss(&key);
                self.finish(key, exit);
            }
        }
    }

    /// Kills what is left of a task whose runner died, and says how many processes that was. They are known by the
    /// task's variable, by the runner's session, or by having been passed to this agent as orphans.
    fn kill_leftovers(&self, key: &str) -> usize {
        let live = &self.live[key];
        let session = matches!(live.runner, Runner::Dead { just_now: true }).then(|| Pid::from_raw(live.started.pid));
        let is_runner =
            |pid: Pid| pid == Pid::this() || self.live.values().any(|live| live.started.pid == pid.as_raw());
        let marker = format!("{MARKER}={key}");
        let processes = Processes::scan();
        let roots = processes.all().filter(|process| {
            !is_runner(process.pid)
                && (process.parent == Pid::this() || Some(process.session) == session || process.has_variable(&marker))
        });
        let mut leftovers = processes.below(roots.collect(), |process| !is_runner(process.pid));
        leftovers.retain(|process| !process.is_zombie && !is_runner(process.pid));
        for process in &leftovers {
            process.signal(Signal::SIGKILL);
        }
        leftovers.len()
    }

    fn record_loss(&self, key: &str) -> Exit {
        let node = &self.inheritance.folder;
        let started = File::open(self.spool_path(key)).and_then(|spool| Reader(&spool).started());
        if matches!(started, Ok(None)) {
            let detail = format!("could not start, since its runner could not write in {}", node.0.display());
            return Exit::because(Cause::NodeFault, detail);
        }
        started.iter().flatten().for_each(|started| control_groups::remove(&started.groups));
        let how = "its runner was killed, or the machine restarted";
        let started = started.ok().flatten();
        let mut exit = crate::runner::end_without_runner(started.as_ref(), how);
        if started.as_ref().is_some_and(|started| started.owns_shm) {
            crate::runner::memory::clear_shm();
        }
        let (snapshot, tenant) = started.map(|started| (started.snapshot, started.tenant)).unwrap_or_default();
        let salvage = |own: &NodeFolder| {
            if tenancy::is_entered() {
                let _ = fs::remove_file(own.spools().join(key));
            }
            let _ = workdir::carried::remove_home(own, key);
            if snapshot.is_none() {
                workdir::salvage(own, key).ok()?;
            }
            leftovers::sum_up(&leftovers::of_task(own, key, snapshot.as_deref()).ok()?.0)
        };
        exit.leftovers = tenancy::ask(node, tenant.as_deref(), salvage).flatten();
        let _ = File::options().read(true).write(true).open(self.spool_path(key)).and_then(|spool| {
            exit.log_bytes = spool.metadata()?.len();
            let mut writer = Writer::resume(spool)?;
            writer.record(&Record::Exit(exit.clone()));
            writer.flush()
        });
        exit
    }
}
