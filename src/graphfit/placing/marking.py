"""Another inference type for the ops of a format that marks integers by Quantize and Dequantize nodes."""

from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from graphfit.graph import kinds, walk, wrappers
from graphfit.graph.wrappers import DEQUANTIZE, QUANTIZE
from graphfit.placing.calibration import Reach, rounded_weights
from graphfit.placing.units import Unit
from graphfit.rewrite import Rewriter
from graphfit.targets.described.op import EIGHT_BITS, PRODUCTS

_FLOAT = ir.DataType.FLOAT
_TAKING_CONSTANT_DATA = (kinds.ARITHMETIC - {"Pow"}) | {"Concat", "Gather"}
_MOVING = kinds.RESHAPING | {"Slice", "Transpose"}


def other_precisions(unit: Unit, rw: Rewriter) -> tuple[str, ...]:
    """The inference types that `unit` can be given, within an error budget."""
    if unit.is_wrapped:
        return ("float32",) if unit.op.precision in EIGHT_BITS else ()
    if unit.op.precision == "hybrid":
        return ("float32",) if len(unit.nodes) > 1 else ()
    is_plain = not unit.op.inner and rw.kind(unit.node) not in ("", "Cast", *kinds.QUANTIZING)
    can_mark = rw.dialect.can_quantize
    return EIGHT_BITS if unit.op.precision == "float32" and is_plain and can_mark else ()


def _grid(rw: Rewriter, reach: Reach, precision: str) -> tuple[ir.Value, ir.Value]:
    return rw.tensor(reach.step, _FLOAT), rw.tensor(np.array(reach.zero_point(precision), precision))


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
