"""Lets an engine that convolves with channels last see that its input has that layout already."""

import numpy as np
import onnx_ir as ir

from graphfit.passes.axes import own_producer, permutation
from graphfit.rewrite import Declined, Replacement, Rewriter, rule

_FROM_CHANNELS_LAST = [0, 3, 1, 2]


def _feeds_conv(rw: Rewriter, value: ir.Value) -> bool:
    """Whether only a convolution needs `value`, be it through the steps that quantize its input."""
    while step := rw.sole_reader(value, "Add", "Mul", "QuantizeLinear", "DequantizeLinear"):
        value = step.outputs[0]
    conv = rw.sole_reader(value, "Conv", "QLinearConv")
    return conv is not None and conv.inputs[0] is value


@rule(root="Transpose")
def transpose_from_channels_last(node: ir.Node, rw: Rewriter) -> Replacement:
    """A Transpose of [N, L, C, 1] or [N, 1, L, C] into a Conv -> one from [N, H, W, C], which is free."""
    x, perm, shape = node.inputs[0], permutation(rw, node), rw.shape(node.inputs[0])
    if shape is None or perm is None or len(perm) != 4 or perm == _FROM_CHANNELS_LAST:
        return None
    if rw.dialect.channel_axis != 1 or not _feeds_conv(rw, node.outputs[0]):
        return None
    to_channels_last = [perm[axis] for axis in (0, 2, 3, 1)]
    moved = [axis for axis in to_channels_last if shape[axis] != 1]
    if moved != sorted(moved) or len(moved) == 4:
        return None
    x = rw.op("Squeeze", x, axes=[axis for axis in range(4) if shape[axis] == 1])
    x = rw.op("Unsqueeze", x, axes=[at for at, axis in enumerate(to_channels_last) if shape[axis] == 1])
    return rw.op("Transpose", x, perm=_FROM_CHANNELS_LAST)


@rule(root="QuantizeLinear")
def quantize_before_transpose(node: ir.Node, rw: Rewriter) -> Replacement:
    """Quantize(Transpose(x) * a + b) -> Transpose(Quantize(x * a + b)), which moves fewer bytes."""
    steps = [node]
    while step := own_producer(rw, node, steps[0].inputs[0], "Add", "Mul"):
        steps.insert(0, step)
    transpose = own_producer(rw, node, steps[0].inputs[0], "Transpose")
    perm = permutation(rw, transpose) if transpose else None
    if transpose is None or perm is None or rw.dialect.channel_axis != 1:
        return None
    dequantize = rw.sole_reader(node.outputs[0], "DequantizeLinear")
    grids = [node, dequantize] if dequantize else [node]
    if any(rw.scalar(grid.inputs[1]) is None or rw.attribute(grid, "block_size") for grid in grids):
        return Declined("the grid differs from channel to channel")
    x = transpose.inputs[0]
    for step in steps[:-1]:
        term = rw.constant(step.inputs[1])
        if term is None or term.ndim > len(perm):
            return None
        term = term.reshape((1,) * (len(perm) - term.ndim) + term.shape).transpose(np.argsort(perm))
        x = rw.like(step, x, rw.tensor(term.copy())).outputs[0]
    with rw.before(grids[-1]):
        for grid in grids:
            x = rw.like(grid, x, *grid.inputs[1:]).outputs[0]
        rw.replace(grids[-1], rw.like(transpose, x).outputs)
    return None
