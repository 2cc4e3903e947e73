//! Starts a task's processes, and carries what `setup` exports over to the steps.

use std::{
    ffi::{CStr, CString, OsStr},
    fs::File,
    io::{self, Read},
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
};

use nix::{
    errno::Errno,
    spawn::{PosixSpawnAttr, PosixSpawnFileActions, PosixSpawnFlags, posix_spawn},
    sys::{
        memfd::{MFdFlags, memfd_create},
        signal::SigSet,
    },
    unistd::{AccessFlags, Pid, access},
};
use towline_protocol::message::{Command, Variables};

pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// A command that could not be started, with the exit code that a shell would give.
pub struct Failure {
    pub code: i32,
    pub message: String,
}

pub struct Spawner {
    /// `NAME=value` entries, each ended by a NUL.
    env: Vec<u8>,
    outputs: [OwnedFd; 2],
}

impl Spawner {
    pub fn new(env: Variables, outputs: [OwnedFd; 2]) -> Self {
        Self { env: env.0.into_bytes(), outputs }
    }

    fn entries(&self) -> impl Iterator<Item = &CStr> {
        self.env.split_inclusive(|byte| *byte == 0).filter_map(|entry| CStr::from_bytes_with_nul(entry).ok())
    }

    /// Takes the variables that `setup` ended with. If it replaced its shell by `exec`, there are none.
    pub fn adopt(&mut self, mut exports: Exports, workdir: &str) {
        let mut all = Vec::new();
        if exports.0.read_to_end(&mut all).is_ok_and(|length| length > 0) {
            let pwd = format!("PWD={workdir}");
            let kept = all.split(|byte| *byte == 0).filter(|entry| !entry.is_empty() && !entry.starts_with(b"PWD="));
            self.env = kept.chain([pwd.as_bytes()]).flat_map(|entry| entry.iter().chain(&[0])).copied().collect();
        }
    }

    pub fn spawn(&self, command: &Command) -> Result<Pid, Failure> {
        let (program, arguments): (&str, Vec<&str>) = match command {
            Command::Script(script) => {
                let shell = if self.find("bash").is_some() { "bash" } else { "sh" };
                (shell, vec![shell, "-e", "-c", "--", script])
            }
            Command::Arguments(arguments) => {
                (arguments.first().map_or("", String::as_str), arguments.iter().map(String::as_str).collect())
            }
        };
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
    fn find(&self, program: &str) -> Option<PathBuf> {
        if program.contains('/') {
            return Some(program.into());
        }
        let path = self.entries().find_map(|entry| entry.to_bytes().strip_prefix(b"PATH=")).unwrap_or_default();
        let usual = if matches!(program, "bash" | "sh") { DEFAULT_PATH } else { "" };
        std::env::split_paths(OsStr::from_bytes(path))
            .chain(usual.split_terminator(':').map(PathBuf::from))
            .map(|folder| folder.join(program))
            .find(|file| access(file, AccessFlags::X_OK).is_ok() && file.is_file())
    }

    fn spawn_file(&self, path: &Path, arguments: &[&str]) -> nix::Result<Pid> {
        let arguments: Vec<CString> =
            arguments.iter().map(|word| CString::new(*word)).collect::<Result<_, _>>().or(Err(Errno::EINVAL))?;
        let mut files = PosixSpawnFileActions::init()?;
        files.add_dup2(self.outputs[0].as_raw_fd(), 1)?;
        files.add_dup2(self.outputs[1].as_raw_fd(), 2)?;
        // Its own group, so that a job's `kill 0` spares the runner; and no signal blocked or ignored.
        let mut attributes = PosixSpawnAttr::init()?;
        attributes.set_sigmask(&SigSet::empty())?;
        attributes.set_sigdefault(&SigSet::all())?;
        attributes.set_flags(
            PosixSpawnFlags::POSIX_SPAWN_SETPGROUP
                | PosixSpawnFlags::POSIX_SPAWN_SETSIGMASK
                | PosixSpawnFlags::POSIX_SPAWN_SETSIGDEF,
        )?;
        posix_spawn(path, &files, &attributes, &arguments, &self.entries().collect::<Vec<_>>())
    }
}

/// A file in memory that `setup` writes its variables to. They may hold secrets, so they never reach a disk.
pub struct Exports(File);

impl Exports {
    pub fn new() -> io::Result<Self> {
        Ok(Self(memfd_create(c"towline-exports", MFdFlags::MFD_CLOEXEC)?.into()))
    }

    /// The script, made to save its variables when it ends: by a trap in case it calls `exit`, and by a last line
    /// in case it sets its own trap. The trap shares the first line, so that line numbers in errors stay right.
    pub fn capturing(&self, setup: &str) -> Command {
        let file = format!("/proc/{}/fd/{}", Pid::this(), self.0.as_raw_fd());
        let save =
            format!("{{ cat /proc/self/environ || command -p cat /proc/self/environ || :; }} 2>/dev/null >|{file}");
        Command::Script(format!(
            "trap '{save}' EXIT; {setup}\n\n{{ set -- $? ; set +x; }} 2>/dev/null; {save}; exit $1"
        ))
    }
}
