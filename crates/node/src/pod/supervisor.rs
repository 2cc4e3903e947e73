//! A pod's first process. It passes Kubernetes' signal on, keeps the results until the server has them, and while the
//! server is away it begins what attempts it can.

use std::{
    fs, io,
    sync::{Arc, Mutex},
    time::{Duration, Instant, SystemTime},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use towline_protocol::{
    folder::NodeFolder,
    locked,
    message::Exit,
    pod::{GAVE_UP, LAST_WORDS, LastWords, Restart, TAKEN_AWAY},
};

use super::{
    Pod,
    echo::{Echo, is_imposed},
    peers::{self, Standing},
    restart,
};
use crate::system::{self, Reaped};

const PULSE: Duration = Duration::from_millis(100);
/// Between two rounds of asking the other pods.
const ROUND: Duration = Duration::from_secs(1);
/// A server that has collected the last attempt either begins another or deletes the pod, unless it has died just then.
const AFTER_COLLECTION: Duration = Duration::from_mins(1);
/// Kubernetes keeps 4 KiB of a termination message.
const LONGEST_DETAIL: usize = 1000;

struct Supervisor {
    pod: Pod,
    began: SystemTime,
    /// Of the latest attempt that has begun in this pod.
    echo: Option<Echo>,
    standing: Arc<Mutex<Standing>>,
    /// The attempt that was stopped, so that its handler gets no second signal.
    stopped: u32,
    trouble: String,
}

/// Returns the container's exit code.
pub fn serve(node: &NodeFolder) -> io::Result<u8> {
    towline_system::name_process(c"towline-keeper");
    let signals = system::catch_signals()?;
    let earlier = fs::read_to_string(node.0.join(super::EARLIER)).ok().and_then(|text| text.parse().ok()).unwrap_or(0);
    let standing = Standing { id: fastrand::u64(..), ..Standing::default() };
    let mut supervisor = Supervisor {
        pod: Pod::open(node)?,
        began: SystemTime::now(),
        echo: None,
        standing: Arc::new(Mutex::new(standing)),
        stopped: 0,
        trouble: String::new(),
    };
    let (mut is_leaving, mut is_answering, mut busy_at, mut round_at) = (false, false, Instant::now(), Instant::now());
    loop {
        while let Ok(Some(signal)) = signals.read_signal() {
            is_leaving |= signal.ssi_signo == Signal::SIGTERM as u32;
        }
        while let Reaped::Child(..) = system::reap() {}
        let has_more = supervisor.repeat_output(earlier);
        let (is_running, away) = (supervisor.echo.as_ref().is_some_and(Echo::is_running), supervisor.away());
        if is_running || has_more {
            busy_at = Instant::now();
        } else {
            supervisor.make_room();
        }
        let is_collected = supervisor.echo.as_ref().is_some_and(Echo::is_collected);
        let is_away = away > Duration::from_millis(supervisor.pod.keeping.silence_ms);
        let bound = Duration::from_millis(supervisor.pod.keeping.collect_within_ms);
        if is_leaving && is_running {
            supervisor.stop(system::PREEMPT);
        } else if is_leaving && (is_away || is_collected || supervisor.echo.is_none()) && !has_more {
            supervisor.leave_word();
            return Ok(TAKEN_AWAY);
        } else if is_away
            && away.min(busy_at.elapsed()) > if is_collected { bound.min(AFTER_COLLECTION) } else { bound }
        {
            return Ok(if supervisor.leave_word() { 0 } else { GAVE_UP });
        } else if is_away && !is_leaving && round_at.elapsed() > ROUND {
            if let Some(restart) = restart::read() {
                let is_alone = restart.task.pod.as_ref().is_none_or(|pod| pod.addresses.len() == 1);
                is_answering =
                    is_answering || is_alone || peers::answer(restart.port, supervisor.standing.clone()).is_ok();
                supervisor.go_on(&restart, earlier);
            }
            round_at = Instant::now();
        } else if !is_away {
            locked(&supervisor.standing).wanted = None;
        }
        if !has_more {
            system::wait_for(&signals, Instant::now() + PULSE);
        }
    }
}

impl Supervisor {
    fn repeat_output(&mut self, earlier: u32) -> bool {
        if self.echo.as_mut().is_some_and(|echo| echo.advance().unwrap_or(false)) {
            return true;
        }
        let next = Echo::after(&self.pod.node, self.echo.as_ref().map_or(earlier, |echo| echo.attempt));
        next.map(|next| self.echo = Some(next)).is_some()
    }

    /// Where `/dev/shm` has filled the pod and its runner was killed, no agent has the memory to start and report that.
    fn make_room(&mut self) {
        let Some(echo) = self.echo.as_mut().filter(|echo| echo.exit.is_none() && !echo.is_collected()) else { return };
        if echo.started.as_mut().is_some_and(|started| std::mem::take(&mut started.owns_shm)) {
            crate::runner::memory::clear_shm();
        }
    }

    /// For how long the server has not been heard of.
    fn away(&self) -> Duration {
        let pinged = fs::metadata(self.pod.node.agent_lock()).and_then(|lock| lock.modified());
        pinged.unwrap_or(self.began).elapsed().unwrap_or_default()
    }

    fn stop(&mut self, signal: Signal) {
        let runner = self.echo.as_ref().and_then(|echo| Some((echo.attempt, echo.started.as_ref()?.pid)));
        if let Some((attempt, pid)) = runner.filter(|(attempt, _)| *attempt > self.stopped) {
            self.stopped = attempt;
            let _ = kill(Pid::from_raw(pid), signal);
        }
    }

    /// One round of agreeing with the other pods on an attempt.
    fn go_on(&mut self, restart: &Restart, earlier: u32) {
        let names = restart.task.pod.iter().flat_map(|pod| (0..).zip(&pod.addresses));
        let names: Vec<&String> = names.filter(|(rank, _)| *rank != self.pod.rank).map(|(_, name)| name).collect();
        let (others, mut own) = (peers::ask(&names, restart.port), locked(&self.standing).clone());
        let is_running = self.echo.as_ref().is_some_and(Echo::is_running);
        own.excused.extend(others.iter().flatten().flat_map(|other| &other.excused));
        let (has_failed, asked) = match &self.echo {
            None => (false, Some(restart.next_attempt.max(earlier + 1))),
            Some(echo) => {
                let is_fault = |exit: &Exit| !exit.is_success() && !is_imposed(exit);
                let has_failed = !is_running && !echo.is_collected() && echo.exit.as_ref().is_none_or(is_fault);
                own.latest = echo.attempt;
                let used =
                    (restart.attempt + 1..=echo.attempt).filter(|attempt| !own.excused.contains(attempt)).count();
                (has_failed, (has_failed && used < restart.retries as usize).then_some(echo.attempt + 1))
            }
        };
        own.wanted = own.wanted.max(asked);
        own.has_failed = has_failed;
        own.wanted = own.called_for(&others);
        if is_running && others.iter().flatten().any(|other| other.has_failed && other.latest == own.latest) {
            self.stop(Signal::SIGTERM);
        } else if is_running && own.wanted.is_some() {
            self.stop(system::PREEMPT);
        }
        own.is_ready = own.wanted.is_some() && !is_running && self.succeeds(restart::prepare(&self.pod, &restart.task));
        if let Some((members, attempt)) = own.agreed(&others).zip(own.wanted) {
            let away = self.away();
            if self.succeeds(restart::begin(&self.pod, &restart.task, attempt)) {
                own.excused.extend(self.echo.is_none().then_some(attempt));
                own = Standing { id: own.id, latest: attempt, members, excused: own.excused, ..Standing::default() };
            }
            // Its own agent is not the server.
            let lock = fs::File::options().write(true).open(self.pod.node.agent_lock());
            let _ = lock.and_then(|lock| lock.set_modified(SystemTime::now() - away));
        }
        *locked(&self.standing) = own;
    }

    #[expect(clippy::print_stderr)]
    fn succeeds(&mut self, result: io::Result<()>) -> bool {
        let Err(error) = result else { return true };
        if std::mem::replace(&mut self.trouble, error.to_string()) != self.trouble {
            eprintln!("towline: the pod cannot begin by itself, since {error}");
        }
        false
    }

    /// Tells whoever looks at the pod later how its last attempt ended, and says whether that was well.
    fn leave_word(&self) -> bool {
        let Some(echo) = &self.echo else { return false };
        let lost = || crate::runner::end_without_runner(echo.started.as_ref(), "its runner was killed");
        let mut exit = echo.exit.clone().unwrap_or_else(lost);
        for text in [&mut exit.detail, &mut exit.warning].into_iter().flatten() {
            text.truncate(text.floor_char_boundary(LONGEST_DETAIL));
        }
        exit.has_outputs = self.pod.node.output(&self.pod.keeping.run).exists();
        exit.missing.truncate(1);
        if let Some(left) = exit.leftovers.take() {
            exit.warn(format!("{} and all else that it left in its workdir went with its pod", left.largest));
        }
        let words = LastWords {
            key: echo.key.clone(),
            started_at: echo.started.as_ref().map_or(exit.at, |started| started.at),
            exit,
        };
        let _ = fs::write(LAST_WORDS, serde_json::to_vec(&words).expect("they are plain data"));
        words.exit.is_success()
    }
}
