"""Towline from Python: one job, any compute, nothing left running.

>>> import towline
>>> run = towline.run("python train.py", gpus=2, outputs=["model/"])
>>> run.outputs("results")

The functions here are those of a `Client()` with no settings of its own.
"""

from towline._client import Client
from towline._errors import (
    AuthError,
    ConflictError,
    ConsentError,
    InvalidError,
    NotFoundError,
    RunFailedError,
    TowlineError,
    UnavailableError,
    WaitTimeoutError,
)
from towline._run import Run

_default = Client()
submit = _default.submit
run = _default.run
plan = _default.plan
get = _default.get
runs = _default.runs
serve = _default.serve
notebook = _default.notebook
apply = _default.apply
delete = _default.delete
convert = _default.convert
targets = _default.targets
secrets = _default.secrets
nodes = _default.nodes
pools = _default.pools
quotas = _default.quotas
offers = _default.offers
instances = _default.instances
terminate = _default.terminate
cost = _default.cost
command = _default.command

__all__ = [
    "AuthError",
    "Client",
    "ConflictError",
    "ConsentError",
    "InvalidError",
    "NotFoundError",
    "Run",
    "RunFailedError",
    "TowlineError",
    "UnavailableError",
    "WaitTimeoutError",
    "apply",
    "command",
    "convert",
    "cost",
    "delete",
    "get",
    "instances",
    "nodes",
    "notebook",
    "offers",
    "plan",
    "pools",
    "quotas",
    "run",
    "runs",
    "secrets",
    "serve",
    "submit",
    "targets",
    "terminate",
]
