"""What the clouds' stand-ins share: machines, faults, pages, and the record of what was wrong."""

import csv
import functools
import json
import re
import sys
import threading
import time
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

from schema import Contract

from .guest import Guest

SPECS, PAGE, KEY = Path(sys.argv[1]), 2, "the-account-key"
lock, machines, violations = threading.RLock(), [], []
settings = {
    # For each purpose (launch, terminate, read): what happens to its next requests.
    "faults": {},
    "held": 0,
    # So many launches find no capacity.
    "sold_out": 0,
    # In seconds: how long a new machine is missing from listings, and how long it takes to go.
    "lag": 0,
    "dying": 0.3,
    "key": KEY,
    "boots": True,
    "has_gpus": True,
    "leaves_disks": False,
    # Which of a pod's calls RunPod lets its own key make.
    "pod_may": "delete",
    "refused": [],
}


class Refusal(Exception):
    pass


class Request:
    def __init__(self, method, target, headers, body, source):
        parts = urlsplit(target)
        self.method, self.path, self.query = method, unquote(parts.path), dict(parse_qsl(parts.query))
        self.headers, self.body, self.source = headers, body, source
        self.token = headers.get("Authorization", "").removeprefix("Bearer ")

    @property
    def json(self):
        return json.loads(self.body)

    def matches(self, method, pattern):
        return self.method == method and re.fullmatch(pattern, self.path)


@functools.cache
def contract(path):
    return Contract(json.loads((SPECS / path).read_text()))


def sizes(cloud):
    with (SPECS / "prices/gpu-types.csv").open() as file:
        return [row for row in csv.DictReader(file) if row["cloud"] == cloud]


def listed_prices(cloud):
    with (SPECS / "prices/gpu-prices.csv").open() as file:
        return [row for row in csv.DictReader(file) if row["cloud"] == cloud and row["usd_per_hour"]]


def demand(flaws, refusal):
    if flaws := list(flaws):
        violations.extend(flaws)
        raise refusal


def unless(holds, flaw):
    return [] if holds else [flaw]


def content(api, part):
    return api.resolve(part)["content"]["application/json"]["schema"]


def check_openapi(api, request, refusal, newer=(), body=None):
    """Returns the operation. `newer` are the parameters that the contract's README adds."""
    fits = (one for one in api.document["paths"] if re.fullmatch(re.sub(r"{\w+}", "[^/]+", one) + "/?", request.path))
    operation = api.document["paths"].get(next(fits, None), {}).get(request.method.lower())
    demand(unless(operation, f"{request.method} {request.path} is not in the contract"), refusal)
    known = [*newer, *(api.resolve(one)["name"] for one in operation.get("parameters", []))]
    demand((f"{request.path} has no parameter {name}" for name in request.query if name not in known), refusal)
    if "requestBody" in operation:
        demand(api.flaws(body or request.json, content(api, operation["requestBody"]), "body"), refusal)
    return operation


def checked_reply(api, operation, status, value):
    schema = content(api, operation["responses"][str(status)])
    value = api.complete(value, schema)
    violations.extend(api.flaws(value, schema, "the stand-in's own reply"))
    return value


def take_fault(purpose):
    queue = settings["faults"].get(purpose)
    return queue.pop(0) if queue else None


def is_sold_out(place):
    settings["refused"] += [place] * (settings["sold_out"] > 0)
    settings["sold_out"] -= 1
    return settings["sold_out"] >= 0


def page(items, cursor):
    start = int(cursor or 0)
    return items[start : start + PAGE], str(start + PAGE) if start + PAGE < len(items) else None


def visible(cloud):
    return [one for one in machines if one.cloud == cloud and time.time() >= one.shown_at]


class Machine:
    """Its state is running, stopped, dying or gone. One without a script was there before the test."""

    def __init__(self, cloud, name, request=None, script=None, *, tags=None, place="", gpus=0, spot=False, **guest):
        number = len(machines) + 1
        self.cloud, self.name, self.request, self.script, self.tags = cloud, name, request, script, tags or {}
        self.id, self.address, self.place, self.spot = str(7000 + number), f"127.0.10.{number}", place, spot
        self.state, self.ended_by, self.is_warned, self.leftovers, self.times = "running", None, False, [], {}
        self.shown_at, self.token = time.time() + (settings["lag"] if script else 0), f"machine-token-{number}"
        self.guest = None
        violations.extend(unless(settings["key"] not in json.dumps(request), "the account's key is in a launch"))
        machines.append(self)
        if script and settings["boots"]:
            variables = {name: value.format(machine=self) for name, value in guest.pop("variables", {}).items()}
            self.guest = Guest(
                self, gpus if settings["has_gpus"] else 0, variables, settings.get("boot_seconds", 0), **guest
            )

    def note(self, what):
        self.times.setdefault(what, time.time())

    def reboot(self):
        self.guest.stop()
        self.guest.start()

    def end(self, state, by, parts=()):
        self.note("ended")
        self.ended_by = self.ended_by or by
        if self.guest:
            self.guest.stop()
        if self.state in ("running", "stopped"):
            self.state, self.leftovers = state, list(parts) if settings["leaves_disks"] else []

    def delete(self, request, parts=()):
        if self.state in ("running", "stopped"):
            self.end("dying", "the server" if request.source == "127.0.0.1" else "itself", parts)
            threading.Timer(settings["dying"], setattr, (self, "state", "gone")).start()

    def report(self):
        fields = ("cloud", "name", "state", "ended_by", "leftovers", "place", "spot", "request", "script", "times")
        return {name: getattr(self, name) for name in fields} | {"root": self.guest and str(self.guest.root)}
