"""Another inference type for the ops of a format whose tensors state their own scales, as TFLite's do."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from graphfit.formats.tflite.attributes import ACTIVATION_OPTION, ACTIVATIONS, op_of
from graphfit.formats.tflite.vocabulary import SCALE_FREE
from graphfit.graph import kinds, walk
from graphfit.graph.quantization import Quantization, quantization_of, set_quantization
from graphfit.passes.tflite.activations import FUSING
from graphfit.placing.calibration import Reach, rounded_weights
from graphfit.placing.units import Unit
from graphfit.rewrite import Rewriter

_FLOAT, _INT8 = ir.DataType.FLOAT, ir.DataType.INT8
_LAYERS = ("Conv", "Gemm")
# The int8 kernels of these ops put their results on their inputs' scale, or on a fixed one.
_KEEPING = (SCALE_FREE - {"Concat", "Pack", "ReduceMean"}) | {"Resize"}
_FIXED = {"Sigmoid": (1 / 256, -128), "Softmax": (1 / 256, -128), "Tanh": (1 / 128, 0)}
_RESCALING = kinds.named("Add Clip Concat HardSwish LeakyRelu Mul Pack PRelu ReduceMean Relu Sub")


def other_precisions(unit: Unit, rw: Rewriter) -> tuple[str, ...]:
    """The inference types that `unit` can be given, within an error budget."""
    node, kind, precision = unit.node, rw.dialect.kind(unit.node), unit.op.precision
    if precision == "hybrid" and len(unit.nodes) > 1:
        return ("float32",)  # Its weights have a DEQUANTIZE of their own.
    if kind in kinds.QUANTIZING or walk.subgraphs(node) or not rw.dialect.is_pure(node):
        return ()
    if precision != "float32":
        narrow = [v for v in (*node.inputs, *node.outputs) if v and (t := rw.dtype(v)) and t.bitwidth <= 8]
        grids = [quantization_of(value) for value in narrow if rw.dtype(value) != ir.DataType.BOOL]
        return ("float32",) if grids and all(grid and grid.scale for grid in grids) else ()
    if kind in _LAYERS:
        return ("int8",) if all(rw.constant(value) is not None for value in node.inputs[1:] if value) else ()
    return ("int8",) if kind in (*_KEEPING, *_FIXED, *_RESCALING) and op_of(node) != "PADV2" else ()


def _grid(reach: Reach) -> Quantization:
    return Quantization((float(np.float32(reach.step)),), (reach.zero_point("int8"),))


class Retyper:
    """`owner` maps each node to its unit, and gets the new ones. `forms` holds units' targets and types."""

    def __init__(self, rw: Rewriter, owner: dict[ir.Node, int], forms: Mapping[int, tuple[str, str]]) -> None:
        self._rw, self._owner, self._forms = rw, owner, forms
        # Neighbours in one form hand over their own tensors. All others get those of the model's type.
        self._twins: dict[tuple[ir.Value, object], ir.Value] = {}

    def convert(self, reaches: Mapping[str, Reach]) -> None:
        self._reaches, rw = reaches, self._rw
        for node in list(rw.model.graph):
            self._unit = self._owner[node]
            if self._unit in self._forms and rw.dialect.kind(node) not in kinds.QUANTIZING:
                with rw.before(node):
                    self._retype(node, self._forms[self._unit])
        for value, _ in self._twins:
            rw.discard(value)

    def _node(self, op: str, *inputs: ir.Value | None, **options: object) -> ir.Node:
        node = self._rw.node(op, *inputs, **options)  # type: ignore[arg-type]
        self._owner[node] = self._unit
        return node

    def _converted(self, value: ir.Value, dtype: ir.DataType | None, grid: Quantization | None) -> ir.Value:
        result = self._node("QUANTIZE" if grid else "DEQUANTIZE", value, dtype=dtype).outputs[0]
        set_quantization(result, grid)
        return result

    def _operand(self, value: ir.Value, form: tuple[str, str]) -> ir.Value:
        key = (value, form) if (value, form) in self._twins else (value, self._unit)
        if key not in self._twins:
            grid = _grid(self._reaches[str(value.name)]) if form[1] == "int8" else None
            self._twins[key] = self._converted(value, _INT8 if grid else _FLOAT, grid)
        return self._twins[key]

    def _retype(self, node: ir.Node, form: tuple[str, str]) -> None:
        rw, is_float = self._rw, form[1] == "float32"

        def changes(value: ir.Value | None) -> bool:
            return quantization_of(value) is not None if is_float else rw.dtype(value) == _FLOAT

        inputs = [
            self._operand(v, form) if v and changes(v) and rw.constant(v) is None else v for v in node.inputs
        ]
        options = {name: each.value for name, each in node.attributes.items() if name != "op_version"}
        grid = None
        if is_float:
            inputs = [self._dequantized(value) for value in inputs]
            options |= _implied_activation(rw, node)
        else:
            grid = self._result_grid(node, inputs)
            inputs = self._on_grids(node, inputs, grid)
        dtype = (_FLOAT if is_float else _INT8) if changes(node.outputs[0]) else rw.dtype(node.outputs[0])
        results = list(
            self._node(node.op_type, *inputs, outputs=len(node.outputs), dtype=dtype, **options).outputs
        )
        for index, old in enumerate(node.outputs):
            if changes(old):
                set_quantization(results[index], grid)
                restored = self._converted(results[index], rw.dtype(old), quantization_of(old))
                self._twins[restored, form], results[index] = results[index], restored
        rw.replace(node, results)

    def _dequantized(self, value: ir.Value | None) -> ir.Value | None:
        array, grid = self._rw.constant(value), quantization_of(value)
        if array is None or grid is None:
            return value
        shape = [-1 if axis == grid.axis else 1 for axis in range(array.ndim)] if array.ndim > 1 else -1
        scale, zero = (np.reshape(each, shape) for each in grid[:2])
        return self._rw.tensor(((array.astype(np.float64) - zero) * scale).reshape(array.shape), _FLOAT)

    def _result_grid(self, node: ir.Node, inputs: list[ir.Value | None]) -> Quantization | None:
        kind, result = self._rw.dialect.kind(node), node.outputs[0]
        if kind in _FIXED:
            return Quantization(_FIXED[kind][:1], _FIXED[kind][1:])
        if kind in _KEEPING and (kept := quantization_of(inputs[0])):
            return kept
        return _grid(self._reaches[str(result.name)])

    def _on_grids(
        self, node: ir.Node, inputs: list[ir.Value | None], result: Quantization | None
    ) -> list[ir.Value | None]:
        """The inputs, with float constants as integers, and the parts of a Concat on one scale."""
        rw, kind = self._rw, self._rw.dialect.kind(node)
        shares_scale = kind in (*_KEEPING, "Concat", "Pack")
        for index, value in enumerate(inputs):
            array = rw.constant(value) if rw.dtype(value) == _FLOAT else None
            if array is None:
                if value and shares_scale and quantization_of(value) not in (None, result):
                    inputs[index] = self._converted(value, _INT8, result)
                continue
            if kind in _LAYERS and index == 2:
                of_data, of_weights = (each.scale for each in map(quantization_of, inputs[:2]) if each)
                scale = np.multiply(of_data, of_weights, dtype=np.float32)
                integers = np.rint(array / scale).clip(-(2**30), 2**30).astype(np.int32)
                grid = Quantization(tuple(scale.tolist()), (0,) * len(scale))
            elif shares_scale and result:
                integers = (
                    (np.rint(array / result.scale[0]) + result.zero_point[0]).clip(-128, 127).astype(np.int8)
                )
                grid = result
            else:
                axis = (rw.dialect.weight_axes(node) or (None,))[0] if index == 1 else None
                integers, scale = rounded_weights(array, axis)
                grid = Quantization(tuple(scale.ravel().tolist()), (0,) * scale.size, axis or 0)
            inputs[index] = rw.tensor(integers)
            set_quantization(inputs[index], grid)  # type: ignore[arg-type]
        return inputs


def _implied_activation(rw: Rewriter, node: ir.Node) -> dict[str, int]:
    """Quantizers fold a Relu or a Relu6 into a grid that starts at zero."""
    grid, dtype = quantization_of(node.outputs[0]), rw.dtype(node.outputs[0])
    if op_of(node) not in FUSING or rw.dialect.activation(node) or not (grid and dtype):
        return {}
    if grid.zero_point != (dtype.min,):
        return {}
    is_relu6 = abs(grid.scale[0] * (dtype.max - dtype.min) - 6) < 0.01
    return {ACTIVATION_OPTION: ACTIVATIONS.index("RELU6" if is_relu6 else "RELU")}
