"""Units in another inference type: quantized ones in float, and float ones in eight bits."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphfit.engines.contract import Feed
from graphfit.graph import kinds, walk, wrappers
from graphfit.graph.pieces import exposing
from graphfit.graph.wrappers import DEQUANTIZE, QUANTIZE
from graphfit.placement.alternatives import Alternative
from graphfit.placing.units import Unit
from graphfit.precision.calibration import finite
from graphfit.rewrite import Rewriter
from graphfit.targets.described.op import EIGHT_BITS, PRODUCTS

_FLOAT = ir.DataType.FLOAT
_TAKING_CONSTANT_DATA = (kinds.ARITHMETIC - {"Pow"}) | {"Concat", "Gather"}
_MOVING = kinds.RESHAPING | {"Slice", "Transpose"}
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


def other_precisions(unit: Unit, rw: Rewriter) -> tuple[str, ...]:
    """The inference types that `unit` can be given, within an error budget."""
    if unit.is_wrapped:
        return ("float32",) if unit.op.precision in EIGHT_BITS else ()
    if unit.op.precision == "hybrid":
        return ("float32",) if len(unit.nodes) > 1 else ()
    is_plain = not unit.op.inner and rw.kind(unit.node) not in ("", "Cast", *kinds.QUANTIZING)
    can_mark = rw.dialect.can_quantize
    return EIGHT_BITS if unit.op.precision == "float32" and is_plain and can_mark else ()


def quantizes(unit: Unit, alternative: Alternative) -> bool:
    return unit.op.precision == "float32" and alternative.precision in EIGHT_BITS


def _float_data(rw: Rewriter, values: Iterable[ir.Value | None]) -> list[ir.Value]:
    floats = (value for value in values if value and value.name and rw.dtype(value) == _FLOAT)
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


def _grid(rw: Rewriter, reach: Reach, precision: str) -> tuple[ir.Value, ir.Value]:
    return rw.tensor(reach.step, _FLOAT), rw.tensor(np.array(reach.zero_point(precision), precision))


def rounded_weights(array: np.ndarray, axis: int | None) -> tuple[np.ndarray, np.ndarray]:
    """As int8, with one scale for each index along `axis`, or else one in all."""
    others = tuple(each for each in range(array.ndim) if each != axis)
    scale = np.maximum(np.abs(finite(array)).max(axis=others, keepdims=True, initial=0) / 127, 1e-12)
    integers = np.rint(np.nan_to_num(array / scale).clip(-127, 127)).astype(np.int8)
    return integers, np.reshape(scale, () if axis is None else -1)


def _rounded_constant(rw: Rewriter, node: ir.Node, index: int, array: np.ndarray) -> ir.Value:
    axis = None
    if rw.kind(node) in PRODUCTS and index == 1 and array.ndim > 1:
        is_first = rw.kind(node) == "Conv" or rw.attribute(node, "transB", 0)
        axis = 0 if is_first else 1 if rw.kind(node) == "ConvTranspose" else array.ndim - 1
    integers, scale = rounded_weights(array, axis)
    return rw.op(DEQUANTIZE, rw.tensor(integers), rw.tensor(scale, _FLOAT), axis=axis)


def _mark_for(rw: Rewriter, node: ir.Node, result: ir.Value) -> ir.Node | None:
    """The Dequantize node that `result` was moved here from, or else the Quantize node that it leads to."""
    if rw.kind(node) in _MOVING:
        return wrappers.dequantizer(node.inputs[0], rw.dialect)
    while rw.kind(reader := result.consumers()[0]) != QUANTIZE:
        result = reader.outputs[0]
    return reader


def mark_parts(rw: Rewriter, owner: dict[ir.Node, int], units: Collection[int]) -> None:
    """Put the parts that rewrites made of these quantized units between marks, as integer ops again.

    All but one part only move elements, and that commutes with rounding. So the results stay.
    """
    for node in [each for each in rw.model.graph if owner.get(each) in units]:
        result = node.outputs[0]
        readers = [rw.kind(each) for each in result.consumers()]
        if rw.kind(node) in kinds.QUANTIZING or rw.dtype(result) != _FLOAT or rw.constant(result) is not None:
            continue
        if readers in ([], [QUANTIZE], ["Relu"], ["Clip"]) or not (mark := _mark_for(rw, node, result)):
            continue
        integers = mark.outputs[0] if rw.kind(mark) == QUANTIZE else mark.inputs[0]
        scale, zero = map(rw.scalar, (*mark.inputs, None)[1:3])
        if scale is None or rw.dtype(integers) == ir.DataType.INT32:
            continue
        uses = result.uses()
        with rw.after(result):
            grid = rw.tensor(scale, _FLOAT), rw.tensor(zero or 0, rw.dtype(integers))
            rounding = rw.node(QUANTIZE, result, *grid)
            restoring = rw.node(DEQUANTIZE, rounding.outputs[0], *grid)
        owner[rounding] = owner[restoring] = owner[node]
        for reader, index in uses:
            reader.replace_input_with(index, restoring.outputs[0])


class Converter:
    """Gives placed units their inference types. `owner` maps each node to its unit, and gets the new ones."""

    def __init__(self, rw: Rewriter, owner: dict[ir.Node, int], forms: Mapping[int, tuple[str, str]]) -> None:
        """`forms` holds the target and the type of each unit that changes its type."""
        self._rw, self._owner, self._forms = rw, owner, forms

    def _owned(self, value: ir.Value, unit: int) -> ir.Value:
        producer = value.producer()
        assert producer is not None
        self._owner[producer] = unit
        return value

    def convert(self, reaches: Mapping[str, Reach]) -> None:
        self._dequantize_constants()
        self._to_float()
        self._to_eight_bits(reaches)

    def _dequantize_constants(self) -> None:
        rw = self._rw
        for node in list(rw.model.graph):
            is_float = self._forms.get(self._owner[node], ("", ""))[1] == "float32"
            if (
                is_float
                and rw.kind(node) in (QUANTIZE, DEQUANTIZE)
                and wrappers.holds_constant(node, rw.dialect)
            ):
                for array in rw.dialect.evaluate(node, [*map(rw.constant, node.inputs)]) or ():
                    with rw.before(node):
                        rw.replace(node, rw.tensor(array))

    def _to_float(self) -> None:
        """Drop the rounding between neighbours. Their edges keep it, and so the signature of the stage."""
        rw = self._rw
        for node in [each for each in rw.model.graph if rw.kind(each) == DEQUANTIZE]:
            unit, rounding = self._owner[node], rw.producer(node.inputs[0], QUANTIZE)
            form = self._forms.get(unit)
            if not form or form[1] != "float32" or rounding is None or self._owner[rounding] == unit:
                continue
            scale, zero = (rw.scalar(value) for value in (*rounding.inputs, None)[1:3])
            is_same_grid = [scale, zero] == [rw.scalar(value) for value in (*node.inputs, None)[1:3]]
            if self._forms.get(self._owner[rounding]) != form or scale is None or not is_same_grid:
                continue
            x, dtype = rounding.inputs[0], rw.dtype(node.inputs[0])
            assert x is not None and dtype is not None
            with rw.before(node):
                # Quantizers fold a Relu or a Clip into a grid that starts at zero.
                if (zero or 0) == dtype.min:
                    top = scale * (dtype.max - dtype.min)
                    bounds = {"min": rw.tensor(0, rw.dtype(x)), "max": rw.tensor(top, rw.dtype(x))}
                    x = self._owned(rw.op("Clip", x, **bounds), unit) if rw.opset >= 11 else node.outputs[0]
                rw.replace(node, x)

    def _to_eight_bits(self, reaches: Mapping[str, Reach]) -> None:
        """Put each op between Dequantize and Quantize nodes, with one scale for each tensor."""
        rw = self._rw
        rounded: dict[tuple[ir.Value, int | tuple[str, str]], tuple[ir.Value, ...]] = {}
        for node in list(rw.model.graph):
            unit = self._owner[node]
            form = self._forms.get(unit)
            if not form or form[1] not in EIGHT_BITS or rw.kind(node) in ("Constant", *kinds.QUANTIZING):
                continue
            for index, value in enumerate(node.inputs):
                array = rw.constant(value) if rw.dtype(value) == _FLOAT else None
                with rw.before(node):
                    if value is not None and value.name in reaches:
                        key = value, form if (value, form) in rounded else unit
                        if key not in rounded:
                            rounded[key] = self._rounding(value, reaches, unit)
                        operand = rw.op(DEQUANTIZE, *rounded[key])
                    elif array is not None and (
                        rw.kind(node) in _TAKING_CONSTANT_DATA or (rw.kind(node) in PRODUCTS and index < 2)
                    ):
                        operand = _rounded_constant(rw, node, index, array)
                    else:
                        continue
                node.replace_input_with(index, self._owned(operand, unit))
                rw.discard(value if array is not None else None)
            for value in (each for each in node.outputs if each.name in reaches and walk.is_needed(each)):
                with rw.after(value):
                    restored, parts = self._round_result(value, reaches, unit)
                rounded[restored, form] = parts
        for value, _ in rounded:
            rw.discard(value)

    def _rounding(self, value: ir.Value, reaches: Mapping[str, Reach], unit: int) -> tuple[ir.Value, ...]:
        grid = _grid(self._rw, reaches[str(value.name)], self._forms[unit][1])
        return self._owned(self._rw.op(QUANTIZE, value, *grid), unit), *grid

    def _round_result(
        self, value: ir.Value, reaches: Mapping[str, Reach], unit: int
    ) -> tuple[ir.Value, tuple[ir.Value, ...]]:
        """The rounded value, which takes over the name and the readers, and its integers and grid."""
        readers, outputs = value.uses(), self._rw.model.graph.outputs
        parts = self._rounding(value, reaches, unit)
        restored = self._owned(self._rw.op(DEQUANTIZE, *parts), unit)
        for reader, index in readers:
            reader.replace_input_with(index, restored)
        if value.is_graph_output():
            outputs[:] = [restored if each is value else each for each in outputs]
        value.name, restored.name = restored.name, value.name
        return restored, parts
