#!/usr/bin/env python3
"""Measures Towline beside its peers, prints Markdown tables, and fails if Towline misses a goal.

Usage, as root:  measure.py PEERS_DIR [SUBJECT ...]      after install-peers.sh and cargo build --release

TOWLINE_PROGRAM names another `towline` to measure, such as a release's.
Each subject gets an empty home, a clean environment, two CPUs, and network (loopback only), PID, mount and UTS
namespaces of its own. Its processes end with its PID namespace.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import scale
import ways
from probe import Figures, run
from subjects import SUBJECTS, SWEEPS

BUILT = Path(__file__).resolve().parent.parent / "target" / "release" / "towline"
RELEASE = Path(os.environ.get("TOWLINE_PROGRAM", BUILT)).absolute().parent
FLAT_MIB = 16.0
COLUMNS = {
    "one_ms": "one job, ms",
    "sweep_1000": "1,000 jobs, per s",
    "sweep_10000": "10,000 jobs, per s",
    "list_ms": "list, ms",
    "cold_ms": "cold start, ms",
    "idle_mib": "idle memory, MiB",
    "wakeups": "idle wake-ups per s",
}


def measure_inside(name: str) -> None:
    if os.getpid() != 1 or [interface for _, interface in socket.if_nameindex()] != ["lo"]:
        sys.exit("refusing to run outside a private PID namespace and a loopback-only network")
    run("ip", "link", "set", "lo", "up")
    socket.sethostname("localhost")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    Path("figures.json").write_text(json.dumps(SUBJECTS[name]()))
    os._exit(0)


def measure(name: str, programs: Path) -> Figures:
    python = programs / "python" if (programs / "python").exists() else Path(sys.executable)
    with tempfile.TemporaryDirectory(prefix="bench-") as home:
        env = dict.fromkeys(["HOME", "TMPDIR", "XDG_RUNTIME_DIR"], home) | {
            "USER": "bench",
            "LANG": "C.UTF-8",
            "PATH": f"{programs}:/usr/sbin:/usr/bin:/sbin:/bin",
            "DO_NOT_TRACK": "1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_GCE_CHECK": "true",
            "INSTALLED_TESTBEDS": os.environ.get("TESTBED_DIR", f"{tempfile.gettempdir()}/towline-testbed"),
        }
        env |= {name: str(Path(value).resolve()) for name, value in os.environ.items() if name == "TOWLINE_SHARED"}
        isolated = ["unshare", "--net", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
        command = [*isolated, str(python), str(Path(__file__).resolve()), "--inside", name]
        subprocess.run(command, env=env, cwd=home, stdin=subprocess.DEVNULL, stdout=sys.stderr, timeout=900, check=True)
        figures: Figures = json.loads(Path(home, "figures.json").read_text())
        return figures


def shown(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if value >= 100 or value == 0 else f"{value:.3g}"


def goals(rows: dict[str, Figures]) -> list[tuple[str, float, float, bool]]:
    """For each goal whose peer was measured: its name, Towline's figure, the bound, and whether it is met."""
    ours = {key: value for name, row in rows.items() if name.startswith("towline") for key, value in row.items()}
    at_most = [("idle memory, MiB", "idle_mib", 30.0), ("idle wake-ups per s", "wakeups", 0.0)]
    at_most += [
        ("rented machine, from SSH to the job's start, ms", "ssh_to_start_ms", 2000.0),
        ("rented machine, from the job's end to the terminate call, ms", "end_to_terminate_ms", 1000.0),
        ("endpoint, added to the median, ms", "endpoint_added_ms", 1.0),
        ("endpoint to an agent, added to the median, ms", "agent_endpoint_added_ms", 1.0),
        ("endpoint, failed requests during updates", "endpoint_failed_in_updates", 0.0),
        ("endpoint to an agent, failed requests during updates", "agent_endpoint_failed_in_updates", 0.0),
        ("2 GB from an agent to the server, times rsync --fsync", "collect_ratio", 1.0),
        ("2 GB from the server to a client, times rsync --fsync", "fetch_ratio", 1.0),
        ("an input of 2 GB from a client to the server, times rsync --fsync", "upload_ratio", 1.0),
        ("an input of 2 GB from the server to an agent, times rsync --fsync", "deliver_ratio", 1.0),
        ("a checkpoint of 2 GB from an agent to the server, times rsync --fsync", "checkpoint_ratio", 1.0),
        ("a second checkpoint with 5% changed, share that is sent", "second_checkpoint_share", 0.1),
        ("a second run with its input and environment, s added", "second_start_added_s", 1.0),
        ("with a bucket, the server's share of the traffic", "server_traffic_share", 0.01),
        ("memory rise from 2 GB to 20 GB, MiB", "data_rise_mib", FLAT_MIB),
        ("a lost card is sick, s", "lost_to_sick_s", 10.0),
        ("a card that hangs the tool is sick, s", "hung_to_sick_s", 10.0),
        ("from a card's loss to the next attempt's start, s", "fault_to_start_s", 15.0),
        ("idle wake-ups per s with GPUs", "gpu_wakeups", 0.0),
        ("early stopping, share of the full grid's best that is lost", "search_loss_share", 0.02),
        ("early stopping, share of the full grid's compute", "search_seconds_share", 1 / 3),
        ("Philly, mean wait, times that by age", "philly_all_ratio", 0.55),
        ("Philly, likewise for 8 GPUs or more", "philly_large_ratio", 1.1),
        ("Philly, the replay, s", "philly_s", 60.0),
        ("1 GB of output, times a redirect", "flood_ratio", 1.5),
        *(
            (f"1 GB of output, {who}'s rise, MiB", f"{who}_rise_mib", FLAT_MIB)
            for who in ("runner", "server", "follower")
        ),
    ]
    at_least = [(f"{size:,} jobs, share of xargs", f"share_{size}", 0.9) for size in SWEEPS]
    at_least.append(("endpoint, share of nginx's requests per s", "endpoint_share", 0.9))
    at_least.append(("endpoint to an agent, share of nginx's requests per s", "agent_endpoint_share", 0.8))
    at_least.append(("Alibaba, GPUs packed, points above 95.39%", "packed_margin", 0.001))
    if theirs := rows.get("hyperqueue"):
        at_most.append(("one job, ms: half of HyperQueue", "one_ms", theirs["one_ms"] / 2))
        at_most.append(("one job from Python, ms: HyperQueue", "python_one_ms", theirs["one_ms"]))
        at_most.append(("cold start, ms: HyperQueue", "cold_ms", theirs["cold_ms"]))
        at_least += [(f"{size:,} jobs, per s: HyperQueue", f"sweep_{size}", theirs[f"sweep_{size}"]) for size in SWEEPS]
    if theirs := rows.get("submitit"):
        at_most.append(("import, ms: half of submitit", "towline_import_ms", theirs["submitit_import_ms"] / 2))
    if theirs := rows.get("pueue"):
        at_most.append(("list, ms: pueue", "list_ms", theirs["list_ms"]))
    if theirs := rows.get("task_spooler"):
        at_most.append(("one job, ms: four times task-spooler", "one_ms", theirs["one_ms"] * 4))
    if "rsync_ms" in ours:
        at_most += [
            ("first output on an agent, ms: twice local", "agent_first_output_ms", ours["local_first_output_ms"] * 2),
            ("resubmitting 10,000 files, ms: twice rsync", "resubmit_ms", ours["rsync_ms"] * 2),
            ("memory rise with 1 GB of logs, MiB", "logs_rise_mib", FLAT_MIB),
            ("memory rise with 1 GB of outputs, MiB", "outputs_rise_mib", FLAT_MIB),
        ]
    if "sbatch_wait_ms" in ours:
        at_most += [
            ("one job on Slurm, ms: sbatch --wait and a second", "slurm_run_ms", ours["sbatch_wait_ms"] + 1000),
            ("Slurm calls per interval with 500 jobs: as with one", "slurm_calls_500", ours["slurm_calls_1"]),
        ]
    if "kubectl_wait_ms" in ours:
        at_most += [
            ("one job on Kubernetes, ms: kubectl and two seconds", "kubernetes_run_ms", ours["kubectl_wait_ms"] + 2000),
            ("API requests with 200 waiting: as with one", "kubernetes_requests_200", ours["kubernetes_requests_1"]),
        ]
    at_most += ways.goals() + scale.goals(ours)
    at_most += [(f"{key}, at ten times", key, 12.0) for key in ours if key.startswith("growth")]
    met = [(name, ours[key], bound, ours[key] <= bound) for name, key, bound in at_most if key in ours]
    return met + [(name, ours[key], bound, ours[key] >= bound) for name, key, bound in at_least if key in ours]


