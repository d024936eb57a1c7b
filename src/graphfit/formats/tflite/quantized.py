"""Writes quantized layers into a TFLite model."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphfit.formats.tflite import attributes, schema, vocabulary
from graphfit.formats.tflite.native import constant, native
from graphfit.graph import walk
from graphfit.graph.layers import Layer
from graphfit.graph.quantization import Quantization, set_quantization
from graphfit.graph.quantized import Grid, Int8Style, QuantizedLayer

_INT8, _FLOAT = ir.DataType.INT8, ir.DataType.FLOAT
_RESTATED = (schema.OP_VERSION, schema.OPTIONS)
_RELU = attributes.ACTIVATIONS.index("RELU")


def _units(grid: Grid) -> Quantization:
    return Quantization((1.0,), (0 if grid.signed else -128,))


def _per_channel(elements: np.ndarray, scale: np.ndarray, axis: int) -> ir.Value:
    value = constant(elements, elements.dtype)
    set_quantization(value, Quantization(tuple(scale.tolist()), (0,) * len(scale), axis))
    return value


def _laid_out(layer: Layer, weights: np.ndarray, op: str) -> np.ndarray:
    if layer.window is None:
        return weights[0, :, :, 0]
    filters = weights.reshape(-1, weights.shape[2], *layer.window.kernel)
    return filters.transpose(np.argsort(attributes.WEIGHT_AXES[op]))


class _Writer:
    """Adds ops ahead of the layer that they replace, named after it, so that profiles lead back to it."""

    def __init__(self, model: ir.Model, style: Int8Style) -> None:
        self._graph, self._style = model.graph, style
        self._nodes = {node.name: node for node in model.graph}
        self._on_grid: dict[tuple[str, object, bool], ir.Value] = {}
        self._serial = itertools.count()

    def replace(self, quantized: QuantizedLayer) -> None:
        self._anchor = self._nodes[quantized.layer.node]
        old = self._anchor.outputs[0]
        if not self._style.integer_ops:
            result = self._float_op(quantized)
        else:
            result = (self._integer_conv if quantized.layer.window else self._hybrid_product)(quantized)
        result.name, result.type, result.shape, old.name = old.name, old.type, old.shape, self._name()
        result.meta.update(old.meta)
        old.replace_all_uses_with(result, replace_graph_outputs=True)

    def _name(self) -> str:
        return f"{self._anchor.name}/int8/{next(self._serial)}"

    def _add(self, node: ir.Node, quantization: Quantization | None = None) -> ir.Value:
        for value in node.inputs:
            if value is not None and value.graph is None:
                value.name = self._name()
                self._graph.register_initializer(value)
        node.name, node.outputs[0].name = self._name(), self._name()
        set_quantization(node.outputs[0], quantization)
        self._graph.insert_before(self._anchor, node)
        return node.outputs[0]

    def _with_vector(self, op: str, x: ir.Value | None, vector: np.ndarray) -> ir.Value:
        return self._add(native(op, x, constant(vector, np.float32)))

    def _dequantized(self, x: ir.Value) -> ir.Value:
        return self._add(native("DEQUANTIZE", x, dtype=_FLOAT))

    @property
    def _op(self) -> str:
        """OpenVINO runs a depthwise layer in int8 only if it is written as a convolution in groups."""
        op = self._anchor.op_type
        return "CONV_2D" if op == "DEPTHWISE_CONV_2D" and not self._style.integer_ops else op

    def _layer(self, inputs: Sequence[ir.Value], dtype: ir.DataType, **changes: Any) -> ir.Node:
        own = {name: each.value for name, each in self._anchor.attributes.items() if name not in _RESTATED}
        return native(self._op, *inputs, dtype=dtype, **own | changes)

    def _input(self, quantized: QuantizedLayer, rounded: bool = True) -> ir.Value:
        """The input in units of its grid: activations have one scale, so each channel's is a factor ahead."""
        grid = quantized.form.grid
        key = quantized.layer.input, grid.key(), rounded
        if key not in self._on_grid:
            x = self._with_vector("MUL", self._anchor.inputs[0], 1 / grid.step)
            if grid.shift.any():
                x = self._with_vector("ADD", x, grid.shift)
            if rounded:
                x = self._add(native("QUANTIZE", x, dtype=_INT8), _units(grid))
                x = x if self._style.integer_ops else self._dequantized(x)
            self._on_grid[key] = x
        return self._on_grid[key]

    def _weights(self, quantized: QuantizedLayer, scale: np.ndarray) -> ir.Value:
        stored = _laid_out(quantized.layer, quantized.form.weights, self._op)
        return _per_channel(stored, scale, attributes.WEIGHT_AXES.get(self._op, (0,))[0])

    def _float_op(self, quantized: QuantizedLayer) -> ir.Value:
        x, form = self._input(quantized, rounded=not quantized.dynamic_group), quantized.form
        weights = self._dequantized(self._weights(quantized, form.scale))
        return self._add(self._layer([x, weights, constant(form.bias, np.float32)], _FLOAT))

    def _hybrid_product(self, quantized: QuantizedLayer) -> ir.Value:
        """LiteRT rounds each row of the input itself, as finely as the grid at least, and gives floats."""
        x, form = self._input(quantized, rounded=False), quantized.form
        inputs = [x, self._weights(quantized, form.scale), constant(form.bias, np.float32)]
        return self._add(self._layer(inputs, _FLOAT, asymmetric_quantize_inputs=1))

    def _integer_conv(self, quantized: QuantizedLayer) -> ir.Value:
        x, form = self._input(quantized), quantized.form
        grid, activation = form.output_grid, attributes.activation(self._anchor)
        assert grid is not None
        # Dividing the weights' scales by the output's steps gives each output channel a step of its own.
        scale = form.scale / grid.step
        bias = np.rint(form.bias / form.scale).clip(-(2**30), 2**30).astype(np.int32)
        inputs = [x, self._weights(quantized, scale), _per_channel(bias, scale, 0)]
        is_rectified = activation in ("RELU", "RELU6")
        y = self._add(
            self._layer(inputs, _INT8, **{attributes.ACTIVATION_OPTION: _RELU * is_rectified}), _units(grid)
        )
        floats = self._with_vector("MUL", self._dequantized(y), grid.step)
        # The op clamps all channels alike, so an upper bound holds only where the grid ends at it.
        is_bounded = activation == "RELU6" and grid.step.max() * grid.limits[1] <= 6.001
        if activation not in ("", "RELU") and not is_bounded:
            return self._add(native(activation, floats))
        self._on_grid[quantized.layer.output, grid.key(), True] = y
        return floats


def write_quantized(model: ir.Model, layers: Sequence[QuantizedLayer], style: Int8Style) -> None:
    writer, graph = _Writer(model, style), model.graph
    position = {node.name: index for index, node in enumerate(graph)}
    for layer in sorted(layers, key=lambda each: position[each.layer.node]):
        writer.replace(layer)
    _drop_unneeded(graph)


def write_reweighed(model: ir.Model, layers: Sequence[Layer]) -> None:
    graph = model.graph
    nodes = {node.name: node for node in graph}
    for layer in layers:
        node = nodes[layer.node]
        node.resize_inputs(3)
        for index, array in enumerate((_laid_out(layer, layer.weights, node.op_type), layer.bias), 1):
            value = constant(array, np.float32)
            value.name = f"{node.name}/reweighed/{index}"
            graph.register_initializer(value)
            node.replace_input_with(index, value)
    _drop_unneeded(graph)


def _drop_unneeded(graph: ir.Graph) -> None:
    for node in reversed(list(graph)):
        if not any(map(walk.is_needed, node.outputs)) and not vocabulary.has_effects(node):
            graph.remove(node, safe=True)
    for name in [name for name, value in graph.initializers.items() if not walk.is_needed(value)]:
        del graph.initializers[name]
