//! The few system calls that have no safe wrapper.
#![allow(unsafe_code)]

use std::{
    fs::File,
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
    panic::{AssertUnwindSafe, catch_unwind},
    time::Instant,
};

use nix::{
    libc,
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{
        signal::{SigHandler, SigSet, Signal, signal},
        signalfd::{SfdFlags, SignalFd},
        socket::{ControlMessageOwned, MsgFlags, recvmsg},
    },
    unistd::{AccessFlags, ForkResult, Pid, access},
};

use towline_protocol::terminal::Size;

/// Tells a runner to kill its job without a grace period.
pub const KILL_NOW: Signal = Signal::SIGUSR1;
/// From a rank, to stop the job. A scheduler's SIGTERM differs in that the job's processes may have got it too.
pub const STOP_ALL: Signal = Signal::SIGPWR;

/// Asks a runner for its job's stacks. One of an earlier version ignores it.
pub const TAKE_STACKS: Signal = Signal::SIGWINCH;

/// From a pod's supervisor, to stop a job that is not at fault.
pub const PREEMPT: Signal = Signal::SIGINT;

/// Blocks the signals that agent and runner act on, and returns the file that delivers them. A forked runner
/// inherits both, so a signal sent to it at any moment is kept.
pub fn catch_signals() -> io::Result<SignalFd> {
    catch(&[])
}

/// Also those that a scheduler warns with. Being blocked, SIGUSR2 is delivered though it is ignored, and a job can be
/// left to inherit that it is ignored.
pub fn catch_batch_signals() -> io::Result<SignalFd> {
    let signals = catch(&[STOP_ALL, Signal::SIGUSR2, Signal::SIGURG])?;
    // SAFETY: no handler is installed.
    unsafe { signal(Signal::SIGUSR2, SigHandler::SigIgn) }?;
    Ok(signals)
}

pub fn catch_requests_for_stacks() -> io::Result<SignalFd> {
    Ok(SignalFd::with_flags(&TAKE_STACKS.into(), SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?)
}

/// For a fork that is not a runner.
pub fn release_signals() {
    let _ = SigSet::empty().thread_set_mask();
}

/// Whether the file has become readable before the deadline.
pub fn wait_for(file: &impl AsFd, deadline: Instant) -> bool {
    poll(&mut [PollFd::new(file.as_fd(), PollFlags::POLLIN)], until(Some(deadline))) != Ok(0)
}

fn catch(more: &[Signal]) -> io::Result<SignalFd> {
    let caught = [Signal::SIGCHLD, Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP, KILL_NOW];
    let set: SigSet = caught.iter().chain(more).copied().collect();
    set.thread_block()?;
    SigSet::from(TAKE_STACKS).thread_block()?;
    // SAFETY: no handler is installed. If SIGCHLD were left ignored, exit statuses would be lost.
    unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
    // SAFETY: as above. A file size limit must show as a failed write, not end the runner.
    unsafe { signal(Signal::SIGXFSZ, SigHandler::SigIgn) }?;
    Ok(SignalFd::with_flags(&set, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?)
}

/// Asks for Linux's shortest time slice, with which a thread that wakes goes before the running one. Its share of the
/// CPU stays, and its children get the usual slice. Linux before 6.12 ignores this.
pub fn take_short_turns() {
    // SAFETY: it holds only numbers.
    let mut own: libc::sched_attr = unsafe { std::mem::zeroed() };
    // SAFETY: the kernel writes at most that many bytes.
    let is_known = unsafe { libc::syscall(libc::SYS_sched_getattr, 0, &raw mut own, size_of_val(&own), 0) } == 0;
    // The reset would also take a raised priority from the jobs.
    if is_known && own.sched_policy == libc::SCHED_OTHER as u32 && own.sched_nice >= 0 {
        (own.sched_runtime, own.sched_flags) = (100_000, libc::SCHED_FLAG_RESET_ON_FORK as u64);
        // SAFETY: the kernel reads as many bytes as it has written.
        unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const own, 0) };
    }
}

/// Runs `child` in a fork of this process, which must have one thread.
pub fn fork(child: impl FnOnce()) -> io::Result<Pid> {
    // SAFETY: with one thread no lock can be held by another, so the child may do anything.
    match unsafe { nix::unistd::fork() }? {
        ForkResult::Parent { child } => Ok(child),
        ForkResult::Child => {
            let failed = catch_unwind(AssertUnwindSafe(child)).is_err();
            // SAFETY: ends the child without running the parent's destructors.
            unsafe { libc::_exit(i32::from(failed)) }
        }
    }
}

