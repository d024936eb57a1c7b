"""Reading and writing models, whatever their format."""

import contextlib
import os
from pathlib import Path
from typing import TypeAlias

import onnx_ir as ir
from onnx import ModelProto

from graphfit.errors import InputError
from graphfit.formats.onnx import single_node
from graphfit.formats.onnx.dialect import OnnxDialect
from graphfit.formats.onnx.read import read_onnx
from graphfit.formats.tflite import records, vocabulary
from graphfit.graph import walk
from graphfit.graph.dialect import Dialect

ModelSource: TypeAlias = str | os.PathLike[str] | bytes | ModelProto | ir.Model

_SUFFIXES = {".onnx": "an ONNX", ".tflite": "a TFLite"}


def suffix_for(path: Path) -> str:
    """A file is TFLite by its first bytes, or else by its name unless it starts as ONNX or Git LFS does."""
    with contextlib.suppress(OSError), path.open("rb") as file:  # The ONNX reader explains these failures.
        start = file.read(8)
        is_named = path.suffix.lower() == ".tflite" and start and not start.startswith((b"\x08", b"version"))
        if start[4:] == records.IDENTIFIER or is_named:
            return ".tflite"
    return ".onnx"


def require_model_name(path: Path, suffix: str) -> None:
    """A model of the format with this suffix may have any name but the other format's."""
    if path.suffix.lower() in _SUFFIXES.keys() - {suffix}:
        raise InputError(
            f"{path} is no name for {_SUFFIXES[suffix]} file, and graphfit converts no model into "
            f"another format. Choose one that ends in {suffix}."
        )


def _tflite_content(source: ModelSource) -> bytes | None:
    if not isinstance(source, str | os.PathLike):
        return source if isinstance(source, bytes) and source[4:8] == records.IDENTIFIER else None
    return Path(source).read_bytes() if suffix_for(Path(source)) == ".tflite" else None


def read_model(source: ModelSource) -> ir.Model:
    """A checked, sorted model that the caller is free to change. `source` itself is never changed.

    Weights are read-only arrays, shared with `source` or mapped from their file where that is possible.
    """
    if isinstance(source, ir.Model) and records.is_tflite(source):
        return source.clone()
    content = _tflite_content(source)
    if content is None:
        return read_onnx(source)
    from graphfit.formats.tflite.read import read_tflite  # It needs LiteRT, which is an extra.

    try:
        with walk.collector_paused():
            return read_tflite(content)
    except InputError as error:
        name = source if isinstance(source, str | os.PathLike) else "the model"
        raise InputError(f"Cannot read {name}: {error}.") from error


def write_model(model: ir.Model, path: str | os.PathLike[str]) -> None:
    """Write `model` atomically. Weights that do not fit into the file go beside it."""
    dialect = dialect_of(model)
    require_model_name(Path(path), dialect.suffix)
    dialect.write(model, Path(path))


def dialect_of(model: ir.Model) -> Dialect:
    if not records.is_tflite(model):
        return OnnxDialect(model)
    from graphfit.formats.tflite.dialect import TfliteDialect

    return TfliteDialect()


def kind_of(node: ir.Node) -> str:
    """The op's name in the shared vocabulary, for code that has a node but no model."""
    return vocabulary.kind(node) if node.domain in records.DOMAINS else node.op_type


def single_node_model(node: ir.Node) -> bytes | None:
    """One node as a file, to ask a runtime whether it knows the op. None where its types are not known."""
    if node.domain not in records.DOMAINS:
        return single_node.single_node_model(node)
    if any(value is not None and value.dtype is None for value in (*node.inputs, *node.outputs)):
        return None
    from graphfit.formats.tflite.execute import alone

    model = alone(node)
    return dialect_of(model).serialize(model)
