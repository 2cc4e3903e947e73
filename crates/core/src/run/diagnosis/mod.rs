//! Explanations for `why`, and how a failure's cause is read from its exit and its last output.

mod explanation;
mod output;
mod signs;

pub use self::{
    explanation::{Diagnosis, Explanation},
    output::is_bystander,
    signs::Scene,
};
use self::{
    output::{culprits_lines, readable_lines, telling_lines},
    signs::{HARDWARE, SIGNS, WHERE_IT_FAILS, less_memory},
};
use crate::{
    Job, Reason, Run, State,
    attempt::{end::Cause, outcome::Outcome, record::Attempt},
};

const STRICT: &str = "A pipeline fails when any of its commands does; `|| true` or `pipefail: false` allows that.";

/// Explains a finished run. `output` is the end of what its first failing node wrote in the last attempt.
pub fn diagnose(run: &Run, outcome: &Outcome, scene: Scene<'_>, output: &[u8]) -> Explanation {
    let mut explanation = read_cause(run, outcome, scene, output);
    // For all others a retry is enough, or cannot be helped by a change to the job.
    let wants_change = !matches!(explanation.cause, Diagnosis::NodeLost | Diagnosis::Preempted | Diagnosis::Dependency);
    let can_resume =
        outcome.state == State::Failed && scene.job.kind == crate::job::Kind::Training && run.checkpoint_at().is_some();
    if let Some(next) = explanation.next.as_mut().filter(|_| wants_change && can_resume) {
        *next =
            format!("{next} A changed job goes on from its checkpoint with `towline run --resume-from {}`.", run.id);
    }
    explanation
}

fn read_cause(run: &Run, outcome: &Outcome, scene: Scene<'_>, output: &[u8]) -> Explanation {
    let job = scene.job;
    let retry = format!("`towline retry {}`", run.id);
    match outcome.state {
        State::Succeeded => return Explanation::new(Diagnosis::Succeeded, "It succeeded.".into()),
        State::Cancelled if run.was_stopped_early() => {
            let mut stopping = run.events.iter().rev().filter(|event| event.kind == super::EventKind::Stopping);
            let why = stopping.nth(1).map(|event| format!(": {}", event.message)).unwrap_or_default();
            return Explanation::new(Diagnosis::Cancelled, format!("It was stopped early{why}."))
                .next(format!("Run it to its end with {retry}."));
        }
        State::Cancelled => {
            let mut latest = run.events.iter().rev().take_while(|event| event.attempt == run.attempt_number());
            let by = latest.find_map(|event| event.by.as_ref()).filter(|by| Some(*by) != run.summary.user.as_ref());
            let by = by.map(|by| format!(", by {by}")).unwrap_or_default();
            return Explanation::new(Diagnosis::Cancelled, format!("It was {}{by}.", outcome.summary()))
                .next(format!("Run it again with {retry}."));
        }
        _ => {}
    }
    let lines = culprits_lines(readable_lines(output));
    let has_subject = ["setup ", "step ", "node "].iter().any(|subject| outcome.message.starts_with(subject));
    let what = if has_subject { format!("Its {}.", outcome.message) } else { format!("It {}.", outcome.message) };
    let by_itself = matches!(outcome.reason, Some(Reason::ExitCode | Reason::Signal | Reason::SetupFailed));
    let has_moved = run.attempts.iter().flat_map(Attempt::ends).any(|end| end.goes_elsewhere);
    if by_itself
        && has_moved
        && let Some(at) = HARDWARE.last_in(&lines, outcome)
    {
        let summary =
            format!("{what} It has failed with this error on other GPUs too, so its code is the likelier cause.");
        let evidence = lines[at.saturating_sub(2)..=at].to_vec();
        return Explanation { evidence, ..Explanation::new(Diagnosis::ExitCode, summary) }.next(WHERE_IT_FAILS);
    } else if by_itself
        && let Some((at, sign)) = SIGNS.iter().find_map(|sign| Some((sign.last_in(&lines, outcome)?, sign)))
    {
        let (meaning, advice) = (sign.explain)(&lines[at], scene);
        let evidence = lines[at.saturating_sub(2)..=at].to_vec();
        return Explanation { evidence, ..Explanation::new(sign.cause, format!("{what} {meaning}")) }.next(advice);
    }
    let lacks_file = |line: &&String| by_itself && line.contains("No such file or directory");
    let evidence = telling_lines(&lines).to_vec();
    if let Some(advice) = evidence.iter().filter(lacks_file).find_map(|line| scene.left_out(line)) {
        let explanation = Explanation::new(Diagnosis::FileNotFound, format!("{what} A file is missing."));
        return Explanation { evidence, ..explanation }.next(advice);
    }
    let (cause, meaning, advice) = from_exit(run, outcome, worker_signal(&lines), job, &retry);
    let explanation = Explanation::new(cause, format!("{what} {meaning}").trim_end().into());
    Explanation { evidence, blockers: run.waits_for.clone(), ..explanation }.next(advice)
}

