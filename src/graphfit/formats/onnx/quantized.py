"""Writes layers with rounded weights into an ONNX model."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from graphfit.graph.layers import Layer
from graphfit.graph.quantized import Grid, Int8Style, QuantizedLayer

_MICROSOFT = "com.microsoft"
_ONE = np.array(1, np.float32)


def _as_stored(layer: Layer, weights: np.ndarray) -> np.ndarray:
    window = layer.window
    return weights.reshape(-1, weights.shape[2], *window.kernel) if window else weights[0, :, :, 0].T


class _Writer:
    """Adds nodes ahead of the layer that they replace, named after it, so that profiles lead back to it."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._nodes = {node.name: node for node in model.graph}
        self._values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
        self._serial = itertools.count()

    def reweigh(self, layer: Layer) -> None:
        self._anchor = self._nodes[layer.node]
        x = self._anchor.inputs[0]
        assert x is not None
        self._substitute(layer.output, self._layer(layer, x, _as_stored(layer, layer.weights), layer.bias))

    def _substitute(self, replaced: str, result: ir.Value) -> None:
        old = self._values[replaced]
        result.name, result.type, result.shape, old.name = old.name, old.type, old.shape, self._name()
        old.replace_all_uses_with(result, replace_graph_outputs=True)
        self._values[replaced] = result

    def _name(self) -> str:
        return f"{self._anchor.name}/{next(self._serial)}"

    def _value(self, item: ir.Value | np.ndarray | None) -> ir.Value | None:
        if not isinstance(item, np.ndarray):
            return item
        tensor = ir.Tensor(np.array(item, order="C", copy=None), name=self._name())
        value = ir.val(str(tensor.name), tensor.dtype, tensor.shape, const_value=tensor)
        self._model.graph.register_initializer(value)
        return value

    def _op(
        self, op_type: str, *inputs: ir.Value | np.ndarray | None, domain: str = "", **attributes: Any
    ) -> ir.Value:
        output = ir.Value(name=self._name())
        values = [self._value(item) for item in inputs]
        node = ir.node(op_type, values, attributes, domain=domain, outputs=[output], name=self._name())
        self._model.graph.insert_before(self._anchor, node)
        if domain:
            self._model.opset_imports.setdefault(domain, 1)
        return output

    def _attributes(self) -> dict[str, Any]:
        return dict(self._anchor.attributes)

    def _layer(self, layer: Layer, x: ir.Value, weights: ir.Value | np.ndarray, bias: np.ndarray) -> ir.Value:
        if layer.window:
            return self._op("Conv", x, weights, bias, **self._attributes())
        return self._op("Add", self._op("MatMul", x, weights), bias)


