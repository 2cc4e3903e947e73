"""A job that prints 1 GB as fast as it can, beside the same program with its output sent to a file."""

import statistics
import subprocess
from pathlib import Path

from probe import Figures, field, others, run, seconds, until

WRITE, GIGABYTE, TURNS = 8 << 10, 10**9, 7


def printing(size: int) -> str:
    return f"dd if=/dev/zero bs={WRITE} count={size // WRITE} status=none"


def turn() -> tuple[float, float, float]:
    """Each begins with nothing left to write back."""

    def timed(script: str, cleaning: str) -> float:
        took = seconds(lambda: run("sh", "-c", script))
        run("sh", "-c", f"{cleaning}; sync")
        return took

    return (
        timed(f"{printing(GIGABYTE)} >plain", "rm plain"),
        timed(f"towline run -d --name big -- {printing(GIGABYTE)} && towline wait big", "towline rm big"),
        timed(f"towline run --name big -- {printing(GIGABYTE)} >/dev/null", "towline rm big"),
    )


def peaks(size: int) -> list[float]:
    """The peak memory of runner, server and follower, in MiB. The job waits at its end, so that all are there."""
    run("towline", "server", "stop")
    script = f"{printing(size)}; echo $PPID >runner; read line <gate"
    with subprocess.Popen(
        ["towline", "run", "--", script], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as client:
        assert client.stdout
        for _ in range(size // WRITE):
            client.stdout.read(WRITE)
        until(lambda: int(Path("runner").read_text()))
        server = run("towline", "server", "status").split("pid")[1].split()[0]
        own = {path.name: field(path / "status", "VmHWM:") / 1024 for path in others()}
        found = [own[pid] for pid in (Path("runner").read_text().strip(), server, str(client.pid))]
        Path("gate").write_text("\n")
    Path("runner").unlink()
    return found


def towline_flood() -> Figures:
    run("mkfifo", "gate")
    little, much = peaks(GIGABYTE // 1000), peaks(GIGABYTE)
    figures = {f"{name}_rise_mib": much[at] - little[at] for at, name in enumerate(("runner", "server", "follower"))}
    turns = [turn() for _ in range(TURNS)]
    return figures | {
        "redirect_s": statistics.median(plain for plain, *_ in turns),
        "flood_ratio": statistics.median(kept / plain for plain, kept, _ in turns),
        "followed_flood_ratio": statistics.median(followed / plain for plain, _, followed in turns),
    }
