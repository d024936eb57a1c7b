"""What a search needs before its first candidate: the original to compare with, and the rules of judging."""

from pathlib import Path

import msgspec

from graphfit.formats import write_model
from graphfit.measure.bench import Workplace
from graphfit.measure.cache import Cache
from graphfit.measure.clock import Clock
from graphfit.measure.lab import Lab
from graphfit.pipeline.checkable import require_telling
from graphfit.plan.schema import Route, Stage
from graphfit.tuning.examiner import Protocol
from graphfit.tuning.request import Request
from graphfit.tuning.traffic import Parts

_MAX_TIMING_FEEDS = 16


def write_original(request: Request, folder: Path) -> tuple[Route, Route]:
    """The routes that run it on its reference engine: with that engine's own rewrites, and without."""
    inputs, outputs = [port.name for port in request.inputs], [port.name for port in request.outputs]
    dialect = request.dialect
    write_model(request.model, folder / (file := f"original{dialect.suffix}"))
    stage = Stage(dialect.reference_target, inputs, outputs, file, threads=request.threads)
    return Route([stage]), Route([msgspec.structs.replace(stage, options=dialect.reference_options())])


def workplace(request: Request, folder: Path, unfed: list[str]) -> Workplace:
    if has_draws := any(map(request.dialect.is_random, request.model.graph)):
        request.notes.append(
            "The model draws random numbers. Errors and times were measured with the same draws for all "
            "runners. The plan draws new ones on each call."
        )
    fed = [port.name for port in request.inputs if port.name not in unfed]
    return Workplace(folder, fed, [port.name for port in request.outputs], has_draws)


def time_original(request: Request, lab: Lab, cache: Cache) -> float:
    """On a typical sample. The first run also proves that the model runs, and sets the lab's patience."""
    watch = Clock()
    [typical] = request.traffic.spread(list(request.traffic.sizes), 1)
    lab.original_outputs(typical)
    lab.patience = min(60, 15 + request.options.time_limit / 5) + 50 * watch.elapsed
    if (seconds := cache.get("seconds", float)) is None:  # It decides the parts, so it must repeat.
        watch = Clock()
        lab.run_original(request.samples[typical])
        cache.put("seconds", seconds := watch.elapsed)
    return seconds


def protocol_for(request: Request, original_seconds: float, timing_seconds: float) -> Protocol:
    traffic, limit = request.traffic, request.options.time_limit
    affordable = max(8, int(0.05 * limit / original_seconds) // 4 * 4)  # Runs of the original for each part.
    if request.parts:
        calibration, search, confirmation = request.parts
        parts = Parts(calibration[: 2 * affordable], search[:affordable], confirmation[:affordable])
    else:
        parts = Parts([], traffic.spread(list(traffic.sizes), min(affordable // 4, 32)), [])
    groups = traffic.groups()
    return Protocol(
        parts,
        groups if len(groups) > 1 else (),
        request.rounding,
        request.max_bytes,
        callers=request.threads if request.options.objective == "throughput" else 1,
        timing_seconds=min(timing_seconds, limit / 200),
    )


def require_telling_outputs(request: Request, lab: Lab, parts: Parts) -> None:
    limits = zip(lab.place.outputs, request.judge.limits, strict=True)
    budgeted = [name for name, limit in limits if limit != request.rounding]
    judged = parts.confirmation or parts.search
    require_telling(lab.place.outputs, map(lab.original_outputs, judged), budgeted)


def samples_to_time(request: Request, original_seconds: float) -> list[int]:
    sizes = request.traffic.sizes
    if not request.has_samples:
        return [max(sizes, key=sizes.__getitem__)]
    # Engines are slower when the shape differs from the last call's, so varied samples are timed in turn.
    least, most = (3, _MAX_TIMING_FEEDS) if len(set(sizes.values())) > 1 else (1, 4)
    return request.traffic.spread(list(sizes), max(least, min(most, int(0.1 / original_seconds))))
