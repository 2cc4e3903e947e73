//! A home, a workdir and a clean environment, and ways to wait on what happens in them.

use std::{
    collections::BTreeMap,
    fs,
    io::Read,
    path::{Path, PathBuf},
    process::{Child, Command, Output, Stdio},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::Value;
use towline_files::listing;

pub const TOWLINE: &str = env!("CARGO_BIN_EXE_towline");
/// Shell text that holds a job until the test writes the file `gate`.
/// It also looks in the sandbox, since a job whose code was edited before its start runs in a frozen folder.
pub const GATE: &str = "until [ -e gate ] || [ -e ~/work/gate ]; do sleep 0.02; done";

pub struct Sandbox {
    root: tempfile::TempDir,
    pub env: BTreeMap<String, String>,
    /// The process whose network namespace its programs run in.
    pub network: Option<u32>,
}

pub struct Done {
    pub code: i32,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
}

impl Done {
    pub fn out(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into_owned()
    }

    pub fn err(&self) -> String {
        String::from_utf8_lossy(&self.stderr).into_owned()
    }
}

impl From<Output> for Done {
    fn from(output: Output) -> Self {
        Self { code: output.status.code().unwrap_or(-1), stdout: output.stdout, stderr: output.stderr }
    }
}

impl Sandbox {
    /// A machine that declares 8 CPUs and 4 GPUs.
    pub fn new() -> Self {
        let root = tempfile::Builder::new().prefix("towline-").tempdir().unwrap();
        fs::create_dir(root.path().join("work")).unwrap();
        let path = root.path().canonicalize().unwrap().display().to_string();
        let env = [
            ("PATH", format!("{path}/bin:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin")),
            ("TOWLINE_HOME", format!("{path}/home")),
            ("HOME", path),
            ("TOWLINE_CPUS", "8".into()),
            // Wide, so that no other test takes a port while its server restarts.
            // The testbeds' ports begin at 16000, and some clusters are started only while the tests run.
            ("TOWLINE_ENDPOINT_PORTS", "10000-15999".into()),
            ("TOWLINE_GPUS", "A100:4".into()),
            ("AWS_EC2_METADATA_DISABLED", "true".into()),
            ("GCE_METADATA_HOST", "127.0.0.1:9".into()),
            ("TOWLINE_METADATA_URL", "http://127.0.0.1:9".into()),
        ];
        let clouds = crate::clouds::CLOUDS
            .map(|name| (format!("TOWLINE_{}_ENDPOINT", name.to_uppercase()), "http://127.0.0.1:9".into()));
        Self {
            root,
            network: None,
            env: env.map(|(name, value)| (name.into(), value)).into_iter().chain(clouds).collect(),
        }
    }

    pub fn with(mut self, name: &str, value: &str) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }

    pub fn without(mut self, name: &str) -> Self {
        self.env.remove(name);
        self
    }

    pub fn home(&self) -> PathBuf {
        self.env["TOWLINE_HOME"].clone().into()
    }

    /// A path in the workdir.
    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().canonicalize().unwrap().join("work").join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    /// Puts a shell script on the PATH.
    pub fn install(&self, program: &str, script: &str) {
        self.write(&format!("../bin/{program}.text"), format!("#!/bin/sh\n{script}\n"));
        // Copied by another process, since a file that this one has written may still be open in a fork of it.
        self.shell(&format!("install -m 755 ../bin/{program}.text ../bin/{program}"));
    }

    /// Waits until the file holds a whole line.
    #[track_caller]
    pub fn read(&self, name: &str) -> String {
        until(name, || fs::read_to_string(self.path(name)).ok().filter(|text| text.ends_with('\n'))).trim().into()
    }

    pub fn program(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(if self.network.is_some() { "nsenter".as_ref() } else { program.as_ref() });
        if let Some(holder) = self.network {
            command.arg(format!("--net=/proc/{holder}/ns/net")).arg(program.as_ref());
        }
        command.env_clear().envs(&self.env).current_dir(self.path("")).stdin(Stdio::null());
        command
    }

    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        let done: Done = self.program("bash").args(["-ec", script]).env("TOWLINE", TOWLINE).output().unwrap().into();
        assert_eq!(done.code, 0, "{script}: {}", done.err());
        done.out().trim().into()
    }

    /// The arguments are split as a shell would, with nothing expanded.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = self.program(TOWLINE);
        command.args(shlex::split(arguments).unwrap());
        command
    }

    pub fn towline(&self, arguments: &str) -> Done {
        self.command(arguments).output().unwrap().into()
    }

    #[track_caller]
    pub fn ok(&self, arguments: &str) -> String {
        let done = self.towline(arguments);
        assert_eq!(done.code, 0, "towline {arguments}: {}{}", done.out(), done.err());
        done.out()
    }

    /// What it said on stderr.
    #[track_caller]
    pub fn fails(&self, arguments: &str, code: i32) -> String {
        let done = self.towline(arguments);
        assert_eq!(done.code, code, "towline {arguments}: {}{}", done.out(), done.err());
        done.err()
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.ok(&format!("--json {arguments}"))).unwrap()
    }

    /// Submits a shell script, and returns the run's id.
    #[track_caller]
    pub fn submit(&self, flags: &str, script: &str) -> String {
        self.ok(&format!("run -d {flags} -- {}", quote(&format!("{script}\n")))).trim().into()
    }

    #[track_caller]
    pub fn id(&self, run: &str) -> String {
        self.status(run)["id"].as_str().unwrap().into()
    }

    #[track_caller]
    pub fn status(&self, run: &str) -> Value {
        self.json(&format!("status {run}"))
    }

    #[track_caller]
    pub fn state(&self, run: &str) -> String {
        self.status(run)["state"].as_str().unwrap().into()
    }

    #[track_caller]
    pub fn reaches(&self, run: &str, state: &str) {
        until(&format!("{run} to be {state}"), || (self.state(run) == state).then_some(()));
    }

    /// Waits for the run, and returns its status.
    #[track_caller]
    pub fn finished(&self, run: &str) -> Value {
        let done = self.towline(&format!("wait --timeout 8m {run}"));
        let status = self.status(run);
        assert!(status["finished_at"].is_string(), "{}", done.err());
        status
    }

    /// `pid` or `agent_pid`.
    #[track_caller]
    pub fn server(&self, field: &str) -> i32 {
        until(field, || self.json("server status")[field].as_i64()) as i32
    }

    pub fn spawn(&self, arguments: &str) -> Running {
        Running::start(&mut self.command(arguments))
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        if self.home().join("server.lock").exists() {
            let cancelled: Value =
                serde_json::from_slice(&self.towline("cancel --all --now --json").stdout).unwrap_or_default();
            for run in cancelled.as_array().into_iter().flatten().filter(|run| run["finished_at"].is_null()) {
                self.towline(&format!("wait --timeout 20s {}", run["id"]));
            }
            self.towline("server stop");
        }
        // A job outlives its agent by design, so one that the server has given up is still there.
        let is_ours = |process: &PathBuf| {
            let leads_to = |link: PathBuf, folder: &Path| fs::read_link(link).is_ok_and(|to| to.starts_with(folder));
            // A confined job has another workdir, but its runner has the spool open.
            let is_runner = fs::read_to_string(process.join("comm")).is_ok_and(|name| name == "towline-runner\n");
            is_runner && listing(&process.join("fd")).any(|file| leads_to(file.path(), &self.home()))
                || leads_to(process.join("cwd"), &self.home().join("node"))
        };
        for process in listing("/proc".as_ref()).map(|item| item.path()).filter(is_ours) {
            let _ = process.file_name().and_then(|name| name.to_str()?.parse().ok()).map(kill_tree);
        }
    }
}

