"""Towline with a server on a TLS port and an agent that has dialled in, all on this machine."""

import os
import statistics
import subprocess
import time
from pathlib import Path

from probe import Figures, field, run, seconds, serve, until

FILES, FILE_SIZE = 10_000, 20_000
GIGABYTE = 1_000_000_000


def use(home: str, *command: str) -> list[str]:
    return ["env", f"TOWLINE_HOME={Path(os.environ['HOME'], home)}", "towline", *command]


def first_output_ms(home: str, *flags: str) -> float:
    env = os.environ | {"TOWLINE_HOME": str(Path(os.environ["HOME"], home))}
    began = time.perf_counter()
    command = ["towline", "run", *flags, "--", "echo", "x"]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as follower:
        if not follower.stdout or follower.stdout.readline() != b"x\n":
            raise RuntimeError("the job printed nothing")
        return (time.perf_counter() - began) * 1000


def latency() -> Figures:
    """From a workdir of ten small files, which is shipped only to the agent."""
    for number in range(10):
        Path(f"file-{number}.py").write_text(f"print({number})\n")
    pairs = [(first_output_ms("alone"), first_output_ms("laptop", "--target", "box")) for _ in range(51)][1:]
    local, remote = (statistics.median(times) for times in zip(*pairs, strict=True))
    return {"local_first_output_ms": local, "agent_first_output_ms": remote}


def resubmission() -> Figures:
    for number in range(FILES):
        path = Path(f"d{number // 100}", f"f{number}")
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(os.urandom(FILE_SIZE))

    def turn() -> tuple[float, float, float]:
        Path("d0/f0").write_bytes(os.urandom(FILE_SIZE))
        # rsync goes by whole seconds.
        time.sleep(1)
        copied = seconds(lambda: run("rsync", "-a", "--delete", "./", "../copy"))
        began = time.perf_counter()
        submitted = run(*use("laptop", "run", "-d", "--target", "box", "--", "true")).strip()
        acknowledged = time.perf_counter() - began
        run(*use("laptop", "wait", submitted))
        return copied, acknowledged, time.perf_counter() - began

    first = turn()
    copied, acknowledged, ended = (statistics.median(times) for times in zip(*(turn() for _ in range(7)), strict=True))
    times = {"first_shipment": first[2], "rsync": copied, "resubmit": acknowledged, "resubmit_to_end": ended}
    return {f"{name}_ms": took * 1000 for name, took in times.items()}


def memory(server: Path) -> Figures:
    """How far the server's peak memory rises above what it has at rest, in MiB."""

    def rise(script: str, afterwards: str) -> float:
        (server / "clear_refs").write_text("5")
        before = field(server / "status", "VmRSS:")
        passing = f'"$@" run --target box --name big -- {script!r} >/dev/null && "$@" {afterwards} && "$@" rm big'
        run("sh", "-c", passing, "sh", *use("laptop"))
        return (field(server / "status", "VmHWM:") - before) / 1024

    return {
        "logs_rise_mib": rise(f"head -c {GIGABYTE} /dev/zero", "logs big >/dev/null"),
        "outputs_rise_mib": rise(f"head -c {GIGABYTE} /dev/zero >$TOWLINE_OUTPUT_DIR/big", "outputs big --to ../got"),
    }


def towline_team() -> Figures:
    url = "https://127.0.0.1:7433"
    run(*use("server", "server", "start", "--listen", "127.0.0.1:7433", "--tls"))
    run(*use("laptop", "login", url, "--token", Path("server/admin-token").read_text().strip()))
    run(*use("laptop", "targets", "create", "--name", "box"))
    code = run(*use("laptop", "targets", "registration-code", "create", "--target", "box")).strip()
    serve(*use("machine", "agent", "--server", url, "--code", code))
    until(lambda: "online" in run(*use("laptop", "nodes")))
    server = Path("/proc", run(*use("laptop", "server", "status")).split("pid")[1].split()[0])

    figures: Figures = {}
    for number, measure in enumerate((latency, lambda: memory(server), resubmission)):
        folder = Path(os.environ["HOME"], f"work-{number}")
        folder.mkdir()
        os.chdir(folder)
        figures |= measure()
    os.chdir(os.environ["HOME"])
    return figures
