"""gpu-train's record of a job."""

from __future__ import annotations

from enum import Enum
from typing import Any

import towline


class JobStatus(str, Enum):
    QUEUED = "queued"
    PROVISIONING = "provisioning"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    def __str__(self) -> str:
        return str(self.value)


ALIKE = {"starting": "provisioning", "stopping": "running"}


class JobRecord:
    """Until the job has ended, each property is its present value. `run` is the Towline run, if it got so far."""

    def __init__(self, id: str, provider: str | None, run: towline.Run | None, refusal: str | None = None) -> None:
        self.id, self.provider, self.run, self._refusal = id, provider, run, refusal

    def _field(self, key: str) -> Any:
        return self.run.status()[key] if self.run else None

    @property
    def status(self) -> JobStatus:
        state = self._field("state") or "failed"
        return JobStatus(ALIKE.get(state, state))

    @property
    def error(self) -> str | None:
        return self.run.message if self.run and self.run.state == "failed" else self._refusal

    @property
    def exit_code(self) -> int | None:
        return self.run.exit_code if self.run else None

    @property
    def price_per_hr(self) -> float:
        return float(self._field("usd_per_hour") or 0)

    @property
    def cost_usd(self) -> float:
        return float(self._field("cost_usd") or 0)

    @property
    def wandb_url(self) -> str | None:
        return self.run.wandb_url if self.run else None

    def __repr__(self) -> str:
        return f"JobRecord(id={self.id!r}, provider={self.provider!r}, status={self.status.value!r})"

    def _repr_html_(self) -> str | None:
        return self.run._repr_html_() if self.run else None
