"""Large files between an agent, a server and a bucket. The server has its own link, where its bytes are counted."""

import os
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from probe import Figures, enter_workdir, others, run, seconds, serve, succeeds, until
from team import GIGABYTE, use

SERVER, HOST = "10.7.0.2", "10.7.0.1"
MEGABYTE = 1_000_000
BUCKET = f"http://{HOST}:5000"
KEY = Path.home() / "key"
# The cipher that Towline's TLS has.
SSH = f"ssh -F none -i {KEY} -c aes256-gcm@openssh.com -oStrictHostKeyChecking=no -oUserKnownHostsFile=/dev/null"
KEYS = [f"AWS_ENDPOINT_URL={BUCKET}", "AWS_ALLOW_HTTP=true", "AWS_ACCESS_KEY_ID=bench", "AWS_SECRET_ACCESS_KEY=bench"]


def towline(*command: str) -> str:
    return run(*use("laptop", *command)).strip()


def serve_ssh(inside: list[str]) -> None:
    """Beside the server, for rsync."""
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", str(KEY))
    options = [f"AuthorizedKeysFile={KEY}.pub", "StrictModes=no", "PidFile=none", f"ListenAddress={SERVER}"]
    run("sh", "-ec", "mount -t tmpfs none /run; mkdir /run/sshd")
    serve(*inside, "/usr/sbin/sshd", "-D", "-f", "/dev/null", "-h", str(KEY), *(f"-o{own}" for own in options))
    until(lambda: succeeds(*SSH.split(), f"root@{SERVER}", "true"))


def make_link() -> list[str]:
    """Returns what goes before a command that is to run at its far end."""
    serve("unshare", "--net", "sleep", "3600")
    time.sleep(0.5)
    holder = next(path.name for path in others() if (path / "comm").read_text() == "sleep\n")
    inside = ["nsenter", f"--net=/proc/{holder}/ns/net"]
    run("ip", "link", "add", "near", "type", "veth", "peer", "name", "far", "netns", holder)
    run("sh", "-ec", f"ip address add {HOST}/24 dev near; ip link set near up")
    run(*inside, "sh", "-ec", f"ip address add {SERVER}/24 dev far; ip link set far up; ip link set lo up")
    serve_ssh(inside)
    return inside


def start() -> None:
    run(*make_link(), *use("server", "server", "start", "--listen", f"{SERVER}:7433", "--tls"))
    towline("login", f"https://{SERVER}:7433", "--token", Path("server/admin-token").read_text().strip())
    towline("targets", "create", "--name", "box", "--isolation", "off", "--env", "UV_OFFLINE=1")
    code = towline("targets", "registration-code", "create", "--target", "box")
    tools = f"PATH={os.environ['PATH']}:{os.environ['INSTALLED_TESTBEDS']}/objects/base/bin"
    serve("env", tools, *use("machine", "agent", "--server", f"https://{SERVER}:7433", "--code", code))
    until(lambda: "online" in towline("nodes"))


def traffic() -> int:
    """All bytes to and from the server so far."""
    numbers = next(line for line in Path("/proc/net/dev").read_text().splitlines() if "near:" in line).split()
    return int(numbers[1]) + int(numbers[9])


