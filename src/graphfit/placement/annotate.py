"""What each node weighs, and which targets refuse it."""

from collections.abc import Sequence

import onnx_ir as ir

from graphfit.formats import kind_of
from graphfit.graph.sizes import is_host_arithmetic
from graphfit.targets.contract import EngineTarget, Target
from graphfit.targets.described.op import PRODUCTS, Tensor, count_multiply_adds, typical_sizes

_MULTIPLY_ADDS_PER_ELEMENT = 16  # What moving one element through memory is worth.


def _sized(value: ir.Value | None) -> Tensor:
    return Tensor("", None if value is None or value.shape is None else typical_sizes(value.shape))


def elements(value: ir.Value | None) -> int:
    return _sized(value).elements


def multiply_adds(node: ir.Node, channel_axis: int = 1) -> int:
    if (kind := kind_of(node)) not in PRODUCTS:
        return 0
    x, weights, y = map(_sized, (*node.inputs[:2], node.outputs[0]))
    return count_multiply_adds(kind, x, weights, y, channel_axis)


def work(node: ir.Node, channel_axis: int = 1) -> int:
    """A rough weight, good only for spacing the cuts."""
    moved = sum(map(elements, node.outputs))
    return multiply_adds(node, channel_axis) + _MULTIPLY_ADDS_PER_ELEMENT * moved


def _refusal(node: ir.Node, target: Target, pin_to_host: bool) -> str | None:
    engine = target if isinstance(target, EngineTarget) else None
    has_host = target.device == "cpu" or (engine and engine.has_own_host)
    if pin_to_host and not has_host and is_host_arithmetic(node):
        return "shape arithmetic stays on the host"
    return target.refusal(node, engine.float_precisions()[0] if engine else "float32")


def refusals(node: ir.Node, targets: Sequence[Target], pin_to_host: bool) -> dict[str, str]:
    """By target, the reason why it does not get `node`."""
    return {each.name: reason for each in targets if (reason := _refusal(node, each, pin_to_host))}
