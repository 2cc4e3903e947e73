"""`configure`, `run` and `gpu`. Towline's server does what gpu-train does in the caller's process."""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import threading
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast

import towline
from gpu_train import _task
from gpu_train._keys import VARIABLES, stored
from gpu_train._logging import logger
from gpu_train._record import JobRecord
from gpu_train._registry import CLOUDS, PROJECT, Account, Config, client, configure_from_dict
from gpu_train.errors import (
    ConfigurationError,
    GpuTrainError,
    JobNotFoundError,
    LaunchError,
    PriceCapExceededError,
    ProviderError,
    ProvisionError,
)

RAISED = {"no_capacity": ProvisionError, "start_failed": LaunchError, "image_pull": LaunchError}
# How long `kill` waits for a job's grace period, its results and the end of its machine.
PATIENCE = 120


@contextlib.contextmanager
def translated(kind: type[GpuTrainError] = ProviderError, provider: str | None = None) -> Iterator[None]:
    try:
        yield
    except towline.TowlineError as error:
        raise kind(str(error), provider) from None


class GpuTrain:
    def __init__(self, config: Config) -> None:
        self.config = config
        self._jobs: dict[str, JobRecord] = {}
        self._reconciled: set[str] = set()
        self._pid = os.getpid()
        if config.default("terminate_on_exit", True):
            atexit.register(self._leave)

    def __repr__(self) -> str:
        return f"GpuTrain(use={[account.cred_id for account in self.config.accounts]})"

    def run(
        self,
        task: _task.Task,
        provider: str | None = None,
        gpus: str | int = "cpu",
        price_cap: float | None = None,
        wait: bool = False,
        **more: Any,
    ) -> JobRecord:
        """Starts a job. `more` takes the keys of a task, such as `runtime` and `env`."""
        account = self.config.account(provider)
        job, variables = _task.job(_task.read(task, more), account, self.config)
        job["resources"] = {"gpus": 0 if str(gpus).strip().lower() == "cpu" else gpus}
        job["limits"]["max_price"] = price_cap if account.provider in CLOUDS else None
        own = client(variables)
        with translated(ConfigurationError, account.provider):
            own.convert(job)
        try:
            started = self._start(own, account, job)
        except ProviderError as error:
            if wait:
                raise
            logger.error("the job did not start: %s", error)
            return self._keep(JobRecord(uuid.uuid4().hex[:10], account.provider, None, str(error)))
        record = self._keep(JobRecord(started.id, account.provider, started))
        logger.info("job %s was submitted to %s", record.id, account.provider)
        if wait:
            self.wait(record.id)
            if kind := RAISED.get(started.reason or ""):
                raise kind(f"job {record.id} {record.error}", account.provider)
        return record

    def _keep(self, record: JobRecord) -> JobRecord:
        self._jobs[record.id] = record
        return record

    def _start(self, own: towline.Client, account: Account, job: dict[str, Any]) -> towline.Run:
        with translated(ProvisionError, account.provider):
            if account.target:
                own.targets.create(**account.target)
            for node in own.targets.test(job["target"]) if account.provider == "colab" else []:
                if not node["online"]:
                    raise ProvisionError(f"its host cannot be reached: {node['trouble']}", account.provider)
            is_first = account.provider in CLOUDS and account.cred_id not in self._reconciled
            if is_first and self.config.default("reconcile_on_start", True):
                self._reconciled.add(account.cred_id)
                own.command("reconcile")
            try:
                return own.submit(job, yes=True, tied=self.config.default("terminate_on_exit", True))
            except towline.InvalidError:
                self._check_price(own, account, job)
                raise

    @staticmethod
    def _check_price(own: towline.Client, account: Account, job: dict[str, Any]) -> None:
        if (cap := job["limits"]["max_price"]) is None:
            return
        with contextlib.suppress(towline.TowlineError):
            offers = own.offers(job["resources"]["gpus"], target=job["target"], all=True)
            price = min((offer["usd_per_hour"] for offer in offers), default=0)
            if price > float(cap):
                message = f"the cheapest machine costs ${price:.2f} an hour, and price_cap is ${float(cap):.2f}"
                raise PriceCapExceededError(message, account.provider, price, float(cap)) from None

    def get(self, job_id: str) -> JobRecord:
        if job_id in self._jobs:
            return self._jobs[job_id]
        try:
            found = client().get(job_id)
        except (towline.NotFoundError, towline.InvalidError):
            raise JobNotFoundError(f"there is no job {job_id!r}") from None
        if found.id != job_id:
            raise JobNotFoundError(f"there is no job {job_id!r}; the newest of that name has the id {found.id!r}")
        return JobRecord(found.id, None, found)

    def jobs(self) -> list[JobRecord]:
        """Of every process, the oldest first."""
        with translated():
            return [self._jobs.get(run.id) or JobRecord(run.id, None, run) for run in client().runs(all=True)]

    def logs(self, job_id: str) -> str:
        record = self.get(job_id)
        with translated():
            return record.run.logs() if record.run else ""

    def wait(self, job_id: str) -> JobRecord:
        """Until the job has ended. Its output goes to the log meanwhile, if that is on."""
        record = self.get(job_id)
        with translated(provider=record.provider):
            for line in record.run.stream() if record.run and logger.isEnabledFor(logging.INFO) else ():
                logger.info("%s", line.rstrip())
            if record.run:
                record.run.wait()
        logger.info("job %s %s", record.id, record.status)
        return record

    def kill(self, job_id: str) -> JobRecord:
        """Cancels one job, and terminates its machine."""
        record = self.get(job_id)
        if record.run:
            with translated(provider=record.provider):
                end([record.run])
        return record

    def kill_all(self) -> list[str]:
        """Cancels the jobs of every process, and terminates their machines. Returns the jobs' ids."""
        with translated():
            going = client().runs()
            end(going)
            terminate(machine for machine in client().instances() if machine["project"] == PROJECT)
        return [run.id for run in going]

    def reconcile(self) -> list[str]:
        """Terminates the machines that no job accounts for, and returns their names."""
        known = {name: str(value) for path, name in VARIABLES.items() if (value := stored(path))}
        keys = [account.keys() for account in self.config.accounts if account.provider in CLOUDS]
        with translated():
            results = [client(known | own).command("reconcile") for own in keys or [{}]]
        if troubles := {f"{account}: {why}" for result in results for account, why in result["troubles"].items()}:
            raise ProviderError(f"a machine may be left, since not every account answered: {'; '.join(troubles)}")
        return sorted({name for result in results for name in result["orphans"]})

    def _leave(self) -> None:
        """The server sees this process end by itself. This brings it back if it is not there to see that."""
        if os.getpid() == self._pid and any(record.run and record.provider for record in self._jobs.values()):
            with contextlib.suppress(towline.TowlineError):
                client().runs()


