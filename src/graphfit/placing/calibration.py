"""What the samples show of the float tensors that may be rounded to eight bits, and the noise that adds."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphfit.engines.contract import Feed
from graphfit.graph import wrappers
from graphfit.graph.pieces import exposing
from graphfit.placement.alternatives import Alternative
from graphfit.placing.units import Unit
from graphfit.precision.calibration import finite
from graphfit.rewrite import Rewriter
from graphfit.targets.described.op import EIGHT_BITS, PRODUCTS

_WEIGHT_NOISE = 1e-4  # The squared relative error of eight-bit weights with a scale for each output.
_PROBED_ELEMENTS = 4096


class Reach(NamedTuple):
    """What calibration saw of a tensor."""

    low: float
    high: float
    small: float  # A quarter of the elements that are not zero are smaller in size.

    @property
    def step(self) -> float:
        return max((self.high - self.low) / 255, 1e-12)

    def zero_point(self, precision: str) -> int:
        return int(np.iinfo(precision).min) + round(-self.low / self.step)

    @property
    def noise(self) -> float:
        """The squared relative error of rounding. A mask's huge numbers must not make that look small."""
        return min(self.step / max(4 * self.small, 1e-12), 10) ** 2 / 12


class Calibration(NamedTuple):
    feeds: Sequence[Feed]
    reaches: Mapping[str, Reach]
    noise: Mapping[int, float]  # By unit.


def quantizes(unit: Unit, alternative: Alternative) -> bool:
    return unit.op.precision == "float32" and alternative.precision in EIGHT_BITS


def _float_data(rw: Rewriter, values: Iterable[ir.Value | None]) -> list[ir.Value]:
    floats = (value for value in values if value and value.name and rw.dtype(value) == ir.DataType.FLOAT)
    return [value for value in floats if not wrappers.is_constant(value, rw.dialect)]


def working_on_sizes(rw: Rewriter) -> set[ir.Node]:
    """The nodes that read or make floats computed from sizes alone. Rounding those could change a shape."""
    sizes, found = set[ir.Value](), set()
    for node in rw.model.graph:
        data = [value for value in node.inputs if value and not wrappers.is_constant(value, rw.dialect)]
        if rw.dialect.kind(node) in ("Shape", "Size") or (data and sizes.issuperset(data)):
            sizes.update(value for value in node.outputs if rw.rank(value) in (0, 1))
        if not sizes.isdisjoint(_float_data(rw, (*data, *node.outputs))):
            found.add(node)
    return found


def calibrate(
    rw: Rewriter, nodes: Iterable[ir.Node], feeds: Iterable[Feed], known: Mapping[str, Reach]
) -> dict[str, Reach]:
    """By name, the `known` tensors, and the other float ones that these nodes read and make."""
    every = (value for node in nodes for value in _float_data(rw, (*node.inputs, *node.outputs)))
    values, reaches = {str(value.name): value for value in every if value.name not in known}, dict(known)
    if not values:
        return reaches
    run = rw.dialect.runner(exposing(rw.model, values))
    seen = [[_extent(finite(array)) for array in run(feed)] for feed in feeds]
    for (name, value), (low, high, small) in zip(values.items(), np.transpose(seen, (1, 2, 0)), strict=True):
        # Ahead of a Relu, negative numbers need no room on the grid.
        reaches[name] = Reach(0 if rw.sole_reader(value, "Relu") else low.min(), high.max(), np.median(small))
    return reaches


def _extent(array: np.ndarray) -> tuple[float, float, float]:
    probed = np.abs(array.flat[:: array.size // _PROBED_ELEMENTS | 1])
    small = np.percentile(probed[probed > 0], 25) if probed.any() else 1
    return float(array.min(initial=0)), float(array.max(initial=0)), float(small)


def rounding_noise(rw: Rewriter, unit: Unit, reaches: Mapping[str, Reach]) -> float:
    """An estimate of the squared error that `unit` adds in eight bits. Neighbours share a rounding."""
    values = _float_data(rw, (*unit.node.inputs, *unit.node.outputs))
    return sum(reaches[str(value.name)].noise for value in values) / 2 + _WEIGHT_NOISE * (
        unit.op.kind in PRODUCTS
    )


def rounded_weights(array: np.ndarray, axis: int | None) -> tuple[np.ndarray, np.ndarray]:
    """As int8, with one scale for each index along `axis`, or else one in all."""
    others = tuple(each for each in range(array.ndim) if each != axis)
    scale = np.maximum(np.abs(finite(array)).max(axis=others, keepdims=True, initial=0) / 127, 1e-12)
    integers = np.rint(np.nan_to_num(array / scale).clip(-127, 127)).astype(np.int8)
    return integers, np.reshape(scale, () if axis is None else -1)
