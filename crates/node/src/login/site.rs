//! Runs a scheduler's commands with the site's variables and no others.
//!
//! A scheduler stores its caller's variables and gives them to the job. The server's may hold keys, and those of an
//! allocation that it was started in would change the request.

use std::{
    collections::BTreeMap,
    io::{self, Read, Write},
    os::unix::process::CommandExt,
    path::Path,
    process::{Command, Stdio},
    sync::mpsc,
    time::Duration,
};

use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use towline_protocol::{login::LARGEST_ANSWER, task::Variables};

use super::Answer;

const PROFILE_PATIENCE: Duration = Duration::from_secs(20);
const LONGEST_COMPLAINT: u64 = 64 << 10;
const NAMES: &[&str] = &[
    "PATH",
    "HOME",
    "USER",
    "LOGNAME",
    "SHELL",
    "LANG",
    "LD_LIBRARY_PATH",
    "KRB5CCNAME",
    "XDG_RUNTIME_DIR",
    "CONDA_EXE",
    "SLURM_CONF",
    "SLURM_CONF_SERVER",
    "SBATCH_ACCOUNT",
    "SBATCH_PARTITION",
    "SBATCH_QOS",
    "SBATCH_RESERVATION",
    "LSF_ENVDIR",
    "LSF_BINDIR",
    "LSF_LIBDIR",
    "LSF_SERVERDIR",
    "LSF_TOP",
    "LSB_DEFAULTQUEUE",
    "LSB_DEFAULTPROJECT",
    "LSB_DEFAULT_JOBGROUP",
    "MODULEPATH",
    "MODULESHOME",
    "MODULES_CMD",
    "LMOD_CMD",
    "LMOD_DIR",
    "LMOD_PKG",
    "BASH_FUNC_module%%",
    "BASH_FUNC__module_raw%%",
];
const PREFIXES: &[&str] = &["EGO_", "ENROOT_"];

pub struct Site(BTreeMap<String, String>);

fn is_sites((name, _): &(String, String)) -> bool {
    NAMES.contains(&name.as_str()) || PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

impl Site {
    /// A command that ssh starts has not read the profile, where many sites put their scheduler on the PATH.
    pub fn survey() -> Self {
        let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
            name.into_string().ok().zip(value.into_string().ok())
        };
        let mut own: BTreeMap<String, String> = std::env::vars_os().filter_map(text).filter(is_sites).collect();
        let mut shell = Command::new("bash");
        shell.args(["-lc", r"printf '\0'; cat /proc/self/environ"]).env_clear().envs(&own);
        let profile = finish(shell, String::new(), PROFILE_PATIENCE).map(|(_, output, _)| output).unwrap_or_default();
        let profile = Variables(String::from_utf8_lossy(&profile).into());
        for (name, value) in profile.iter().map(|(name, value)| (name.to_owned(), value.to_owned())).filter(is_sites) {
            let is_path = name == "PATH";
            own.entry(name)
                .and_modify(|known| known.extend([":", &value].into_iter().filter(|_| is_path)))
                .or_insert(value);
        }
        Self(own)
    }

    /// A variable of `env` may build on `$HOME` and on its own value. One that is empty is taken away.
    pub fn run(
        &self,
        line: &[String],
        input: String,
        env: &Variables,
        patience_ms: u64,
        folder: &Path,
    ) -> io::Result<Answer> {
        let mut all = self.0.clone();
        let fill = |value: String, name: &str| {
            let known = self.0.get(name).map_or("", String::as_str);
            value.replace(&format!("${name}"), known).replace(&format!("${{{name}}}"), known)
        };
        all.extend(env.iter().map(|(name, value)| (name.into(), fill(fill(value.into(), name), "HOME"))));
        all.retain(|_, value| !value.is_empty());
        let mut command = Command::new(&line[0]);
        command.args(&line[1..]).env_clear().envs(all).current_dir(folder);
        finish(command, input, Duration::from_millis(patience_ms)).or_else(|error| match error.kind() {
            io::ErrorKind::NotFound => {
                Ok((Some(127), Vec::new(), format!("{} is not on the PATH of a login shell", line[0])))
            }
            _ => Err(error),
        })
    }
}

/// Kills it, with all that it started, once its time is up.
fn finish(mut command: Command, input: String, patience: Duration) -> io::Result<Answer> {
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0).spawn()?;
    let (mut stdin, stdout, stderr) = (
        child.stdin.take().expect("it is piped"),
        child.stdout.take().expect("it is piped"),
        child.stderr.take().expect("it is piped"),
    );
    let (group, (done, answer)) = (Pid::from_raw(child.id() as i32), mpsc::channel());
    let read = |from: &mut dyn Read, most| {
        let mut bytes = Vec::new();
        let _ = from.take(most).read_to_end(&mut bytes).and_then(|_| io::copy(from, &mut io::sink()));
        bytes
    };
    std::thread::spawn(move || stdin.write_all(input.as_bytes()));
    let errors = std::thread::spawn(move || read(&mut { stderr }, LONGEST_COMPLAINT));
    std::thread::spawn(move || {
        let output = read(&mut { stdout }, LARGEST_ANSWER);
        let errors = String::from_utf8_lossy(&errors.join().unwrap_or_default()).into_owned();
        done.send((child.wait().ok().and_then(|status| status.code()), output, errors))
    });
    Ok(answer.recv_timeout(patience).unwrap_or_else(|_| {
        let _ = killpg(group, Signal::SIGKILL);
        answer
            .recv_timeout(Duration::from_secs(1))
            .map(|(_, output, errors)| (None, output, errors))
            .unwrap_or_default()
    }))
}
