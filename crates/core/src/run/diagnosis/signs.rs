//! Errors that `why` knows by their text, each with its meaning and its cure.

use super::{explanation::Diagnosis, output::failing_traceback};
use crate::{Job, attempt::outcome::Outcome};

/// Where a run failed, so that the advice fits.
#[derive(Clone, Copy)]
pub struct Scene<'a> {
    pub job: &'a Job,
    /// Its node and the folder there, unless it ran in the caller's own workdir.
    pub elsewhere: Option<&'a str>,
    /// It had the caller's variables, and so any environment that was active.
    pub inherits: bool,
    /// Paths that an ignore rule kept from being shipped.
    pub ignored: &'a [String],
}

impl Scene<'_> {
    fn how_to_install(&self) -> &'static str {
        if self.inherits {
            "in `setup`, or activate the right environment before `towline run`"
        } else if self.job.environment.is_some() {
            "by listing it in the file that `environment` names"
        } else {
            "with `--environment requirements.txt` or in `setup`, or use an `image` that has it; the environment of your own shell does not go along"
        }
    }

    /// Advice, if the line names a path that was not shipped.
    pub(super) fn left_out(&self, line: &str) -> Option<String> {
        let is_in_name = |sign: char| sign.is_alphanumeric() || "_-.".contains(sign);
        let names = |path: &&String| {
            line.match_indices(path.as_str()).any(|(at, _)| {
                let (before, after) = (&line[..at], &line[at + path.len()..]);
                let folder = before.rsplit(|sign| !is_in_name(sign) && sign != '/').next().unwrap_or_default();
                // A whole path of the node has the task's folder before it, whose name has dots.
                let is_in_workdir = ["", "./"].contains(&folder) || folder.contains("/work/") && folder.ends_with('/');
                is_in_workdir && !after.starts_with(is_in_name)
            })
        };
        let path = self.ignored.iter().filter(|_| self.elsewhere.is_some()).find(names)?;
        Some(format!(
            "`{path}` is in your workdir, but an ignore rule left it out of what was shipped to {}. Name it in `files`, mount it, or take the rule out; `towline files` lists what goes.",
            self.elsewhere?
        ))
    }
}

pub(super) fn less_memory(job: &Job) -> String {
    let first = if job.resources.memory.is_some() {
        "Raise `resources.memory`, or use"
    } else {
        "Set `resources.memory` so that runs do not crowd each other, or use"
    };
    format!("{first} a smaller batch or fewer data loader workers.")
}

/// Text in the output that names a cause.
pub(super) struct Sign {
    pub cause: Diagnosis,
    marks: &'static [&'static str],
    /// For marks that harmless lines have too: the exit code that must go with them.
    exit_code: Option<i32>,
    /// From the marked line: what it means, and what to do.
    pub explain: fn(&str, Scene<'_>) -> (String, String),
}

impl Sign {
    /// An error that the job caught and got past is not its cause, so only the last stretch counts.
    pub(super) fn last_in(&self, lines: &[String], outcome: &Outcome) -> Option<usize> {
        if self.exit_code.is_some_and(|code| outcome.exit_code != Some(code)) {
            return None;
        }
        let from = failing_traceback(lines).unwrap_or(lines.len().saturating_sub(60));
        (from..lines.len()).rfind(|&at| self.marks.iter().any(|mark| lines[at].contains(mark)))
    }
}

pub(super) const WHERE_IT_FAILS: &str =
    "Run it with CUDA_LAUNCH_BLOCKING=1, so that the traceback names the call that fails.";

/// Where a runner has seen one of these, the run's reason is `gpu_fault` already.
pub(super) const HARDWARE: Sign = Sign {
    cause: Diagnosis::GpuFault,
    marks: &[
        "uncorrectable ECC error",
        "ECC_UNCORRECTABLE",
        "uncorrectable NVLink error",
        "fallen off the bus",
        "GPU is lost",
    ],
    exit_code: None,
    explain: |_, _| {
        (
            "Its GPU reported a fault. The hardware is the likelier cause.".into(),
            "Retry it, and tell the node's admin.".into(),
        )
    },
};

