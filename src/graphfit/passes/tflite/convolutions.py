"""Ways to write TFLite's convolutions that suit engines."""

import numpy as np
import onnx_ir as ir

from graphfit.formats.tflite.attributes import op_of
from graphfit.passes.linear import LANES, linear_at
from graphfit.rewrite import Replacement, Rewriter, rule

_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D")


def is_bias(value: ir.Value) -> bool:
    uses = value.uses() if value.dtype == ir.DataType.FLOAT else ()
    return any(index == 2 and op_of(node) in _CONVOLUTIONS for node, index in uses)


@rule(root="Conv")
def own_bias(node: ir.Node, rw: Rewriter) -> Replacement:
    """A convolution gets a copy of a bias that it shares, which OpenVINO would add in a step of its own."""
    bias = node.inputs[2] if op_of(node) and len(node.inputs) > 2 else None
    array = rw.constant(bias) if rw.dtype(bias) == ir.DataType.FLOAT else None
    if array is None or rw.has_one_reader(bias):
        return None
    return rw.like(node, *node.inputs[:2], rw.tensor(array)).outputs


@rule(root="Conv", bit_exact=False)
def compute_neighbours_at_once(node: ir.Node, rw: Rewriter) -> Replacement:
    """A convolution with few outputs -> a wider one whose channels are neighbouring pixels, and a Reshape."""
    layer, shape = linear_at(rw, node) if op_of(node) == "CONV_2D" else None, rw.shape(node.outputs[0])
    if layer is None or layer.bias is None or layer.groups > 1 or not shape:
        return None
    (outputs, inputs, height, width), across = layer.weights.shape, rw.attribute(node, "strides")[1]
    pixels = LANES // outputs
    if pixels < 4 or width <= across or max(rw.attribute(node, "dilations")) > 1:
        return None
    if not all(isinstance(size, int) for size in shape[1:]) or shape[2] % pixels:
        return None
    wide = np.zeros((pixels, outputs, inputs, height, width + (pixels - 1) * across), layer.weights.dtype)
    for pixel in range(pixels):
        wide[pixel, ..., pixel * across :][..., :width] = layer.weights
    operands = layer.stored(rw, wide.reshape(-1, *wide.shape[2:])), rw.tensor(np.tile(layer.bias, pixels))
    result = rw.like(node, node.inputs[0], *operands, stride_w=pixels * across).outputs[0]
    return rw.op("Reshape", result, shape=[-1, *shape[1:]])
