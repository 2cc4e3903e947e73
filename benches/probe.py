"""Ways to start, time and weigh programs inside one subject's namespaces."""

import json
import os
import statistics
import subprocess
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

Figures = dict[str, float]
SERVERS: list[subprocess.Popen[bytes]] = []


def run(*command: str) -> str:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)[:80]}: exit {done.returncode}: {(done.stdout + done.stderr)[-600:]}")
    return done.stdout


def succeeds(*command: str) -> bool:
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False).returncode == 0


def serve(*command: str, user: int | None = None) -> None:
    with Path("server.log").open("a") as log:
        SERVERS.append(subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, user=user))


def until(holds: Callable[[], object], step: float = 0.02) -> None:
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        if any(server.poll() is not None for server in SERVERS):
            raise RuntimeError("the server exited: " + Path("server.log").read_text()[-600:])
        try:
            if holds():
                return
        except (OSError, ValueError, LookupError):
            pass
        time.sleep(step)
    raise RuntimeError("timed out")


def enter_workdir() -> None:
    Path("work").mkdir()
    os.chdir("work")


def http(url: str, body: object = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    with urllib.request.urlopen(urllib.request.Request(url, data), timeout=10) as reply:
        return json.load(reply)


def seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def median_ms(action: Callable[[], object]) -> float:
    """One unmeasured run, then 3 to 50 runs within two seconds."""
    action()
    times: list[float] = []
    while len(times) < 3 or (len(times) < 50 and sum(times) < 2):
        times.append(seconds(action))
    return statistics.median(times) * 1000


def others() -> list[Path]:
    """Every process in this PID namespace but the one that measures."""
    return [path for path in Path("/proc").iterdir() if path.name.isdigit() and int(path.name) != os.getpid()]


def field(file: Path, label: str) -> int:
    try:
        return next((int(line.split()[1]) for line in file.read_text().splitlines() if line.startswith(label)), 0)
    except OSError:
        return 0


def idle(settle: float = 2) -> Figures:
    """Resident memory of all processes, and how often their threads wake, once they have settled."""

    def switches() -> int:
        return sum(field(thread / "status", "voluntary_ctxt") for path in others() for thread in path.glob("task/*"))

    time.sleep(settle)
    before = switches()
    time.sleep(5)
    resident = sum(field(path / "status", "VmRSS:") for path in others())
    return {"idle_mib": resident / 1024, "wakeups": max(switches() - before, 0) / 5}
