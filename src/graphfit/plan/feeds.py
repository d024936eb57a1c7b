"""Whether a feed suits a model's inputs, in plain words when it does not."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphfit.engines.contract import Feed
from graphfit.errors import InputError
from graphfit.plan.schema import Dim, Port


def spell_shape(shape: Sequence[Dim]) -> str:
    return "[" + ", ".join("?" if size is None else str(size) for size in shape) + "]"


def shape_fits(shape: Sequence[int], wanted: Sequence[Dim] | None) -> bool:
    return wanted is None or (
        len(shape) == len(wanted)
        and all(not isinstance(want, int) or want == size for size, want in zip(shape, wanted, strict=True))
    )


def count_elements(feed: Feed) -> int:
    return sum(value.size for value in feed.values() if isinstance(value, np.ndarray))


def fits_int32(array: np.ndarray) -> bool:
    # Read as unsigned, negative numbers are huge, so one pass settles the usual case.
    if np.maximum.reduce(array.view(np.uint64), None, initial=0) < 2**31:
        return True
    return bool(array.min() >= -(2**31) and array.max() < 2**31)


def naming_fault(feed: Feed, ports: Sequence[Port]) -> str | None:
    required = [port.name for port in ports if not port.optional]
    known = {port.name for port in ports}
    faults = [f"the input {name!r} is missing" for name in required if name not in feed]
    faults += [f"the model has no input {name!r}" for name in feed if name not in known]
    if not faults:
        return None
    return f"{' and '.join(faults[:3])}. The model takes {', '.join(map(repr, required)) or 'no inputs'}"


def value_fault(value: Any, port: Port) -> str | None:
    if port.dtype is None:
        return None
    is_text = port.dtype == "object" and value.dtype.kind in "OU"
    if str(value.dtype) != port.dtype and not is_text:
        return f"the input {port.name!r} is {value.dtype}, but the model takes {port.dtype}"
    if not shape_fits(value.shape, port.shape):
        wanted = spell_shape(port.shape or [])
        return (
            f"the input {port.name!r} has the shape {spell_shape(value.shape)}, but the model takes {wanted}"
        )
    return None


def feed_fault(feed: Feed, ports: Sequence[Port]) -> str | None:
    faults = (value_fault(feed[port.name], port) for port in ports if port.name in feed)
    return naming_fault(feed, ports) or next(filter(None, faults), None)


def require_shapes(shapes: Mapping[str, Sequence[int]], inputs: Sequence[Port]) -> None:
    known = {port.name: port for port in inputs if not port.optional}
    for name, sizes in shapes.items():
        if name not in known:
            raise InputError(f"--shape names {name!r}, but the inputs are {', '.join(map(repr, known))}.")
        if not all(isinstance(size, int | np.integer) and size > 0 for size in sizes):
            raise InputError(f"The sizes of {name!r} must be positive whole numbers, not {list(sizes)}.")
        if not shape_fits(sizes, known[name].shape):
            wanted = spell_shape(known[name].shape or [])
            raise InputError(f"--shape gives {name!r} as {spell_shape(sizes)}, but the model takes {wanted}.")
