"""One server with 1,000 simulated agents, 10,000 runs going and 100,000 queued, and with a tenth of the runs."""

import json
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO

from probe import Figures, field, run, seconds, until

SWEEP, RATE, TURNS, FILLINGS = 1000, 100, 300, 5
# Agents, and the slots of each.
SIZES = {"tenth": (1000, 1), "small_fleet": (100, 10), "whole": (1000, 10)}
# Makes an empty one of that name, and gives the server's flags for it.
Database = Callable[[str], list[str]]
COMMANDS = {
    "ps": ["ps"],
    "status": ["status", "probe"],
    "submit": ["run", "-d", "--name", "probe", "--start-in", "empty", "--", "true"],
}


def latencies(name: str) -> Figures:
    """Each submission is cancelled, so that the list stays as long as it was."""
    times: dict[str, list[float]] = {command: [] for command in COMMANDS}
    for _ in range(TURNS):
        for command in reversed(COMMANDS):
            times[command].append(seconds(lambda: run("towline", *COMMANDS[command])) * 1000)  # noqa: B023
        run("towline", "cancel", "probe")
    figures = {f"{name}_{command}_ms": statistics.median(own) for command, own in times.items()}
    return figures | {
        f"{name}_{command}_p99_ms": statistics.quantiles(own, n=100)[98] for command, own in times.items()
    }


def counts() -> dict[str, int]:
    found: dict[str, int] = json.loads((Path.home() / "agents.json").read_text())
    return found


def under_load(going: int, orders: IO[bytes]) -> Figures:
    os.write(orders.fileno(), b"0\n")
    time.sleep(6)
    os.write(orders.fileno(), f"{RATE}\n".encode())
    began, busy = time.monotonic(), latencies("busy")
    time.sleep(max(0.0, began + 30 - time.monotonic()))
    figures = busy | {"replaced_per_s": (counts()["started"] - going) / (time.monotonic() - began)}
    status = Path("/proc", str(json.loads(run("towline", "server", "status", "--json"))["pid"]), "status")
    return figures | {"peak_mib": field(status, "VmHWM:") / 1024}


def fleet(size: str, turn: int, database: Database) -> Figures:
    """Only the first turn goes on past filling."""
    (agents, slots), name = SIZES[size], f"{size}_{turn}"
    port = 7000 + agents + slots * FILLINGS + turn
    home = Path.home() / name
    os.environ.update(TOWLINE_HOME=str(home), TOWLINE_TARGET="fleet")
    run("towline", "server", "start", "--listen", f"127.0.0.1:{port}", *database(name))
    run("towline", "targets", "create", "--name", "fleet")
    figures = {} if turn else latencies("idle")
    arguments = [str(port), (home / "admin-token").read_text().strip(), str(agents), str(slots)]
    script = Path(__file__).with_name("simulated_agents.py")
    with subprocess.Popen([sys.executable, script, *arguments], stdin=subprocess.PIPE, cwd=Path.home()) as simulated:
        until(lambda: json.loads(run("towline", "targets", "show", "fleet", "--json"))["online_nodes"] == agents, 0.5)
        began = time.monotonic()
        for _ in range(agents * slots * 11 // SWEEP):
            run("towline", "run", "-d", "--start-in", "empty", "--sweep", f"N=1..{SWEEP}", "--", "true")
        until(lambda: counts()["started"] == agents * slots)
        figures["fill_s"] = time.monotonic() - began
        assert simulated.stdin
        figures |= {} if turn else under_load(agents * slots, simulated.stdin)
        if counts()["doubled"]:
            raise RuntimeError("a task was started twice")
        simulated.kill()
    run("towline", "server", "stop")
    (Path.home() / "agents.json").unlink()
    return figures


def all_sizes(name: str, database: Database) -> Figures:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    Path("empty").mkdir()
    os.chdir("empty")
    turns = [{size: fleet(size, turn, database) for size in SIZES} for turn in range(FILLINGS)]
    os.chdir(Path.home())
    figures = {key: value for key, value in turns[0]["whole"].items() if key not in ("fill_s", "peak_mib")}
    for size in SIZES:
        figures[f"{size}_peak_mib"] = turns[0][size]["peak_mib"]
        figures[f"{size}_fill_s"] = statistics.median(turn[size]["fill_s"] for turn in turns)
    return {f"{name}_{key}": value for key, value in figures.items()}


def towline_scale() -> Figures:
    return all_sizes("sqlite", lambda _: [])


def towline_scale_postgres() -> Figures:
    """A PostgreSQL of its own, which syncs as one in use would."""
    programs, data = max(Path("/usr/lib/postgresql").glob("*/bin")), Path.home() / "postgres"
    Path.home().chmod(0o711)
    run("install", "-d", "-o", "postgres", str(data))
    own = ["setpriv", "--reuid", "postgres", "--regid", "postgres", "--clear-groups"]
    run(*own, str(programs / "initdb"), "-D", str(data), "-A", "trust", "-U", "towline")
    run(*own, str(programs / "pg_ctl"), "-D", str(data), "-l", f"{data}/log", "-o", f"-k {data}", "-w", "start")
    url = "postgres://towline@127.0.0.1"

    def database(name: str) -> list[str]:
        run("psql", f"{url}/postgres", "-c", f"CREATE DATABASE {name}")
        return ["--database", f"{url}/{name}"]

    return all_sizes("postgres", database)


def goals(ours: Figures) -> list[tuple[str, str, float]]:
    """Each with its name, its figure's key, and the most that this may be."""
    bounds = []
    for key, name in [("sqlite", "at scale on SQLite"), ("postgres", "at scale on PostgreSQL")]:
        if f"{key}_whole_fill_s" not in ours:
            continue
        bounds.append(
            (f"{name}, peak memory, MiB", f"{key}_whole_peak_mib", min(500, ours[f"{key}_tenth_peak_mib"] * 12))
        )
        bounds.append(
            (f"{name}, filling, s: 12 times a tenth", f"{key}_whole_fill_s", ours[f"{key}_tenth_fill_s"] * 12)
        )
        for command in COMMANDS:
            idle = ours[f"{key}_idle_{command}_ms"]
            bounds.append((f"{name}, {command}, ms: 3 times idle", f"{key}_busy_{command}_ms", idle * 3))
            bounds.append((f"{name}, {command} at 99%, ms: 10 times idle", f"{key}_busy_{command}_p99_ms", idle * 10))
    return bounds
