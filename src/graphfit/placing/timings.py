"""Times of ops to fit costs to: measured on an engine target, or read from a user's table."""

import contextlib
import csv
import io
import math
import re
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from graphfit.engines.contract import Call, Feed
from graphfit.errors import InputError
from graphfit.formats import dialect_of, write_model
from graphfit.graph.inputs import runnable_feeds
from graphfit.graph.pieces import extract, with_input_shapes
from graphfit.measure.clock import Clock
from graphfit.measure.timing import wait_until_idle
from graphfit.placing.study import Original, Study
from graphfit.plan.executor import compile_stage
from graphfit.plan.schema import Stage
from graphfit.targets.contract import EngineTarget
from graphfit.targets.described.files import check_op_names, read_text, suggestion
from graphfit.targets.described.op import Op, Tensor

# Engines fuse ops, so single ones say little. Runs of several lengths tell ops apart and keep fusions.
_RUNS = (1, 5, 23)
_ROUNDS, _SECONDS = 7, 0.5  # The least for each length of runs.
_MICROSECONDS = {"ns": 1e-3, "us": 1, "µs": 1, "ms": 1e3, "s": 1e6, "seconds": 1e6}
_COUNTS = ("multiply_adds", "input_elements", "output_elements")


class Timed(NamedTuple):
    ops: list[Op]
    microseconds: float
    crossing: int | None = (
        None  # For a call of its own: the bytes that go in and out, if it is part of a model.
    )
    model: str | None = None  # Set if the ops are this whole model.


def _typical_feed(original: Original) -> Feed:
    if original.samples and original.traffic:
        shapes = original.traffic.shapes
        return original.samples[next(index for index in shapes if shapes[index] == original.typical)]
    sized = with_input_shapes(original.model, original.typical)
    return runnable_feeds(sized, dialect_of(sized).runner(sized))[0][0]


def _median_seconds(calls: Sequence[tuple[Call, Feed]]) -> np.ndarray:
    """The calls run in turn, as in the model. Repeated alone, each would find its weights in the caches."""
    marks, clock = list[list[float]](), Clock(_SECONDS)
    while len(marks) < _ROUNDS or clock.left > 0:
        marks.append([time.perf_counter()])
        for call, feed in calls:
            call(feed)
            marks[-1].append(time.perf_counter())
    return np.median(np.diff(marks), axis=0)


def measure(original: Original, target: EngineTarget, threads: int) -> Iterator[Timed]:
    """The whole model, and runs of its ops, each fed with what the ones before it made."""
    study = Study(original.optimized([], ()), original.typical)
    model, feed = study.rw.finish(), _typical_feed(original)
    settings: dict[str, Any] = {"precision": target.float_precisions()[0], "threads": threads}
    with tempfile.TemporaryDirectory(prefix="graphfit-") as folder:
        for count in _RUNS if study.units else ():
            values, calls, runs = dict(feed), [], []
            for run in filter(len, np.array_split(np.arange(len(study.units)), count)):
                units, file = study.units[run[0] : run[-1] + 1], f"{count}-{run[0]}{study.rw.dialect.suffix}"
                piece = extract(model, [node for unit in units for node in unit.nodes])
                write_model(piece, Path(folder, file))
                given = {str(v.name): values[str(v.name)] for v in piece.graph.inputs if v.name in values}
                outputs = [str(value.name) for value in piece.graph.outputs]
                stage = Stage(target.name, list(given), outputs, file, **settings)
                call = compile_stage(stage, Path(folder), threads, count > 1).caller()
                values.update(zip(outputs, results := call(given), strict=True))
                crossing = sum(getattr(array, "nbytes", 0) for array in (*given.values(), *results))
                calls.append((call, given))
                runs.append(([unit.op for unit in units], crossing))
            wait_until_idle()
            for (ops, crossing), seconds in zip(runs, _median_seconds(calls).tolist(), strict=True):
                is_whole = count == 1
                yield Timed(
                    ops, 1e6 * seconds, 0 if is_whole else crossing, original.name if is_whole else None
                )


def _number(text: str, where: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (number := float(text)) < math.inf:
            return number
    raise InputError(f"{where}: {text!r} is no number from 0 up. Write it without separators or a unit.")


def _count(text: str, where: str) -> int:
    if re.fullmatch(r"\d{1,3}\.\d{3}", text):
        raise InputError(f"{where}: {text!r} may or may not be in thousands. Write a whole number.")
    return round(_number(text or "0", where))


def _counted_op(row: dict[str, str], where: str) -> Op:
    check_op_names([row["op"]], where, "op")
    products, read, made = (_count(row.get(key, ""), f"{where}, {key}") for key in _COUNTS)
    return Op(
        (row["op"],),
        "float32",
        (Tensor("float32", (read,)),),
        (Tensor("float32", (made,)),),
        multiply_adds=products,
    )


def read_timings(path: Path, original: Original | None) -> Iterator[Timed]:
    """Each row gives a time, and names a node of `original` or else states an op and its counts."""
    text = read_text(path).lstrip()
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    rows = [
        [cell.strip() for cell in row]
        for row in csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    ]
    header = [
        re.sub(r"\W+", "_", name.lower()).strip("_").removeprefix("time_") for name in (rows or [[]])[0]
    ]
    unit = next((name for name in header if name in _MICROSECONDS), None)
    if unit is None or not ("node" in header if original else "op" in header):
        raise InputError(
            f"{path} needs a header with a time (us, ms or seconds), and with `node` if a model is given "
            f"or else with `op` and any of {', '.join(_COUNTS)}."
        )
    units = Study(original.model.clone(), original.typical).units if original else []
    ops = {each.name: each.op for each in units}
    for line, cells in enumerate(rows[1:], 2):
        if not any(cells):
            continue
        row, where = dict.fromkeys(header, "") | dict(zip(header, cells, strict=False)), f"{path}, row {line}"
        if any(cells[len(header) :]):
            raise InputError(f"{where} has more cells than the header. Correct it.")
        if original and row["node"] not in ops:
            raise InputError(
                f"{where}: the model has no op named {row['node']!r}. {suggestion(row['node'], ops)}"
            )
        if delimiter == ";":  # Then a comma is a decimal one.
            row[unit] = row[unit].replace(",", ".")
        op = ops[row["node"]] if original else _counted_op(row, where)
        yield Timed([op], _number(row[unit], f"{where}, {unit}") * _MICROSECONDS[unit])
