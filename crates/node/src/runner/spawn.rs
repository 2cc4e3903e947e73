//! Starts a task's processes, and carries what `setup` exports over to the steps.

use std::{
    borrow::Cow,
    ffi::{CStr, CString, OsStr},
    fs::File,
    io::{self, Read},
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
};

use nix::{
    errno::Errno,
    spawn::{PosixSpawnAttr, PosixSpawnFileActions, PosixSpawnFlags, posix_spawn},
    sys::{
        resource::{RLIM_INFINITY, Resource, setrlimit},
        signal::{SigSet, Signal},
        stat::{Mode, umask},
    },
    unistd::{AccessFlags, Pid, access},
};
use towline_protocol::task::{Command, Variables};

use crate::{control_groups, system, tenancy};

pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const LONGEST_ARGUMENT: usize = 127 << 10;

/// A command that could not be started, with the exit code that a shell would give.
pub struct Failure {
    pub code: i32,
    pub message: String,
}

pub struct Spawner {
    /// `NAME=value` entries, each ended by a NUL.
    pub env: Vec<u8>,
    /// For the next command only. Otherwise its input is empty.
    pub input: Option<OwnedFd>,
    /// The folders of the control groups that its commands start in.
    pub groups: Vec<String>,
    /// Its commands are a container engine's, and have the agent's rights.
    pub is_owners: bool,
    outputs: [OwnedFd; 2],
    keeps_ignoring_usr2: bool,
}

impl Spawner {
    pub fn new(env: Variables, outputs: [OwnedFd; 2], keeps_ignoring_usr2: bool) -> Self {
        Self {
            env: env.0.into_bytes(),
            input: None,
            groups: Vec::new(),
            is_owners: false,
            outputs,
            keeps_ignoring_usr2,
        }
    }

    fn entries(&self) -> impl Iterator<Item = &CStr> {
        let mut rest = self.env.as_slice();
        std::iter::from_fn(move || {
            CStr::from_bytes_until_nul(rest).ok().inspect(|entry| rest = &rest[entry.count_bytes() + 1..])
        })
    }

    pub fn get(&self, name: &str) -> Option<String> {
        let value = self.entries().find_map(|entry| entry.to_bytes().strip_prefix(name.as_bytes())?.strip_prefix(b"="));
        value.map(|value| String::from_utf8_lossy(value).into())
    }

    pub fn set(&mut self, name: &str, value: &str) {
        let entry = format!("{name}={value}\0");
        let others = self
            .entries()
            .map(CStr::to_bytes_with_nul)
            .filter(|other| !other.starts_with(&entry.as_bytes()[..=name.len()]));
        self.env = others.chain([entry.as_bytes()]).flatten().copied().collect();
    }

    /// Puts its variables in a file in memory, for as long as the result lives.
    pub fn publish(&self, name: &str) -> io::Result<File> {
        let mut file = system::memory_file(name)?;
        io::Write::write_all(&mut file, &self.env).map(|()| file)
    }

    /// Takes the variables that `setup` ended with. If it replaced its shell by `exec`, there are none.
    pub fn adopt(&mut self, mut exports: Exports, workdir: &str) {
        let mut all = Vec::new();
        if exports.0.read_to_end(&mut all).is_ok_and(|length| length > 0) {
            let limits = all.split_off(all.iter().rposition(|byte| *byte == 0).map_or(0, |last| last + 1));
            adopt_limits(&String::from_utf8_lossy(&limits));
            let pwd = format!("PWD={workdir}");
            let kept = all.split(|byte| *byte == 0).filter(|entry| !entry.is_empty() && !entry.starts_with(b"PWD="));
            self.env = kept.chain([pwd.as_bytes()]).flat_map(|entry| entry.iter().chain(&[0])).copied().collect();
        }
    }