fn kill_tree(pid: i32) {
    let threads = listing(format!("/proc/{pid}/task").as_ref());
    let children: String =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok()).collect();
    let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
    children.split_whitespace().flat_map(str::parse).for_each(kill_tree);
}

/// What a stream has given so far.
#[derive(Clone, Default)]
pub struct Transcript(Arc<Mutex<(Vec<u8>, bool)>>);

impl Transcript {
    pub fn of(mut stream: impl Read + Send + 'static) -> Self {
        let transcript = Self::default();
        let shared = transcript.clone();
        std::thread::spawn(move || {
            let mut chunk = [0; 8192];
            while let Ok(length @ 1..) = stream.read(&mut chunk) {
                shared.0.lock().unwrap().0.extend_from_slice(&chunk[..length]);
            }
            shared.0.lock().unwrap().1 = true;
        });
        transcript
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.0.lock().unwrap().0).into_owned()
    }

    #[track_caller]
    pub fn shows(&self, wanted: &str) {
        assert!(
            eventually(|| self.text().contains(wanted).then_some(())).is_some(),
            "no {wanted:?} in {:?}",
            self.text()
        );
    }

    pub fn whole(&self) -> Vec<u8> {
        until("the end of the stream", || Some(self.0.lock().unwrap().clone()).filter(|(_, ended)| *ended)).0
    }
}

