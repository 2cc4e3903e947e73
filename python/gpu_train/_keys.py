"""Where keys come from: references, the environment and credentials.json. No message here holds a value."""

import json
import os
from pathlib import Path
from typing import Any

from gpu_train._logging import logger
from gpu_train.errors import ConfigurationError

# The variables that win over credentials.json, by the path there.
VARIABLES = {
    "providers/runpod/api_key": "RUNPOD_API_KEY",
    "providers/vastai/api_key": "VAST_API_KEY",
    "providers/gcp/service_account_json": "GOOGLE_APPLICATION_CREDENTIALS",
    "providers/gcp/project": "GOOGLE_CLOUD_PROJECT",
    "providers/gcp/zone": "CLOUDSDK_COMPUTE_ZONE",
    "wandb/api_key": "WANDB_API_KEY",
}


def stored(path: str) -> Any:
    """The value at a path of credentials.json, or None."""
    if value := os.environ.get(VARIABLES.get(path, "")):
        return value
    file = Path(os.environ.get("GPU_TRAIN_HOME") or "~/.gpu-train").expanduser() / "credentials.json"
    problem = None
    try:
        found = json.loads(file.read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        problem = (
            f"line {error.lineno} is not JSON" if isinstance(error, json.JSONDecodeError) else type(error).__name__
        )
    # Out here, since the parser's own error holds the whole file.
    if problem:
        raise ConfigurationError(f"{file} cannot be read: {problem}")
    for part in path.split("/"):
        found = found.get(part) if isinstance(found, dict) else None
    return found


class Reference:
    """An env://, file://, store:// or literal:// reference. It is followed at each use."""

    def __init__(self, text: str, key: str) -> None:
        self._scheme, _, self._rest = text.strip().partition("://")
        self._key = key

    def __repr__(self) -> str:
        return f"{self._scheme}://{'***' if self._scheme == 'literal' else self._rest}"

    def follow(self) -> str | None:
        found: Any
        if self._scheme == "literal":
            logger.warning("%s holds the key itself; env://, file:// and store:// keep it out of code", self._key)
            found = self._rest
        elif self._scheme == "env":
            found = os.environ.get(self._rest)
        elif self._scheme == "store":
            found = stored(self._rest)
        else:
            try:
                found = Path(self._rest).expanduser().read_text(encoding="utf-8-sig")
            except (OSError, ValueError):
                found = None
        return (found.strip() or None) if isinstance(found, str) else None

    def resolve(self, provider: str | None = None) -> str:
        if value := self.follow():
            return value
        raise ConfigurationError(f"{self._key} is {self!r}, which leads to nothing; set that", provider)
