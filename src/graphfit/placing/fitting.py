"""`fit`: a description whose costs are fitted to times, by least relative error."""

import dataclasses
import logging
import os
import statistics
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path

import msgspec

from graphfit.engines import cpu
from graphfit.errors import InputError
from graphfit.files import replacing
from graphfit.formats import ModelSource, dialect_of
from graphfit.formats.samples import SampleSource
from graphfit.measure.clock import Clock
from graphfit.placement.program import Program
from graphfit.placing.study import Original
from graphfit.placing.timings import Timed, measure, read_timings
from graphfit.targets.contract import EngineTarget
from graphfit.targets.described import DescribedTarget, Description, Op
from graphfit.targets.described.files import as_toml, converted, is_op_name
from graphfit.targets.described.op import PRODUCT_NAMES, PRODUCTS
from graphfit.targets.described.schema import ANY_OP, MICROSECONDS, Entry, Pricing, Rates
from graphfit.targets.registry import TargetName, default_registry

_log = logging.getLogger("graphfit")
MARK = "# Fitted by graphfit"
# How strongly the rates of each op are drawn to those of its family. A run's time could be any of its ops'.
_PULL_ALONE, _PULL_IN_RUNS = 0.1, 1.0
_WHOLE_WEIGHT = 5  # A whole model counts for this many runs of ops.
_FOLDS = 4
_LAUNCH, _CUT, _CROSSING = "launch", "cut", "crossing"


@dataclasses.dataclass(frozen=True)
class Fit:
    """The errors are medians of |estimated / measured - 1|."""

    description: Description
    timings: int
    error: float
    held_out_error: float | None  # Of each time, by a fit that did not see it.
    models: list[tuple[str, float, float]]  # Name, measured microseconds, estimated microseconds.

    @property
    def target(self) -> DescribedTarget:
        return DescribedTarget(self.description)

    def save(self, path: str | os.PathLike[str]) -> None:
        with replacing(Path(path)) as file:
            file.write_text(
                f"{MARK}, with a median error of {self.error:.1%}.\n{as_toml(self.description)}", "utf-8"
            )


def _name(op: Op) -> str:
    general = op.kind if is_op_name(op.kind) else op.names[0]
    return next((name for name in op.names if name in PRODUCT_NAMES), general)


def _family(name: str) -> str:
    return "products" if name in PRODUCT_NAMES else "others"


def _terms(timed: Timed, pricing: Pricing) -> dict[Hashable, float]:
    """What each rate is multiplied by."""
    terms: dict[Hashable, float] = Counter()  # type: ignore[assignment]
    for op in (each for outer in timed.ops for each in (outer, *outer.inner)):
        name, factor = _name(op), pricing.scale * pricing.factors.get(op.precision, 1)
        terms[name, "fixed"] += pricing.scale
        terms[name, "per_operation"] += factor * op.operations * timed.has_operations
        if name in PRODUCT_NAMES or not timed.has_operations:
            terms[name, "per_input_element"] += factor * op.input_elements
            terms[name, "per_output_element"] += factor * op.output_elements
    if timed.crossing is not None:
        # What a cut adds, such as waking threads or a new layout, must not be blamed on the ops beside it.
        terms |= {_LAUNCH: 1, _CUT: timed.model is None, _CROSSING: timed.crossing}
    return {key: amount for key, amount in terms.items() if amount}


def _fitted_rates(timings: Sequence[Timed], pricing: Pricing) -> dict[Hashable, float]:
    """By (op or family, key of Rates)."""
    rows = [{key: n / each.microseconds for key, n in _terms(each, pricing).items()} for each in timings]
    weights = [_WHOLE_WEIGHT if each.model else 1 for each in timings]
    pulls = [_PULL_IN_RUNS if len(each.ops) > 1 else _PULL_ALONE for each in timings]
    sizes: dict[Hashable, float] = {}
    for key, amount in (item for row in rows for item in row.items()):
        for each in (key, (_family(key[0]), key[1])) if isinstance(key, tuple) else (key,):
            sizes[each] = max(sizes.get(each, 0), amount)
    # Scaled so that each variable is the largest share of any time that its term explains.
    program = Program()
    columns = {key: program.variable() for key in sizes}

    def penalize(terms: Mapping[int, float], goal: float, weight: float) -> None:
        slack = program.variable(weight), program.variable(weight)
        program.row([*terms, *slack], [*terms.values(), 1, -1], goal, goal)

    for row, weight in zip(rows, weights, strict=True):
        penalize({columns[key]: amount / sizes[key] for key, amount in row.items()}, 1, weight)
    for key in dict.fromkeys(key for row in rows for key in row if isinstance(key, tuple)):
        family = _family(key[0]), key[1]
        pull = sum(each * row.get(key, 0) for each, row in zip(pulls, rows, strict=True)) / sizes[key]
        penalize({columns[key]: 1, columns[family]: -sizes[key] / sizes[family]}, 0, pull)
    values = program.minimize(Clock(60)).values
    assert values is not None, "any rates are a solution"
    return {key: float(f"{max(0, values[column]) / sizes[key]:.4g}") for key, column in columns.items()}


