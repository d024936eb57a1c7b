"""The activations that TFLite's ops apply to their own results."""

import functools

import onnx_ir as ir

from graphfit.formats.tflite.attributes import ACTIVATION_OPTION, ACTIVATIONS, op_of
from graphfit.graph.quantization import quantization_of
from graphfit.rewrite import Declined, Replacement, Rewriter, Rule, rule

_CLAMPS = ("RELU", "RELU6", "RELU_N1_TO_1")
_ARITHMETIC = ("ADD", "DIV", "MUL", "SUB")
FUSING = (*_ARITHMETIC, "AVERAGE_POOL_2D", "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "MAX_POOL_2D")


def _fused(rw: Rewriter, value: ir.Value | None, activation: str, readers: int) -> ir.Value | None:
    maker = None if value is None else value.producer()
    if value is None or maker is None or op_of(maker) not in FUSING or rw.dialect.activation(maker):
        return None
    if len(value.uses()) > readers or value.is_graph_output() or activation not in _CLAMPS:
        return None
    if rw.dialect.has_effects(maker):
        return None
    return rw.like(maker, *maker.inputs, **{ACTIVATION_OPTION: ACTIVATIONS.index(activation)}).outputs[0]


def activated(rw: Rewriter, value: ir.Value, like: ir.Node) -> ir.Value:
    """`value` after the activation of `like`, if that has one. A new op takes it in where it can."""
    activation = rw.dialect.activation(like)
    return _fused(rw, value, activation, readers=0) or rw.op(activation, value) if activation else value


def under_activation(general: Rule) -> Rule:
    """`general`, also for float arithmetic with an activation, which then follows the rule's result."""
    roots = general.roots or frozenset()

    @functools.wraps(general.function)
    def function(node: ir.Node, rw: Rewriter) -> Replacement:
        if rw.kind(node) in roots:
            return general.function(node, rw)
        if rw.dialect.activation(node) not in _CLAMPS or rw.dtype(node.outputs[0]) != ir.DataType.FLOAT:
            return None
        option = node.attributes.pop(ACTIVATION_OPTION)
        try:
            result = general.function(node, rw)
        finally:
            node.attributes.add(option)
        return activated(rw, result, node) if isinstance(result, ir.Value) else result

    return Rule(function, roots | {op for op in _ARITHMETIC if op.title() in roots}, general.bit_exact)


@rule(root=["Clip", "Relu", *_CLAMPS])
def fuse_activation(node: ir.Node, rw: Rewriter) -> Replacement:
    """RELU(CONV_2D(x)) -> CONV_2D(x) with that activation; likewise RELU6, pools and arithmetic."""
    x = node.inputs[0]
    if op_of(node) not in _CLAMPS or not (rw.dtype(x) == ir.DataType.FLOAT or quantization_of(x)):
        return None
    fused = _fused(rw, x, node.op_type, readers=1)
    if fused is not None and quantization_of(x) != quantization_of(node.outputs[0]):
        return Declined("the activation also changes the scale")
    return fused
