"""Casts that change nothing. Part of the arithmetic pass."""

import numpy as np
import onnx_ir as ir

from graphfit.rewrite import Declined, Replacement, Rewriter, rule

_Type = ir.DataType
_INTEGERS = {ir.DataType.__members__[f"{sign}INT{bits}"] for sign in ("", "U") for bits in (8, 16, 32, 64)}
_PLAIN = {_Type.BOOL, _Type.FLOAT16, _Type.FLOAT, _Type.DOUBLE, *_INTEGERS}


@rule(root="CastLike")
def name_cast_type(node: ir.Node, rw: Rewriter) -> Replacement:
    """CastLike(x, y) -> Cast(x), so that it no longer waits for y."""
    dtype = rw.dtype(node.inputs[1])
    return None if dtype is None else rw.op("Cast", node.inputs[0], to=dtype.value, **node.attributes)


@rule(root="Cast")
def merge_casts(node: ir.Node, rw: Rewriter) -> Replacement:
    """Cast(Cast(x)) -> Cast(x), where the first loses nothing."""
    inner = rw.producer(node.inputs[0], "Cast")
    if inner is None:
        return None
    x = inner.inputs[0]
    source, middle, target = rw.dtype(x), rw.dtype(inner.outputs[0]), rw.dtype(node.outputs[0])
    if source is None or middle is None or target is None:
        return None
    if not _holds_all(middle, source):
        return Declined("the first Cast may lose information")
    if source == target:
        return x
    # Out of range, a float does not wrap around as the integer that it came from would.
    if target not in _PLAIN or (source in _INTEGERS and middle not in _INTEGERS and target in _INTEGERS):
        return Declined("a direct Cast may give other values")
    return rw.like(node, x).outputs


def _holds_all(wide: ir.DataType, narrow: ir.DataType) -> bool:
    if narrow == _Type.BFLOAT16:
        return wide in (_Type.FLOAT, _Type.DOUBLE)
    if wide not in _PLAIN or narrow not in _PLAIN:
        return False
    # NumPy calls int64 to float64 safe.
    return np.can_cast(narrow.numpy(), wide.numpy()) and (narrow.bitwidth < 64 or wide == narrow)


RULES = [name_cast_type, merge_casts]
