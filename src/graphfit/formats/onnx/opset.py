"""Moves an ONNX model to a newer opset."""

import onnx
import onnx_ir as ir
from google.protobuf.message import EncodeError

from graphfit.errors import InputError
from graphfit.formats.onnx.read import read_onnx

_FAILURES = (
    RuntimeError,
    EncodeError,  # Over 2 GB.
    InputError,
    onnx.version_converter.ConvertError,
    onnx.shape_inference.InferenceError,
)


def with_opset(model: ir.Model, opset: int) -> ir.Model | None:
    """None if the model cannot be converted."""
    try:
        proto = ir.to_proto(model)
        proto.ir_version = max(proto.ir_version, 8)
        return read_onnx(onnx.version_converter.convert_version(proto, opset))
    except _FAILURES:
        return None
