"""Towline renting from the tests' stand-ins, at its default intervals."""

import json
import os
import random
import subprocess
from pathlib import Path
from typing import Any

from probe import Figures, run, until

STAND_IN = Path(__file__).resolve().parent.parent / "crates/towline/tests/stand-ins/cloud.py"
CLOUDS = {"aws": ["--access-key-id", "AKIAUSER"], "runpod": [], "lambda": []}
JOB = "date +%s.%N; echo result >$TOWLINE_OUTPUT_DIR/result; date +%s.%N"


def towline_cloud() -> Figures:
    machines, work = Path("machines").resolve(), Path("work")
    machines.mkdir()
    work.mkdir()
    command = ["unshare", "--pid", "--fork", "--mount-proc", "python3", "-B", str(STAND_IN), "", str(machines)]
    stand_in = subprocess.Popen(command, cwd=machines, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def steer(orders: object) -> Any:
        assert stand_in.stdin and stand_in.stdout
        print(json.dumps(orders), file=stand_in.stdin, flush=True)
        return json.loads(stand_in.stdout.readline())

    def one(cloud: str) -> tuple[float, float]:
        # The boot ends anywhere between two of the server's tries.
        steer({"boot_seconds": chance.uniform(6, 9)})
        began, ended = map(float, run("towline", "run", "--yes", "--target", cloud, "--gpus", "1", "--", JOB).split())
        until(lambda: run("towline", "instances", "--json").strip() == "[]", step=0.5)
        times = steer({})["machines"][-1]["times"]
        return (began - times["ssh"]) * 1000, (times["ended"] - ended) * 1000

    chance, key = random.Random(0), steer({})["key"]
    os.environ["TOWLINE_METADATA_URL"] = "http://127.0.0.1:8080/metadata"
    os.environ |= {f"TOWLINE_{cloud.upper()}_ENDPOINT": f"http://127.0.0.1:8080/{cloud}" for cloud in CLOUDS}
    for cloud, flags in CLOUDS.items():
        run("towline", "credentials", "add", cloud, "--key", f"literal://{key}", *flags)
    run("towline", "targets", "update", "lambda", "--key-on-machine")
    (work / "train.py").write_text("print()\n")
    os.chdir(work)
    starts, ends = zip(*(one(cloud) for cloud in CLOUDS for _ in range(3)), strict=True)
    os.chdir(os.environ["HOME"])
    return {"ssh_to_start_ms": max(starts), "end_to_terminate_ms": max(ends)}
