"""What a TFLite file holds beyond its graph. It travels with the model, and is written back where it fits."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

IDENTIFIER = b"TFL3"
VERSION = 3
DOMAIN = "tfl"
CUSTOM_DOMAIN = "tfl.custom"
DOMAINS = (DOMAIN, CUSTOM_DOMAIN)
# A node that stands for a tensor which no op makes and no file fills, such as the state of an LSTM.
VARIABLE = "VARIABLE"
PRODUCER_METADATA = b"graphfit_producer"

# Keys of `meta`.
RECORD = "graphfit.tflite"
IMPLICIT = "graphfit.tflite.implicit"  # Marks a Reshape's target that the file holds as an option.


@dataclass(frozen=True, eq=False)
class TensorRecord:
    tensor: Any  # The schema's object.
    index: int
    name: str  # The unique one that its value got.
    data: np.ndarray | None
    decoded: Any = None  # What its value was given as the elements. While it has those, `data` is right.
    # The op that expands float16 or sparse weights into this tensor, and those weights.
    expansion: "tuple[ir.Node, TensorRecord] | None" = None
    parts: "tuple[tuple[str, TensorRecord], ...]" = ()  # The tensors that blockwise quantization names.

    @property
    def shape(self) -> tuple[int, ...]:
        """The sizes that the tensor has until a caller resizes the model."""
        return () if self.tensor.shape is None else tuple(map(int, self.tensor.shape))

    @property
    def signature(self) -> tuple[int | None, ...]:
        """The sizes with None for each free one."""
        stated = self.tensor.shapeSignature
        if stated is None or len(stated) != len(self.shape):
            return self.shape
        return tuple(None if free < 0 else size for free, size in zip(stated, self.shape, strict=True))


@dataclass(frozen=True)
class OpRecord:
    position: int
    intermediates: tuple[TensorRecord, ...] | None
    debug_index: int


@dataclass(frozen=True)
class Signature:
    key: bytes | None
    subgraph: int
    inputs: list[tuple[bytes | None, int]]  # Each name, with its place among the subgraph's inputs.
    outputs: list[tuple[bytes | None, int]]


@dataclass(frozen=True)
class Envelope:
    interface: list[list[str | None]]  # The names of the inputs and outputs that all this describes.
    description: bytes | None
    metadata: list[tuple[bytes | None, np.ndarray | None]]
    unnamed_metadata: list[np.ndarray | None]
    signatures: list[Signature]
    uncalled: list[ir.Graph]  # Subgraphs that the first does not reach, such as those of other signatures.
    appended: bytes | None  # A zip archive of labels, vocabularies and the like.


@dataclass(frozen=True)
class GraphRecord:
    index: int
    op_count: int
    tensor_count: int
    unused: list[TensorRecord]
    debug_index: int
    envelope: Envelope | None = None  # Of the first subgraph.


def is_tflite(model: ir.Model) -> bool:
    return DOMAIN in model.opset_imports and "" not in model.opset_imports


def tensor_record(value: ir.Value) -> TensorRecord | None:
    return value.meta.get(RECORD)


def interface_of(graph: ir.Graph) -> list[list[str | None]]:
    return [[value.name for value in values] for values in (graph.inputs, graph.outputs)]


def default_shape(value: ir.Value) -> list[int]:
    """The sizes of an input, with the file's default, or else 1, for each free one."""
    record, sizes = tensor_record(value), list(value.shape or ())
    defaults = record.shape if record and len(record.shape) == len(sizes) else [1] * len(sizes)
    return [size if isinstance(size, int) else default for size, default in zip(sizes, defaults, strict=True)]