/// A command in the background. It is killed when dropped.
pub struct Running {
    pub child: Child,
    pub stdout: Transcript,
    pub stderr: Transcript,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        Self {
            stdout: Transcript::of(child.stdout.take().unwrap()),
            stderr: Transcript::of(child.stderr.take().unwrap()),
            child,
        }
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id() as i32), signal).unwrap();
    }

    #[track_caller]
    pub fn code(&mut self) -> i32 {
        until("the command to end", || self.child.try_wait().unwrap()).code().unwrap_or(-1)
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// Gives it the usual patience once more.
    pub fn await_slow_end(&mut self) {
        eventually(|| self.child.try_wait().unwrap());
    }

    #[track_caller]
    pub fn done(mut self) -> Done {
        Done { code: self.code(), stdout: self.stdout.whole(), stderr: self.stderr.whole() }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn eventually<T>(mut look: impl FnMut() -> Option<T>) -> Option<T> {
    let began = Instant::now();
    // A look often runs a program, so a long wait would take the other tests' CPU.
    let pause = || (began.elapsed() / 10).clamp(Duration::from_millis(10), Duration::from_millis(500));
    loop {
        match look() {
            None if began.elapsed() < Duration::from_mins(2) => std::thread::sleep(pause()),
            found => return found,
        }
    }
}

#[track_caller]
pub fn until<T>(what: &str, look: impl FnMut() -> Option<T>) -> T {
    let Some(found) = eventually(look) else { panic!("gave up waiting for {what}") };
    found
}

pub fn quote(text: &str) -> String {
    shlex::try_quote(text).unwrap().into_owned()
}

pub fn is_alive(pid: impl std::fmt::Display) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

/// SIGKILL, and waits until it has had its effect.
pub fn slay(pid: i32) {
    kill(Pid::from_raw(pid), Signal::SIGKILL).unwrap();
    until("the process to die", || (!is_alive(pid)).then_some(()));
}

/// A variable that a testbed sets. A test that needs one is marked as ignored.
pub fn testbed(variable: &str) -> String {
    std::env::var(variable)
        .unwrap_or_else(|_| panic!("{variable} is not set; docs/5-internals/testing.md says how to start the testbeds"))
}

/// Other people's files. A test that needs them is marked as ignored, and has `corpus` in its name.
pub fn shared(path: &str) -> PathBuf {
    Path::new(&testbed("TOWLINE_SHARED")).join(path)
}

/// An outside contract for a stand-in to check against, where those are at hand.
pub fn contract(path: &str) -> Option<PathBuf> {
    Some(Path::new(&std::env::var_os("TOWLINE_SHARED")?).join("specs").join(path))
}

pub fn example(path: &str) -> String {
    quote(&format!("{}/../../examples/{path}", env!("CARGO_MANIFEST_DIR")))
}

/// Asserts that the text holds each of the parts.
#[track_caller]
pub fn has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no {part:?} in:\n{text}");
    }
}

/// The URL of an empty PostgreSQL database.
pub fn new_database() -> String {
    let (server, name) = (testbed("TESTBED_POSTGRES_URL"), format!("cli_{}", fastrand::u64(..)));
    Sandbox::new().shell(&format!("psql -XAtq {server} -c 'CREATE DATABASE {name}'"));
    format!("{}/{name}", server.rsplit_once('/').unwrap().0)
}
