"""NNCF's accuracy-aware quantization against the stored plan: the time that each takes, and their results."""

import argparse
import contextlib
import multiprocessing
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import openvino

import graphfit
from benchmarks import machine
from benchmarks.arguments import models
from benchmarks.corpus import Entry, read_feeds
from benchmarks.metric import error
from benchmarks.peers.catalog import available_peers, load_ort
from benchmarks.peers.store import Store
from benchmarks.scoreboard import markdown, plans, timing
from benchmarks.scoreboard.scores import Result


def quantize(entry: Entry, source: Path, for_transformers: bool, budget: float, target: Path) -> None:
    import nncf

    feeds = read_feeds(entry.tuning)
    reference = load_ort(entry.model, machine.usable_threads(), optimize=False)
    cases = [(feed, reference(feed)) for feed in feeds]

    def accuracy(model: openvino.CompiledModel, some_cases: list) -> tuple[float, list[float]]:
        errors = [error([model(feed).to_tuple()], [expected]) for feed, expected in some_cases]
        return 1 - (sum(each**2 for each in errors) / len(errors)) ** 0.5, [1 - each for each in errors]

    with contextlib.redirect_stdout(sys.stderr):
        nncf.disable_logging()
        model = nncf.quantize_with_accuracy_control(
            openvino.Core().read_model(source),
            nncf.Dataset(feeds),
            nncf.Dataset(cases, lambda case: case[0]),
            accuracy,
            max_drop=budget,
            subset_size=len(feeds),
            model_type=nncf.ModelType.TRANSFORMER if for_transformers else None,
        )
    openvino.save_model(model, target, compress_to_fp16=False)


def compare(entry: Entry, budget: str, timeout: float) -> list[list[str]]:
    store, peers, plan = Store(entry), available_peers(), plans.plan_path(entry, budget)
    mode, cost = store.better_nncf(peers).recipe, plans.recorded_cost(plan)
    runners = {"graphfit": partial(graphfit.load(plan).run, None)}
    with tempfile.TemporaryDirectory() as scratch:
        target = Path(scratch, "model.xml")
        job = entry, store.model_file("original"), mode == "nncf-transformer", float(budget), target
        process, start = (
            multiprocessing.get_context("spawn").Process(target=quantize, args=job),
            time.monotonic(),
        )
        process.start()
        process.join(timeout)
        seconds, status = time.monotonic() - start, process.exitcode
        process.kill()
        process.join()
        if status == 0:
            runners |= {
                name: peer.load(target, machine.usable_threads())
                for name, peer in peers.items()
                if peer.recipe == mode
            }
        referring = ["graphfit"] * plans.refers_calls(plan)
        times = timing.measure_on_fresh(runners, read_feeds(entry.fresh), referring)
        results = [Result(name, times[name], store.fresh_error(run)) for name, run in runners.items()]
    taken = {"graphfit": markdown.tune_time(cost.seconds, cost.cached) if cost else "-"}
    lines = [
        [
            entry.name,
            each.name,
            taken.get(each.name, f"{seconds:.0f}"),
            markdown.result(each),
            "yes" if each.error <= float(budget) else "no",
            markdown.ratio(each.ms / times["graphfit"]),
        ]
        for each in results
    ]
    if status != 0:
        outcome = f"stopped after {timeout:g}" if status is None else f"failed after {seconds:.0f}"
        lines.append([entry.name, f"ov-{mode}", outcome, "-", "-", "-"])
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy_aware", description=__doc__)
    add = parser.add_argument
    add("--models", type=models, default="minilm,resnet50", help="default: %(default)s")
    add("--budget", type=float, default=0.05, help="default: %(default)s")
    add("--timeout", type=float, default=240, metavar="SECONDS", help="for NNCF; default: %(default)s")
    arguments = parser.parse_args()
    budget = f"{arguments.budget:g}"
    for entry in arguments.models:
        if not plans.plan_path(entry, budget).exists():
            parser.error(
                f"first run: python -m benchmarks.scoreboard --models {entry.name} --budgets {budget}"
            )
    lines = [line for entry in arguments.models for line in compare(entry, budget, arguments.timeout)]
    header = ["Model", "Tool", "Own time, s", "Result, ms (error)", f"Within {budget}", "graphfit's lead"]
    note = "NNCF starts from its more accurate mode. Both get the same samples. Errors are on fresh ones."
    print(markdown.table(header, lines), note, machine.caption(), sep="\n\n")


if __name__ == "__main__":
    main()
