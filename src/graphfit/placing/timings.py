"""Times of ops to fit costs to: measured on an engine target, or read from a user's table."""

import contextlib
import csv
import io
import logging
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from graphfit.engines.contract import Call, Feed
from graphfit.errors import InputError
from graphfit.files import Scratch
from graphfit.formats import write_model
from graphfit.formats.tflite.vocabulary import SHARED
from graphfit.graph.inputs import runnable_feeds
from graphfit.graph.pieces import extract, with_input_shapes
from graphfit.measure.clock import Clock
from graphfit.measure.timing import wait_until_idle
from graphfit.measure.worker import Worker
from graphfit.pipeline.isolated import IsolatedRunner
from graphfit.pipeline.verify import LOOP_SECONDS
from graphfit.placing.study import Original, Study
from graphfit.plan.executor import compile_stage
from graphfit.plan.schema import Stage
from graphfit.targets.contract import EngineTarget
from graphfit.targets.described.files import check_op_names, read_text, suggestion
from graphfit.targets.described.op import PRODUCT_NAMES, Op, Tensor

_log = logging.getLogger("graphfit")
# Engines fuse ops, so single ones say little. Runs of several lengths tell ops apart and keep fusions.
_RUNS = (1, 5, 23)
_ROUNDS, _SECONDS = 7, 0.5  # The least for each length of runs.
_MICROSECONDS = {"ns": 1e-3, "us": 1, "µs": 1, "μs": 1, "ms": 1e3, "s": 1e6, "seconds": 1e6}
_COUNTS = ("multiply_adds", "input_elements", "output_elements")
_SMALLEST, _LARGEST = 1e-12, 1e18  # Of a time or a count that is not zero.


class Timed(NamedTuple):
    ops: list[Op]
    microseconds: float
    crossing: int | None = None  # For a call of its own: the bytes that go in and out of a model's part.
    model: str | None = None  # Set if the ops are this whole model.
    has_operations: bool = True  # False for counts from a table that do not tell an op's operations.


def _typical_feed(original: Original) -> Feed:
    if original.samples and original.traffic:
        shapes = original.traffic.shapes
        return original.samples[next(index for index in shapes if shapes[index] == original.typical)]
    sized = with_input_shapes(original.model, original.typical)
    with contextlib.closing(Worker()) as worker:
        return runnable_feeds(sized, IsolatedRunner(worker, sized, LOOP_SECONDS))[0][0]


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
    study = Study(original.optimized([], ()).model, original.typical)
    model, feed = study.rw.finish(), _typical_feed(original)
    settings: dict[str, Any] = {"precision": target.float_precisions()[0], "threads": threads}
    with Scratch() as folder:
        for count in _RUNS if study.units else ():
            values, calls, runs = dict(feed), [], []
            for run in filter(len, np.array_split(np.arange(len(study.units)), count)):
                units, file = study.units[run[0] : run[-1] + 1], f"{count}-{run[0]}{study.rw.dialect.suffix}"
                piece = extract(model, [node for unit in units for node in unit.nodes])
                for value in (each for each in piece.graph.inputs if each.type is None):
                    # The op that made it has no schema here, but it has just been run.
                    value.dtype = ir.DataType.from_numpy(values[str(value.name)].dtype)
                write_model(piece, Path(folder, file))
                given = {str(v.name): values[str(v.name)] for v in piece.graph.inputs if v.name in values}
                outputs = [str(value.name) for value in piece.graph.outputs]
                stage = Stage(target.name, list(given), outputs, file, **settings)
                call = compile_stage(stage, folder, threads, count > 1).caller()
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
        if (number := float(text)) == 0 or _SMALLEST <= number <= _LARGEST:
            return number
    raise InputError(
        f"{where}: {text!r} is no number from 0 up, or is out of range. "
        "Write it without separators or a unit."
    )


def _count(text: str, where: str) -> int:
    if re.fullmatch(r"\d{1,3}\.\d{3}", text):
        raise InputError(f"{where}: {text!r} may or may not be in thousands. Write a whole number.")
    return round(_number(text or "0", where))


def _counted(row: dict[str, str], microseconds: float, where: str) -> Timed:
    check_op_names([name := row["op"]], where, "op")
    products, read, made = (_count(row.get(key, ""), f"{where}, {key}") for key in _COUNTS)
    names = (name, PRODUCT_NAMES[name]) if PRODUCT_NAMES.get(name, name) != name else (name,)
    tensors = (Tensor("float32", (read,)),), (Tensor("float32", (made,)),)
    # In a model, only products have multiply-adds, and a pool has more operations than results.
    has_operations = bool(products) and SHARED.get(name, name) in PRODUCT_NAMES
    return Timed(
        [Op(names, "float32", *tensors, multiply_adds=products)], microseconds, has_operations=has_operations
    )


def _rows(path: Path) -> tuple[list[list[str]], str]:
    """The cells of a table, and what divides them."""
    text = read_text(path)
    delimiter = max(",;\t", key=text.strip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        return [[cell.strip() for cell in row] for row in reader], delimiter
    except csv.Error as error:
        raise InputError(
            f"{path} is no valid table: {error}. Look for a quote that is not closed."
        ) from error


def read_timings(path: Path, original: Original | None) -> Iterator[Timed]:
    """Each row gives a time, and names a node of `original` or else states an op and its counts."""
    rows, delimiter = _rows(path)
    filled = ((line, cells) for line, cells in enumerate(rows, 1) if any(cells))
    header = [
        re.sub(r"\W+", "_", name.lower()).strip("_").removeprefix("time_")
        for name in next(filled, (0, []))[1]
    ]
    times = [name for name in header if name in _MICROSECONDS]
    if len(times) != 1 or ("node" if original else "op") not in header:
        raise InputError(
            f"{path} needs a header with one time (us, ms or seconds), and with `node` if a model is given "
            f"or else with `op` and any of {', '.join(_COUNTS)}."
        )
    if twice := next((name for name in ("node", "op", *_COUNTS) if header.count(name) > 1), None):
        raise InputError(f"{path} has two columns named {twice!r}. Keep one.")
    if not original and set(header).isdisjoint(_COUNTS):
        _log.warning(
            "%s has none of the columns %s, so each op gets one fixed cost.", path, ", ".join(_COUNTS)
        )
    units = Study(original.model.clone(), original.typical).units if original else []
    unit, ops = times[0], {each.name: each.op for each in units}
    for line, cells in filled:
        row, where = dict.fromkeys(header, "") | dict(zip(header, cells, strict=False)), f"{path}, row {line}"
        if any(cells[len(header) :]):
            raise InputError(f"{where} has more cells than the header. Correct it.")
        if original and row["node"] not in ops:
            raise InputError(
                f"{where}: the model has no op named {row['node']!r}. {suggestion(row['node'], ops)}"
            )
        if delimiter == ";":  # Then a comma is a decimal one.
            row[unit] = row[unit].replace(",", ".")
        microseconds = _number(row[unit], f"{where}, {unit}") * _MICROSECONDS[unit]
        yield Timed([ops[row["node"]]], microseconds) if original else _counted(row, microseconds, where)
