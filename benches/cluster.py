"""Towline on the login node of a real Slurm cluster, beside sbatch."""

import os
import statistics
import time
from pathlib import Path

from probe import Figures, enter_workdir, run, seconds, until

TESTBED = Path(__file__).resolve().parent.parent / "testbed" / "slurm.sh"
COMMANDS = ("sbatch", "squeue", "sacct", "scancel", "scontrol", "sinfo")
MANY = 500
INTERVALS = 20


def start_cluster() -> None:
    home = Path(os.environ["HOME"])
    home.chmod(0o711)
    # Without a second address, getaddrinfo finds no IPv4 at all.
    run("ip", "addr", "add", "127.0.0.2/8", "dev", "lo")
    os.environ |= {"TESTBED_DIR": str(home / "bed"), "TESTBED_SLURM_CLUSTERS": "accounted:16820"}
    os.environ["SLURM_CONF"] = str(home / "bed" / "slurm-accounted" / "slurm.conf")
    # The testbed would fetch these again, and there is no network here.
    (home / "bed").mkdir()
    for packages in Path(os.environ["INSTALLED_TESTBEDS"]).glob("*-slurm"):
        (home / "bed" / packages.name).symlink_to(packages)
    run(str(TESTBED), "up")


def latency() -> Figures:
    def turn(number: int) -> tuple[float, float]:
        # Slurm starts jobs on a tick of one second, and each should meet it at every phase.
        time.sleep(number / 10)
        theirs = seconds(lambda: run("sbatch", "--wait", "--output=/dev/null", "--wrap=true"))
        time.sleep(number / 10)
        return theirs, seconds(lambda: run("towline", "run", "--target", "hpc", "--", "true"))

    run("towline", "targets", "create", "--name", "hpc", "--type", "slurm")
    theirs, ours = (statistics.median(times) for times in zip(*map(turn, range(11)), strict=True))
    return {"sbatch_wait_ms": theirs * 1000, "slurm_run_ms": ours * 1000}


def calls() -> Figures:
    counted, log = Path("../counted").resolve(), Path("../calls").resolve()
    counted.mkdir()
    for command in COMMANDS:
        (counted / command).write_text(f'#!/bin/sh\necho {command} >>{log}\nexec /usr/bin/{command} "$@"\n')
        (counted / command).chmod(0o755)
    flags = ("--type", "slurm", "--monitor-interval", "1s", "--env", f"PATH={counted}:$PATH")
    run("towline", "targets", "create", "--name", "counted", *flags)

    def per_interval(more: int) -> float:
        for _ in range(more):
            last = run("towline", "run", "-d", "--target", "counted", "--gpus", "1", "--", "sleep", "600").strip()
        until(lambda: any(word in run("towline", "why", last) for word in ("running for", "(Priority)")))
        time.sleep(3)
        log.write_text("")
        time.sleep(INTERVALS)
        return len(log.read_text().splitlines()) / INTERVALS

    return {"slurm_calls_1": per_interval(1), f"slurm_calls_{MANY}": per_interval(MANY - 1)}


def towline_slurm() -> Figures:
    start_cluster()
    enter_workdir()
    figures = latency() | calls()
    os.chdir(os.environ["HOME"])
    return figures
