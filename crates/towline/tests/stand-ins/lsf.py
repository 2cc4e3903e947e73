#!/usr/bin/env python3
"""Stands in for LSF 10.1's commands, by the name that it is called under. Jobs really run, on this machine.

It keeps its state in LSF_ENVDIR, where a test can also put these files:
  down      the master is away: every command says so, and hangs
  mute      bsub takes the job, but loses its reply once
  forget    finished jobs have been cleaned away
  ID/event  what LSF is to do to the job: RUNLIMIT, MEMLIMIT, PREEMPT, OWNER or REQUEUE
"""

import contextlib
import ctypes
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

if "LSF_ENVDIR" not in os.environ:
    sys.exit("Request from non-LSF host rejected")
STATE = Path(os.environ["LSF_ENVDIR"])
SLOTS, GPUS, MODEL = 8, 4, "NVIDIAA100_SXM4_80GB"
HOSTS = ["hostA", "hostB"]
HOST_GROUPS = {"rack2": ["hostB"], "rhel9": HOSTS}
QUEUES = {"normal": "Open:Active", "gpu": "Open:Active", "night": "Open:Inact", "old": "Closed:Inact"}
SIZE = r"\d+(MB|GB)"
VALUES = {
    "-J": r"[^\s\[\]]+",
    "-q": r"\S+",
    "-P": r"\S+",
    "-G": r"\S+",
    "-app": r"\S+",
    "-m": r".+",
    "-n": r"[1-9]\d*",
    "-R": r".+",
    "-M": SIZE + "!?",
    "-gpu": r"num=\d+(:(mode=(shared|exclusive_process)|j_exclusive=(yes|no)|gmodel=\w+))*",
    "-W": r"(\d+:)?\d+",
    "-o": r"/.+",
    "-cwd": r"/.+",
}
SECTIONS = {
    "select": r"hname!='[\w.-]+'( && hname!='[\w.-]+')*",
    "span": r"hosts=1|ptile=[1-9]\d*",
    "rusage": rf"mem={SIZE}(/host|/task|/job)?",
}


def fail(message):
    print(message, file=sys.stderr)
    sys.exit(255)


def refuse(why):
    fail(f"{why}. Job not submitted.")


def save(folder, **changes):
    path = folder / "job.json"
    job = json.loads(path.read_text()) if path.exists() else {}
    (folder / "draft").write_text(json.dumps(job | changes))
    (folder / "draft").rename(path)


def jobs():
    found = [json.loads(path.read_text()) for path in STATE.glob("*/job.json")]
    return [job for job in found if job["STAT"] not in ("DONE", "EXIT") or not (STATE / "forget").exists()]


def read_options(script):
    options = {}
    for line in script.splitlines():
        words = shlex.split(line[len("#BSUB") :]) if line.startswith("#BSUB") else []
        if len(words) % 2 or any(option not in VALUES for option in words[::2]):
            refuse(f"{line}: Unknown option")
        for option, value in zip(words[::2], words[1::2], strict=True):
            if not re.fullmatch(VALUES[option], value):
                refuse(f"{value}: Bad argument for option {option}")
            options[option] = value
    return options


