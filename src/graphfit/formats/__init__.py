"""Reading and writing models, whatever their format."""

import os
from pathlib import Path
from typing import Any, TypeAlias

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


def kind_of(node: ir.Node) -> str:
    """The op's name in the shared vocabulary, for code that has a node but no model."""
    return node.op_type


def attribute_of(node: ir.Node, name: str, default: Any = None) -> Any:
    """An attribute by its name in the shared vocabulary, for code that has a node but no model."""
    attribute = node.attributes.data.get(name)
    return default if attribute is None else attribute.value