/// Changes the ids of this thread alone, for good. The C library's calls would change every thread's.
pub fn take_ids(user: u32, group: u32, groups: &[u32]) -> io::Result<()> {
    // SAFETY: the list is as long as it is said to be, and the other arguments are numbers.
    let has_failed = unsafe {
        libc::syscall(libc::SYS_setgroups, groups.len(), groups.as_ptr()) != 0
            || libc::syscall(libc::SYS_setresgid, group, group, group) != 0
            || libc::syscall(libc::SYS_setresuid, user, user, user) != 0
    };
    if has_failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Whoever started the agent may have left files open in it.
pub fn keep_descriptors_from_programs() {
    for number in towline_system::open_descriptors() {
        // SAFETY: this sets only a flag, and does nothing to a number that is closed.
        unsafe { libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC) };
    }
}

/// A copy that stays open in the programs that this process starts.
pub fn inheritable(file: BorrowedFd<'_>, lowest: i32) -> io::Result<OwnedFd> {
    let copy = nix::fcntl::fcntl(file, nix::fcntl::FcntlArg::F_DUPFD(lowest))?;
    // SAFETY: the number is new, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(copy) })
}

/// Reaps one child. `nix` cannot express a death by a real-time signal, so the status stays raw.
pub fn reap() -> Reaped {
    let mut status = 0;
    // SAFETY: `status` is a valid place to write to.
    match unsafe { libc::waitpid(-1, &raw mut status, libc::WNOHANG) } {
        0 => Reaped::AllRunning,
        -1 => Reaped::NoChildren,
        pid => Reaped::Child(Pid::from_raw(pid), std::os::unix::process::ExitStatusExt::from_raw(status)),
    }
}

pub enum Reaped {
    Child(Pid, std::process::ExitStatus),
    AllRunning,
    NoChildren,
}

/// A file that becomes readable when the process ends. None before Linux 5.3.
pub fn watch_process(pid: Pid) -> Option<OwnedFd> {
    // SAFETY: the call takes two integers.
    let fd = unsafe { libc::syscall(libc::SYS_pidfd_open, pid.as_raw(), 0) };
    // SAFETY: the descriptor is new, and nothing else owns it.
    (fd >= 0).then(|| unsafe { OwnedFd::from_raw_fd(fd as i32) })
}

/// Keeps a control group of version 2 from these character devices. That has no list, only a program in eBPF.
pub fn deny_devices(group: &File, devices: &[(u32, u32)]) -> io::Result<()> {
    const LOAD_WORD: u64 = 0x61;
    const AND: u64 = 0x57;
    const SKIP_UNLESS: u64 = 0x55;
    const SET: u64 = 0xb7;
    const EXIT: u64 = 0x95;
    const CHARACTER_DEVICE: u32 = 2;
    let step = |code: u64, to: u64, from: u64, offset: u64, value: u32| {
        code | to << 8 | from << 12 | offset << 16 | u64::from(value) << 32
    };
    let end_with = |verdict| [step(SET, 0, 0, 0, verdict), step(EXIT, 0, 0, 0, 0)];
    // Registers 2, 3 and 4 get the device's type, major and minor.
    let mut program: Vec<u64> = (0..3).map(|word| step(LOAD_WORD, 2 + word, 1, 4 * word, 0)).collect();
    program.push(step(AND, 2, 0, 0, 0xffff));
    for (major, minor) in devices {
        let tests = [(2, 4, CHARACTER_DEVICE), (3, 3, *major), (4, 2, *minor)];
        program.extend(tests.map(|(register, skipped, value)| step(SKIP_UNLESS, register, 0, skipped, value)));
        program.extend(end_with(0));
    }
    program.extend(end_with(1));
    let bpf = |command: i32, attributes: &[u64]| {
        // SAFETY: the kernel reads that many bytes, and the program and the licence that they point to live on.
        nix::errno::Errno::result(unsafe {
            libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), size_of_val(attributes))
        })
    };
    let (load, attach, device_filter, on_devices, beside_others) = (5, 8, 15, 6, 2);
    let (text, licence) =
        (program.as_ptr().expose_provenance() as u64, c"Apache-2.0".as_ptr().expose_provenance() as u64);
    let loaded = bpf(load, &[device_filter | (program.len() as u64) << 32, text, licence])?;
    // SAFETY: the descriptor is new, and nothing else owns it.
    let loaded = unsafe { OwnedFd::from_raw_fd(loaded as i32) };
    bpf(attach, &[group.as_raw_fd() as u64 | (loaded.as_raw_fd() as u64) << 32, on_devices | beside_others << 32])?;
    Ok(())
}

/// Fills the buffer from a Unix socket, and returns the file that came with those bytes.
pub fn receive_file(socket: BorrowedFd<'_>, buffer: &mut [u8]) -> Option<File> {
    let mut space = nix::cmsg_space!(i32);
    let (mut buffers, flags) = ([io::IoSliceMut::new(buffer)], MsgFlags::MSG_CMSG_CLOEXEC | MsgFlags::MSG_WAITALL);
    let message = recvmsg::<()>(socket.as_raw_fd(), &mut buffers, Some(&mut space), flags).ok()?;
    let ControlMessageOwned::ScmRights(files) = message.cmsgs().ok()?.next()? else { return None };
    // SAFETY: the descriptor is new, and nothing else owns it.
    Some(unsafe { File::from_raw_fd(*files.first()?) })
}

