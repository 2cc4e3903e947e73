#!/usr/bin/env python3
"""Times the dashboard's pages in Chromium, prints Markdown tables, and fails if one misses its goal.

Usage:  $TESTBED_BROWSER_BIN/python benches/dashboard.py PROGRAM [--runs 100000] [--log-mb 1000]

A page's time is from the start of a fresh navigation until it shows its data. The first 100 runs are real. The others
are copies of their rows, made in the SQLite file while the server is stopped.
"""

import argparse
import json
import sqlite3
import statistics
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "dashboard-tests"))

from lab import Lab, launch  # type: ignore[import-not-found]
from playwright.sync_api import sync_playwright  # type: ignore[import-not-found]

FEW_RUNS, TURNS = 100, 9
RUNS_GOAL = 3.0
# "As fast", with room for the noise of a browser.
LOG_GOAL = 1.5
HEADING, LOG = "main h1", ".viewport .row:not(.note)"
FILTERS = ["", "?state=failed", "?state=unfinished", "?kind=workflow", "?user=nobody", "?search=no-such-name"]
OTHERS = "services approvals machines instances sharing cost projects users tokens secrets connections webhooks audit"
LOGS = {
    "lines": "yes 'step 1234 of 100000, loss 0.4321, 1234.5 tokens a second'",
    "no newline": "tr '\\0' x </dev/zero",
}

# Runs before the page's own scripts. Waiting for changes is not part of serving a page.
STOPWATCH = """
const awaited = new URLSearchParams(location.search).get("until");
window.timed = new Promise((resolve) => new MutationObserver((_, observer) => {
    if (!awaited || !document.querySelector(awaited)) return;
    observer.disconnect();
    const calls = performance.getEntriesByType("resource").filter(({ name }) => /api.v1.(?!changes.after)/.test(name));
    resolve([performance.now(), calls.reduce((sum, call) => sum + call.responseEnd - call.requestStart, 0)]);
}).observe(document, { childList: true, subtree: true }));
"""

Times = tuple[float, float]


def measure(page: Any, url: str, route: str, awaited: str) -> Times:
    """The medians of the page's time and of the sum of its API calls, in milliseconds, after one unmeasured turn."""
    turns = []
    for _ in range(TURNS + 1):
        page.goto("about:blank")
        page.goto(f"{url}/?until={awaited}#{route}")
        page.wait_for_selector(awaited, state="attached")
        turns.append(page.evaluate("timed"))
    return statistics.median(turn[0] for turn in turns[1:]), statistics.median(turn[1] for turn in turns[1:])


def copy_runs(file: Path, total: int) -> None:
    with closing(sqlite3.connect(file)) as database, database:
        database.row_factory = sqlite3.Row
        runs = [dict(row) for row in database.execute("SELECT * FROM runs ORDER BY sequence")]
        submissions = {row["id"]: dict(row) for row in database.execute("SELECT * FROM submissions")}
        for place in range(len(runs), total):
            run = runs[place % len(runs)]
            own = {"id": f"b{place:09}", "sequence": runs[-1]["sequence"] + place, "name": f"copy-{place}"}
            copies = {
                "runs": run | own | {"record": json.dumps(json.loads(run["record"]) | own)},
                "submissions": submissions[run["id"]] | {"id": own["id"]},
            }
            for table, row in copies.items():
                database.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", list(row.values()))


def report(title: str, sizes: tuple[str, str], rows: dict[str, tuple[Times, Times]], goal: float) -> bool:
    small, large = sizes
    print(f"| {title} | {small}, ms | {large}, ms | ratio | API with {small}, ms | API with {large}, ms | ratio |")
    print("|---|" + "---:|" * 6)
    for name, (few, many) in rows.items():
        cells = (f"{one:.0f} | {other:.0f} | {other / one:.2f}" for one, other in zip(few, many, strict=True))
        print(f"| {name} | {' | '.join(cells)} |")
    missed = [name for name, (few, many) in rows.items() if many[0] > goal * few[0]]
    print(f"\nMore than {goal} times as slow: {', '.join(missed) or 'none'}\n")
    return not missed


def compare_runs(lab: Any, page: Any, total: int) -> bool:
    runs = [lab.submit(name=f"run-{number}", run="echo done") for number in range(FEW_RUNS)]
    for run in runs:
        lab.finish(run)
    routes = ["/", *(f"/runs{query}" for query in FILTERS), "/submit", *(f"/{name}" for name in OTHERS.split())]
    pages = {f"`{route}`": (route, HEADING) for route in routes} | {"a run": (f"/runs/{runs[0]}", LOG)}
    figures = []
    for stored in (FEW_RUNS, total):
        page.goto("about:blank")
        lab.towline("server", "stop")
        copy_runs(lab.home / "towline.db", stored)
        lab.start("--local")
        figures.append({name: measure(page, lab.url, *wanted) for name, wanted in pages.items()})
    rows = {name: (figures[0][name], figures[1][name]) for name in pages}
    return report("Page", (f"{FEW_RUNS} runs", f"{total:,} runs"), rows, RUNS_GOAL)


def compare_logs(lab: Any, page: Any, megabytes: int) -> bool:
    def opening(source: str, size: int) -> Times:
        run = lab.submit(run=f"{source} | head -c {size}MB")
        if lab.finish(run)["state"] != "succeeded":
            raise RuntimeError(f"the run that writes {size} MB has failed")
        times = measure(page, lab.url, f"/runs/{run}", LOG)
        lab.api("DELETE", f"/runs/{run}")
        return times

    rows = {name: (opening(source, 1), opening(source, megabytes)) for name, source in LOGS.items()}
    return report("Log", ("1 MB", f"{megabytes:,} MB"), rows, LOG_GOAL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program")
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--log-mb", type=int, default=1000)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Lab(options.program, Path(folder))) as lab,
        sync_playwright() as playwright,
        closing(launch(playwright)) as browser,
    ):
        lab.start("--local")
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        page.goto(lab.url)
        page.get_by_label("Token").fill(lab.token)
        page.keyboard.press("Enter")
        page.get_by_role("heading", name="Overview").wait_for()
        page.add_init_script(STOPWATCH)
        met = [compare_logs(lab, page, options.log_mb), compare_runs(lab, page, options.runs)]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
