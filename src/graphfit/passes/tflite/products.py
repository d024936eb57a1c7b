"""What unrolling a BATCH_MATMUL needs before and after the general rule."""

import onnx_ir as ir

from graphfit.formats.tflite.attributes import op_of
from graphfit.passes.transposed_regions import transposed
from graphfit.rewrite import Declined, Replacement, Rewriter, rule


def _swapped(rw: Rewriter, value: ir.Value | None, is_wanted: bool) -> ir.Value | None:
    """`value`, with its last two axes swapped if that is wanted."""
    rank, array = rw.rank(value) or 2, rw.constant(value)
    if not is_wanted:
        return value
    if array is not None:
        return rw.tensor(array.swapaxes(-1, -2).copy())
    return transposed(rw, value, [*range(rank - 2), rank - 1, rank - 2])


@rule(root=["BATCH_MATMUL", "MatMul"], bit_exact=False)
def lower_batch_matmul(node: ir.Node, rw: Rewriter) -> Replacement:
    """BATCH_MATMUL of two matrices -> FULLY_CONNECTED. Of more axes, its adjoint flags -> Transposes."""
    if not op_of(node):
        return None
    (a, b), flags = node.inputs, [bool(rw.attribute(node, name)) for name in ("transA", "transB")]
    if rw.dtype(a) != ir.DataType.FLOAT or rw.dtype(b) != ir.DataType.FLOAT:
        return Declined("an operand is not float32")
    if rw.rank(a) is None or rw.rank(b) is None:
        return Declined("a rank is not known")
    if rw.rank(a) == rw.rank(b) == 2:
        return rw.op("FULLY_CONNECTED", _swapped(rw, a, flags[0]), _swapped(rw, b, not flags[1]))
    return rw.op("MatMul", _swapped(rw, a, flags[0]), _swapped(rw, b, flags[1])) if any(flags) else None