/// In order of precedence: one error often brings others after it.
pub(super) const SIGNS: &[Sign] = &[
    Sign {
        cause: Diagnosis::CudaOutOfMemory,
        marks: &[
            "CUDA out of memory",
            "CUDA error: out of memory",
            "HIP out of memory",
            "CUDA_ERROR_OUT_OF_MEMORY",
            "CUBLAS_STATUS_ALLOC_FAILED",
            "RESOURCE_EXHAUSTED: Out of memory",
        ],
        exit_code: None,
        explain: |_, _| {
            let advice = "Use a smaller batch with gradient accumulation, mixed precision or gradient checkpointing; or ask for a larger `gpu_type`.";
            ("It ran out of GPU memory (CUDA out of memory).".into(), advice.into())
        },
    },
    Sign {
        cause: Diagnosis::NoGpu,
        marks: &["Failed to initialize NVML: Unknown Error"],
        exit_code: None,
        explain: |_, _| {
            let advice = "On the node, run `nvidia-ctk cdi generate --output /etc/cdi/nvidia.yaml` and use Docker 28.2 or later, or Podman. Then retry it.";
            ("Its container lost its GPUs, as Docker's do when systemd reloads. Neither its code nor the hardware is the cause.".into(), advice.into())
        },
    },
    HARDWARE,
    Sign {
        cause: Diagnosis::DeviceAssert,
        marks: &["device-side assert triggered", "CUDA_ERROR_ASSERT"],
        exit_code: None,
        explain: |_, _| {
            let meaning = "An assertion failed on the GPU, mostly for a label or a token that is out of range. Its code or data is the likelier cause, not the hardware.";
            (meaning.into(), WHERE_IT_FAILS.into())
        },
    },
    Sign {
        cause: Diagnosis::IllegalAccess,
        marks: &[
            "illegal memory access",
            "CUDA_ERROR_ILLEGAL_ADDRESS",
            "CUDA error: misaligned address",
            "unspecified launch failure",
        ],
        exit_code: None,
        explain: |_, _| {
            let meaning = "A kernel made an illegal memory access. Its code is the likelier cause; the hardware is only if other programs fail on that card too.";
            (meaning.into(), WHERE_IT_FAILS.into())
        },
    },
    Sign {
        cause: Diagnosis::DuplicateGpu,
        marks: &["Duplicate GPU detected"],
        exit_code: None,
        explain: |_, _| {
            let advice = "Have each worker call `torch.cuda.set_device(int(os.environ[\"LOCAL_RANK\"]))`, and start no more `workers` than `gpus`.";
            (
                "Two of its workers used one GPU. Its code or its job file is the cause, not the hardware.".into(),
                advice.into(),
            )
        },
    },
    Sign {
        cause: Diagnosis::OldDriver,
        marks: &[
            "driver on your system is too old",
            "driver version is insufficient",
            "compiled with an unsupported toolchain",
        ],
        exit_code: None,
        explain: |_, _| {
            let advice = "Install builds for the CUDA version that `nvidia-smi` shows there, or have the node's driver upgraded.";
            (
                "The node's driver is too old for its CUDA libraries. Neither its code nor the hardware is the cause."
                    .into(),
                advice.into(),
            )
        },
    },
    Sign {
        cause: Diagnosis::NcclTimeout,
        marks: &["Watchdog caught collective operation timeout"],
        exit_code: None,
        explain: |_, _| {
            let meaning = "NCCL timed out, since a rank did not reach a collective. Its code is the likelier cause, such as a rank that is stuck or takes another branch; then the network, and last the hardware.";
            (meaning.into(), "Set `limits.idle_timeout` below NCCL's time-out, so that `towline why` can name the rank and its line.".into())
        },
    },
    Sign {
        cause: Diagnosis::OutOfMemory,
        marks: &["MemoryError", "can't allocate memory", "Cannot allocate memory", "std::bad_alloc"],
        exit_code: None,
        explain: |_, scene| ("It ran out of memory on the host.".into(), less_memory(scene.job)),
    },
    Sign {
        cause: Diagnosis::DiskFull,
        marks: &["No space left on device", "Disk quota exceeded"],
        exit_code: None,
        explain: |_, _| {
            let advice = "Free some space. `towline rm` deletes old runs with their logs and checkpoints.";
            ("A disk is full.".into(), advice.into())
        },
    },
    Sign {
        cause: Diagnosis::ModuleNotFound,
        marks: &["No module named "],
        exit_code: None,
        explain: |line, scene| {
            let module = line.rsplit("No module named ").next().unwrap_or_default().trim().trim_matches(['\'', '"']);
            let path = module.replace('.', "/");
            let left_out = scene.left_out(&path).or_else(|| scene.left_out(&format!("{path}.py")));
            let advice = format!("Install its package {}.", scene.how_to_install());
            (format!("Python cannot find the module `{module}`."), left_out.unwrap_or(advice))
        },
    },
    Sign {
        cause: Diagnosis::NoGpu,
        marks: &[
            "No CUDA GPUs are available",
            "no CUDA-capable device",
            "Found no NVIDIA driver",
            "invalid device ordinal",
        ],
        exit_code: None,
        explain: |_, Scene { job, .. }| {
            let asked = crate::value::words::count(job.resources.cards(), "GPU");
            let meaning = format!("It wanted a GPU that it does not have; it asked for {asked}.");
            (meaning, "Ask for enough with `--gpus N`. A job sees only its own GPUs, numbered from 0.".into())
        },
    },
    Sign {
        cause: Diagnosis::Rendezvous,
        marks: &["client socket has timed out", "client socket has failed to connect", "waiting for clients"],
        exit_code: None,
        explain: |_, _| {
            let advice = "Open the ports from 20000 up between the nodes, or name their network with `towline targets update T --network CIDR`.";
            ("Its nodes did not reach each other at MASTER_ADDR and MASTER_PORT.".into(), advice.into())
        },
    },
    Sign {
        cause: Diagnosis::Rendezvous,
        marks: &["variable RANK expected", "KeyError: 'RANK'", "KeyError: 'LOCAL_RANK'", "KeyError: 'WORLD_SIZE'"],
        exit_code: None,
        explain: |_, _| {
            let advice = "Submit it with `--runtime torchrun`, or with `torchrun` in place of `python`.";
            ("It expects the rank that a launcher gives to each worker.".into(), advice.into())
        },
    },
    Sign {
        cause: Diagnosis::CommandNotFound,
        marks: &["not found", "No such file or directory"],
        exit_code: Some(127),
        explain: |line, scene| {
            let command = line.rsplit(": ").nth(1).unwrap_or("?");
            let advice = format!(
                "Check the spelling and PATH. Install it {}. A script in the workdir needs `./` or `python` before it.",
                scene.how_to_install()
            );
            (format!("The command `{command}` was not found."), scene.left_out(line).unwrap_or(advice))
        },
    },
    Sign {
        cause: Diagnosis::NotExecutable,
        marks: &["Permission denied", "Is a directory", "Exec format error"],
        exit_code: Some(126),
        explain: |_, _| {
            let advice = "Make it executable with `chmod +x`, or put its interpreter before it.";
            ("A file could not be executed.".into(), advice.into())
        },
    },
    Sign {
        cause: Diagnosis::FileNotFound,
        marks: &["FileNotFoundError", "can't open file"],
        exit_code: None,
        explain: |line, scene| {
            let folder = scene.elsewhere.or(scene.job.workdir.as_deref()).unwrap_or("the workdir");
            let advice = format!("Check the path. Relative ones start in {folder}.");
            ("A file is missing.".into(), scene.left_out(line).unwrap_or(advice))
        },
    },
];
