"""The `gpu-train` command. It needs no registry: keys come from the environment and credentials.json."""

import argparse
import os
import sys

from gpu_train import Config, GpuTrain, GpuTrainError, setup_logging


def main() -> int:
    parser = argparse.ArgumentParser(prog="gpu-train", description="`towline` has the other commands.")
    verbs = parser.add_subparsers(dest="verb", required=True)
    which = verbs.add_parser("kill", help="cancel a job, and terminate its machine").add_mutually_exclusive_group(
        required=True
    )
    which.add_argument("job_id", nargs="?")
    which.add_argument("--all", action="store_true", help="every job and machine of gpu-train's")
    verbs.add_parser("reconcile", help="terminate the machines that no job accounts for")
    arguments, control = parser.parse_args(), GpuTrain(Config())
    try:
        setup_logging(os.environ.get("GPU_TRAIN_LOG_LEVEL") or "WARNING")
        if arguments.verb == "reconcile":
            lines = [f"terminating {name}" for name in control.reconcile()] or ["there are no orphans"]
        else:
            ended = control.kill_all() if arguments.all else [control.kill(arguments.job_id).id]
            lines = [f"{job} is {control.get(job).status}" for job in ended] or ["no job was running"]
    except GpuTrainError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    print(*lines, sep="\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
