"""A task as a Towline job."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gpu_train._keys import VARIABLES, stored
from gpu_train._logging import logger
from gpu_train._registry import Account, Config
from gpu_train.errors import ConfigurationError

Task = str | os.PathLike[str] | Mapping[str, Any]

KEYS = ("entrypoint", "args", "env", "workdir", "requirements", "setup", "image", "name", "outputs", "runtime")
SYNONYMS = {"code_dir": "workdir", "working_dir": "workdir", "deps": "requirements"}
LAUNCHERS = ("torchrun", "accelerate", "deepspeed", "mpi")
IDLE_SECONDS = 1800
NEVER_IDLE = "72h"


def read(task: Task, more: Mapping[str, Any]) -> dict[str, Any]:
    given = {**(task if isinstance(task, Mapping) else {"entrypoint": task}), **more}
    own = {SYNONYMS.get(key, key): value for key, value in given.items() if value is not None}
    if unknown := [key for key in own if key not in KEYS]:
        raise ConfigurationError(f"a task has no key {unknown[0]!r}; its keys are {', '.join(KEYS)}")
    if not isinstance(own.get("entrypoint"), (str, os.PathLike)):
        raise ConfigurationError("the task has no `entrypoint`; name its script")
    return own


def arguments(given: Any) -> str:
    if isinstance(given, Mapping):
        given = [part for key, value in given.items() for part in (f"--{key.lstrip('-')}", value) if part is not True]
    return given if isinstance(given, str) else shlex.join(map(str, given))


def local_path() -> str:
    """This interpreter's programs come first, also where its environment was not activated."""
    return f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}"


def command(task: Mapping[str, Any], account: Account, config: Config) -> dict[str, str]:
    entrypoint, is_local = os.fspath(task["entrypoint"]), account.provider == "local"
    workdir = Path(task.get("workdir", ".")).expanduser().absolute()
    if (workdir / entrypoint).is_file() if len(entrypoint) < 255 else False:
        is_inside = (workdir / entrypoint).is_relative_to(workdir)
        entrypoint = shlex.quote(str((workdir / entrypoint).relative_to(workdir)) if is_inside else entrypoint)
    line = f"{entrypoint} {arguments(task.get('args', ''))}".strip()
    runtime = str(task.get("runtime") or config.override(account.provider, "runtime") or "").lower()
    runtime = runtime or str(config.default("runtime", "torchrun")).lower()
    if runtime not in (*LAUNCHERS, "python", "shell", "bash"):
        raise ConfigurationError(f"`runtime` is {runtime!r}; use {', '.join(LAUNCHERS)}, python or shell")
    if runtime == "torchrun" and "runtime" not in task and is_local and not shutil.which(runtime, path=local_path()):
        logger.warning("torchrun is not installed, so the script runs under python")
        runtime = "python"
    first = entrypoint.split()[0].strip("'") if entrypoint.strip() else ""
    is_script = first == "-m" or first.endswith(".py") or entrypoint.endswith(".py'")
    if runtime in LAUNCHERS and (is_script or first.startswith("python") or "runtime" in task):
        return {"runtime": runtime, "run": line}
    python = shlex.quote(sys.executable) if is_local else "python3"
    return {"run": f"{python} {line}" if is_script else f"bash {line}" if first.endswith(".sh") else line}


def installation(task: Mapping[str, Any], account: Account) -> str | None:
    """On another machine, a requirements.txt beside the code is installed unasked."""
    wanted = task.get("requirements")
    if wanted is None and account.provider != "local" and Path(task.get("workdir", "."), "requirements.txt").exists():
        wanted = "requirements.txt"
    words = ["-r", os.fspath(wanted)] if isinstance(wanted, (str, os.PathLike)) else list(wanted or [])
    return (
        "\n".join(filter(None, [f"python3 -m pip install {shlex.join(words)}" if words else "", task.get("setup")]))
        or None
    )


def tracking(config: Config) -> tuple[bool | dict[str, Any] | None, str | None]:
    """The job's `wandb`, and the key."""
    if config.wandb is None:
        known = stored("wandb") or {}
        key = stored("wandb/api_key")
        return ({name: known[name] for name in ("project", "entity") if known.get(name)} if key else None), key
    if config.wandb.get("enabled") is False:
        return False, None
    key = config.wandb_secret.resolve() if config.wandb_secret else stored("wandb/api_key")
    return {"enabled": True, **config.wandb}, key


def job(task: Mapping[str, Any], account: Account, config: Config) -> tuple[dict[str, Any], dict[str, str | None]]:
    """The job without its hardware and price, and the variables that go with it."""
    wandb, key = tracking(config)
    variables: dict[str, str | None] = {VARIABLES["wandb/api_key"]: key, **account.keys()}
    if account.provider == "local":
        variables["PATH"] = local_path()
    idle = config.default("idle_timeout_seconds", IDLE_SECONDS)
    document = {
        **{name: task.get(name) for name in ("env", "workdir", "outputs")},
        **command(task, account, config),
        "name": task.get("name"),
        "target": account.target.get("name", "local"),
        "image": task.get("image") or (config.override("local", "image") if account.provider == "local" else None),
        "setup": installation(task, account),
        "wandb": wandb,
        "limits": {"idle_timeout": idle or NEVER_IDLE},
    }
    return document, variables
