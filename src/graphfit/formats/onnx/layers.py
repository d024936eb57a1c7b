"""Finds the layers of an ONNX model."""

import numpy as np
import onnx_ir as ir

from graphfit.graph import walk
from graphfit.graph.layers import Layer, Window


def _float_constant(value: ir.Value | None) -> np.ndarray | None:
    if value is None or value.const_value is None or value.is_graph_input():
        return None
    return value.const_value.numpy() if value.const_value.dtype == ir.DataType.FLOAT else None


def _only_reader(value: ir.Value, op_type: str) -> ir.Node | None:
    if walk.use_count(value) != 1 or value.is_graph_output():
        return None
    reader = value.consumers()[0]
    return reader if (reader.domain, reader.op_type, reader.graph) == ("", op_type, value.graph) else None


def _window(node: ir.Node, kernel: tuple[int, ...]) -> Window:
    attributes, rank = node.attributes, len(kernel)
    dilations = tuple(attributes.get_ints("dilations", [1] * rank))
    pads = attributes.get_ints("pads", [0] * 2 * rank)
    if attributes.get_string("auto_pad", "").startswith("SAME"):
        # Only calibration reads these, and a shift by one position is nothing to it.
        pads = [-(-(size - 1) * step // 2) for size, step in zip(kernel, dilations, strict=True)] * 2
    strides = tuple(attributes.get_ints("strides", [1] * rank))
    return Window(kernel, strides, dilations, tuple(zip(pads[:rank], pads[rank:], strict=True)))


def _vector(bias: np.ndarray | None, size: int) -> np.ndarray | None:
    """A bias as one number for each output channel, if that is all it is."""
    if bias is None or bias.shape not in ((), (1,), (size,)):
        return None
    return np.broadcast_to(bias, (size,))


def _layer(node: ir.Node) -> Layer | None:
    x, weights, output = node.inputs[0], _float_constant(node.inputs[1]), node.outputs[0]
    if x is None or x.shape is None or x.const_value is not None or weights is None or weights.size == 0:
        return None
    attributes, window, scale_of_bias = node.attributes, None, 1.0
    if node.op_type == "Conv":
        groups, window = attributes.get_int("group", 1), _window(node, weights.shape[2:])
        weights = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
    elif weights.ndim != 2 or len(x.shape) < 2 or attributes.get_int("transA"):
        return None
    else:
        weights = (weights if attributes.get_int("transB", 0) else weights.T)[None, :, :, None]
        if (alpha := attributes.get_float("alpha", 1.0)) != 1:
            weights = weights * np.float32(alpha)
        scale_of_bias = attributes.get_float("beta", 1.0)
    size = weights.shape[0] * weights.shape[1]
    bias: np.ndarray | None = np.zeros(size, np.float32)
    if len(node.inputs) > 2 and node.inputs[2] is not None:
        bias = _vector(_float_constant(node.inputs[2]), size)
    elif node.op_type == "MatMul" and (add := _only_reader(output, "Add")):
        addend = _vector(_float_constant(add.inputs[add.inputs[0] is output]), size)
        bias, output = (bias, output) if addend is None else (addend, add.outputs[0])
    if bias is None or not (np.isfinite(weights).all() and np.isfinite(bias).all()):
        return None
    relu = _only_reader(output, "Relu")
    return Layer(
        node=str(node.name),
        input=str(x.name),
        output=str(output.name),
        weights=weights,
        bias=bias * np.float32(scale_of_bias),
        channel_axis=1 if window else -1,
        window=window,
        rectified=relu.outputs[0].name if relu else None,
    )


def find_layers(model: ir.Model) -> list[Layer]:
    nodes = (node for node in model.graph if not node.domain and node.op_type in ("Conv", "Gemm", "MatMul"))
    return [layer for layer in map(_layer, nodes) if layer is not None]
