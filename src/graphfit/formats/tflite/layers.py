"""Finds the layers of a TFLite model."""

import numpy as np
import onnx_ir as ir

from graphfit.formats.tflite import attributes, vocabulary
from graphfit.graph.layers import Layer, Window


def _float_constant(value: ir.Value | None) -> np.ndarray | None:
    tensor = None if value is None else value.const_value
    return tensor.numpy() if tensor is not None and tensor.dtype == ir.DataType.FLOAT else None


def _window(node: ir.Node, x: ir.Value) -> Window:
    kernel, strides, dilations = (
        tuple(attributes.attribute(node, name)) for name in ("kernel_shape", "strides", "dilations")
    )
    # Only calibration reads the padding, and for a free size a shift by one position is nothing to it.
    sizes = [size if isinstance(size, int) else 1 for size in list(x.shape or ())[1:3]]
    is_same = attributes.attribute(node, "auto_pad") != "VALID"
    pads = map(attributes.same_padding, sizes, kernel, strides, dilations) if is_same else [(0, 0)] * 2
    return Window(kernel, strides, dilations, tuple(pads))


def _layer(node: ir.Node) -> Layer | None:
    x, weights = node.inputs[0], _float_constant(node.inputs[1])
    if x is None or not x.shape or x.dtype != ir.DataType.FLOAT or x.const_value is not None:
        return None
    if weights is None or weights.size == 0 or not isinstance(x.shape[-1], int):
        return None
    if axes := attributes.weight_axes(node):
        groups, window, weights = (
            attributes.attribute(node, "group"),
            _window(node, x),
            weights.transpose(axes),
        )
        weights = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
    else:
        window, weights = None, weights[None, :, :, None]
    size = weights.shape[0] * weights.shape[1]
    bias = _float_constant(node.inputs[2]) if any(node.inputs[2:]) else np.zeros(size, np.float32)
    if bias is None or bias.shape != (size,) or x.shape[-1] != weights.shape[0] * weights.shape[2]:
        return None
    if not (np.isfinite(weights).all() and np.isfinite(bias).all()):
        return None
    maker = x.producer()
    clip = maker and attributes.CLIPS.get(attributes.activation(maker) or attributes.op_of(maker))
    # The op's activation is part of it, so the output is what comes after that.
    return Layer(
        str(node.name),
        str(x.name),
        str(node.outputs[0].name),
        weights,
        bias,
        -1,
        window,
        ceiling=clip[1] if clip else np.inf,
    )


def find_layers(model: ir.Model) -> list[Layer]:
    nodes = (node for node in model.graph if vocabulary.kind(node) in ("Conv", "Gemm"))
    return [layer for layer in map(_layer, nodes) if layer is not None]
