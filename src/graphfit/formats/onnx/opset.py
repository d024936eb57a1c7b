"""Moves an ONNX model to a newer opset."""

import onnx
import onnx_ir as ir

from graphfit.errors import InputError
from graphfit.formats.onnx import write
from graphfit.formats.onnx.read import read_onnx


def with_opset(model: ir.Model, least: int) -> ir.Model | None:
    """The model at opset `least` or newer, or None if it cannot be converted."""
    if model.opset_imports.get("", least) >= least:
        return model
    try:
        proto = onnx.load_from_string(write.serialize(model))
        proto.ir_version = max(proto.ir_version, 7)
        return read_onnx(onnx.version_converter.convert_version(proto, least))
    except (
        RuntimeError,
        InputError,
        onnx.version_converter.ConvertError,
        onnx.shape_inference.InferenceError,
    ):
        return None
