"""An endpoint beside nginx as a reverse proxy, before the same two replicas, under wrk."""

import json
import os
import re
import statistics
import subprocess
import time
from pathlib import Path

from probe import Figures, enter_workdir, run, serve, succeeds, until
from team import use

NGINX = Path(os.environ.get("INSTALLED_TESTBEDS", ""), "python/servers/sbin/nginx")
PROXY_PORT, TURNS, CONNECTIONS = 8080, 5, 32
MILLISECONDS = {"us": 0.001, "ms": 1.0, "s": 1000.0}


def configuration(workers: int, body: str) -> str:
    folders = " ".join(f"{kind}_temp_path tmp;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    return f"""daemon off; user root; pid pid; worker_processes {workers}; events {{}}
        http {{ access_log off; keepalive_requests 1000000000; {folders} {body} }}"""


def deploy(home: str, target: str, version: int) -> str:
    """Each replica is an nginx that answers with 1 KB, and leaves its port in `ports`."""
    site = configuration(1, f'server {{ listen 127.0.0.1:$PORT; return 200 "{"x" * 1024}"; }}')
    script = f"""touch {Path.home()}/ports/$PORT; cd $TOWLINE_OUTPUT_DIR; cat >nginx.conf <<END\n{site}\nEND
        exec {NGINX} -e stderr -p $PWD -c nginx.conf"""
    job = {"kind": "inference", "name": "web", "target": target, "run": script, "env": {"VERSION": version}}
    job |= {"resources": {"cpus": 0.1}, "service": {"replicas": 2, "health_check": "/"}}
    Path("web.json").write_text(json.dumps(job))
    return str(json.loads(run(*use(home, "--json", "apply", "--wait", "-f", "web.json")))[0]["endpoint"])


def wrk(url: str, token: str, connections: int, seconds: int) -> list[str]:
    return ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--latency", "-H", f"Authorization: Bearer {token}", url]


def number(report: str, pattern: str) -> float:
    return sum(float(found) for found in re.findall(pattern, report))


def failures(report: str) -> float:
    return number(report, r"(?:Non-2xx or 3xx responses:|connect|read|write|timeout) (\d+)")


def load(url: str, token: str, connections: int) -> tuple[float, float]:
    """Requests per second, and the median in milliseconds."""
    report = run(*wrk(url, token, connections, 3))
    median = re.search(r"50%\s+([\d.]+)(\w+)", report)
    if failures(report) or not median:
        raise RuntimeError(report)
    return number(report, r"Requests/sec:\s+([\d.]+)"), float(median[1]) * MILLISECONDS[median[2]]


def compare(home: str, target: str) -> Figures:
    ports = Path.home() / "ports"
    run("sh", "-c", f"rm -rf {ports}; mkdir {ports}")
    url = deploy(home, target, 1)
    token = run(*use(home, "tokens", "create", "--endpoint", "web")).strip()
    replicas = [f"127.0.0.1:{port.name}" for port in ports.iterdir()]
    upstream = f"upstream web {{ least_conn; keepalive 64; {' '.join(f'server {one};' for one in replicas)} }}"
    passing = 'proxy_pass http://web; proxy_http_version 1.1; proxy_set_header Connection "";'
    front = f"server {{ listen 127.0.0.1:{PROXY_PORT} reuseport; location / {{ {passing} }} }}"
    (ports / "nginx.conf").write_text(configuration(2, upstream + front))
    proxy = f"http://127.0.0.1:{PROXY_PORT}"
    with subprocess.Popen([NGINX, "-e", "stderr", "-p", ports, "-c", "nginx.conf"]) as nginx:
        until(lambda: succeeds("curl", "-sf", proxy))
        turns = [[load(way, token, CONNECTIONS)[0] for way in (url, proxy)] for _ in range(TURNS)]
        ours, theirs, direct = (load(way, token, 1)[1] for way in (url, proxy, f"http://{replicas[0]}"))
        nginx.terminate()

    with subprocess.Popen(wrk(url, token, CONNECTIONS, 12), stdout=subprocess.PIPE, text=True) as loading:
        updates, began = 0, time.monotonic()
        while time.monotonic() - began < 10:
            updates += 1
            deploy(home, target, 1 + updates)
        report = loading.communicate()[0]
    run(*use(home, "delete", "-f", "web.json"))
    return {
        "per_s": statistics.median(turn[0] for turn in turns),
        "nginx_per_s": statistics.median(turn[1] for turn in turns),
        "share": statistics.median(turn[0] / turn[1] for turn in turns),
        "added_ms": ours - direct,
        "nginx_added_ms": theirs - direct,
        "updates": updates,
        "requests_in_updates": number(report, r"(\d+) requests in"),
        "failed_in_updates": failures(report),
    }


def towline_serving() -> Figures:
    url = "http://127.0.0.1:7433"
    run(*use("server", "server", "start", "--listen", "127.0.0.1:7433", "--local"))
    run(*use("server", "targets", "create", "--name", "box", "--isolation", "off"))
    code = run(*use("server", "targets", "registration-code", "create", "--target", "box")).strip()
    serve(*use("machine", "agent", "--server", url, "--code", code, "--name", "box-1"))
    until(lambda: run(*use("server", "nodes")).count("online") == 2)
    enter_workdir()
    places = {"endpoint": "local", "agent_endpoint": "box"}
    figures = {f"{name}_{key}": value for name in places for key, value in compare("server", places[name]).items()}
    os.chdir(Path.home())
    return figures
