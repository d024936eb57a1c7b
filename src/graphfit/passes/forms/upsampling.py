"""Writes transposed convolutions whose windows do not overlap as plain ones, which can run in int8."""

import numpy as np
import onnx_ir as ir

from graphfit.graph import kinds
from graphfit.passes.axes import own_producer
from graphfit.passes.linear import copy_is_costly, linear_at
from graphfit.rewrite import Declined, Replacement, Rewriter, rule

_MAX_BLOCK_DIAGONAL = 1 << 14  # Weights. Beyond this, multiplying the zeros costs more than a shuffle.


def _shuffle_before(rw: Rewriter, node: ir.Node) -> ir.Node | None:
    shuffle = own_producer(rw, node, node.inputs[0], "DepthToSpace")
    return shuffle if shuffle is not None and rw.attribute(shuffle, "mode", "DCR") == "DCR" else None


@rule(root="ConvTranspose", bit_exact=False)
def upsample_by_conv(node: ir.Node, rw: Rewriter) -> Replacement:
    """ConvTranspose with kernel = stride -> DepthToSpace(1x1 Conv); two in a row share one DepthToSpace."""
    layer = linear_at(rw, node)
    if layer is None or layer.rank != 4 or rw.dtype(node.inputs[0]) != ir.DataType.FLOAT:
        return None
    inputs, _, block, width = layer.weights.shape
    if block != width or list(rw.attribute(node, "strides", [1, 1])) != [block, block]:
        return None
    borders = [*rw.attribute(node, "pads", ()), *rw.attribute(node, "output_padding", ())]
    if any(borders) or "output_shape" in node.attributes or max(rw.attribute(node, "dilations", [1])) > 1:
        return Declined("the windows do not tile the result")
    if layer.groups > 1:
        return Declined("the convolution is grouped")
    if refusal := copy_is_costly(rw, node.inputs[1]):
        return refusal
    x, earlier = node.inputs[0], 1
    if shuffle := _shuffle_before(rw, node):
        size = rw.attribute(shuffle, "blocksize")
        if layer.weights.size * size**4 <= _MAX_BLOCK_DIAGONAL:
            x, earlier = shuffle.inputs[0], size
    same = np.eye(earlier, dtype=np.float32)
    # Input channel (p, q, c) feeds the pixel at row (p, i) and column (q, j) of the joint block.
    weights = np.einsum("coij,pr,qs->risjopqc", layer.weights, same, same)
    operands = [rw.tensor(weights.reshape(-1, earlier**2 * inputs, 1, 1))]
    if layer.bias is not None:
        operands.append(rw.tensor(np.tile(layer.bias, (earlier * block) ** 2)))
    return rw.op("DepthToSpace", rw.op("Conv", x, *operands), blocksize=earlier * block)


@rule(root=kinds.UNARY)
def activate_before_shuffle(node: ir.Node, rw: Rewriter) -> Replacement:
    """f(DepthToSpace(x)) -> DepthToSpace(f(x)), where f fuses into the layer that makes x."""
    shuffle = _shuffle_before(rw, node)
    return None if shuffle is None else rw.like(shuffle, *rw.like(node, shuffle.inputs[0]).outputs).outputs
