"""Reading and writing models, whatever their format."""

import os
from pathlib import Path
from typing import TypeAlias

import onnx_ir as ir
from onnx import ModelProto

from graphfit.formats.onnx.dialect import OnnxDialect
from graphfit.formats.onnx.read import read_onnx
from graphfit.graph.dialect import Dialect

ModelSource: TypeAlias = str | os.PathLike[str] | bytes | ModelProto | ir.Model


def read_model(source: ModelSource) -> ir.Model:
    """A checked, sorted model that the caller is free to change. `source` itself is never changed.

    Weights are read-only arrays, shared with `source` or mapped from their file where that is possible.
    """
    return read_onnx(source)


def write_model(model: ir.Model, path: str | os.PathLike[str]) -> None:
    """Write `model` atomically. Weights that do not fit into the file go beside it."""
    dialect_of(model).write(model, Path(path))


def dialect_of(model: ir.Model) -> Dialect:
    return OnnxDialect(model)
