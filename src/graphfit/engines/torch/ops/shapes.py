"""Ops that make tensors from sizes, or rearrange elements."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

from graphfit.engines.torch.ops.table import Floats, Ints, OnHost, op


def tensor_of(array: np.ndarray) -> Tensor:
    """Shares the array's memory where torch can."""
    array = np.require(array, requirements=["C", "W"])
    # A reversed axis of one element still counts as contiguous.
    return torch.from_numpy(array.copy() if min(array.strides, default=0) < 0 else array)


def host_tensor(numbers: Any, dtype: torch.dtype = torch.int64) -> Tensor:
    """The program around us may have made a GPU torch's default device."""
    return torch.tensor(numbers, dtype=dtype, device="cpu")


@op("Constant")
def constant(
    *,
    value: ir.TensorProtocol | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Tensor:
    if value is not None:
        return tensor_of(value.numpy())
    if value_int is None and value_ints is None:
        return host_tensor(value_floats if value_float is None else value_float, torch.float32)
    return host_tensor(value_ints if value_int is None else value_int)


@op("Shape")
def shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return host_tensor(x.shape[start:end])


@op("Size")
def size(x: Tensor) -> Tensor:
    return host_tensor(x.numel())


@op("ConstantOfShape")
def constant_of_shape(sizes: Ints, *, value: ir.TensorProtocol | None = None) -> Tensor:
    return tensor_of(np.full(sizes, np.float32(0) if value is None else value.numpy().reshape(())))


@op("Range")
def number_range(start: OnHost, limit: Floats, delta: Floats) -> Tensor:
    count = max(math.ceil((limit[0] - start.item()) / delta[0]), 0)
    steps = torch.arange(
        count, dtype=torch.float64 if start.is_floating_point() else start.dtype, device="cpu"
    )
    return (steps * delta[0] + start.item()).to(start.dtype)


@op("Reshape")
def reshape(x: Tensor, sizes: Ints, *, allowzero: int = 0) -> Tensor:
    return x.reshape([x.shape[i] if n == 0 and not allowzero else n for i, n in enumerate(sizes)])


@op("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@op("Squeeze")
def squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    return x.squeeze(axes) if axes else x.squeeze()


@op("Unsqueeze")
def unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    for axis in sorted(each % (x.ndim + len(axes)) for each in axes):
        x = x.unsqueeze(axis)
    return x


@op("Transpose")
def transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return x.permute(perm or list(reversed(range(x.ndim))))


@op("Expand")
def expand(x: Tensor, sizes: Ints) -> Tensor:
    return x.expand(np.broadcast_shapes(tuple(x.shape), tuple(sizes)))


@op("Tile")
def tile(x: Tensor, repeats: Ints) -> Tensor:
    return x.repeat(repeats)


@op("Concat")
def concatenate(*parts: Tensor, axis: int) -> Tensor:
    return torch.cat(parts, axis)


@op("Split")
def split(
    x: Tensor, split: Ints | None = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> Sequence[Tensor]:
    step = -(-x.shape[axis] // outputs)
    return x.split(split, axis) if split else x.tensor_split([step * i for i in range(1, outputs)], axis)


@op("Slice")
def take_slice(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    bounds = zip(axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True)
    for axis, start, end, step in bounds:
        count = x.shape[axis]
        kept = range(count)[max(start, -count) : end : step]
        if step < 0:  # Torch slices only forwards.
            x, kept = x.flip(axis), range(count - 1 - kept.start, count - 1 - kept.stop, -step)
        x = x[(slice(None),) * (axis % x.ndim) + (slice(kept.start, kept.stop, min(kept.step, count + 1)),)]
    return x


def padded(x: Tensor, before: Sequence[int], after: Sequence[int], value: Any = 0) -> Tensor:
    """With a constant around the last axes."""
    widths = [width for pair in zip(before[::-1], after[::-1], strict=True) for width in pair]
    # Cropping comes second, since it may take more than the input has.
    for part in ([max(n, 0) for n in widths], [min(n, 0) for n in widths]):
        x = functional.pad(x, part, value=value) if any(part) else x
    return x


@op("Pad")
def pad(
    x: Tensor,
    pads: Ints,
    value: Floats | float | None = None,
    axes: Ints | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Tensor:
    before, after = [0] * x.ndim, [0] * x.ndim
    for index, axis in enumerate(axes or range(x.ndim)):
        before[axis], after[axis] = pads[index], pads[index + len(pads) // 2]
    if mode == "constant":
        fill = (value[0] if isinstance(value, list) else value) if value else 0
        if x.is_floating_point() and math.isfinite(fill):
            fill = min(max(fill, torch.finfo(x.dtype).min), torch.finfo(x.dtype).max)
        return padded(x, before, after, fill)
    x = padded(x, [min(n, 0) for n in before], [min(n, 0) for n in after])
    for axis, count in enumerate(x.shape):
        if before[axis] > 0 or after[axis] > 0:
            places = torch.arange(-max(before[axis], 0), count + max(after[axis], 0), device=x.device)
            if mode == "reflect":
                places = count - 1 - (places % max(2 * count - 2, 1) - (count - 1)).abs()
            x = x.index_select(axis, places % count if mode == "wrap" else places.clamp(0, count - 1))
    return x


@op("Trilu")
def triangle(x: Tensor, diagonal: Ints | None = None, *, upper: int = 1) -> Tensor:
    return (torch.triu if upper else torch.tril)(x, diagonal[0] if diagonal else 0)


@op("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    if mode == "CRD":
        return functional.pixel_shuffle(x, blocksize)
    blocks = x.unflatten(1, (blocksize, blocksize, -1)).permute(0, 3, 4, 1, 5, 2)
    return blocks.flatten(4, 5).flatten(2, 3)


@op("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int) -> Tensor:
    blocks = x.unflatten(3, (-1, blocksize)).unflatten(2, (-1, blocksize))
    return blocks.permute(0, 3, 5, 1, 2, 4).flatten(1, 3)