fn from_exit(
    run: &Run,
    outcome: &Outcome,
    worker_signal: Option<i32>,
    job: &Job,
    retry: &str,
) -> (Diagnosis, String, String) {
    let last = run.attempts.last();
    let lacked_disk = last.and_then(Attempt::culprit).is_some_and(|(_, end)| end.cause == Some(Cause::NoDisk));
    // A shell reports a child's death by signal N as exit code 128 + N.
    let signal = worker_signal.or(outcome.exit_code.map(|code| code - 128));
    let by_shell = |name: &str| {
        if worker_signal.is_some() {
            format!("A worker got {name}. ")
        } else if outcome.signal.is_none() {
            format!("That is a shell's way to say that its command got {name}. ")
        } else {
            String::new()
        }
    };
    let (cause, meaning, advice) = match outcome.reason {
        Some(Reason::MaxDuration) => (
            Diagnosis::MaxDuration,
            "",
            "Raise `limits.max_duration` or the time limit; or save checkpoints to $TOWLINE_CHECKPOINT_DIR and set `retries`, so that it goes on where it stopped.".into(),
        ),
        Some(Reason::IdleTimeout) if job.kind.keeps_files() => (Diagnosis::IdleTimeout, "Its files are kept.", format!("Open it again with {retry}.")),
        Some(Reason::GpuIdle) => (Diagnosis::GpuIdle, "Its files are kept.", format!("Go on with {retry}. For work that needs no GPU, ask for none.")),
        Some(Reason::Unhealthy) => (Diagnosis::Unhealthy, "", "It must listen on $PORT or on `service.port`, and pass `service.health_check`. If it only starts slowly, raise `service.start_timeout`.".into()),
        Some(Reason::IdleTimeout) => (
            Diagnosis::IdleTimeout,
            "It may have hung after the last line it wrote.",
            "If it is only quiet, print progress more often or raise `limits.idle_timeout`.".into(),
        ),
        Some(Reason::DiskFull) => (Diagnosis::DiskFull, "", "Free some space: `towline rm` deletes a run with its checkpoints and logs. Have the job keep fewer files.".into()),
        Some(Reason::SharedFile) => (Diagnosis::SharedFile, "What it read there may be another member's, and what it wrote may be gone.", format!("Later members write their own, and so does this one after {retry}. In the next sweep, name it in `outputs`.")),
        Some(Reason::MissingOutput) => (Diagnosis::MissingOutput, "The stages that need it did not start.", "Mend the stage's command or its `outputs`, and submit the workflow again.".into()),
        Some(Reason::Approval) => (Diagnosis::Approval, "", format!("Submit a changed job, or ask again with {retry}.")),
        Some(Reason::OutOfMemory) => (Diagnosis::OutOfMemory, "", less_memory(job)),
        Some(Reason::OverGpuShare) => (Diagnosis::OverGpuShare, "The other runs on its card went on.", "Ask for more with `gpus` or `gpu_memory`; or have it keep to $TOWLINE_GPU_SHARE, as `torch.cuda.set_per_process_memory_fraction` and vLLM's `--gpu-memory-utilization` do.".into()),
        Some(Reason::GpuFault) => (Diagnosis::GpuFault, "The hardware is the likelier cause, and no other GPU could take the run.", format!("Check the card with `towline gpus` and `nvidia-smi -q`, reset it, then {retry}.")),
        Some(Reason::Dependency) => (Diagnosis::Dependency, "", format!("Find out why with `towline why`, retry that run, then {retry}.")),
        Some(Reason::MaxCost) => (Diagnosis::MaxCost, "", "Submit it again with a higher `--max-cost`. `towline outputs --checkpoints` fetches what it has saved.".into()),
        Some(Reason::NoCapacity) if !lacked_disk => (Diagnosis::NoCapacity, "", format!("Compare with `towline offers`; then {retry}, or submit it with another GPU, region or `--max-price`.")),
        Some(Reason::ResultsExpired) if last.is_some_and(|attempt| attempt.rent.is_some()) => (Diagnosis::ResultsExpired, "", "Keep the server running, raise `max_cost` or the target's `--hold-results`, or give it an `--artifact-store`.".into()),
        Some(Reason::SetupFailed) if outcome.exit_code.is_none() => (Diagnosis::SetupFailed, "", format!("Mend the target's `--userdata-script`, then {retry}.")),
        Some(Reason::NoCapacity) => (Diagnosis::NoCapacity, "", format!("Free some space and {retry}; or submit it with a lower `resources.disk`.")),
        Some(Reason::NodeLost) => (Diagnosis::NodeLost, "", format!("Go on from its checkpoint with {retry}. With `retries` that happens by itself.")),
        Some(Reason::Preempted) => (Diagnosis::Preempted, "", format!("Go on from its checkpoint with {retry}. With `retries` that happens by itself, and uses none.")),
        Some(Reason::Evicted) => (Diagnosis::Evicted, "", format!("Ask for what it uses with `resources.memory` or `resources.disk`, or {retry}.")),
        Some(Reason::ResultsExpired) => (Diagnosis::ResultsExpired, "", "Keep the server running, raise `kubernetes.collect_within`, or give the target a `pvc`.".into()),
        Some(Reason::ImagePull) => (Diagnosis::ImagePull, "", "Check the image's name and tag. For a private registry, set `image_pull_secret`.".into()),
        Some(Reason::MissingSecret) if !job.caller_secrets.is_empty() => (Diagnosis::MissingSecret, "", format!("After exporting it, submit the job anew; after `towline secrets set`, {retry}.")),
        Some(Reason::MissingSecret) => (Diagnosis::MissingSecret, "", format!("After that, {retry}.")),
        Some(Reason::StartFailed) => (Diagnosis::StartFailed, "", format!("Mend that, then {retry}.")),
        Some(Reason::SetupFailed) if job.environment.is_some() && job.setup.is_none() => (Diagnosis::SetupFailed, "Its environment could not be built, so the job itself never began.", "Mend the file that `environment` names, or what the node lacks for it, and submit it anew.".into()),
        Some(Reason::SetupFailed) => (Diagnosis::SetupFailed, "The job itself never began.", "Mend `setup`. In a Towline file it runs in `bash -e`, so the first command that fails ends it.".into()),
        _ => {
            let (name, meaning, advice) = match signal {
                Some(9) => ("SIGKILL", "Someone killed it, or a memory limit outside Towline did.", "Look for `Killed process` in `dmesg`; if it is there, use less memory."),
                Some(11) => ("SIGSEGV", "Native code crashed.", "Set PYTHONFAULTHANDLER=1 to see where, and check that compiled extensions match this PyTorch and CUDA."),
                Some(6) => ("SIGABRT", "It aborted itself, as NCCL does on a time-out.", "Read the lines before the abort. NCCL_DEBUG=INFO makes NCCL say more."),
                Some(7) => ("SIGBUS", "That often means /dev/shm is full.", "Check `df /dev/shm`, or use fewer data loader workers."),
                Some(15) => ("SIGTERM", "Towline did not ask for that.", "Find out what sent the signal, such as a shutdown, then retry the run."),
                _ if outcome.reason == Some(Reason::Signal) => ("", "", "Find out what sent the signal, then retry the run."),
                _ => return (Diagnosis::ExitCode, if job.has_strict_pipelines() { STRICT } else { "" }.into(), format!("Read the whole output with `towline logs`. {retry} runs the same job again, with the code that was submitted; to change either, submit it anew.")),
            };
            return (Diagnosis::Signal, if name.is_empty() { String::new() } else { by_shell(name) + meaning }, advice.into());
        }
    };
    (cause, meaning.into(), advice)
}

