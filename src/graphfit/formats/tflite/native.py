"""Builds a TFLite op by its own name and options."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphfit.formats.tflite import schema, vocabulary
from graphfit.formats.tflite.records import DOMAIN
from graphfit.graph.quantization import quantization_of, set_quantization

Inputs = Sequence[ir.Value | None]
OPTIONS_TABLES = {
    **{op: f"{op.title()}Options" for op in ("ADD", "DIV", "GELU", "MUL", "PACK", "SOFTMAX", "SPLIT", "SUB")},
    **dict.fromkeys(vocabulary.REDUCTIONS, "ReducerOptions"),
    **dict.fromkeys(["AVERAGE_POOL_2D", "MAX_POOL_2D"], "Pool2DOptions"),
    "BATCH_MATMUL": "BatchMatMulOptions",
    "CONCATENATION": "ConcatenationOptions",
    "CONV_2D": "Conv2DOptions",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2DOptions",
    "DEPTH_TO_SPACE": "DepthToSpaceOptions",
    "FULLY_CONNECTED": "FullyConnectedOptions",
    "LEAKY_RELU": "LeakyReluOptions",
    "MIRROR_PAD": "MirrorPadOptions",
    "SPLIT_V": "SplitVOptions",
    "SQUEEZE": "SqueezeOptions",
    "STRIDED_SLICE": "StridedSliceOptions",
}
# A runtime or delegate refuses an op by its version if it is too old for the op's types or options.
_INT8_VERSIONS = {"CONV_2D": 3, "DEPTHWISE_CONV_2D": 3, "FULLY_CONNECTED": 4}
_ONE_VERSION = ("ELU", "EXPAND_DIMS", "HARD_SWISH", "NEG", "PRELU", "RELU_0_TO_1", "RELU_N1_TO_1", "RESHAPE")


def constant(elements: Any, dtype: Any = np.int32) -> ir.Value:
    tensor = ir.Tensor(np.array(elements, dtype, order="C"))
    return ir.Value(type=ir.TensorType(tensor.dtype), shape=tensor.shape, const_value=tensor)


def _version(op: str, inputs: Inputs, options: Mapping[str, Any]) -> int:
    is_int8 = any(value and value.dtype == ir.DataType.INT8 for value in inputs)
    version = _INT8_VERSIONS.get(op, 2) if is_int8 and op not in _ONE_VERSION else 1
    if op == "FULLY_CONNECTED":
        return max(version, 5 * bool(options.get("keep_num_dims")), 6 * (len(inputs) < 3))
    is_dilated = max(options.get("dilation_h_factor", 1), options.get("dilation_w_factor", 1)) > 1
    return max(version, 2 * (is_dilated and op == "DEPTHWISE_CONV_2D"))


def native(op: str, *inputs: ir.Value | None, outputs: int = 1, dtype: Any = None, **options: Any) -> ir.Node:
    """An op by its own name and options. Without `dtype`, its outputs are of the first input's type."""
    options = {
        schema.OP_VERSION: _version(op, inputs, options),
        schema.OPTIONS: OPTIONS_TABLES.get(op),
    } | options
    stated = [schema.attribute(name, value) for name, value in options.items() if value is not None]
    node = ir.Node(DOMAIN, op, inputs, stated, num_outputs=outputs)
    for value in node.outputs:
        value.dtype = dtype or first(inputs).dtype or ir.DataType.FLOAT
    return with_quantization(node) if vocabulary.kind(node) in vocabulary.SCALE_FREE else node


def with_quantization(node: ir.Node) -> ir.Node:
    """The results of an op that only moves or averages elements are on the scale of its inputs."""
    operands = [value for value in vocabulary.data_inputs(node) if value is not None]
    quantization = next(filter(None, map(quantization_of, operands)), None)
    for value in (*node.outputs, *operands):
        if quantization_of(value) is None:
            set_quantization(value, quantization)
    return node


def first(inputs: Inputs) -> ir.Value:
    assert inputs[0] is not None
    return inputs[0]
