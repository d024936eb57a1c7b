"""Tune on many draws of the tuning samples, and count the plans that break their budget on the fresh ones."""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import graphfit
from benchmarks import machine
from benchmarks.arguments import models
from benchmarks.corpus import Entry, Feed
from benchmarks.corpus.recipes import RECIPES
from benchmarks.corpus.split import COUNTS
from benchmarks.peers.store import Store
from benchmarks.scoreboard import markdown, plans

MEMORY_COUNTS = (128, 1280)


def unjudged_sources(entry: Entry) -> list:
    """All that no fresh sample was made from."""
    fresh = {int(path.stem.partition("source")[2]) for path in entry.fresh.glob("*.npz")}
    return [source for pick, source in enumerate(RECIPES[entry.name].find_sources()) if pick not in fresh]


def draw(entry: Entry, sources: list, count: int, seed: int) -> list[Feed]:
    """A source repeats only where there are too few, and its samples are then adjacent."""
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(sources))[:count]
    return RECIPES[entry.name].make_feeds(
        [sources[order[n * len(order) // count]] for n in range(count)], rng
    )


def count_misses(entry: Entry, draws: int, budget: float, time_limit: str | None) -> list[str]:
    store, sources, errors, lossy = Store(entry), unjudged_sources(entry), [], 0
    limit = {"time_limit": float(time_limit)} if time_limit else {}
    for seed in range(1, draws + 1):
        feeds = draw(entry, sources, COUNTS["tuning"], seed)
        plan = graphfit.tune(entry.model, samples=feeds, max_error=budget, seed=seed, cache=False, **limit)
        errors.append(store.fresh_error(partial(graphfit.load(plan).run, None)))
        lossy += not plan.manifest.variants[0].exact
        in_int8 = f"{plan.summary.int8_share:.0%} in int8"
        print(f"{entry.name}, draw {seed}: error {errors[-1]:.3g}, {in_int8}", file=sys.stderr)
    broken = sum(not error <= budget for error in errors)
    return [
        entry.name,
        *map(str, (budget, draws, lossy, broken)),
        f"{np.median(errors):.3g}",
        f"{max(errors):.3g}",
    ]


def peak_memory(entry: Entry, count: int, budget: float, time_limit: str | None) -> list[str]:
    feeds = draw(entry, unjudged_sources(entry), count, seed=1)
    distinct = len({tuple(array.tobytes() for array in feed.values()) for feed in feeds})
    with tempfile.TemporaryDirectory() as scratch:
        samples, plan, cache = (Path(scratch, name) for name in ("samples", "model.plan", "cache"))
        samples.mkdir()
        for number, feed in enumerate(feeds):
            np.savez(samples / f"{number:04}.npz", **feed)
        cost = plans.tune(entry.model, samples, plan, cache, ["--max-error", str(budget)], time_limit)
    return [entry.name, f"{distinct:,}", f"{cost.peak_mb:.0f}", f"{cost.seconds:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.draws", description=__doc__)
    add = parser.add_argument
    add("--models", type=models, help="default: magika,minilm; with --memory, minilm")
    add("--draws", type=int, default=20, help="default: %(default)s")
    add("--budget", type=float, default=0.02, help="default: %(default)s")
    add("--time-limit", metavar="SECONDS", help="for each tune")
    add("--memory", action="store_true", help="instead, compare peak memory on few samples and on many")
    arguments = parser.parse_args()
    if arguments.draws < 1:
        parser.error("--draws must be at least 1")
    entries = arguments.models or models("minilm" if arguments.memory else "magika,minilm")
    limits = arguments.budget, arguments.time_limit
    if arguments.memory:
        header = ["Model", "Distinct samples", "Peak with workers, MB", "Tune, s"]
        lines = [peak_memory(entry, count, *limits) for entry in entries for count in MEMORY_COUNTS]
    else:
        header = ["Model", "Budget", "Draws", "Lossy plans", "Over budget", "Median error", "Largest error"]
        lines = [count_misses(entry, arguments.draws, *limits) for entry in entries]
    print(markdown.table(header, lines), machine.caption(), sep="\n\n")


if __name__ == "__main__":
    main()
