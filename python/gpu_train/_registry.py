"""The registry. Towline's own reader checks it, and turns its entries into targets."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import towline
from gpu_train._keys import VARIABLES, Reference, stored
from gpu_train.errors import ConfigurationError

PROVIDERS = ("local", "runpod", "vastai", "gcp", "colab")
CLOUDS = ("runpod", "vastai", "gcp")
PROJECT = "gpu-train"
# gpu-train gives up at once, where Towline would wait an hour for a machine to come free.
WAIT_FOR_CAPACITY = "30s"


def client(variables: Mapping[str, str | None] | None = None) -> towline.Client:
    """Only this machine's own server takes a caller's keys, and can see this process end."""
    own = dict(variables or {})
    if (home := os.environ.get("GPU_TRAIN_HOME")) and not os.environ.get("TOWLINE_HOME"):
        own["TOWLINE_HOME"] = str(Path(home).expanduser().absolute() / "towline")
    return towline.Client(project=PROJECT, variables=own, own_server=True)


@dataclass(frozen=True)
class Account:
    cred_id: str
    provider: str
    secret: Reference | None = None
    # A Towline target's settings.
    target: dict[str, Any] = field(default_factory=dict, repr=False)
    gcp_place: dict[str, Any] = field(default_factory=dict, repr=False)

    def keys(self) -> dict[str, str]:
        """The variables by which Towline takes this account's key for one run."""
        own = {path: name for path, name in VARIABLES.items() if path.startswith(f"providers/{self.provider}/")}
        found = {name: self.gcp_place.get(path.rsplit("/")[-1]) or stored(path) for path, name in own.items()}
        for path, name in list(own.items())[:1]:
            found[name] = (self.secret or Reference(f"store://{path}", "its key")).resolve(self.provider)
        return {name: str(value) for name, value in found.items() if value}


@dataclass(frozen=True)
class Config:
    """A registry that has been checked, with the accounts that are active."""

    accounts: tuple[Account, ...] = ()
    providers: dict[str, dict[str, Any]] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)
    wandb: dict[str, Any] | None = None
    wandb_secret: Reference | None = None

    def default(self, key: str, usual: Any) -> Any:
        return usual if self.defaults.get(key) is None else self.defaults[key]

    def override(self, provider: str, key: str) -> Any:
        own = self.providers.get(provider) or {}
        return own.get(f"default_{key}") or own.get(key)

    def account(self, name: str | None) -> Account:
        """By its provider or its id. Without a name: the first that is active, or else `local`."""
        for account in self.accounts:
            if name in (None, account.cred_id) or str(name).lower() == account.provider:
                return account
        name = str(name or "local").lower()
        if name == "local":
            return Account("local", "local")
        if name in PROVIDERS:
            raise ConfigurationError("no credential is active; add one to `credentials`, and its id to `use`", name)
        raise ConfigurationError(f"{name!r} is no provider; use {', '.join(PROVIDERS)}")


def completed(entry: Any) -> Any:
    """With what credentials.json adds to it."""
    if not isinstance(entry, Mapping) or entry.get("provider") not in PROVIDERS:
        return entry
    known, entry = stored(f"providers/{entry['provider']}") or {}, dict(entry)
    if not entry.get("ssh_key_ref") and Path(known.get("ssh_key_path") or "/-").expanduser().is_file():
        entry["ssh_key_ref"] = known["ssh_key_path"]
    if entry["provider"] == "colab" and isinstance(entry.get("extra") or {}, Mapping):
        entry["extra"] = {key: known.get(key) for key in ("host", "port", "ssh_user")} | dict(entry.get("extra") or {})
    return entry


def targets_of(registry: Mapping[str, Any]) -> list[dict[str, Any]]:
    try:
        return client().convert(registry, format="gpu-train")
    except towline.TowlineError as error:
        # The place is in text that the caller never saw.
        raise ConfigurationError(re.sub(r"(?m)^<stdin>:\d+:\d+: ", "", str(error))) from None


def account_of(entry: Mapping[str, Any], target: dict[str, Any]) -> Account:
    provider, extra = entry["provider"].strip().lower(), entry.get("extra") or {}
    settings = {key: value for key, value in target.items() if key not in ("kind", "wandb")}
    if provider in CLOUDS:
        # These go with each run.
        cloud = {k: v for k, v in settings["cloud"].items() if k not in ("credential", "runtime", "job_idle_timeout")}
        settings["cloud"] = {"wait_for_capacity": WAIT_FOR_CAPACITY, **cloud}
    # Two programs may give one id different settings, and must not change each other's target.
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
    settings["name"] = f"{settings['name'][:50].rstrip('-')}-{digest[:6]}"
    reference = entry.get("secret_ref")
    secret = Reference(reference, f"`secret_ref` of {entry['cred_id']!r}") if reference else None
    place = {"project": extra.get("project") or extra.get("project_id"), "zone": extra.get("zone")}
    return Account(str(entry["cred_id"]), provider, secret, {} if provider == "local" else settings, place)


def configure_from_dict(registry: Mapping[str, Any], use: Iterable[str] | None = None) -> Config:
    """Checks the registry. Only the credentials whose ids are in `use` are active."""
    if not isinstance(registry, Mapping):
        raise ConfigurationError(f"`registry` is a {type(registry).__name__}; make it a dict")
    if use is not None and not isinstance(use, Iterable):
        raise ConfigurationError("`use` is not a list; list the `cred_id` of each credential that is to be active")
    registry, wanted = dict(registry), [use] if isinstance(use, str) else list(use or [])
    if isinstance(registry.get("credentials"), (list, tuple)):
        registry["credentials"] = [completed(entry) for entry in registry["credentials"]]
    targets = targets_of(registry)
    if "cred_id" in registry or len(targets) != len(entries := registry.get("credentials") or []):
        raise ConfigurationError("this is not a registry; list each account under `credentials`")
    known = {str(entry["cred_id"]): account_of(entry, target) for entry, target in zip(entries, targets, strict=True)}
    for name in wanted:
        if not isinstance(name, str) or name not in known:
            raise ConfigurationError(f"`use` names {name!r}, which is no `cred_id`; the registry has {list(known)}")
    tracking = (registry.get("tracking") or {}).get("wandb")
    reference = (tracking or {}).get("secret_ref")
    return Config(
        accounts=tuple(known[name] for name in wanted),
        providers={name: dict(own or {}) for name, own in (registry.get("providers") or {}).items()},
        defaults=dict(registry.get("defaults") or {}),
        wandb=None if tracking is None else {k: v for k, v in tracking.items() if k != "secret_ref" and v is not None},
        wandb_secret=Reference(reference, "`tracking.wandb.secret_ref`") if reference else None,
    )
