"""Every layer in int8, with no search and no budget, against NNCF's more accurate mode, on OpenVINO."""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks import machine
from benchmarks.arguments import models
from benchmarks.corpus import NAMES, Entry, read_feeds
from benchmarks.peers.catalog import Runner, available_peers
from benchmarks.peers.store import Store
from benchmarks.scoreboard import markdown, timing
from benchmarks.scoreboard.scores import Result, geometric_mean
from graphfit.formats import dialect_of
from graphfit.measure.clock import Clock
from graphfit.pipeline import optimize
from graphfit.placement.alternatives import Alternative, Placement
from graphfit.placement.layout import Layout
from graphfit.placement.merge import Builder, Settings
from graphfit.plan.executor import compile_stage, route_call
from graphfit.precision.recipes import STATIC, Needs, make_recipes
from graphfit.tuning.request import Options, Request

TARGET = "openvino:cpu"
GROUP = 128
PRECISIONS = {"float32": "f32", "bfloat16": "bf16"}
FEEDS_TIMED = 16
NOTE = """Ratios are graphfit's error over NNCF's, and its speed over NNCF's, on the fresh samples.
In graphfit, products of two activations (attention) stay in float; NNCF quantizes them too.
"static" has calibrated grids everywhere. In "mixed", each matrix product whose estimated error on its
static grid is above the mean of the model's layers finds its grids at run time."""


def calibrated(request: Request, folder: Path, seconds: float) -> Builder:
    [target], model = request.targets, request.frozen_model()[0]
    model = optimize(dialect_of(model).modernized(model), verify=False, targets=request.targets).model
    layout = Layout("optimized", model, request.targets, request.traffic.shapes[request.parts.search[0]])
    style = target.int8_style()
    needs = Needs(style.weight_bits, (GROUP,), bool(style.integer_ops), grouped_scales=True)
    feeds = map(request.samples.take, (request.parts.calibration, request.parts.search))
    builder = Builder(layout, folder, request.toggles)
    builder.recipes = make_recipes(
        layout.model, layout.sites, *feeds, needs, request.judge.smooth_error, 0, Clock(seconds)
    )
    return builder


def placements(builder: Builder, precision: str) -> dict[str, Placement]:
    layout = builder.layout
    errors = {
        site: recipes.squared_error
        for site, recipes in enumerate(builder.recipes)
        if recipes and layout.takes_int8(site, TARGET)
    }
    mean = statistics.mean(each[STATIC] for each in errors.values())
    worst = {site for site, each in errors.items() if GROUP in each and each[STATIC] > mean}
    return {
        name: Placement(
            layout.everywhere(Alternative(TARGET, precision, GROUP if dynamic else 0)).pieces,
            tuple((site, GROUP if site in dynamic else STATIC) for site in errors),
        )
        for name, dynamic in {"static": set(), "mixed": worst}.items()
    }


def runner(request: Request, builder: Builder, placement: Placement, folder: Path) -> Runner:
    route = builder.route(placement, Settings(request.threads, shapes=request.traffic.fixed_sizes()))
    [stage] = route.stages
    compiled = compile_stage(stage, folder, request.threads, shares_cores=False)
    return route_call(route, [compiled], stage.inputs, [port.name for port in request.outputs])


def compare(entry: Entry, precision: str, seconds: float) -> list[tuple[Result, str, Result]]:
    """Each placement's result, how many layers it has in int8, and NNCF's result."""
    # The budget only makes the request divide its samples.
    request = Request(entry.model, Options(samples=entry.tuning, max_error=1, targets=TARGET))
    with tempfile.TemporaryDirectory() as scratch:
        builder = calibrated(request, Path(scratch), seconds)
        placed = placements(builder, precision)
        names = {placement: name for name, placement in reversed(placed.items())}  # Equal ones run once.
        runners = {name: runner(request, builder, each, Path(scratch)) for each, name in names.items()}
        store = Store(entry)
        peer = store.better_nncf(available_peers(), PRECISIONS[precision])
        errors = {name: store.fresh_error(run) for name, run in runners.items()}
        runners[peer.name] = store.load(peer, request.threads)
        feeds = timing.feeds_to_time(read_feeds(entry.fresh), runners[peer.name])[:FEEDS_TIMED]
        times = timing.measure(runners, feeds, seconds=0)
    nncf, sites = Result(peer.name, times[peer.name], store.verdict(peer).error), builder.layout.sites
    rows = []
    for name, placement in placed.items():
        recipes = [recipe for site, recipe in placement.recipes for _ in sites[site].layers]
        layers = f"{len(recipes)} of {sum(len(site.layers) for site in sites)} ({recipes.count(GROUP)})"
        rows.append((Result(name, times[names[placement]], errors[names[placement]]), layers, nncf))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.all_int8", description=__doc__)
    add = parser.add_argument
    add("--models", type=models, default=",".join(NAMES), help="default: %(default)s")
    add("--precision", choices=PRECISIONS, default="float32", help="of all that is not int8, on both sides")
    add("--time-limit", type=float, default=40, metavar="SECONDS", help="a model's recipes take up to half")
    arguments, lines, ratios = parser.parse_args(), [], {}
    for entry in arguments.models:
        for ours, layers, nncf in compare(entry, arguments.precision, arguments.time_limit):
            pair = ours.error / nncf.error, nncf.ms / ours.ms
            ratios.setdefault(ours.name, []).append(pair)
            cells = [markdown.result(ours), nncf.name, markdown.result(nncf), *map(markdown.ratio, pair)]
            lines.append([entry.name, ours.name, layers, *cells])
            print(*lines[-1], sep=", ", file=sys.stderr)
    for name, pairs in ratios.items():
        means = [markdown.ratio(geometric_mean(column)) for column in zip(*pairs, strict=True)]
        lines.append(["Geometric mean", name, *[""] * 4, *means])
    header = ["Model", "Grids", "Layers in int8 (dynamic)", "graphfit, ms (error)", "NNCF's mode"]
    header += ["NNCF, ms (error)", "Error ratio", "Speed ratio"]
    print(markdown.table(header, lines), NOTE, machine.caption(), sep="\n\n")


if __name__ == "__main__":
    main()
