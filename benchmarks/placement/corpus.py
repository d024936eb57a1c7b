"""python -m benchmarks.placement.corpus: estimated costs against the baselines, and checks of each plan."""

import argparse
import statistics

import numpy as np

import graphfit
from benchmarks import arguments
from benchmarks.corpus import NAMES, Entry
from benchmarks.placement.baselines import first_fit, tac, with_tacs_rewrites
from benchmarks.placement.legality import illegal_ops
from graphfit.engines.ort import reference_session
from graphfit.measure.error import sample_errors
from graphfit.placement.solve import evaluate
from graphfit.placing.search import Options, Search
from graphfit.placing.study import Original

TARGET_LISTS = ("GPU,CPU", "NNAPI,CPU", "GPU,NNAPI,CPU", "ethos-u55")
# Each gives its cost over graphfit's, and its stages.
RIVALS = ("First-fit", "TAC", "TAC with graphfit's rewrites")


def compare(entry: Entry, lists: list[str]) -> list[tuple[float, ...]]:
    feed = dict(np.load(min(entry.fresh.glob("*.npz"))))
    shapes, expected = (
        {name: x.shape for name, x in feed.items()},
        reference_session(entry.model).run(None, feed),
    )
    original, ratios = Original(entry.model, shapes, None), []
    for targets in lists:
        plan = graphfit.place(entry.model, targets, shapes=shapes, verify=False)
        search = Search(original, Options(targets), None)
        plain = Search(original, Options(map(with_tacs_rewrites, search.targets.competing)), None)
        rivals = [evaluate(s.costs, pick(s)) for s, pick in ((plain, first_fit), (plain, tac), (search, tac))]
        ratios.append(tuple(rival.cost.seconds / plan.summary.cost for rival in rivals))
        error = max(sample_errors(expected, graphfit.load(plan).run(None, feed)))
        cells = [f"{ratio:.2f}x, {len(r.stages.pieces)}" for ratio, r in zip(ratios[-1], rivals, strict=True)]
        illegal = illegal_ops(plan, search.targets.by_name)
        row = entry.name, targets, len(plan.summary.stages), *cells, f"{plan.summary.gap:.2%}", f"{error:.0e}"
        print("|", " | ".join(map(str, (*row, len(illegal)))), "|", *illegal[:1], flush=True)
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=arguments.models, default=",".join(NAMES))
    parser.add_argument("--targets", action="append", help="A list of targets. Repeat it for more.")
    options = parser.parse_args()
    print(f"| Model | Targets | Stages | {' | '.join(RIVALS)} | Gap | Error | Illegal ops |")
    ratios = [pair for entry in options.models for pair in compare(entry, options.targets or TARGET_LISTS)]
    for name, column in zip(RIVALS, zip(*ratios, strict=True), strict=True):
        print(f"{name}: least {min(column):.6f}x, geometric mean {statistics.geometric_mean(column):.2f}x")


if __name__ == "__main__":
    main()
