"""Takes out the conversions that a quantizer leaves around ops that it does not know."""

import onnx_ir as ir

from graphfit.graph import kinds
from graphfit.graph.quantization import quantization_of
from graphfit.rewrite import Declined, Replacement, Rewriter, rule

_MOVING = (*kinds.RESHAPING, "DepthToSpace", "Slice", "SpaceToDepth", "Transpose")


def _is_alike(rw: Rewriter, x: ir.Value | None, y: ir.Value) -> bool:
    return quantization_of(x) == quantization_of(y) and rw.dtype(x) == rw.dtype(y)


@rule(root="QuantizeLinear")
def drop_requantization(node: ir.Node, rw: Rewriter) -> Replacement:
    """QUANTIZE(DEQUANTIZE(x)), or QUANTIZE(x), onto the scale that x has -> x."""
    x = (rw.producer(node.inputs[0], "DequantizeLinear") or node).inputs[0]
    return x if quantization_of(x) and _is_alike(rw, x, node.outputs[0]) else None


@rule(root="QuantizeLinear")
def move_integers(node: ir.Node, rw: Rewriter) -> Replacement:
    """QUANTIZE(move(DEQUANTIZE(x))) -> move(x), for an op that only moves elements."""
    move = rw.producer(node.inputs[0], *_MOVING)
    inner = move and rw.producer(move.inputs[0], "DequantizeLinear")
    grid = inner and quantization_of(inner.inputs[0])
    if (
        not (move and inner and grid)
        or len(grid.scale) != 1
        or rw.dtype(inner.inputs[0]) == ir.DataType.INT16
    ):
        return None
    if not _is_alike(rw, inner.inputs[0], node.outputs[0]):
        return Declined("the scale changes on the way")
    return rw.like(move, inner.inputs[0], *move.inputs[1:]).outputs


RULES = (drop_requantization, move_integers)
