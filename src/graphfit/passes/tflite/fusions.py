"""Moves work into the options of TFLite's ops. Part of the remapping pass."""

import functools

import numpy as np
import onnx_ir as ir

from graphfit.formats.tflite.attributes import ACTIVATION_OPTION, ACTIVATIONS, op_of
from graphfit.graph.quantization import quantization_of
from graphfit.passes import affine, no_ops
from graphfit.passes.linear import copy_is_costly
from graphfit.rewrite import Declined, Replacement, Rewriter, Rule, rule

_CLAMPS = ("RELU", "RELU6", "RELU_N1_TO_1")
_ARITHMETIC = ("ADD", "DIV", "MUL", "SUB")
_FUSING = (*_ARITHMETIC, "AVERAGE_POOL_2D", "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "MAX_POOL_2D")


def under_activation(general: Rule) -> Rule:
    """`general`, for float arithmetic with an activation of its own, which then follows the rule's result."""

    @functools.wraps(general.function)
    def function(node: ir.Node, rw: Rewriter) -> Replacement:
        activation = rw.dialect.activation(node)
        if activation not in _CLAMPS or rw.dtype(node.outputs[0]) != ir.DataType.FLOAT:
            return None
        option = node.attributes.pop(ACTIVATION_OPTION)
        try:
            result = general.function(node, rw) if rw.kind(node) in (general.roots or ()) else None
        finally:
            node.attributes.add(option)
        if result is None or isinstance(result, Declined):
            return result
        value = result if isinstance(result, ir.Value) else result[0]
        return _fused(rw, value, activation, readers=0) or rw.op(activation, value)

    return Rule(function, frozenset(_ARITHMETIC), general.bit_exact)


def _fused(rw: Rewriter, value: ir.Value | None, activation: str, readers: int) -> ir.Value | None:
    maker = None if value is None else value.producer()
    if value is None or maker is None or op_of(maker) not in _FUSING or rw.dialect.activation(maker):
        return None
    if len(value.uses()) > readers or value.is_graph_output():
        return None
    return rw.like(maker, *maker.inputs, **{ACTIVATION_OPTION: ACTIVATIONS.index(activation)}).outputs[0]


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


@rule(root="QuantizeLinear")
def drop_requantization(node: ir.Node, rw: Rewriter) -> Replacement:
    """QUANTIZE(DEQUANTIZE(x)), or QUANTIZE(x), onto the scale that x has -> x."""
    inner, result = rw.producer(node.inputs[0], "DequantizeLinear"), node.outputs[0]
    x = (inner or node).inputs[0]
    is_same = quantization_of(x) is not None and quantization_of(x) == quantization_of(result)
    return x if is_same and rw.dtype(x) == rw.dtype(result) else None


@rule(root=["BATCH_MATMUL", "MatMul"], bit_exact=False)
def weights_to_fully_connected(node: ir.Node, rw: Rewriter) -> Replacement:
    """BATCH_MATMUL by a constant matrix -> FULLY_CONNECTED, which can take in a bias and an activation."""
    x, weights = node.inputs[0], rw.constant(node.inputs[1])
    if not op_of(node) or weights is None or weights.ndim != 2 or rw.attribute(node, "transA"):
        return None
    if weights.dtype != np.float32 or rw.rank(x) is None:
        return None
    stored = np.ascontiguousarray(weights if rw.attribute(node, "transB") else weights.T)
    return copy_is_costly(rw, node.inputs[1]) or rw.op(
        "FULLY_CONNECTED", x, rw.tensor(stored), keep_num_dims=rw.rank(x) != 2
    )


RULES = [
    under_activation(affine.fold_into_layer_before),
    under_activation(no_ops.drop_neutral_operand),
    fuse_activation,
    drop_requantization,
    weights_to_fully_connected,
]
