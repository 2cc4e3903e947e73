"""A run as a notebook shows it. Names and output are only ever text."""

from __future__ import annotations

import re
from datetime import datetime, timedelta, timezone
from html import escape
from typing import TYPE_CHECKING, Any

from towline._errors import TowlineError

if TYPE_CHECKING:
    from towline._run import Run

COLOURS = {"succeeded": "#1a7f37", "failed": "#cf222e", "running": "#0969da", "cancelled": "#6e7781"}
WAITING = "#9a6700"
LAST_LINES = 10
CELL = "text-align:left;padding:2px 16px 2px 0;background:none"


def badge(state: str) -> str:
    style = f"background:{COLOURS.get(state, WAITING)};color:#fff;border-radius:1em;padding:1px 8px;font-size:85%"
    return f'<span style="{style}">{escape(state)}</span>'


def link(url: str | None) -> str:
    is_page = url is not None and url.startswith(("http://", "https://"))
    return f'<a href="{escape(url or "")}" target="_blank">{escape(url or "")}</a>' if is_page else escape(url or "")


def took(data: dict[str, Any]) -> str:
    def moment(text: str | None) -> datetime:
        return datetime.fromisoformat(text.replace("Z", "+00:00")) if text else datetime.now(timezone.utc)

    if not data["started_at"]:
        return ""
    return str(timedelta(seconds=round((moment(data["finished_at"]) - moment(data["started_at"])).total_seconds())))


def table(rows: list[list[str]]) -> str:
    lines = ("".join(f'<td style="{CELL}">{cell}</td>' for cell in row) for row in rows)
    body = "".join(f'<tr style="background:none">{line}</tr>' for line in lines)
    return f'<table style="margin:6px 0">{body}</table>' if rows else ""


def last_output(run: Run) -> str:
    lines = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", run.logs(tail=LAST_LINES)).rstrip().split("\n")[-LAST_LINES:]
    # Of a progress bar, its latest state.
    return "\n".join(line.rstrip("\r").rsplit("\r", 1)[-1][:400] for line in lines)


def card(run: Run) -> str:
    try:
        data = run.status()
        output = "" if data["counts"] or data["replicas"] else last_output(run)
    except TowlineError as error:
        return f"<pre>{escape(repr(run))}\n{escape(str(error))}</pre>"
    counts = data["counts"] or {}
    facts = {
        "target": escape(data["target"]),
        "GPUs": str(data["gpus"] * data["nodes"] or ""),
        "members": ", ".join(f"{number} {state}" for state, number in counts.items() if number and state != "total"),
        "ran": took(data),
        "cost": f"${data['cost_usd']:.2f}" if data["cost_usd"] else "",
        "endpoint": link(data["endpoint"]),
        "W&amp;B": link(data["wandb_url"]),
        "detail": escape(data["message"] or "") if data["state"] != "succeeded" else "",
    }
    stages = [[escape(one["name"]), badge(one["state"]), escape(one["target"]), took(one)] for one in data["stages"]]
    return (
        '<div style="border:1px solid #8884;border-radius:6px;padding:8px 12px;display:inline-block;max-width:100%">'
        f"<b>{escape(run.name)}</b> <code>{escape(run.id)}</code> {badge(data['state'])}"
        + table([[f'<span style="opacity:.7">{name}</span>', fact] for name, fact in facts.items() if fact])
        + table(stages)
        + (f'<pre style="margin:0;overflow:auto">{escape(output)}</pre>' if output else "")
        + "</div>"
    )
