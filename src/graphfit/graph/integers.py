"""Which integers of a graph can be as large as the caller likes."""

import onnx_ir as ir

from graphfit.graph import walk


def carries_data(value: ir.Value) -> bool:
    """Whether an integer value comes from the caller's numbers, and not from sizes or flags alone."""
    stack, seen = [value], {value}
    while stack:
        value = stack.pop()
        producer = value.producer()
        if value.dtype == ir.DataType.BOOL or value.const_value is not None:
            continue
        if producer is None or (value.dtype is not None and not value.dtype.is_integer()):
            return True
        if producer.op_type not in ("Shape", "Size"):
            stack += (fresh := [source for source in walk.values_read(producer) if source not in seen])
            seen.update(fresh)
    return False
