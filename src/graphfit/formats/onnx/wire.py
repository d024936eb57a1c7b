"""Just enough of the protobuf wire format to move weights without protobuf, which copies them twice."""

import mmap
import re
from collections.abc import Iterator
from typing import TypeAlias

from graphfit.formats.onnx import limits

MODEL_GRAPH, GRAPH_INITIALIZER, TENSOR_RAW_DATA = 7, 5, 9
_MAX_FIELDS = 4 * limits.MAX_NODES  # In one message: a graph's nodes, and their weights and shapes.
LARGE_BYTES = 1024

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
Buffer: TypeAlias = bytes | mmap.mmap


def header(field: int, length: int) -> bytes:
    """What precedes `length` bytes of a message or bytes field."""
    encoded = bytearray([field << 3 | _DELIMITED])
    while length >= 0x80:
        encoded.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*encoded, length])


def split_weights(data: Buffer) -> tuple[bytes, dict[int, tuple[int, int]]]:
    """A model without the raw data of its large initializers, and where that lies, by initializer index.

    Raises ValueError or IndexError if `data` is not a whole protobuf message.
    """
    model, spans, index = [], {}, 0
    done = 0
    for graph_tag, graph_start, graph_end in _find(data, 0, len(data), MODEL_GRAPH):
        graph, position = [], graph_start
        for tag, start, end in _find(data, graph_start, graph_end, GRAPH_INITIALIZER):
            raw = list(_find(data, start, end, TENSOR_RAW_DATA)) if end - start > LARGE_BYTES else []
            if len(raw) == 1:
                raw_tag, raw_start, raw_end = raw[0]
                rest = data[start:raw_tag] + data[raw_end:end]
                graph += [data[position:tag], header(GRAPH_INITIALIZER, len(rest)), rest]
                spans[index], position = (raw_start, raw_end), end
            index += 1
        graph.append(data[position:graph_end])
        model += [data[done:graph_tag], header(MODEL_GRAPH, sum(map(len, graph))), *graph]
        done = graph_end
    return b"".join([*model, data[done:]]), spans


def locations(data: Buffer) -> Iterator[bytes]:
    """The files that the tensors of a model name, at whatever depth they lie."""
    for key in re.finditer(re.escape(header(1, 8) + b"location" + header(2, 0)[:1]), data):
        length, start = _varint(data, key.end())
        yield data[start : start + length]


def _find(data: Buffer, position: int, end: int, field: int) -> Iterator[tuple[int, int, int]]:
    """Where each occurrence of a delimited field has its tag, and where its contents start and end."""
    for _ in range(_MAX_FIELDS):
        if position >= end:
            break
        tag_position = position
        tag, position = _varint(data, position)
        if tag & 7 == _VARINT:
            position = _varint(data, position)[1]
        elif tag & 7 == _DELIMITED:
            length, start = _varint(data, position)
            position = start + length
            if tag >> 3 == field and position <= end:
                yield tag_position, start, position
        elif tag & 7 in (_FIXED32, _FIXED64):
            position += 4 if tag & 7 == _FIXED32 else 8
        else:
            raise ValueError("unknown wire type")
    else:
        raise limits.too_many_nodes()
    if position > end:
        raise ValueError("a field is cut off")


def _varint(data: Buffer, position: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
    raise ValueError("a number is too long")
