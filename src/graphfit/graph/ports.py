"""A graph's inputs and outputs, as a plan and the sample reader describe them."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from graphfit.graph.quantization import Quantization, quantization_of, set_quantization
from graphfit.plan.schema import Port


def ports(values: Iterable[ir.Value]) -> list[Port]:
    return [_port(value) for value in values]


def value_of(port: Port) -> ir.Value:
    value = ir.val(
        port.name, ir.DataType.from_numpy(np.dtype(port.dtype)) if port.dtype else None, port.shape
    )
    set_quantization(value, port.quantization and Quantization(port.quantization[:1], port.quantization[1:]))
    return value


def _port(value: ir.Value) -> Port:
    dtype = value.dtype if isinstance(value.type, ir.TensorType) else None
    shape = None
    if value.shape is not None and dtype is not None:
        shape = [(dim if dim >= 0 else None) if isinstance(dim, int) else dim.value for dim in value.shape]
    grid = quantization_of(value)
    return Port(
        name=value.name or "",
        type=_spelled(value.type),
        shape=shape,
        dtype=dtype.numpy().name if dtype else None,
        optional=value.is_graph_input()
        and (value.is_initializer() or isinstance(value.type, ir.OptionalType)),
        quantization=(grid.scale[0], grid.zero_point[0]) if grid and len(grid.scale) == 1 else None,
    )


def _spelled(type: object) -> str:
    if isinstance(type, ir.SequenceType | ir.OptionalType):
        return f"{'seq' if isinstance(type, ir.SequenceType) else 'optional'}({_spelled(type.elem_type)})"
    if isinstance(type, ir.OpaqueType):  # A map, whose name is its spelling.
        return type.name or "unknown"
    return f"tensor({type.dtype.name.lower()})" if isinstance(type, ir.TensorType) else "unknown"
