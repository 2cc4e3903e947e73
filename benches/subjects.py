"""How each program is driven. Telemetry, update checks and cloud look-ups are switched off."""

import contextlib
import importlib
import json
import os
import shutil
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cloud import towline_cloud
from cluster import towline_slurm
from data import towline_data, towline_data_memory
from flood import towline_flood
from gpus import towline_gpus
from growth import towline_growth
from kube import towline_kubernetes
from probe import Figures, http, idle, median_ms, run, seconds, serve, succeeds, until
from scale import towline_scale, towline_scale_postgres
from search import towline_search
from serving import towline_serving
from team import towline_team
from traces import towline_traces
from ways import towline_way_agent, towline_way_local, towline_way_ssh

SWEEPS = (1000, 10000)
NOBODY = 65534


def towline() -> Figures:
    def first_command(number: int) -> float:
        os.environ["TOWLINE_HOME"] = str(Path(f"home-{number}").resolve())
        took = seconds(lambda: run("towline", "run", "--", "true"))
        run("towline", "server", "stop")
        return took * 1000

    figures = {"cold_ms": statistics.median(first_command(number) for number in range(9))}
    figures["list_ms"] = median_ms(lambda: run("towline", "ps"))
    figures["one_ms"] = median_ms(lambda: run("towline", "run", "--", "true"))
    # Helper threads end after ten idle seconds.
    figures |= idle(settle=12)
    for size in SWEEPS:
        figures |= beside_xargs(size)
    figures["after_mib"] = idle(settle=12)["idle_mib"]
    return figures


def beside_xargs(size: int) -> Figures:
    def xargs() -> None:
        run("sh", "-c", f"seq {size} | xargs -P2 -n1 true")

    def sweep() -> None:
        run("towline", "run", "--sweep", f"N=1..{size}", "--max-parallel", "2", "--", "true")

    pairs = [(seconds(xargs), seconds(sweep)) for _ in range(5)]
    return {
        f"xargs_{size}": size / statistics.median(theirs for theirs, _ in pairs),
        f"sweep_{size}": size / statistics.median(ours for _, ours in pairs),
        f"share_{size}": statistics.median(theirs / ours for theirs, ours in pairs),
    }


def import_ms(module: str) -> float:
    """The median of 21, each in a new interpreter. The first also compiles it."""
    program = f"import time; began = time.perf_counter(); import {module}; print(time.perf_counter() - began)"
    return statistics.median(float(run(sys.executable, "-c", program)) for _ in range(21)) * 1000


def towline_python() -> Figures:
    shutil.copytree(Path(__file__).resolve().parent.parent / "python" / "towline", "towline")
    sys.path.insert(0, str(Path.cwd()))
    library = importlib.import_module("towline")
    return {"towline_import_ms": import_ms("towline"), "python_one_ms": median_ms(lambda: library.run(["true"]))}


def submitit() -> Figures:
    return {"submitit_import_ms": import_ms("submitit")}


def hyperqueue() -> Figures:
    """Its wheel has no `hq` program: server and worker are threads of a Python process, without a journal."""
    cluster = (
        "from hyperqueue.cluster import *; import os, time\n"
        "cluster = LocalCluster(os.path.abspath('hq'), WorkerConfig(cores=2))\n"
        "open('ready', 'w'); time.sleep(900)"
    )
    Path("hq").mkdir()
    run("python", "-c", "import hyperqueue.cluster")
    began = time.perf_counter()
    serve("python", "-c", cluster)
    until(Path("ready").exists, step=0.002)
    figures = {"cold_ms": (time.perf_counter() - began) * 1000} | idle()
    library = importlib.import_module("hyperqueue")
    client = library.Client(str(Path("hq").resolve()))

    def batch(size: int) -> None:
        job = library.Job()
        for _ in range(size):
            job.program(["true"], stdout=None, stderr=None)
        submitted = client.submit(job)
        seen: dict[str, int] = {}

        def look(jobs: Any) -> None:
            # Its own wait sleeps a second between looks, so it is left after the first.
            seen.update(jobs[submitted.id])
            raise InterruptedError

        def finished() -> int:
            with contextlib.suppress(InterruptedError):
                client.connection.wait_for_jobs((submitted.id,), look)
            if seen["failed"]:
                raise RuntimeError(f"tasks failed: {seen}")
            return seen["completed"]

        until(finished, step=0.001 if size == 1 else 0.025)

    def rate(size: int) -> float:
        return size / seconds(lambda: batch(size))

    return figures | {"one_ms": median_ms(lambda: batch(1))} | {f"sweep_{size}": rate(size) for size in SWEEPS}


