"""Which nodes of a graph only work out sizes."""

import math

import onnx_ir as ir

from graphfit.graph import walk

_HOST_ELEMENTS = 64


def is_host_arithmetic(node: ir.Node) -> bool:
    """Whether `node` works on sizes and indices alone."""
    values = node.outputs if node.op_type in ("Shape", "Size") else (*walk.values_read(node), *node.outputs)
    return all(
        value.dtype in (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)
        and value.shape is not None
        and value.shape.is_static()
        and math.prod(value.shape.numpy()) <= _HOST_ELEMENTS
        for value in values
    )