/// The memory that holds this process's command line. A runner writes its own there, so that `ps` tells it
/// from the agent, and `pkill -f` aimed at the agent spares it.
#[derive(Clone, Copy)]
pub struct CommandLine {
    start: usize,
    length: usize,
}

impl CommandLine {
    pub fn find() -> Option<Self> {
        let stat = std::fs::read_to_string("/proc/self/stat").ok()?;
        // Fields 48 and 49 of proc_pid_stat(5); the third is the first after the name.
        let mut addresses = stat.rsplit_once(") ")?.1.split(' ').skip(48 - 3).map(str::parse::<usize>);
        let (start, end) = (addresses.next()?.ok()?, addresses.next()?.ok()?);
        (start != 0 && end > start).then_some(Self { start, length: end - start })
    }

    /// The process must not read its arguments afterwards.
    pub fn replace(self, text: &str) {
        // SAFETY: the kernel says that this range of our own stack holds the arguments, and no reference to it lives.
        let area = unsafe {
            std::slice::from_raw_parts_mut(std::ptr::with_exposed_provenance_mut::<u8>(self.start), self.length)
        };
        area.fill(0);
        let length = text.len().min(self.length - 1);
        area[..length].copy_from_slice(&text.as_bytes()[..length]);
    }
}

/// A `poll` time-out that ends no sooner than the deadline.
pub fn until(deadline: Option<Instant>) -> PollTimeout {
    deadline.map_or(PollTimeout::NONE, |deadline| {
        let millis = deadline.saturating_duration_since(Instant::now()).as_micros().div_ceil(1000);
        PollTimeout::try_from(millis).unwrap_or(PollTimeout::MAX)
    })
}

pub fn resize_terminal(terminal: BorrowedFd<'_>, size: Size) {
    let size = libc::winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: the call reads one `winsize` from a valid place.
    unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCSWINSZ, &raw const size) };
}

/// As a shell gives it: 128 + N after signal N.
pub fn exit_code(status: std::process::ExitStatus) -> Option<i32> {
    status.code().or(std::os::unix::process::ExitStatusExt::signal(&status).map(|signal| 128 + signal))
}

/// A new terminal's master and slave.
pub fn open_terminal() -> io::Result<(File, OwnedFd)> {
    let terminal = nix::pty::openpty(None, None)?;
    // The copies close on exec, which the originals do not.
    Ok((terminal.master.try_clone()?.into(), terminal.slave.try_clone()?))
}

/// Makes the command's stdin its controlling terminal, so that Ctrl-C and job control work.
pub fn take_terminal(command: &mut std::process::Command) {
    let take = || {
        release_signals();
        nix::unistd::setsid()?;
        // SAFETY: the call takes integers.
        nix::errno::Errno::result(unsafe { libc::ioctl(0, libc::TIOCSCTTY, 0) })?;
        Ok(())
    };
    // SAFETY: between fork and exec it makes three system calls, and takes no lock.
    unsafe { std::os::unix::process::CommandExt::pre_exec(command, take) };
}

/// Has the command start in these namespaces, and find its program there.
pub fn start_in(command: &mut std::process::Command, namespaces: [File; 2]) {
    let join =
        move || Ok(namespaces.iter().try_for_each(|one| nix::sched::setns(one, nix::sched::CloneFlags::empty()))?);
    // SAFETY: between fork and exec it makes two system calls, and takes no lock.
    unsafe { std::os::unix::process::CommandExt::pre_exec(command, join) };
}

/// The C library has no call for it before glibc 2.27, and a release runs on older ones.
pub fn memory_file(name: &(impl nix::NixPath + ?Sized)) -> io::Result<File> {
    // SAFETY: the name is a C string that outlives the call.
    let make =
        |name: &std::ffi::CStr| unsafe { libc::syscall(libc::SYS_memfd_create, name.as_ptr(), libc::MFD_CLOEXEC) };
    let number = nix::errno::Errno::result(name.with_nix_path(make)?)?;
    // SAFETY: the descriptor is new, and nothing else owns it.
    Ok(unsafe { File::from_raw_fd(number as i32) })
}

/// A file in memory that can be run. An error where the system forbids that.
pub fn load_program(bytes: &'static [u8]) -> io::Result<File> {
    let mut file = memory_file(c"towline-node")?;
    io::Write::write_all(&mut file, bytes)?;
    towline_system::page_out(bytes);
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    access(path.as_str(), AccessFlags::X_OK)?;
    File::open(path)
}
