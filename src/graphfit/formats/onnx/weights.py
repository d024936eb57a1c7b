"""Turns the tensors of a model that was just read into plain read-only arrays."""

import contextlib
import copy
import math
import mmap
import os
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from graphfit.errors import InputError, first_line
from graphfit.files import homes_of
from graphfit.formats.onnx import limits, wire

_DATA_FIELDS = ("raw_data", "float_data", "int32_data", "int64_data", "double_data", "uint64_data")


def _stated_bytes(tensor: ir.TensorProtocol) -> int:
    if (
        tensor.dtype in (ir.DataType.UNDEFINED, ir.DataType.STRING)
        or min(tensor.shape.numpy(), default=0) < 0
    ):
        raise InputError(f"the weight {tensor.name!r} has no valid type or shape. Export it again")
    return tensor.nbytes


def from_bytes(like: ir.TensorProtocol, raw: np.ndarray) -> ir.TensorProtocol:
    """A tensor with the name, type and shape of `like`, over the bytes `raw`."""
    if raw.size != _stated_bytes(like):
        raise InputError(f"the weight {like.name!r} has {raw.size} bytes, but its shape needs {like.nbytes}")
    raw.flags.writeable = False
    if like.dtype.bitwidth < 8:
        return ir.PackedTensor(raw, like.dtype, shape=like.shape.numpy(), name=like.name)
    return _from_array(like, raw.view(like.dtype.numpy()).reshape(like.shape.numpy()))


def _from_array(like: ir.TensorProtocol, array: np.ndarray) -> ir.TensorProtocol:
    return ir.Tensor(
        array,
        like.dtype,
        name=like.name,
        doc_string=like.doc_string,
        metadata_props=dict(like.metadata_props),
    )


def densify(graph: onnx.GraphProto) -> list[onnx.TensorProto]:
    """The sparse initializers of `graph`, which `onnx_ir` would drop, as dense ones."""
    dense, room = [], limits.MAX_DENSIFIED_BYTES
    for sparse in graph.sparse_initializer:
        if sparse.values.data_location or sparse.indices.data_location:
            raise InputError(f"the sparse weight {sparse.values.name!r} is in another file. Store it inside")
        values, indices = (
            onnx.numpy_helper.to_array(sparse.values),
            onnx.numpy_helper.to_array(sparse.indices),
        )
        if (room := room - math.prod(sparse.dims) * values.itemsize) < 0:
            raise InputError(
                f"its sparse weights take over {limits.MAX_DENSIFIED_BYTES >> 30} GiB as dense ones. "
                "Export them dense, as external data"
            )
        array = np.zeros(tuple(sparse.dims), values.dtype)
        array.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), array.shape)] = (
            values
        )
        dense.append(onnx.numpy_helper.from_array(array, sparse.values.name))
    return dense


def weight_files(model: Path) -> set[Path]:
    """Where a model's external weights lie, without reading it. Empty for what is no model."""
    with contextlib.suppress(OSError, ValueError, IndexError):
        if model.is_file():
            with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                names = set(wire.locations(data))
            return {Path(os.path.realpath(model.parent / os.fsdecode(name))) for name in names}
    return set()


class WeightLoader:
    """Gives each tensor an object of its own, so that renaming it cannot reach the caller's model."""

    def __init__(self, model_path: Path | None) -> None:
        self._model_path = model_path
        self._files: dict[tuple[str, str], np.ndarray] = {}

    def load(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if isinstance(tensor, ir.ExternalTensor):
            start, size = tensor.offset or 0, tensor.length or _stated_bytes(tensor)
            return from_bytes(tensor, self._file(tensor)[start : start + size])
        if not isinstance(tensor, ir.TensorProtoTensor):
            return copy.copy(tensor)
        try:
            array = tensor.numpy()
        except (ValueError, AssertionError, TypeError, MemoryError) as error:
            raise InputError(f"the weight {tensor.name!r} is damaged ({first_line(error)})") from error
        # `onnx_ir` fills a tensor that has no data with zeros, in an array that owns its memory.
        if array.base is None and array.size and not any(getattr(tensor.raw, f) for f in _DATA_FIELDS):
            raise InputError(f"the weight {tensor.name!r} holds no data")
        array.flags.writeable = False
        return _from_array(tensor, array)

    def _file(self, tensor: ir.ExternalTensor) -> np.ndarray:
        key = os.fsdecode(tensor.base_dir), os.fsdecode(tensor.location)
        if key not in self._files:
            path = self._resolve(*key)
            try:
                empty = path.stat().st_size == 0
                self._files[key] = np.empty(0, np.uint8) if empty else np.asarray(np.memmap(path, mode="r"))
            except OSError as error:
                raise InputError(
                    f"its weights file {key[1]!r} cannot be read ({error.strerror}). Put it beside the model"
                ) from error
        return self._files[key]

    def _resolve(self, base_dir: str, location: str) -> Path:
        if self._model_path is not None:
            folders = homes_of(self._model_path)
        elif base_dir:
            folders = [Path(base_dir).resolve()]
        else:
            raise InputError(f"its weights are in {location!r}, in an unknown folder. Pass the model's path")
        # Unlike Path.resolve, this leaves a loop of links for the opening to report.
        path = Path(os.path.realpath(folders[0] / location.replace("\0", "?")))
        escapes = Path(location).is_absolute() or os.path.normpath(location).split(os.sep)[0] == os.pardir  # noqa: PTH206
        if escapes or not any(path.is_relative_to(folder) for folder in folders):
            raise InputError(f"its weights file {location!r} is outside its folder. Copy it beside the model")
        return path
