"""The elements of a constant, from and to the bytes of its buffer."""

import itertools
import math
from typing import Any

import numpy as np
import onnx_ir as ir

from graphfit.errors import InputError


def decode(tensor: Any, dtype: ir.DataType, shape: tuple[int, ...], data: np.ndarray) -> Any:
    if dtype == ir.DataType.STRING:
        return _strings(data, shape)
    if tensor.sparsity is not None:
        return ir.Tensor(_densified(tensor.sparsity, data.view(dtype.numpy()), shape), dtype)
    needed = math.ceil(math.prod(shape) * dtype.itemsize)
    if data.size < needed:
        raise InputError(
            f"the weight {tensor.name!r} has {data.size} bytes, but its shape needs {needed}. Export it again"
        )
    if dtype.bitwidth < 8:
        return ir.PackedTensor(data[:needed], dtype, shape=shape)
    return ir.Tensor(data[:needed].view(dtype.numpy()).reshape(shape), dtype)


def encode(tensor: ir.TensorProtocol) -> np.ndarray:
    if tensor.dtype != ir.DataType.STRING:
        return np.frombuffer(tensor.tobytes(), np.uint8)
    strings = [bytes(each) for each in tensor.numpy().flat]
    offsets = np.cumsum([4 * (len(strings) + 2), *map(len, strings)])
    return np.frombuffer(np.array([len(strings), *offsets], "<i4").tobytes() + b"".join(strings), np.uint8)


def _strings(data: np.ndarray, shape: tuple[int, ...]) -> ir.StringTensor:
    """The buffer holds their count, where each starts, where the last ends, and then their bytes."""
    offsets = data[4 : 4 * (math.prod(shape) + 2)].view("<i4").tolist()
    strings = [data[start:end].tobytes() for start, end in itertools.pairwise(offsets)]
    return ir.StringTensor(np.array(strings, object).reshape(shape), shape=ir.Shape(shape))


def _densified(sparsity: Any, elements: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Each level of the format is one axis, or one axis of the blocks, and is dense or compressed by rows."""
    order, levels = list(sparsity.traversalOrder), sparsity.dimMetadata
    blocked = [] if sparsity.blockMap is None else list(sparsity.blockMap)
    steps = np.cumprod([1, *shape[:0:-1]])[::-1].tolist()
    steps += [steps[axis] for axis in blocked]
    for index, axis in enumerate(blocked):
        steps[axis] *= levels[order.index(len(shape) + index)].denseSize
    places = np.zeros(1, np.int64)
    for axis, level in zip(order, levels, strict=True):
        if level.arraySegments is None:
            counts, size = level.denseSize, len(places) * level.denseSize
        else:
            counts = np.diff(level.arraySegments.values.astype(np.int64))
            size = counts.sum()
        if size > math.prod(shape):
            raise ValueError("a sparse weight has more elements than its shape")
        dense = level.arraySegments is None
        indices = np.tile(np.arange(counts), len(places)) if dense else level.arrayIndices.values
        places = np.repeat(places, counts) + indices.astype(np.int64) * steps[axis]
    array = np.zeros(shape, elements.dtype)
    array.reshape(-1)[places] = elements[: len(places)]
    return array