/// The signal that ended the worker which torchrun names as the root cause.
fn worker_signal(lines: &[String]) -> Option<i32> {
    let root_cause = &lines[lines.iter().rposition(|line| line.starts_with("Root Cause"))?..];
    let code = root_cause.iter().find_map(|line| line.trim().strip_prefix("exitcode"))?;
    code.trim_start_matches([' ', ':']).strip_prefix('-')?.split(' ').next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{RunId, Submission, Time, job::submission::Environment};

    fn explained(code: i32, output: &str) -> Explanation {
        let submission = Submission {
            rental: None,
            id: RunId::from_random(1),
            job: Job::default(),
            environment: Environment::default(),
            code: crate::job::submission::Code::default(),
        };
        let run = submission.runs(1, None, Time(0), || unreachable!()).remove(0);
        let outcome = Outcome {
            exit_code: Some(code),
            ..Outcome::failed(Time(0), Reason::ExitCode, format!("exited with code {code}"))
        };
        let ignored = ["data".to_owned(), ".venv".into()];
        let scene =
            Scene { job: &submission.job, elsewhere: Some("m1:/n/work/r.1.0"), inherits: false, ignored: &ignored };
        diagnose(&run, &outcome, scene, output.as_bytes())
    }

    #[test]
    fn causes_are_read_from_the_output() {
        for (code, output, cause, said) in [
            (
                1,
                "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB",
                Diagnosis::CudaOutOfMemory,
                "GPU memory",
            ),
            (1, "RuntimeError: DefaultCPUAllocator: can't allocate memory", Diagnosis::OutOfMemory, "host"),
            (1, "ModuleNotFoundError: No module named 'peft'", Diagnosis::ModuleNotFound, "`peft`"),
            (127, "bash: line 1: torchrun: command not found", Diagnosis::CommandNotFound, "`torchrun`"),
            (127, "sh: 1: nvcc: not found", Diagnosis::CommandNotFound, "`nvcc`"),
            (1, "RuntimeError: No CUDA GPUs are available", Diagnosis::NoGpu, "0 GPUs"),
            (
                1,
                "RuntimeError: CUDA error: device-side assert triggered",
                Diagnosis::DeviceAssert,
                "code or data is the likelier",
            ),
            (
                1,
                "CUDA error: an illegal memory access was encountered",
                Diagnosis::IllegalAccess,
                "code is the likelier",
            ),
            (1, "CUDA error: uncorrectable ECC error encountered", Diagnosis::GpuFault, "hardware is the likelier"),
            (
                134,
                "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL",
                Diagnosis::NcclTimeout,
                "code is the likelier",
            ),
            (
                1,
                "Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 3b000",
                Diagnosis::DuplicateGpu,
                "one GPU",
            ),
            (1, "The NVIDIA driver on your system is too old (found version 11040).", Diagnosis::OldDriver, "too old"),
            (1, "Failed to initialize NVML: Unknown Error", Diagnosis::NoGpu, "container lost"),
            (1, "ValueError: environment variable RANK expected, but not set", Diagnosis::Rendezvous, "launcher"),
            (1, "KeyError: 'LOCAL_RANK'", Diagnosis::Rendezvous, "launcher"),
            (1, "checkpoint not found, starting afresh", Diagnosis::ExitCode, "code 1"),
            (139, "step 7", Diagnosis::Signal, "SIGSEGV"),
        ] {
            let explanation = explained(code, output);
            assert_eq!(explanation.cause, cause, "{output}");
            assert!(explanation.summary.contains(said), "{}", explanation.summary);
            assert_eq!(explanation.evidence, [output]);
            assert!(explanation.next.is_some());
        }
    }

    #[test]
    fn the_workers_error_is_shown_and_not_the_launchers() {
        let output = format!(
            "warning: No module named 'apex', going on without it\n\
             [rank1]: Traceback (most recent call last):\n[rank1]:   File \"t.py\", line 9\n[rank1]: ValueError: bad shape\n\
             Traceback (most recent call last):\n{}torch.distributed.ChildFailedError:\n=====\nt.py FAILED\n",
            "  File \"run.py\"\n".repeat(40)
        );
        let explanation = explained(1, &output);
        assert_eq!(explanation.cause, Diagnosis::ExitCode);
        assert_eq!(explanation.evidence.last().unwrap(), "[rank1]: ValueError: bad shape");
    }

    #[test]
    fn the_rank_that_failed_first_is_quoted_however_the_lines_are_mixed() {
        let (head, closed) =
            ("Traceback (most recent call last):", "RuntimeError: [gloo] Connection closed by peer [127.0.0.1]:1");
        let marked = format!(
            "[rank1]: {head}\n[rank0]: {head}\n[rank1]:   File \"t.py\"\n[rank0]:   File \"t.py\"\n[rank0]: {closed}\n\
             [rank1]: ValueError: bad shard\n[rank2]: {head}\n[rank2]: KeyError: later\n"
        );
        let plain = format!("{head}\n  File\nValueError: bad shard\n{head}\n  File\n{closed}\n");
        for output in [marked, plain] {
            assert!(explained(1, &output).evidence.last().unwrap().ends_with("ValueError: bad shard"), "{output}");
            assert_eq!(is_bystander(output.as_bytes()), Some(false));
        }
        assert_eq!(is_bystander(format!("{head}\n  File\n{closed}").as_bytes()), Some(true));
        assert_eq!(is_bystander(b"step 7"), None);
    }

    #[test]
    fn advice_names_the_node_and_what_was_not_shipped() {
        let missing = |path: &str| format!("FileNotFoundError: [Errno 2] No such file or directory: '{path}'");
        for (code, output, said) in [
            (1, missing("data/a.csv"), "`data` is in your workdir, but an ignore rule"),
            (1, missing("/n/work/r.1.0/data/a.csv"), "`data` is in your workdir"),
            (1, missing("metadata/a.csv"), "Relative ones start in m1:/n/work/r.1.0."),
            (1, missing("/data/a.csv"), "Relative ones start in"),
            (1, "cat: ./data/a: No such file or directory".into(), "`data` is in"),
            (127, "bash: .venv/bin/python: No such file or directory".into(), "`.venv` is in"),
            (1, "ModuleNotFoundError: No module named 'peft'".into(), "use an `image`"),
        ] {
            let advice = explained(code, &output).next.unwrap();
            assert!(advice.contains(said) && !advice.contains("activate"), "{advice}");
        }
    }

    #[test]
    fn evidence_has_no_control_codes() {
        assert_eq!(explained(1, "10%\r50%\r\n\x1b[31mred\x1b[0m\0\n").evidence, ["50%", "red"]);
    }
}