def end(runs: list[towline.Run]) -> None:
    """Each gets its grace period and hands in its results. Then the machines go that no other job is on."""
    for run in runs:
        run.cancel()
    deadline = time.monotonic() + PATIENCE
    for run in runs:
        with contextlib.suppress(towline.WaitTimeoutError):
            run.wait(max(deadline - time.monotonic(), 1))
    ids = {run.id for run in runs}
    nodes = {place["node"] for run in runs for place in run.status()["placement"]}
    in_use = {node["name"] for node in client().nodes() if set(node["runs"]) - ids}
    own = (machine for machine in client().instances() if machine["name"] in nodes or machine["rented_for"] in ids)
    terminate(machine for machine in own if machine["name"] not in in_use)


def terminate(machines: Iterable[dict[str, Any]]) -> None:
    client().terminate(*(machine["name"] for machine in machines))


_instance: GpuTrain | None = None
_lock = threading.Lock()


def configure(
    registry: Mapping[str, Any] | Config | None = None,
    use: Iterable[str] | None = None,
    *,
    config: Config | None = None,
) -> GpuTrain:
    """Once for each process, before `gpu` or `run` is used."""
    global _instance
    with _lock:
        if _instance is not None:
            raise ConfigurationError("configure() was called already; in a test, call reset_singleton() first")
        if (registry is None) == (config is None):
            raise ConfigurationError("configure() takes either `registry` or `config`")
        if config is not None and not isinstance(config, Config):
            raise ConfigurationError("`config` is not what configure_from_dict() returns; pass a dict as `registry`")
        checked = config or (
            registry if isinstance(registry, Config) else configure_from_dict(cast(Any, registry), use)
        )
        _instance = GpuTrain(checked)
        return _instance


def reset_singleton() -> None:
    """Allows `configure` again. Jobs go on."""
    global _instance
    _instance = None


class Configured:
    """Stands for what `configure` makes, so that it can be imported before that."""

    def __getattr__(self, name: str) -> Any:
        if _instance is None and name.startswith("_"):
            raise AttributeError(name)
        if _instance is None:
            raise ConfigurationError("configure() has not been called; call it before `gpu` or `run` is used")
        return getattr(_instance, name)

    def __repr__(self) -> str:
        return repr(_instance) if _instance else "GpuTrain(not configured)"


gpu = cast("GpuTrain", Configured())


def run(
    task: _task.Task,
    provider: str | None = None,
    gpus: str | int = "cpu",
    price_cap: float | None = None,
    wait: bool = False,
    **more: Any,
) -> JobRecord:
    """Starts a job, and with `wait` waits for its end."""
    return gpu.run(task, provider, gpus, price_cap, wait, **more)