    pub fn words<'a>(&self, command: &'a Command) -> Vec<&'a str> {
        match command {
            Command::Script(script) => {
                vec![if self.find("bash").is_some() { "bash" } else { "sh" }, "-e", "-c", "--", script]
            }
            Command::Arguments(arguments) => arguments.iter().map(String::as_str).collect(),
        }
    }

    pub fn spawn(&self, command: &Command) -> Result<Pid, Failure> {
        let arguments = self.words(command);
        let program = arguments.first().copied().unwrap_or_default();
        let not_found = |why: &str| Failure { code: 127, message: format!("{program}: {why}") };
        let path = self.find(program).ok_or_else(|| not_found("command not found"))?;
        let spawned = match self.spawn_file(&path, &arguments) {
            // A script without a `#!` line, which shells and `execvp` also give to sh.
            Err(Errno::ENOEXEC) => {
                self.spawn_file("/bin/sh".as_ref(), &[&["sh", &*path.to_string_lossy()], &arguments[1..]].concat())
            }
            other => other,
        };
        spawned.map_err(|errno| match errno {
            Errno::ENOENT if path.exists() => {
                not_found("the interpreter on its #! line was not found; has the file Windows line ends?")
            }
            Errno::ENOENT => not_found(errno.desc()),
            _ => Failure { code: 126, message: format!("{program}: {}", errno.desc()) },
        })
    }

    /// Looks on the job's own PATH, and for a shell also in the usual places.
    pub fn find(&self, program: &str) -> Option<PathBuf> {
        if program.contains('/') {
            return Some(program.into());
        }
        let path = self.entries().find_map(|entry| entry.to_bytes().strip_prefix(b"PATH=")).unwrap_or_default();
        let usual = if matches!(program, "bash" | "sh") { DEFAULT_PATH } else { "" };
        let find = || {
            std::env::split_paths(OsStr::from_bytes(path))
                .chain(usual.split_terminator(':').map(PathBuf::from))
                .map(|folder| folder.join(program))
                .find(|file| access(file, AccessFlags::X_OK).is_ok() && file.is_file())
        };
        if self.is_owners { tenancy::as_owner(find) } else { find() }
    }

    fn spawn_file(&self, path: &Path, arguments: &[&str]) -> nix::Result<Pid> {
        let spawn = || self.spawn_here(path, arguments);
        let with_rights = || if self.is_owners { tenancy::as_owner(spawn) } else { tenancy::apart(spawn) };
        control_groups::within(&self.groups, with_rights).0
    }

    fn spawn_here(&self, path: &Path, arguments: &[&str]) -> nix::Result<Pid> {
        let arguments: Vec<CString> =
            arguments.iter().map(|word| CString::new(*word)).collect::<Result<_, _>>().or(Err(Errno::EINVAL))?;
        let mut files = PosixSpawnFileActions::init()?;
        if let Some(input) = &self.input {
            files.add_dup2(input.as_raw_fd(), 0)?;
        }
        files.add_dup2(self.outputs[0].as_raw_fd(), 1)?;
        files.add_dup2(self.outputs[1].as_raw_fd(), 2)?;
        // Its own group, so that a job's `kill 0` spares the runner; and no signal blocked or ignored.
        let mut attributes = PosixSpawnAttr::init()?;
        attributes.set_sigmask(&SigSet::empty())?;
        let mut reset = SigSet::all();
        if self.keeps_ignoring_usr2 {
            reset.remove(Signal::SIGUSR2);
        }
        attributes.set_sigdefault(&reset)?;
        attributes.set_flags(
            PosixSpawnFlags::POSIX_SPAWN_SETPGROUP
                | PosixSpawnFlags::POSIX_SPAWN_SETSIGMASK
                | PosixSpawnFlags::POSIX_SPAWN_SETSIGDEF,
        )?;
        posix_spawn(path, &files, &attributes, &arguments, &self.entries().collect::<Vec<_>>())
    }
}

/// A file in memory, and the path by which the next command opens it. A tenant's job cannot look into its runner, so
/// it inherits the file, under a number above those that scripts use.
fn shared_file(name: &CStr) -> io::Result<(File, String)> {
    let file = system::memory_file(name)?;
    let (file, process): (File, _) = if tenancy::is_entered() {
        (system::inheritable(file.as_fd(), 100)?.into(), "self".into())
    } else {
        (file, Pid::this().to_string())
    };
    let path = format!("/proc/{process}/fd/{}", file.as_raw_fd());
    Ok((file, path))
}

/// Linux refuses an argument of 128 KiB, so a longer script is read from a file in memory, which must outlive its shell.
pub fn fit_command_line(command: &Command) -> (Cow<'_, Command>, Option<File>) {
    let script = match command {
        Command::Script(script) if script.len() >= LONGEST_ARGUMENT => script,
        _ => return (Cow::Borrowed(command), None),
    };
    match shared_file(c"towline-script") {
        Ok((file, path)) if io::Write::write_all(&mut &file, script.as_bytes()).is_ok() => {
            (Cow::Owned(Command::Script(format!(". {path}"))), Some(file))
        }
        _ => (Cow::Borrowed(command), None),
    }
}

/// Takes on the `umask` and `ulimit` that `setup` ended with, but for those that could hinder the runner itself.
fn adopt_limits(text: &str) {
    let values = |label: &str| Some(text.lines().find_map(|line| line.strip_prefix(label))?.split_whitespace());
    if let Some(mask) = values("Umask:").and_then(|mut values| u32::from_str_radix(values.next()?, 8).ok()) {
        umask(Mode::from_bits_truncate(mask));
    }
    for (label, resource) in [
        ("Max open files", Resource::RLIMIT_NOFILE),
        ("Max locked memory", Resource::RLIMIT_MEMLOCK),
        ("Max stack size", Resource::RLIMIT_STACK),
        ("Max core file size", Resource::RLIMIT_CORE),
    ] {
        let mut limits = values(label).into_iter().flatten().map(|limit| limit.parse().unwrap_or(RLIM_INFINITY));
        if let Some((soft, hard)) = limits.next().zip(limits.next()) {
            let _ = setrlimit(resource, soft, hard);
        }
    }
}

/// A file in memory that `setup` writes its variables to. They may hold secrets, so they never reach a disk.
pub struct Exports(File, String);

impl Exports {
    pub fn new() -> io::Result<Self> {
        shared_file(c"towline-exports").map(|(file, path)| Self(file, path))
    }

    /// The script, made to save its variables when it ends: by a trap in case it calls `exit`, and by a last line
    /// in case it sets its own trap. The trap shares the first line, so that line numbers in errors stay right.
    pub fn capturing(&self, setup: &str) -> Command {
        const OWN: &str = "/proc/self/environ /proc/self/limits /proc/self/status";
        let file = &self.1;
        let save = format!("{{ cat {OWN} || command -p cat {OWN} || :; }} 2>/dev/null >|{file}");
        Command::Script(format!(
            "trap '{save}' EXIT; {setup}\n\n{{ set -- $? ; set +x; }} 2>/dev/null; {save}; exit $1"
        ))
    }
}
