"""Tuning through the command line, as a user would."""

import json
import shutil
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from benchmarks import BUILD
from benchmarks.corpus import Entry


class TuneFailed(Exception):
    pass


@dataclass(frozen=True)
class TuneCost:
    seconds: float
    peak_mb: float  # Resident memory of the command and its workers together, sampled four times a second.


def plan_path(entry: Entry, budget: str) -> Path:
    return BUILD / "plans" / f"{entry.name}-{budget}.plan"


def ensure_plan(
    entry: Entry, budget: str, threads: int, time_limit: str | None, retune: bool
) -> TuneCost | None:
    """Tune unless the plan exists. The cost is unknown for a plan that was made some other way."""
    plan = plan_path(entry, budget)
    record = plan.with_suffix(".json")
    if retune and plan.exists():
        shutil.rmtree(plan)
    if not plan.exists():
        plan.parent.mkdir(parents=True, exist_ok=True)
        record.unlink(missing_ok=True)
        command = [sys.executable, "-m", "graphfit", "tune", entry.model, "-o", plan]
        command += ["--samples", entry.tuning, "--threads", str(threads)]
        command += [] if budget == "exact" else ["--max-error", budget]
        command += ["--time-limit", time_limit] if time_limit else []
        print(f"{entry.name}: tuning for {budget}", file=sys.stderr)
        record.write_text(json.dumps(asdict(_run(command, plan.with_suffix(".log")))))
    return TuneCost(**json.loads(record.read_text())) if record.exists() else None


def _run(command: list, log: Path) -> TuneCost:
    start, peak = time.monotonic(), 0
    with log.open("w") as stream, psutil.Popen(command, stdout=stream, stderr=stream) as process:
        while True:
            with suppress(psutil.NoSuchProcess):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            with suppress(psutil.TimeoutExpired):
                status = process.wait(0.25)
                break
    if status != 0:
        raise TuneFailed(f"tune ended with status {int(status)}: see {log}")
    return TuneCost(time.monotonic() - start, peak / 1e6)