def allocate(options):
    sections = {}
    for name, body in re.findall(r"(\w+)\[([^\]]*)\]", options.get("-R", "")):
        if name in sections:
            refuse(f'Error near "{name}": duplicate section')
        if not re.fullmatch(SECTIONS.get(name, "$^"), body):
            refuse(f"Error in {name} section")
        sections[name] = body
    hosts = [host for name in options.get("-m", "rhel9").split() for host in HOST_GROUPS.get(name, [name])]
    if not set(hosts) <= set(HOSTS):
        refuse(f"{options['-m']}: Bad host name, host group name or cluster name")
    hosts = [host for host in hosts if f"'{host}'" not in sections.get("select", "")]
    slots = int(options.get("-n", "1"))
    each = int(sections["span"][len("ptile=") :]) if sections.get("span", "").startswith("ptile") else slots
    if each > SLOTS or slots > each * len(hosts):
        refuse("Too many processors requested")
    return hosts[: -(-slots // each)], each


def bsub(arguments):
    if arguments:
        refuse("This stand-in takes the script on standard input")
    script = sys.stdin.read()
    options = read_options(script)
    queue = options.get("-q", "normal")
    if queue not in QUEUES:
        refuse(f"{queue}: No such queue")
    if QUEUES[queue].startswith("Closed"):
        refuse(f"{queue}: Queue has been closed")
    if options.get("-app", "mpi") != "mpi":
        refuse(f"{options['-app']}: No such application profile")
    hosts, each = allocate(options)
    for number in range(101, 10**6):
        with contextlib.suppress(FileExistsError):
            (folder := STATE / str(number)).mkdir()
            break
    (folder / "script").write_text(script)
    reason = "" if QUEUES[queue] == "Open:Active" else "The queue is inactivated by the administrator;"
    record = {"JOBID": folder.name, "JOB_NAME": options.get("-J", ""), "EXIT_CODE": "", "EXIT_REASON": ""}
    save(folder, STAT="PEND", PEND_REASON=reason, options=options, hosts=hosts, each=each, **record)
    quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    if not reason:
        subprocess.Popen([sys.executable, os.path.realpath(__file__), folder], start_new_session=True, **quiet)
    with contextlib.suppress(FileNotFoundError):
        (STATE / "mute").unlink()
        fail("Failed in an LSF library call: Failed in sending/receiving a message")
    print(f"Checking the project...\nJob <{folder.name}> is submitted to queue <{queue}>.")


def signal_all(number):
    parents = {}
    for entry in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208
        with contextlib.suppress(OSError):
            parents[int(entry)] = int(Path(f"/proc/{entry}/stat").read_bytes().rsplit(b")", 1)[1].split()[1])
    tree = [os.getpid()]
    for parent in tree:
        tree += [pid for pid, its in parents.items() if its == parent]
    for pid in tree[1:]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def supervise(folder):
    ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER
    job = json.loads((folder / "job.json").read_text())
    options, event = job["options"], "REQUEUE"
    env = os.environ | {
        "LSB_JOBID": job["JOBID"],
        "LSB_JOBINDEX": "0",
        "LSB_MCPU_HOSTS": "".join(f"{host} {job['each']} " for host in job["hosts"]),
    }
    if "-gpu" in options:
        env["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(int(re.findall(r"\d+", options["-gpu"])[0]))))
    while event == "REQUEUE":
        save(folder, STAT="RUN")
        with Path(options["-o"].replace("%%", "%")).open("a") as output:
            child = subprocess.Popen(["bash", folder / "script"], env=env, stdout=output, stderr=output)
        event, steps = "", []
        while child.poll() is None:
            if not event and (folder / "event").exists() and (event := (folder / "event").read_text().strip()):
                (folder / "event").unlink()
                first = {"RUNLIMIT": [signal.SIGUSR2], "MEMLIMIT": []}.get(event, [signal.SIGINT, signal.SIGTERM])
                steps = [(time.time() + 10 * at, number) for at, number in enumerate([*first, signal.SIGKILL])]
            if steps and steps[0][0] <= time.time():
                signal_all(steps.pop(0)[1])
            time.sleep(0.05)
        signal_all(signal.SIGKILL)
    code = child.returncode if child.returncode >= 0 else 128 - child.returncode
    reason = f"TERM_{event}: job killed by LSF" if event else ""
    save(folder, STAT="EXIT" if code or event else "DONE", EXIT_CODE=str(code or ""), EXIT_REASON=reason)


def bjobs(arguments):
    if arguments[:3] != ["-a", "-json", "-o"] or len(arguments) != 4:
        fail("bjobs: illegal option")
    fields = arguments[3].upper().split()
    if not set(fields) <= {"JOBID", "JOB_NAME", "STAT", "EXIT_CODE", "EXIT_REASON", "PEND_REASON"}:
        fail("bjobs: Illegal field name in -o")
    if not (records := [{field: job[field] for field in fields} for job in jobs()]):
        fail("No job found")
    print(json.dumps({"COMMAND": "bjobs", "JOBS": len(records), "RECORDS": records}, indent=2))


def bkill(ids):
    if not ids or not all(re.fullmatch(r"[1-9]\d*", one) for one in ids):
        fail("this stand-in will not kill every job")
    known = {job["JOBID"]: job["STAT"] for job in jobs()}
    for one in ids:
        if known.get(one) == "PEND":
            save(STATE / one, STAT="EXIT", EXIT_REASON="TERM_OWNER: job killed by owner")
        elif known.get(one) == "RUN":
            (STATE / one / "event").write_text("OWNER")
        else:
            print(f"Job <{one}>: Job has already finished", file=sys.stderr)
    sys.exit(0 if all(known.get(one) in ("PEND", "RUN") for one in ids) else 255)


def bhosts(arguments):
    running = {host: [job for job in jobs() if job["STAT"] == "RUN" and host in job["hosts"]] for host in HOSTS}
    if arguments == ["-w"]:
        print("HOST_NAME          STATUS          JL/U    MAX  NJOBS    RUN  SSUSP  USUSP    RSV")
        for host in HOSTS:
            used = sum(job["each"] for job in running[host])
            print(f"{host:18} {'ok' if used < SLOTS else 'closed_Full':15} - {SLOTS} {used} {used} 0 0 0")
    elif arguments == ["-gpu", "-w"]:
        print("HOST_NAME            GPU_ID                MODEL     MUSED      MRSV  NJOBS    RUN   SUSP    RSV")
        for host in HOSTS:
            used = sum(int(re.findall(r"\d+", job["options"].get("-gpu", "0"))[0]) for job in running[host])
            for card in range(GPUS):
                print(f"{'' if card else host:20} {card:6} {MODEL} 273M 0M {int(card < used)} {int(card < used)} 0 0")
    else:
        fail("bhosts: illegal option")


def bqueues(arguments):
    if arguments != ["-w"]:
        fail("bqueues: illegal option")
    print("QUEUE_NAME      PRIO STATUS          MAX JL/U JL/P JL/H NJOBS  PEND   RUN  SUSP  RSV PJOBS")
    for queue, status in QUEUES.items():
        print(f"{queue:16} 30  {status:16} -    -    -    -     0     0     0     0    0     0")


def blaunch(arguments):
    if arguments[0] not in os.environ.get("LSB_MCPU_HOSTS", "").split()[::2]:
        fail(f"blaunch: host {arguments[0]} is not allocated to this job")
    os.execvp(arguments[1], arguments[1:])


command = Path(sys.argv[0]).name
if command == "lsf.py":
    supervise(Path(sys.argv[1]))
else:
    with (STATE / "calls").open("a") as calls:
        print(command, file=calls)
    while (STATE / "down").exists() and command != "blaunch":
        print("Cannot connect to LSF. Please wait ...", file=sys.stderr, flush=True)
        time.sleep(0.5)
    {one.__name__: one for one in (bsub, bjobs, bkill, bhosts, bqueues, blaunch)}[command](sys.argv[1:])
