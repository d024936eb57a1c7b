"""Moves an ONNX model to a newer opset."""

import onnx
import onnx_ir as ir

from graphfit.errors import InputError
from graphfit.formats.onnx import write
from graphfit.formats.onnx.read import read_onnx

_FAILURES = (
    RuntimeError,
    InputError,
    onnx.version_converter.ConvertError,
    onnx.shape_inference.InferenceError,
)


def with_opset(model: ir.Model, opset: int) -> ir.Model | None:
    """None if the model cannot be converted."""
    try:
        proto, large = write.skeleton(model)
        # The converter would copy them several times, and needs only their shapes.
        inputs = {info.name for info in proto.graph.input}
        proto.graph.input.extend(
            onnx.helper.make_tensor_value_info(name, tensor.dtype, tensor.shape.numpy())
            for name, tensor in large.items()
            if name not in inputs
        )
        proto.ir_version = max(proto.ir_version, 8)
        converted = read_onnx(onnx.version_converter.convert_version(proto, opset))
    except _FAILURES:
        return None
    graph = converted.graph
    for value in graph.inputs:
        if value.name in large:
            value.const_value = large[value.name]
            graph.initializers.add(value)
    graph.inputs[:] = [value for value in graph.inputs if value.name in inputs]
    return converted