def pueue() -> Figures:
    def start() -> None:
        serve("pueued")
        until(lambda: succeeds("pueue", "status"), step=0.005)

    def one() -> None:
        task = run("pueue", "add", "-p", "true").strip()
        until(lambda: "Done" in json.loads(run("pueue", "status", "--json"))["tasks"][task]["status"])

    figures = {"cold_ms": seconds(start) * 1000, "list_ms": median_ms(lambda: run("pueue", "status"))}
    return figures | idle() | {"one_ms": median_ms(one)}


def task_spooler() -> Figures:
    """It keeps its queue in memory, and a job is a child of the command that submits it."""
    os.environ["TS_SOCKET"] = str(Path("tsp.socket").resolve())
    figures = {"cold_ms": seconds(lambda: run("tsp", "-f", "true")) * 1000}
    figures["list_ms"] = median_ms(lambda: run("tsp", "-l"))
    return figures | idle() | {"one_ms": median_ms(lambda: run("tsp", "-f", "true"))}


def torchx() -> Figures:
    return {"one_ms": median_ms(lambda: run("torchx", "run", "-s", "local_cwd", "utils.sh", "true"))}


def nomad() -> Figures:
    """In development mode: server and client in one process, state in memory."""
    os.environ["CHECKPOINT_DISABLE"] = "1"
    settings = {
        "disable_update_check": True,
        "consul": {"auto_advertise": False, "server_auto_join": False, "client_auto_join": False},
        "client": {
            "cpu_total_compute": 2000,
            "options": {
                "fingerprint.denylist": "env_aws,env_gce,env_azure,env_digitalocean,consul,vault",
                "driver.allowlist": "raw_exec",
            },
        },
    }
    Path("agent.json").write_text(json.dumps(settings))
    api = "http://127.0.0.1:4646/v1"

    def start() -> None:
        # Unprivileged, so that it cannot make control groups or mounts.
        os.chown(".", NOBODY, NOBODY)
        serve("nomad", "agent", "-dev", "-config=agent.json", user=NOBODY)
        until(lambda: http(f"{api}/nodes")[0]["Status"] == "ready")

    def one() -> None:
        name = f"j{time.time_ns()}"
        task = {"Name": "t", "Driver": "raw_exec", "Config": {"command": shutil.which("true")}}
        http(f"{api}/jobs", {"Job": {"ID": name, "Type": "batch", "TaskGroups": [{"Name": "g", "Tasks": [task]}]}})
        until(lambda: http(f"{api}/job/{name}/summary")["Summary"]["g"]["Complete"])

    figures = {"cold_ms": seconds(start) * 1000, "list_ms": median_ms(lambda: run("nomad", "job", "status"))}
    return figures | idle() | {"one_ms": median_ms(one)}


def skypilot() -> Figures:
    os.environ["SKYPILOT_DISABLE_USAGE_COLLECTION"] = "1"
    Path(".sky").mkdir()
    # A fresh cache suppresses the update check. With no cloud allowed, no SDK looks for an identity.
    Path(".sky/version_cache.json").write_text(json.dumps({"release_version": None, "cached_at": time.time()}))
    Path(".sky/config.yaml").write_text("allowed_clouds: [kubernetes]\n")
    run("sky", "--help")
    cold = seconds(lambda: run("sky", "api", "start"))
    return {"cold_ms": cold * 1000, "list_ms": median_ms(lambda: run("sky", "status"))} | idle(settle=5)


def dstack() -> Figures:
    os.environ["DSTACK_DEFAULT_CREDS_DISABLED"] = "1"
    # A fresh stamp suppresses the update check.
    Path(".cache/.dstack/cli").mkdir(parents=True)
    Path(".cache/.dstack/cli/last_check").touch()
    run("dstack", "--help")

    def start() -> None:
        serve("dstack", "server", "-y")
        until(lambda: http("http://127.0.0.1:3000/healthcheck"))

    return {"cold_ms": seconds(start) * 1000, "list_ms": median_ms(lambda: run("dstack", "ps"))} | idle(settle=5)


SUBJECTS: dict[str, Callable[[], Figures]] = {
    subject.__name__: subject
    for subject in (
        towline,
        towline_team,
        towline_data,
        towline_data_memory,
        towline_way_local,
        towline_way_agent,
        towline_way_ssh,
        towline_flood,
        towline_slurm,
        towline_kubernetes,
        towline_cloud,
        towline_serving,
        towline_python,
        towline_growth,
        towline_gpus,
        towline_search,
        towline_traces,
        towline_scale,
        towline_scale_postgres,
        submitit,
        hyperqueue,
        pueue,
        task_spooler,
        torchx,
        nomad,
        skypilot,
        dstack,
    )
}