def print_table(header: list[str], rows: list[list[str]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(row) + " |")
    print()


def main(arguments: list[str]) -> int:
    if not arguments or not Path(arguments[0]).is_dir() or set(arguments[1:]) - set(SUBJECTS):
        sys.exit(f"{__doc__}\nSubjects: {' '.join(SUBJECTS)}")
    rows: dict[str, Figures] = {}
    for name in arguments[1:] or SUBJECTS:
        programs = RELEASE if name.startswith("towline") else Path(arguments[0], name, "bin").resolve()
        if programs.is_dir():
            rows[name] = measure(name, programs)
        else:
            print(f"{name} is not installed", file=sys.stderr)
    table = [[name, *(shown(row.get(key)) for key in COLUMNS)] for name, row in rows.items() if row.keys() & COLUMNS]
    print_table(["", *COLUMNS.values()], table)
    results = goals(rows)
    table = [[name, shown(ours), shown(bound), "met" if met else "MISSED"] for name, ours, bound, met in results]
    print_table(["goal", "Towline", "bound", ""], table)
    for row in rows.values():
        for key in sorted(row.keys() - COLUMNS.keys()):
            print(f"{key}: {shown(row[key])}")
    return 0 if all(met for *_, met in results) else 1


if __name__ == "__main__":
    if sys.argv[1:2] == ["--inside"]:
        measure_inside(sys.argv[2])
    sys.exit(main(sys.argv[1:]))
