"""Each stored plan in each format that takes it, run where only the stock runtime is installed."""

import argparse
import contextlib
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import graphfit
from benchmarks import arguments, machine
from benchmarks.corpus import NAMES, TFLITE, Entry, common_shapes, read_feeds
from benchmarks.corpus.downloads import own_environment
from benchmarks.peers.store import Store
from benchmarks.scoreboard import markdown, plans
from benchmarks.scoreboard.scores import max_error
from benchmarks.scoreboard.timing import MIN_ROUNDS, TURN_SECONDS
from benchmarks.triton_schema import parse_config
from graphfit.plan.exportable import FORMATS

LEAST_SPEED = 0.95
HEADER = ["Model", "Budget", "Format", "Error", "Export, ms", "Plan, ms", "Speed", "Verdict"]


@contextlib.contextmanager
def served(python: Path | str, script: Path) -> Iterator[Callable]:
    command = [python, "-I", Path(__file__).with_name("exports_worker.py"), script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def ask(command: str, argument: object = None) -> list:
            pickle.dump((command, argument), process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)

        yield ask


def stock_python(folder: Path) -> Path:
    requirement = (folder / "requirements.txt").read_text().strip()
    return own_environment(f"stock-{requirement.replace('==', '-')}", requirement)


def exports_of(plan: Path, scratch: Path) -> dict[str, Path]:
    folders = {}
    for name in FORMATS:
        try:
            folders[name] = Path(graphfit.export(plan, scratch / name, name).path)
        except graphfit.InputError as refusal:
            print(f"{plan.name}: {refusal}", file=sys.stderr)
    if "triton" in folders:
        parse_config(folders["triton"] / "config.pbtxt")
    return folders


def race(workers: list[Callable], entry: Entry, plan: Path, seconds: float) -> np.ndarray:
    """Milliseconds a call for each worker: its median on each feed, averaged. The first runs the plan."""
    feeds = read_feeds(entry.fresh)
    if common_shapes(feeds) and not plans.refers_calls(plan):
        feeds = feeds[: max(2, round(TURN_SECONDS / min(workers[0]("keep", feeds[:2]))))]
    for ask in workers:
        ask("keep", feeds)
    rounds, deadline = [], time.monotonic() + seconds
    while len(rounds) < MIN_ROUNDS or time.monotonic() < deadline:
        rounds.append([ask("turn") for ask in workers])
    return 1e3 * np.median(rounds, axis=0).mean(axis=1)


def rows_of(entry: Entry, budget: str, seconds: float) -> Iterator[list[str]]:
    plan = plans.plan_path(entry, budget)
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folders, script = exports_of(plan, Path(name)), Path(name, "plan.py")
        if not folders:
            yield [entry.name, budget, "none", *["-"] * 4, "refused"]
            return
        script.write_text(
            f"import functools, graphfit\nrun = functools.partial(graphfit.load({str(plan)!r}).run, None)"
        )
        own = stack.enter_context(served(sys.executable, script))
        stock = [
            stack.enter_context(served(stock_python(each), each / "run.py")) for each in folders.values()
        ]
        errors = [Store(entry).fresh_error(partial(ask, "run")) for ask in stock]
        plan_ms, *times = race([own, *stock], entry, plan, seconds)
    for format, error, ms in zip(folders, errors, times, strict=True):
        faults = ["beyond the budget"] * (error > max_error(budget)) + ["slow"] * int(
            plan_ms / ms < LEAST_SPEED
        )
        figures = f"{error:.2g}", f"{ms:.3g}", f"{plan_ms:.3g}", markdown.ratio(plan_ms / ms)
        yield [entry.name, budget, format, *figures, ", ".join(faults) or "met"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.exports", description=__doc__)
    parser.add_argument("--models", type=arguments.models, default=",".join(NAMES + TFLITE))
    parser.add_argument("--budgets", default="exact,0.02,0.05")
    parser.add_argument("--seconds", type=float, default=5, help="to time each plan for")
    options = parser.parse_args()
    cases = [(entry, budget) for entry in options.models for budget in options.budgets.split(",")]
    if missing := [path for case in cases if not (path := plans.plan_path(*case)).exists()]:
        parser.error(f"there is no {missing[0].name}; first run: python -m benchmarks.scoreboard")
    rows = [row for case in cases for row in rows_of(*case, options.seconds)]
    print(markdown.table(HEADER, rows), machine.caption(), sep="\n\n")


if __name__ == "__main__":
    main()
