"""python -m benchmarks.placement.fitted_costs: fit on half of the corpus, and predict the other half."""

import argparse
import itertools
import statistics

from benchmarks import machine
from benchmarks.corpus import NAMES, Entry
from graphfit.placing.fitting import fit_timings
from graphfit.placing.study import Original
from graphfit.placing.timings import Timed, measure
from graphfit.targets.described import Description
from graphfit.targets.registry import default_registry


def errors(timings: dict[str, list[Timed]], fitted: tuple[str, ...]) -> dict[str, float]:
    """Estimated over measured time, less one, for each of the other models."""
    target = fit_timings(
        [t for name in fitted for t in timings[name]], Description("cpu", {"*": True})
    ).target
    wholes = {name: times[0] for name, times in timings.items() if name not in fitted}
    return {
        name: (target.launch + sum(map(target.op_cost, t.ops))) / t.microseconds - 1
        for name, t in wholes.items()
    }


def report(timings: dict[str, list[Timed]]) -> None:
    for half in (NAMES[::2], NAMES[1::2]):
        found = errors(timings, half)
        spelled = ", ".join(f"{name} {error:+.0%}" for name, error in found.items())
        median = statistics.median(map(abs, found.values()))
        print(f"Fitted on {', '.join(half)}: {spelled}; median {median:.1%}")
    halves = itertools.combinations(NAMES, len(NAMES) // 2)
    medians = sorted(statistics.median(map(abs, errors(timings, half).values())) for half in halves)
    print(
        f"All {len(medians)} halves: median {statistics.median(medians):.1%}, worst {medians[-1]:.1%}, "
        f"{sum(each <= 0.2 for each in medians)} within 20%"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="ort:cpu")
    target = default_registry().find(parser.parse_args().target)
    originals = {name: Original(Entry(name).model, {}, Entry(name).tuning) for name in NAMES}
    report({name: list(measure(each, target, machine.usable_threads())) for name, each in originals.items()})
    print(machine.caption())


if __name__ == "__main__":
    main()
