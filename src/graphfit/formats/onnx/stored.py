"""An ONNX file whose large weights can move to other files, while its graph stays as it is."""

import hashlib
import mmap
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from graphfit.errors import InputError
from graphfit.formats.onnx import wire

# Smaller ones stay inside: runtimes read sizes and indices from there only.
_MOVABLE_BYTES = 1 << 14


def _mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


class StoredModel:
    """`weights` holds the movable ones by their digest. `digest` is the same wherever those lie."""

    def __init__(self, path: Path, weight_files: Sequence[Path]) -> None:
        self.weights: dict[str, memoryview] = {}
        self._moved: list[tuple[onnx.TensorProto, str]] = []
        try:
            skeleton, spans = wire.split_weights(data := _mapped(path))
            self._proto = onnx.ModelProto.FromString(skeleton)
            files = {each.name: memoryview(_mapped(each)) for each in weight_files}
            for index, tensor in enumerate(self._proto.graph.initializer):
                if index in spans:
                    self._take(tensor, memoryview(data)[slice(*spans[index])])
                elif tensor.data_location == onnx.TensorProto.EXTERNAL:
                    where = {entry.key: entry.value for entry in tensor.external_data}
                    self._take(
                        tensor, files[where["location"]][int(where["offset"]) :][: int(where["length"])]
                    )
        except (ValueError, LookupError, DecodeError) as error:
            raise InputError(f"{path} is damaged. Copy or tune the plan again.") from error
        content = self._proto.SerializeToString() + "".join(digest for _, digest in self._moved).encode()
        self.digest = hashlib.sha256(content).hexdigest()

    def _take(self, tensor: onnx.TensorProto, content: memoryview) -> None:
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
        if len(content) < _MOVABLE_BYTES:
            tensor.raw_data = bytes(content)
        else:
            self.weights[digest := hashlib.sha256(content).hexdigest()] = content
            self._moved.append((tensor, digest))

    def write(self, path: Path, places: Mapping[str, tuple[str, int]]) -> None:
        """`places` has the file and the offset of each weight."""
        for tensor, digest in self._moved:
            tensor.data_location = onnx.TensorProto.EXTERNAL
            values = *places[digest], len(self.weights[digest])
            for key, value in zip(("location", "offset", "length"), values, strict=True):
                tensor.external_data.add(key=key, value=str(value))
        path.write_bytes(self._proto.SerializeToString())
