"""Cut a sorted graph where support changes, and where few bytes cross."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from graphfit.graph.integers import carries_data
from graphfit.graph.pieces import spans
from graphfit.graph.sizes import is_host_arithmetic
from graphfit.placement import annotate

PIECES = 8
_LEAST_SHARE = 0.03  # Of the work. A smaller run of nodes is not worth two boundaries.
# Sizes that cross as data hide the next stage's shapes from its engine.
_SHAPE_PENALTY = 1 << 24


def crossing_bytes(sized: ir.Graph, uncut: Sequence[tuple[int, int]]) -> np.ndarray:
    """For each position, what a cut ahead of that node would hand over. Infinite where none can be made."""
    change = np.zeros((2, len(sized) + 1))
    for value, (made, last_read) in spans(sized).items():
        producer = value.producer()
        is_plain = isinstance(value.type, ir.TensorType) and value.shape is not None
        # Only the model's own inputs are guarded against an engine that cuts them down to 32 bits.
        is_plain = is_plain and not (value.dtype == ir.DataType.INT64 and carries_data(value))
        if is_plain and value.dtype and value.dtype != ir.DataType.STRING and producer:
            size = annotate.elements(value) * value.dtype.itemsize
            row, amount = 0, size + _SHAPE_PENALTY * is_host_arithmetic(producer)
        else:
            row, amount = 1, 1
        change[row, made + 1] += amount
        change[row, last_read + 1] -= amount
    for first, last in uncut:
        change[1, first + 1] += 1
        change[1, last + 1] -= 1
    sizes, blocked = change.cumsum(axis=1)
    return np.where(blocked > 0, np.inf, sizes)


def cut_positions(
    work: Sequence[int], refusals: Sequence[Mapping[str, str]], crossing: np.ndarray
) -> list[int]:
    """Where pieces start, and the end of the last one."""
    done = np.concatenate([[0], np.cumsum(np.array(work, float) + 1)])
    done /= done[-1]
    open_positions = np.flatnonzero(np.isfinite(crossing))
    cuts = {0, len(work)}
    for target in {name for each in refusals for name in each}:
        refused = [target in each for each in refusals]
        for is_refused, run in itertools.groupby(range(len(work)), refused.__getitem__):
            positions = list(run)
            inside = open_positions[(open_positions >= positions[0]) & (open_positions <= positions[-1] + 1)]
            if not is_refused and len(inside) and done[inside[-1]] - done[inside[0]] >= _LEAST_SHARE:
                cuts.update((int(inside[0]), int(inside[-1])))
    for mark in np.arange(1, PIECES) / PIECES:
        distance = np.abs(done[open_positions] - mark) * PIECES
        near = distance <= 0.5
        if near.any() and np.abs(done[sorted(cuts)] - mark).min() * PIECES > 0.25:
            price = (crossing[open_positions] + 1) * (1 + 0.2 * distance)
            cuts.add(int(open_positions[near][np.argmin(price[near])]))
    return sorted(cuts)
