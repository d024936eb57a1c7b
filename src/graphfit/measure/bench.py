"""What the worker process does with candidate routes: compile, run, time and profile them."""

import statistics
import time
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from graphfit.engines import cpu
from graphfit.engines.contract import Call, Compiled, Feed, Kernel, engine
from graphfit.files import Scratch
from graphfit.measure.timing import Timing, time_interleaved
from graphfit.plan.executor import chain, compile_stage, failure_of, route_call, settings_of, stage_callers
from graphfit.plan.schema import Route, Stage

# Compiled stages stay for later calls, up to this much in model files, or this many.
_KEPT_BYTES = 1 << 30
_KEPT_STAGES = 64
_compiled: OrderedDict[bytes, tuple[Compiled, int]] = OrderedDict()


class Workplace(NamedTuple):
    """Where a search keeps its stage files, and what its model takes and gives."""

    folder: Path
    inputs: list[str]
    outputs: list[str]
    has_draws: bool = False  # Its random numbers are then pinned, so that results and times compare.


def _compile_stage(place: Workplace, stage: Stage, shares_cores: bool) -> Compiled:
    if not place.has_draws:
        return compile_stage(stage, place.folder, cpu.usable_threads(), shares_cores)
    from graphfit.formats import dialect_of, read_model  # Slow to import, and seldom needed here.

    model = read_model(place.folder / str(stage.file))
    dialect = dialect_of(model)
    with Scratch(place.folder) as folder:
        dialect.write(dialect.pinned(model), folder / str(stage.file))
        return compile_stage(stage, folder, cpu.usable_threads(), shares_cores)


def _compile(place: Workplace, routes: Sequence[Route]) -> list[list[Compiled]]:
    def key(stage: Stage, route: Route) -> bytes:
        return msgspec.json.encode([stage, len(route.all_stages) > 1])

    needed = {key(stage, route): (stage, route) for route in routes for stage in route.all_stages}
    for name, (stage, route) in needed.items():
        if name not in _compiled:
            size = sum(path.stat().st_size for path in place.folder.glob(f"{stage.file}*"))
            size *= 1 + len(stage.lengths.sizes) if stage.lengths else 1
            _compiled[name] = (
                _compile_stage(place, stage, len(route.all_stages) > 1),
                size,
            )
        _compiled.move_to_end(name)
    while len(_compiled) > len(needed) and (
        len(_compiled) > _KEPT_STAGES or sum(size for _, size in _compiled.values()) > _KEPT_BYTES
    ):
        _compiled.popitem(last=False)
    return [[_compiled[key(stage, route)][0] for stage in route.all_stages] for route in routes]


def _calls(place: Workplace, routes: Sequence[Route]) -> list[Call]:
    compiled = _compile(place, routes)
    return [
        route_call(route, stages, place.inputs, place.outputs)
        for route, stages in zip(routes, compiled, strict=True)
    ]


_latest: dict[bytes, Call] = {}


def run(place: Workplace, route: Route, feed: Feed) -> list[Any]:
    key = msgspec.json.encode(route)
    if key not in _latest:
        _latest.clear()
        _latest[key] = _calls(place, [route])[0]
    return _latest[key](feed)


def load_alone(place: Workplace, route: Route) -> None:
    """Compile `route` for `run`, in place of all that was compiled before."""
    _latest.clear()
    _compiled.clear()
    _compile(place, [route])


def time_routes(
    place: Workplace, routes: Sequence[Route], feeds: Sequence[Feed], seconds: float, callers: int = 1
) -> list[Timing]:
    return time_interleaved(_calls(place, routes), feeds, seconds, callers)


def time_stages(
    place: Workplace, routes: Sequence[Route], feeds: Sequence[Feed], seconds: float
) -> list[list[float]]:
    """Seconds in each stage of each route. A stage timed alone would find its weights in the caches."""
    logs: list[list[list[float]]] = [[[] for _ in route.stages] for route in routes]

    def logged(call: Call, log: list[float]) -> Call:
        def timed(feed: Feed) -> list[Any]:
            start = time.perf_counter()
            outputs = call(feed)
            log.append(time.perf_counter() - start)
            return outputs

        return timed

    chains = []
    for route, compiled, route_logs in zip(routes, _compile(place, routes), logs, strict=True):
        callers = stage_callers(route.stages, compiled, place.outputs)
        calls = [logged(call, log) for call, log in zip(callers, route_logs, strict=True)]
        chains.append(chain(route.stages, calls, place.outputs))
    try:
        time_interleaved(chains, feeds, seconds)
    except Exception as error:  # The engines' exceptions share no base class.
        raise failure_of(
            error, [stage for route in routes for stage in route.stages], "Timing failed"
        ) from error
    return [[statistics.median(log[len(feeds) :]) for log in route_logs] for route_logs in logs]


def profile(place: Workplace, route: Route, feeds: Sequence[Feed]) -> list[Kernel]:
    """The kernels that the engines really ran for this route, with their times."""
    kernels, values = [], [dict(feed) for feed in feeds]
    try:
        for index, stage in enumerate(route.stages):
            inputs = [{name: known[name] for name in stage.inputs if name in known} for known in values]
            runtime = engine(stage.engine)
            kernels += runtime.profile(place.folder / str(stage.file), settings_of(stage), inputs)
            if index + 1 < len(route.stages):
                call = _compile(place, [route])[0][index].caller()
                for known, feed in zip(values, inputs, strict=True):
                    known.update(zip(stage.outputs, call(feed), strict=True))
    except Exception as error:
        raise failure_of(error, route.stages, "Profiling failed") from error
    return kernels
