"""Between TFLite's two ops for matrix products."""

import numpy as np
import onnx_ir as ir

from graphfit.formats.tflite.attributes import op_of
from graphfit.passes.axes import matrices_transposed
from graphfit.passes.linear import copy_is_costly
from graphfit.passes.transposed_regions import transposed
from graphfit.rewrite import Declined, Replacement, Rewriter, rule


def _swapped(rw: Rewriter, value: ir.Value | None, is_wanted: bool) -> ir.Value | None:
    """`value`, with its last two axes swapped if that is wanted."""
    rank, array = rw.rank(value) or 2, rw.constant(value)
    if not is_wanted:
        return value
    if array is not None:
        return rw.tensor(np.ascontiguousarray(array.swapaxes(-1, -2)))
    return transposed(rw, value, matrices_transposed(rank))


def _refusal(node: ir.Node, rw: Rewriter) -> Declined | None:
    if any(rw.dtype(value) != ir.DataType.FLOAT for value in node.inputs):
        return Declined("an operand is not float32")
    return Declined("a rank is not known") if None in map(rw.rank, node.inputs) else None


def _fully_connected(node: ir.Node, rw: Rewriter) -> ir.Value:
    x = _swapped(rw, node.inputs[0], rw.attribute(node, "transA"))
    weights = _swapped(rw, node.inputs[1], not rw.attribute(node, "transB"))
    return rw.op("FULLY_CONNECTED", x, weights, keep_num_dims=rw.rank(x) != 2)


@rule(root=["BATCH_MATMUL", "MatMul"], bit_exact=False)
def weights_to_fully_connected(node: ir.Node, rw: Rewriter) -> Replacement:
    """BATCH_MATMUL by a constant matrix -> FULLY_CONNECTED, which can take in a bias and an activation."""
    weights = rw.constant(node.inputs[1]) if op_of(node) else None
    if weights is None or weights.ndim != 2 or rw.attribute(node, "transA"):
        return None
    return _refusal(node, rw) or copy_is_costly(rw, node.inputs[1]) or _fully_connected(node, rw)


@rule(root=["BATCH_MATMUL", "MatMul"], bit_exact=False)
def matrices_to_fully_connected(node: ir.Node, rw: Rewriter) -> Replacement:
    """BATCH_MATMUL of two matrices -> FULLY_CONNECTED."""
    if not op_of(node) or any(rw.rank(value) != 2 for value in node.inputs):
        return None
    return _refusal(node, rw) or _fully_connected(node, rw)


@rule(root="BATCH_MATMUL")
def spell_out_adjoints(node: ir.Node, rw: Rewriter) -> Replacement:
    """BATCH_MATMUL with adjoint flags -> Transposes and one without them, which can be unrolled."""
    flags = [rw.attribute(node, name) for name in ("transA", "transB")]
    operands = (_swapped(rw, value, flag) for value, flag in zip(node.inputs, flags, strict=True))
    return _refusal(node, rw) or (rw.op("MatMul", *operands) if any(flags) else None)


LOWERINGS = (matrices_to_fully_connected, spell_out_adjoints)