class _Int8Writer(_Writer):
    def __init__(self, model: ir.Model, style: Int8Style) -> None:
        super().__init__(model)
        self._style = style
        self._on_grid: dict[tuple[str, object], ir.Value] = {}

    def replace(self, quantized: QuantizedLayer) -> None:
        layer = quantized.layer
        self._anchor, replaced = self._nodes[layer.node], layer.output
        if not self._style.integer_ops:
            result = self._float_ops(quantized)
        elif quantized.dynamic_group:
            result = self._blockwise_matmul(quantized, quantized.dynamic_group)
        elif layer.window is None:
            result = self._integer_matmul(quantized)
        else:
            replaced = layer.rectified or layer.output
            result = self._integer_conv(quantized, replaced)
        self._substitute(replaced, result)

    def _zero_point(self, grid: Grid) -> np.ndarray:
        if grid.signed and not self._style.unsigned:
            return np.array(0, np.int8)
        return np.array(128 if grid.signed else 0, np.uint8)

    def _input(self, quantized: QuantizedLayer) -> ir.Value:
        """The input in units of its grid. Engines fuse this form, but refuse a per-channel Quantize."""
        layer, grid = quantized.layer, quantized.form.grid
        key = layer.input, grid.key()
        if key not in self._on_grid:
            x = self._op("Mul", self._values[layer.input], layer.along_channels(1 / grid.step))
            if grid.shift.any():
                x = self._op("Add", x, layer.along_channels(grid.shift))
            if not quantized.dynamic_group:
                x = self._op("QuantizeLinear", x, _ONE, self._zero_point(grid))
                if not self._style.integer_ops:
                    x = self._op("DequantizeLinear", x, _ONE, self._zero_point(grid))
            self._on_grid[key] = x
        return self._on_grid[key]

    @staticmethod
    def _weights(quantized: QuantizedLayer) -> np.ndarray:
        return _as_stored(quantized.layer, quantized.form.weights)

    def _dequantized_weights(self, quantized: QuantizedLayer) -> ir.Value:
        scale = quantized.form.scale
        if scale.ndim == 1:
            zeros, axis = np.zeros(len(scale), np.int8), 0 if quantized.layer.window else 1
            return self._op("DequantizeLinear", self._weights(quantized), scale, zeros, axis=axis)
        # DequantizeLinear takes blocks only from opset 21. OpenVINO keeps this form compressed too.
        runs = self._op("Cast", quantized.form.weights.reshape(*scale.shape, -1), to=ir.DataType.FLOAT.value)
        rows = self._op("Reshape", self._op("Mul", runs, scale[:, :, None]), np.array([len(scale), -1]))
        return self._op("Transpose", rows, perm=[1, 0])

    def _float_ops(self, quantized: QuantizedLayer) -> ir.Value:
        x, weights = self._input(quantized), self._dequantized_weights(quantized)
        return self._layer(quantized.layer, x, weights, quantized.form.bias)

    def _integer_matmul(self, quantized: QuantizedLayer) -> ir.Value:
        x, zero = self._input(quantized), self._zero_point(quantized.form.grid)
        inputs = x, self._weights(quantized), _ONE, quantized.form.scale, zero, None, quantized.form.bias
        return self._op("MatMulIntegerToFloat", *inputs, domain=_MICROSOFT)

    def _integer_conv(self, quantized: QuantizedLayer, output: str) -> ir.Value:
        grid = quantized.form.output_grid
        assert grid is not None
        bias = np.rint(quantized.form.bias / quantized.form.scale).clip(-(2**30), 2**30).astype(np.int32)
        x = self._input(quantized), _ONE, self._zero_point(quantized.form.grid)
        # Dividing the weights' scales by the output's steps gives each output channel a step of its own.
        weights = self._weights(quantized), quantized.form.scale / grid.step, np.array(0, np.int8)
        y = self._op("QLinearConv", *x, *weights, _ONE, self._zero_point(grid), bias, **self._attributes())
        self._on_grid[output, grid.key()] = y
        floats = self._op("DequantizeLinear", y, _ONE, self._zero_point(grid))
        return self._op("Mul", floats, quantized.layer.along_channels(grid.step))

    def _blockwise_matmul(self, quantized: QuantizedLayer, group: int) -> ir.Value:
        matrix = quantized.form.weights[0, :, :, 0]
        outputs, inputs = matrix.shape
        offset = np.pad(matrix, [(0, 0), (0, -inputs % group)]).view(np.uint8) ^ 0x80
        blocks = offset.reshape(outputs, -1, group)
        scales = quantized.form.scale.reshape(outputs, -1)
        scales = np.repeat(scales, blocks.shape[1] // scales.shape[1], axis=1)
        operands = self._input(quantized), blocks, scales, None, None, quantized.form.bias
        sizes = {"K": inputs, "N": outputs, "bits": 8, "block_size": group}
        return self._op("MatMulNBits", *operands, domain=_MICROSOFT, accuracy_level=4, **sizes)


def write_quantized(model: ir.Model, layers: Sequence[QuantizedLayer], style: Int8Style) -> None:
    writer = _Int8Writer(model, style)
    position = {node.name: index for index, node in enumerate(model.graph)}
    for layer in sorted(layers, key=lambda each: position[each.layer.node]):
        writer.replace(layer)
    RemoveUnusedNodesPass()(model)


def write_reweighed(model: ir.Model, layers: Sequence[Layer]) -> None:
    writer = _Writer(model)
    for layer in layers:
        writer.reweigh(layer)
    RemoveUnusedNodesPass()(model)
