"""Turns groups of ops into the single ops that engines have kernels for."""

import numpy as np
import onnx_ir as ir

from graphfit.graph import dims, kinds
from graphfit.passes import affine, fusions
from graphfit.passes.axes import estimated_bytes, own_producer, spatial_axes
from graphfit.passes.linear import FLOATS, LINEAR, copy_is_costly, linear_ending_at, rebuild
from graphfit.passes.registry import Pass
from graphfit.passes.tflite import activations, convolutions, integers, products
from graphfit.rewrite import Declined, Replacement, Rewriter, rule


def _zero_padding(rw: Rewriter, pad: ir.Node, rank: int) -> list[int] | Declined:
    """What a Pad adds before each axis, and then after each."""
    value = pad.inputs[2] if len(pad.inputs) > 2 else None
    fill = rw.attribute(pad, "value", 0) if value is None else rw.scalar(value)
    if rw.attribute(pad, "mode", "constant") != "constant" or fill != 0:
        return Declined("the padding is not zeros")
    given, axes = rw.ints(pad, "pads"), rw.ints(pad, "axes", range(rank))
    if given is None or axes is None or min(given, default=0) < 0:
        return Declined("the amounts are not constant, or crop")
    pads = [0] * 2 * rank
    for axis, before, after in zip(axes, given[: len(axes)], given[len(axes) :], strict=True):
        pads[axis % rank], pads[axis % rank + rank] = before, after
    return pads


@rule(root="Conv")
def fold_pad_into_conv(node: ir.Node, rw: Rewriter) -> Replacement:
    """Conv(Pad(x)) -> Conv(x) with more padding of its own."""
    pad, rank = rw.producer(node.inputs[0], "Pad"), rw.rank(node.inputs[1])
    if pad is None or rank is None:
        return None
    pads = _zero_padding(rw, pad, rank)
    if isinstance(pads, Declined):
        return pads
    spatial = [pads[side + axis] for side in (0, rank) for axis in spatial_axes(rw, rank)]
    if sum(spatial) != sum(pads):
        return Declined("the batch or the channels are padded")
    if rw.attribute(node, "auto_pad", "").startswith("SAME"):
        return Declined("the Conv works out its own padding from the size of its input")
    total = [a + b for a, b in zip(spatial, rw.attribute(node, "pads", [0] * len(spatial)), strict=True)]
    return rw.like(node, pad.inputs[0], *node.inputs[1:], pads=total, auto_pad=None).outputs


def can_be_gemm(rw: Rewriter, matmul: ir.Node) -> bool:
    """Engines have Gemm for floats only, and find quantized products by their MatMul."""
    return rw.dtype(matmul.outputs[0]) in FLOATS and not any(
        rw.producer(value, *kinds.QUANTIZING) for value in matmul.inputs
    )


@rule(root="Add", bit_exact=False)
def matmul_add_to_gemm(node: ir.Node, rw: Rewriter) -> Replacement:
    """a @ b + c -> Gemm(a, b, c), for two matrices and a constant c."""
    for product, term in (node.inputs, node.inputs[::-1]):
        matmul, bias = own_producer(rw, node, product, "MatMul"), rw.constant(term)
        if matmul is None or bias is None or any(rw.rank(value) != 2 for value in matmul.inputs):
            continue
        shape = rw.shape(product)
        if shape is None or dims.broadcast(shape, bias.shape) != shape:
            return Declined("the term may widen the product")
        if not can_be_gemm(rw, matmul):
            return Declined("the product is of integers or of quantized values")
        return rw.op("Gemm", *matmul.inputs, term)
    return None


@rule(root="Add", bit_exact=False)
def add_one_to_gate(node: ir.Node, rw: Rewriter) -> Replacement:
    """x + x * g -> x * (g + 1), for a sigmoid gate g that is smaller than x."""
    for x, gated in (node.inputs, node.inputs[::-1]):
        product = own_producer(rw, node, gated, "Mul")
        if product is None or x not in product.inputs:
            continue
        gate = product.inputs[product.inputs[0] is x]
        is_small = estimated_bytes(rw, gate) < estimated_bytes(rw, x)
        if is_small and rw.producer(gate, "HardSigmoid", "Sigmoid") and rw.dtype(x) in FLOATS:
            return rw.like(product, x, rw.op("Add", gate, rw.tensor(1, rw.dtype(x)))).outputs
    return None


@rule(root="Add", bit_exact=False)
def shifted_hard_sigmoid_to_clip(node: ir.Node, rw: Rewriter) -> Replacement:
    """HardSigmoid(Conv(x)) + c -> Clip(Conv(x), c, c + 1), with the line folded into the weights."""
    for gate, term in (node.inputs, node.inputs[::-1]):
        sigmoid, low = own_producer(rw, node, gate, "HardSigmoid"), rw.constant(term)
        last = sigmoid and own_producer(rw, sigmoid, sigmoid.inputs[0], "Add", *LINEAR)
        layer = linear_ending_at(rw, last) if last else None
        if sigmoid is None or layer is None or low is None or low.ndim or not layer.takes_bias:
            continue
        slope = np.full(layer.outputs, rw.attribute(sigmoid, "alpha", 0.2))
        bias = slope * (0 if layer.bias is None else layer.bias) + rw.attribute(sigmoid, "beta", 0.5) + low
        line = copy_is_costly(rw, layer.node.inputs[1]) or rebuild(
            rw, layer, layer.node.inputs[0], layer.scaled(slope, of_outputs=True), bias
        )
        if isinstance(line, Declined):
            return line
        return rw.op("Clip", line, min=low[()], max=low[()] + low.dtype.type(1))
    return None


REMAPPING = Pass(
    "remapping",
    "Fold norms, scales, biases and padding into weights, and rebuild LayerNormalization, Gelu and others.",
    [
        *fusions.RULES,
        *affine.RULES,
        fold_pad_into_conv,
        matmul_add_to_gemm,
        add_one_to_gate,
        shifted_hard_sigmoid_to_clip,
        products.weights_to_fully_connected,
        activations.fuse_activation,
        convolutions.own_bias,
        *integers.RULES,
    ],
    order=130,
    aliases=["remap"],
)
