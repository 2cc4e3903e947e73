"""Towline on a real two-node Kubernetes cluster, beside kubectl."""

import json
import os
import statistics
import subprocess
import time
from pathlib import Path

from probe import Figures, enter_workdir, run, seconds, until

TESTBED = Path(__file__).resolve().parent.parent / "testbed" / "kubernetes.sh"
MANY = 200
# Each watch is renewed once in this time.
WINDOW_SECONDS = 120
PROXY = "127.0.0.1:8001"


def start_cluster() -> None:
    """It borrows the programs and images that `testbed/kubernetes.sh install` has fetched."""
    installed, bed = Path(os.environ["INSTALLED_TESTBEDS"], "kubernetes"), Path("bed", "kubernetes").resolve()
    bed.mkdir(parents=True)
    for name in ("tools", "images"):
        (bed / name).symlink_to((installed / name).resolve(strict=True))
    os.environ |= {"TESTBED_DIR": str(bed.parent), "KUBECONFIG": str(bed / "run" / "kubeconfig")}
    os.environ["PATH"] += f":{bed / 'tools' / 'client'}"
    run(str(TESTBED), "up")


def latency() -> Figures:
    def plain_job(name: str) -> None:
        main = {"name": "main", "image": "busybox", "imagePullPolicy": "IfNotPresent", "command": ["true"]}
        pod = {"restartPolicy": "Never", "containers": [main]}
        job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": {"template": {"spec": pod}}}
        Path("../job.json").write_text(json.dumps(job))
        run("kubectl", "apply", "-f", "../job.json")
        run("kubectl", "wait", "--for=condition=complete", "--timeout=2m", f"job/{name}")

    def turn(number: int) -> tuple[float, float]:
        # A kubelet looks at its containers once a second, and each job should meet that at every phase.
        time.sleep(1 + number / 10)
        theirs = seconds(lambda: plain_job(f"plain-{number}"))
        time.sleep(1 + number / 10)
        return theirs, seconds(lambda: run("towline", "run", "--target", "k8s", "--", "true"))

    run("towline", "targets", "create", "--name", "k8s", "--type", "kubernetes", "--image", "busybox")
    theirs, ours = (statistics.median(times) for times in zip(*map(turn, range(11)), strict=True))
    run("towline", "targets", "delete", "k8s")
    return {"kubectl_wait_ms": theirs * 1000, "kubernetes_run_ms": ours * 1000}


def requests() -> Figures:
    log = Path("../requests")
    with log.open("w") as file:
        subprocess.Popen(["kubectl", "proxy", "-v", "3", "--port", PROXY.split(":")[1]], stdout=file, stderr=file)
    until(lambda: PROXY in log.read_text())
    config = {
        "clusters": [{"name": "proxy", "cluster": {"server": f"http://{PROXY}"}}],
        "contexts": [{"name": "proxy", "context": {"cluster": "proxy"}}],
    }
    Path("../config").write_text(json.dumps(config))
    run("towline", "targets", "create", "--name", "counted", "--type", "kubernetes", "--kubeconfig", "../config")

    def count() -> int:
        return log.read_text().count("Filter accepting")

    def in_window(more: int) -> float:
        before = count()
        for _ in range(more):
            last = run("towline", "run", "-d", "--target", "counted", "--image", "busybox", "--gpus", "9", "--", "true")
        until(lambda: "Insufficient" in run("towline", "why", last.strip()))
        if count() == before:
            raise RuntimeError("the proxy's log shows no request")
        before = count()
        time.sleep(WINDOW_SECONDS)
        return count() - before

    return {"kubernetes_requests_1": in_window(1), f"kubernetes_requests_{MANY}": in_window(MANY - 1)}


def towline_kubernetes() -> Figures:
    try:
        start_cluster()
        enter_workdir()
        return latency() | requests()
    finally:
        run(str(TESTBED), "down")
        os.chdir(os.environ["HOME"])