def make(path: Path, size: int) -> Path:
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        for _ in range(size // MEGABYTE):
            file.write(os.urandom(MEGABYTE))
    os.sync()
    return path.resolve()


def job(name: str, script: str, *flags: str) -> None:
    towline("run", "--target", "box", "--name", name, *flags, "--", script)


def peak_mib(action: Callable[[], object]) -> float:
    """The most memory that any one of Towline's processes has meanwhile."""
    sampler = "while sleep 0.1; do grep -sh RssAnon $(grep -sl ^towline /proc/[0-9]*/comm | sed s/comm/status/); done"
    with Path("../memory").open("w") as samples, subprocess.Popen(["sh", "-c", sampler], stdout=samples) as process:
        action()
        process.kill()
    return max(int(line.split()[1]) for line in Path("../memory").read_text().splitlines()) / 1024


def on_one_disk(data: Path, copy: Path) -> None:
    run("rsync", "--fsync", str(data), str(copy))


def speeds(data: Path) -> Figures:
    def turn() -> tuple[float, float, float]:
        copied = seconds(lambda: on_one_disk(data, Path("../copy")))
        collected = seconds(lambda: job("big", f"ln {data} $TOWLINE_OUTPUT_DIR/big"))
        fetched = seconds(lambda: towline("outputs", "big", "--to", "../got"))
        run("rm", "-r", "../copy", "../got")
        towline("rm", "big")
        os.sync()
        return copied, collected / copied, fetched / copied

    copied, collected, fetched = (statistics.median(times) for times in zip(*(turn() for _ in range(3)), strict=True))
    return {"rsync_fsync_s": copied, "collect_ratio": collected, "fetch_ratio": fetched}


def speeds_by_content() -> Figures:
    """An input and a checkpoint, of bytes that neither side has seen."""

    def turn(number: int) -> tuple[float, float, float, float]:
        data = make(Path("../new/big"), 2 * GIGABYTE)

        def copy() -> float:
            return seconds(lambda: on_one_disk(data, Path("../copy")))

        # Who writes first gets the pages that the last turn has freed, which a virtual machine fills much faster.
        before = copy() if number % 2 == 0 else None
        uploaded = seconds(lambda: job(f"in{number}", "true", "-d", "--input", f"set={data.parent}"))
        delivered = seconds(lambda: towline("wait", f"in{number}"))
        saved = seconds(lambda: job("saved", f"ln {data} $TOWLINE_CHECKPOINT_DIR/big"))
        copied = before or copy()
        run("rm", "../copy", str(data))
        towline("rm", "saved")
        return copied, uploaded / copied, delivered / copied, saved / copied

    medians = (statistics.median(times) for times in zip(*map(turn, range(4)), strict=True))
    return dict(zip(["rsync_fsync_new_s", "upload_ratio", "deliver_ratio", "checkpoint_ratio"], medians, strict=True))


def second_checkpoint(data: Path) -> Figures:
    """The file is written anew, with 5% of it changed in ten places."""
    size, gate = data.stat().st_size // MEGABYTE, Path("../gate").resolve()
    change = f"dd if=/dev/urandom of=w bs=1MB count={size // 200} seek=$((n * {size // 10})) conv=notrunc status=none"
    script = f"cd $TOWLINE_CHECKPOINT_DIR; cp {data} w; until [ -e {gate} ]; do sleep 0.1; done; cp {data} w; "
    towline("run", "-d", "--target", "box", "--name", "saver", "--", f"{script}for n in $(seq 0 9); do {change}; done")
    until(
        lambda: '"generation"' in towline("--json", "checkpoints", "saver") and "ago" in towline("status", "saver"), 0.5
    )
    before = traffic()
    gate.touch()
    towline("wait", "saver")
    share = (traffic() - before) / data.stat().st_size
    towline("rm", "saver")
    return {"second_checkpoint_share": share}


def second_start(data: Path) -> Figures:
    Path("requirements.txt").touch()
    flags = ["--input", f"set={data.parent}", "--environment", "requirements.txt"]
    first = seconds(lambda: job("first", "test -s $TOWLINE_INPUTS_DIR/set/big", *flags))
    pairs = [(seconds(lambda: job("again", "true", *flags)), seconds(lambda: job("bare", "true"))) for _ in range(5)]
    return {"first_start_s": first, "second_start_added_s": statistics.median(one - bare for one, bare in pairs)}


def through_bucket(data: Path) -> Figures:
    """Outputs and a checkpoint go there, and come back as an input and for a resumed run."""
    serve(f"{os.environ['INSTALLED_TESTBEDS']}/objects/base/bin/moto_server", "-H", HOST, "-p", "5000")
    until(lambda: succeeds("curl", "-fs", "-X", "PUT", f"{BUCKET}/bench"))
    towline("targets", "update", "box", "--artifact-store", "s3://bench/runs")
    towline("secrets", "set", "--target", "box", *KEYS)
    before, size = traffic(), data.stat().st_size
    job("direct", f"ln {data} $TOWLINE_OUTPUT_DIR; ln {data} $TOWLINE_CHECKPOINT_DIR")
    same = f"cmp {data} $TOWLINE_INPUTS_DIR/a/*; cmp {data} $TOWLINE_CHECKPOINT_DIR/*; rm $TOWLINE_CHECKPOINT_DIR/*"
    job("reader", same, "--input", "a=run:direct", "--resume-from", "direct")
    return {"server_traffic_share": (traffic() - before) / (4 * size)}


def enter() -> None:
    start()
    enter_workdir()


def towline_data() -> Figures:
    enter()
    data = make(Path("../set/big"), 2 * GIGABYTE)
    figures = speeds(data) | speeds_by_content() | second_checkpoint(data) | second_start(data)
    figures |= through_bucket(make(Path("../small/part"), GIGABYTE // 4))
    os.chdir(os.environ["HOME"])
    return figures


def towline_data_memory() -> Figures:
    """One file as an output that is fetched, and as a checkpoint."""
    enter()
    figures: Figures = {}
    for size in (2, 20):
        data = make(Path("../set/big"), size * GIGABYTE)

        def move(data: Path = data) -> None:
            """The file is moved, so that the disk never holds more than two copies."""
            job("made", f"mv {data} $TOWLINE_OUTPUT_DIR")
            towline("outputs", "made", "--to", str(data.parent))
            towline("rm", "made")
            job("saved", f"mv {data} $TOWLINE_CHECKPOINT_DIR")
            towline("rm", "saved")

        figures[f"data_{size}_mib"] = peak_mib(move)
    os.chdir(os.environ["HOME"])
    return figures | {"data_rise_mib": figures["data_20_mib"] - figures["data_2_mib"]}