def _estimate(timed: Timed, rates: Mapping[Hashable, float], pricing: Pricing) -> float:
    def rate(key: Hashable) -> float:
        return rates.get(key, rates.get((_family(key[0]), key[1]), 0) if isinstance(key, tuple) else 0)

    return sum(rate(key) * amount for key, amount in _terms(timed, pricing).items())


def _errors(timings: Sequence[Timed], rates: Mapping[Hashable, float], pricing: Pricing) -> list[float]:
    return [abs(_estimate(each, rates, pricing) / each.microseconds - 1) for each in timings]


def _described(
    base: Description, timings: Sequence[Timed], rates: Mapping[Hashable, float], is_new: bool
) -> Description:
    def rates_of(name: str) -> Rates:
        return Rates(*(rates.get((name, key), 0) for key in Rates.__struct_fields__))

    target, ops, pricing = DescribedTarget(base), dict(base.ops), base.cost
    if is_new:  # Ops that were not timed get the rates of their family, or else of the other one.
        timed = {_family(_name(op)) for each in timings for op in each.ops}
        ops |= dict.fromkeys(PRODUCTS, Entry(cost=rates_of("products" if "products" in timed else "others")))
        pricing = msgspec.structs.replace(pricing, op=rates_of("others" if "others" in timed else "products"))
    for op in (op for each in timings for op in each.ops):
        listed, supported = target.entry(op)
        if supported is not None and is_op_name(_name(op)):
            entry = base.ops.get(listed, base.ops.get(ANY_OP))
            cost = rates_of(_name(op))
            fitted = (
                msgspec.structs.replace(entry, cost=cost) if isinstance(entry, Entry) else Entry(cost=cost)
            )
            ops[listed if listed == op.names[0] else _name(op)] = fitted
    if _LAUNCH in rates:
        pricing = msgspec.structs.replace(pricing, launch=rates[_LAUNCH], launch_us=0)
    return msgspec.structs.replace(base, ops=ops, cost=msgspec.structs.replace(pricing, source="measured"))


def fit_timings(timings: Sequence[Timed], base: Description, is_new: bool = True) -> Fit:
    """Unless it `is_new`, `base` keeps its costs for the ops that were not timed."""
    timings, pricing = [each for each in timings if each.microseconds > 0], base.cost
    if not timings:
        raise InputError(
            "There is no time above zero to fit costs to. Give a model or a table that has some."
        )
    rates, held_out = _fitted_rates(timings, pricing), list[float]()
    for fold in range(_FOLDS if len(timings) >= 2 * _FOLDS else 0):
        others = [each for index, each in enumerate(timings) if index % _FOLDS != fold]
        held_out += _errors(timings[fold::_FOLDS], _fitted_rates(others, pricing), pricing)
    return Fit(
        _described(base, timings, rates, is_new),
        len(timings),
        statistics.median(_errors(timings, rates, pricing)),
        statistics.median(held_out) if held_out else None,
        [(each.model, each.microseconds, _estimate(each, rates, pricing)) for each in timings if each.model],
    )


def fit(
    models: Sequence[ModelSource] = (),
    *,
    target: TargetName | None = None,
    timings: str | os.PathLike[str] | None = None,
    base: TargetName | None = None,
    name: str | None = None,
    samples: SampleSource | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    threads: int | None = None,
) -> Fit:
    """Costs fitted to `models` as timed on the engine `target`, or else to a CSV file of `timings`.

    The result has the ops and limits of the described target `base`. Without one, it takes every op.
    """
    models = models if isinstance(models, list | tuple) else [models]  # type: ignore[list-item]
    if (timings and (target or len(models) > 1)) or not (timings or models):
        raise InputError("Give models to time on --target, or else --timings with at most one model.")
    start = base and default_registry().find(base)
    if start and not (isinstance(start, DescribedTarget) and start.unit == MICROSECONDS):
        raise InputError(
            f"The base {start.name!r} is no description with costs in microseconds. Choose another."
        )
    originals, device = [Original(model, shapes or {}, samples) for model in models], None
    if timings:
        times, default_name = list(read_timings(Path(timings), originals[0] if originals else None)), "fitted"
    else:
        engine, times = default_registry().find(target or dialect_of(originals[0].model).reference_target), []
        if not isinstance(engine, EngineTarget):
            raise InputError(f"The target {engine.name!r} has no engine here to be timed on. Give --timings.")
        for original in originals:
            default_registry().listed(engine, dialect_of(original.model).name)
            times += measure(original, engine, min(threads or cpu.usable_threads(), cpu.usable_threads()))
            _log.info("Timed %s", original.name)
        default_name, device = f"fitted-{engine.name.replace(':', '-')}", engine.device
    if isinstance(start, DescribedTarget):
        table = msgspec.to_builtins(start.description)
    else:
        table = {"name": default_name, "device": device, "rewrites": [], "ops": {ANY_OP: True}}
    return fit_timings(
        times, converted(table | ({"name": name} if name else {}), Description, "--name"), not start
    )
