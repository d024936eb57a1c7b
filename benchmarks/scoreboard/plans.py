"""Tuning through the command line, as a user would."""

import json
import os
import shutil
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from benchmarks import BUILD
from benchmarks.corpus import Entry
from graphfit.plan.folder import Plan


class TuneFailed(Exception):
    pass


@dataclass(frozen=True)
class TuneCost:
    seconds: float
    peak_mb: float  # Resident memory of the command and its workers together, sampled four times a second.
    cached: bool = False  # It drew on what an earlier search had measured.


def plan_path(entry: Entry, budget: str) -> Path:
    return BUILD / "plans" / f"{entry.name}-{budget}.plan"


def refers_calls(plan: Path) -> bool:
    """Whether it runs some calls twice, so that its time depends on the data."""
    return any(route.referral for route in Plan.open(plan).manifest.variants[0].routes)


def cache_folder(entry: Entry) -> Path:
    return BUILD / "tune-cache" / entry.name


def forget(entry: Entry, budgets: list[str]) -> None:
    """Remove these plans and the model's cache, so that its next search is a cold one."""
    for folder in (cache_folder(entry), *(plan_path(entry, budget) for budget in budgets)):
        shutil.rmtree(folder, ignore_errors=True)


def recorded_cost(plan: Path) -> TuneCost | None:
    """None for a plan that was made some other way."""
    record = plan.with_suffix(".json")
    return TuneCost(**json.loads(record.read_text())) if record.exists() else None


def ensure_plan(entry: Entry, budget: str, options: list[str], time_limit: str | None) -> TuneCost | None:
    """Tune with these command-line options, unless the plan exists."""
    plan = plan_path(entry, budget)
    if not plan.exists():
        record = plan.with_suffix(".json")
        record.unlink(missing_ok=True)
        print(f"{entry.name}: tuning for {budget}", file=sys.stderr)
        cost = tune(entry.model, entry.tuning, plan, cache_folder(entry), options, time_limit)
        record.write_text(json.dumps(asdict(cost)))
    return recorded_cost(plan)


def tune(
    model: Path, samples: Path, plan: Path, cache: Path, options: list[str], time_limit: str | None
) -> TuneCost:
    command = [sys.executable, "-m", "graphfit", "tune", model, "-o", plan, "--samples", samples, *options]
    command += ["--time-limit", time_limit] if time_limit else []
    environment = os.environ | {"GRAPHFIT_CACHE_DIR": str(cache)}
    plan.parent.mkdir(parents=True, exist_ok=True)
    stamps = {path: path.stat().st_mtime_ns for path in cache.rglob("*.zip")}
    log, start, peak = plan.with_suffix(".log"), time.monotonic(), 0
    with (
        log.open("w") as stream,
        psutil.Popen(command, stdout=stream, stderr=stream, env=environment) as process,
    ):
        while True:
            with suppress(psutil.NoSuchProcess):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            with suppress(psutil.TimeoutExpired):
                status = process.wait(0.25)
                break
    if status != 0:
        raise TuneFailed(f"tune ended with status {int(status)}: see {log}")
    # The cache touches each entry that it reads.
    cached = any(path.exists() and path.stat().st_mtime_ns != stamp for path, stamp in stamps.items())
    return TuneCost(time.monotonic() - start, peak / 1e6, cached)
