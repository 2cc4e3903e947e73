"""Large files beside `rsync --fsync` between the same two places: on one machine, to an agent and to an SSH host."""

import json
import mmap
import os
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

from data import KEY, SERVER, SSH, enter, make, make_link, on_one_disk, towline
from probe import Figures, enter_workdir, run, seconds
from team import GIGABYTE

TURNS = 3
STEPS = {
    "upload": "an input to the server",
    "deliver": "an input from there to the node",
    "collect": "outputs to the server",
    "fetch": "outputs to a client",
    "checkpoint": "a checkpoint to the server",
}
# Where one rsync would do what takes Towline two steps.
BOTH = {"input": "an input from the client to the node", "outputs": "outputs from the node to the client"}
WAYS = {"local": "on one machine", "agent": "with an agent", "ssh": "with an SSH host"}


def timed(action: Callable[[], object]) -> float:
    """A virtual machine fills pages that were just freed much faster than others, so each step gets such."""
    with mmap.mmap(-1, 5 * GIGABYTE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) as pages:
        pages.madvise(mmap.MADV_HUGEPAGE)
        for at in range(0, len(pages), mmap.PAGESIZE):
            pages[at] = 1
    return seconds(action)


def turn(target: str, rsync: Callable[[Path, Path], object], steps: list[str]) -> Figures:
    data, copy, gate = make(Path("../new/big"), 2 * GIGABYTE), Path("../copy").resolve(), Path("../gate").resolve()

    def job(name: str, script: str, *flags: str) -> None:
        towline("run", "--target", target, "--name", name, *flags, "--", script)

    def deliver() -> None:
        gate.write_text("")
        towline("wait", "reader")

    is_there = "test -s $TOWLINE_INPUTS_DIR/set/big"
    os.mkfifo(gate)
    job("gate", f"cat {gate}", "-d")
    times = {
        "rsync": timed(lambda: rsync(data, copy)),
        "upload": timed(lambda: job("reader", is_there, "-d", "--after", "gate", "--input", f"set={data.parent}")),
        "deliver": timed(deliver),
        "collect": timed(lambda: job("made", f"ln {data} $TOWLINE_OUTPUT_DIR")),
        "fetch": timed(lambda: towline("outputs", "made", "--to", "../got")),
        "checkpoint": timed(lambda: job("saved", f"ln {data} $TOWLINE_CHECKPOINT_DIR")),
    }
    run("cmp", str(data), "../got/big")
    # A checkpoint that stays on its node fails no run.
    if warnings := json.loads(towline("--json", "status", "saved"))["warnings"]:
        raise RuntimeError(warnings)
    run("rm", "-r", str(data), str(copy), str(gate), "../got")
    towline("rm", "gate", "reader", "made", "saved")
    print(target, *(f"{step} {took:.2f} s" for step, took in times.items()), sep=", ", file=sys.stderr)
    times |= {"input": times["upload"] + times["deliver"], "outputs": times["collect"] + times["fetch"]}
    return {"rsync_s": times["rsync"]} | {step: times[step] / times["rsync"] for step in steps}


def compare(way: str, target: str, rsync: Callable[[Path, Path], object], steps: list[str]) -> Figures:
    turns = [turn(target, rsync, steps) for _ in range(TURNS)]
    os.chdir(os.environ["HOME"])
    return {f"{way}_{key}": statistics.median(one[key] for one in turns) for key in turns[0]}


def over_ssh(data: Path, copy: Path) -> None:
    run("rsync", "--fsync", "-e", SSH, str(data), f"root@{SERVER}:{copy}")


def towline_way_local() -> Figures:
    """A node that is the server's own machine moves nothing."""
    enter_workdir()
    return compare("local", "local", on_one_disk, ["upload", "fetch"])


def towline_way_agent() -> Figures:
    enter()
    return compare("agent", "box", over_ssh, list(STEPS))


def towline_way_ssh() -> Figures:
    """The server is on the client's machine, as in `towline_way_local`."""
    make_link()
    config, folder = Path("ssh-config").resolve(), Path("nodes").resolve()
    config.write_text("Ciphers aes256-gcm@openssh.com\nStrictHostKeyChecking no\nUserKnownHostsFile /dev/null\n")
    enter_workdir()
    login = ["--host", f"root@{SERVER}", "--ssh-config", str(config), "--ssh-key", str(KEY), "--folder", str(folder)]
    towline("targets", "create", "--name", "host", "--type", "ssh", "--isolation", "off", *login)
    return compare("ssh", "host", over_ssh, ["deliver", "collect", "checkpoint", *BOTH])


def goals() -> list[tuple[str, str, float]]:
    return [
        (f"2 GB {how}, {what}, times rsync --fsync between the same places", f"{way}_{step}", 1.0)
        for way, how in WAYS.items()
        for step, what in (STEPS | BOTH).items()
    ]
