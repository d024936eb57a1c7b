"""What each node weighs, and which targets refuse it."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from graphfit.graph import walk
from graphfit.targets.contract import Target

_UNKNOWN_SIZE = 16
_HOST_ELEMENTS = 64
_MULTIPLY_ADDS_PER_ELEMENT = 16  # What moving one element through memory is worth.


def elements(value: ir.Value | None) -> int:
    if value is None or value.shape is None:
        return _UNKNOWN_SIZE
    return math.prod(size if isinstance(size, int) else _UNKNOWN_SIZE for size in value.shape)


def multiply_adds(node: ir.Node) -> int:
    if node.op_type not in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
        return 0
    x, weights, y = node.inputs[0], node.inputs[1], node.outputs[0]
    if x is None or weights is None or not (x.shape and weights.shape and y.shape):
        return 0
    if node.op_type == "MatMul":
        return elements(y) * (x.shape[-1] if isinstance(x.shape[-1], int) else _UNKNOWN_SIZE)
    wide = x if node.op_type == "ConvTranspose" else y
    channels = wide.shape[1] if wide.shape and isinstance(wide.shape[1], int) else _UNKNOWN_SIZE
    return elements(wide) * elements(weights) // max(channels, 1)


def work(node: ir.Node) -> int:
    """A rough weight, good only for spacing the cuts."""
    return multiply_adds(node) + _MULTIPLY_ADDS_PER_ELEMENT * sum(map(elements, node.outputs))


def is_host_arithmetic(node: ir.Node) -> bool:
    """Whether `node` works on sizes and indices alone."""
    values = node.outputs if node.op_type in ("Shape", "Size") else (*walk.values_read(node), *node.outputs)
    return all(
        value.dtype in (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)
        and value.shape is not None
        and value.shape.is_static()
        and elements(value) <= _HOST_ELEMENTS
        for value in values
    )


def refusals(node: ir.Node, targets: Sequence[Target], pin_to_host: bool) -> dict[str, str]:
    """By target, the reason why it does not get `node`."""
    found = {}
    for target in targets:
        if pin_to_host and target.device != "cpu" and is_host_arithmetic(node):
            found[target.name] = "shape arithmetic stays on the host"
        elif reason := target.refusal(node, "float32"):
            found[target.name] = reason
    return found
