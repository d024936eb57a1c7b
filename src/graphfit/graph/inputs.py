"""Made-up inputs that suit a model, for comparing two forms of it when there are no samples."""

import dataclasses
from typing import Any

import numpy as np
import onnx_ir as ir

from graphfit.engines.contract import Call, Feed
from graphfit.errors import EngineError
from graphfit.graph.dialect import EndlessLoop


@dataclasses.dataclass(frozen=True)
class _Guess:
    batch: int
    length: int  # The first free size past the batch.
    spread: int  # How much each further free size adds, so that two axes that are mixed up show.
    largest_int: int
    positive: bool = False


# A model says little about the inputs that it takes, so these go from telling to safe.
_GUESSES = (
    _Guess(2, 5, 2, 9),
    _Guess(1, 64, 32, 2, positive=True),
    _Guess(3, 3, 0, 1),
    _Guess(1, 32, 0, 1),
    _Guess(1, 1, 0, 1, positive=True),
    _Guess(1, 224, 0, 1),
    _Guess(1, 512, 0, 0),
)
_WANTED = 3
_MAX_ELEMENTS = 1 << 26


def runnable_feeds(model: ir.Model, run: Call, seed: int = 0) -> list[tuple[Feed, list[Any]]]:
    """A few seeded feeds on which `run` succeeds, each with its outputs. Raises EngineError if none does."""
    random = np.random.default_rng(seed)
    cases: list[tuple[Feed, list[Any]]] = []
    failure = None
    for index, guess in enumerate(_GUESSES):
        if len(cases) >= (_WANTED if index < _WANTED else 1):
            break
        try:
            feed = _feed(model, guess, random, override=bool(cases))
            cases.append((feed, run(feed)))
        except EngineError as error:
            failure = failure or error
            if isinstance(error, EndlessLoop):
                break
    if not cases and failure is not None:
        raise failure
    return cases


def _feed(model: ir.Model, guess: _Guess, random: np.random.Generator, override: bool) -> Feed:
    sizes: dict[object, int] = {}
    feed: dict[str, Any] = {}
    for value in model.graph.inputs:
        name = value.name or ""
        if value.const_value is not None:
            if override and value.const_value.dtype.is_floating_point():
                default = value.const_value.numpy()
                feed[name] = np.asarray(default * random.uniform(0.5, 1.5, default.shape), default.dtype)
            continue
        arrays = [
            _array(value, _shape(value, guess, sizes), guess, random) for _ in range(1 + _is_sequence(value))
        ]
        feed[name] = arrays if _is_sequence(value) else arrays[0]
    return feed


def _is_sequence(value: ir.Value) -> bool:
    inner = value.type.elem_type if isinstance(value.type, ir.OptionalType) else value.type
    return isinstance(inner, ir.SequenceType)


def _shape(value: ir.Value, guess: _Guess, sizes: dict[object, int]) -> list[int]:
    shape = []
    for axis, dim in enumerate([None] if value.shape is None else value.shape):
        if isinstance(dim, int) and dim >= 0:
            shape.append(dim)
            continue
        key = getattr(dim, "value", None) or axis
        others = sum(size != guess.batch for size in sizes.values())
        shape.append(
            sizes.setdefault(key, guess.batch if axis == 0 else guess.length + guess.spread * others)
        )
    if np.prod(shape, dtype=float) > _MAX_ELEMENTS:
        raise EngineError(f"the input {value.name!r} is too large to make up")
    return shape


def _array(value: ir.Value, shape: list[int], guess: _Guess, random: np.random.Generator) -> np.ndarray:
    dtype = value.dtype
    if not dtype:
        raise EngineError(f"the input {value.name!r} is of no type that can be made up")
    if dtype == ir.DataType.STRING:
        return np.asarray(random.choice(["a", "graph", "Fits here"], shape), dtype=object)
    elements: np.ndarray
    if "mask" in (value.name or "").lower() and shape:
        elements = np.ones(shape)
        elements[..., shape[-1] // 2 + 1 :][1:] = 0  # The first row is whole, and the others are padded.
    elif dtype == ir.DataType.BOOL:
        elements = random.integers(0, 2, shape) if np.prod(shape) > 1 else np.full(shape, guess.positive)
    elif dtype.is_integer():
        largest = 127 if dtype.bitwidth == 8 and guess.largest_int > 1 else _largest_index(value, guess)
        elements = random.integers(0, largest + 1, shape) if np.prod(shape) > 1 else np.full(shape, largest)
    else:
        elements = random.uniform(0.1, 1, shape) if guess.positive else random.normal(size=shape)
    return np.asarray(elements).astype(dtype.numpy())


def _largest_index(value: ir.Value, guess: _Guess) -> int:
    """Token ids and the like cover the smallest table that they look up."""
    tables = [reader.inputs[0] for reader, index in value.uses() if reader.op_type == "Gather" and index == 1]
    rows = [table.const_value.shape.numpy()[0] for table in tables if table and table.const_value is not None]
    return min(rows) - 1 if rows and guess.largest_int > 1 else guess.largest_int
