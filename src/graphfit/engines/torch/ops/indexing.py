"""Ops that read or write at computed positions."""

import math
from typing import Annotated, Literal

import torch
from torch import Tensor
from torch.nn import functional

from graphfit.engines.torch.ops.shapes import host_tensor
from graphfit.engines.torch.ops.table import Indices, Ints, op

Reduction = Literal["none", "add", "mul", "max", "min"]
_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


def index_bounds(x: Tensor, indices: Tensor, kind: str, axis: int, batch_dims: int) -> Tensor:
    """The least and the greatest index that an op of this kind may be given."""
    limits = host_tensor(x.shape[batch_dims:][: indices.shape[-1]] if kind.endswith("ND") else x.shape[axis])
    return torch.stack([-limits, limits - 1])


def within_bounds(indices: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor]:
    """The indices clamped, and whether any was not. One bad index would stop a GPU for the whole process."""
    indices = indices.long()
    clamped = indices.clamp(bounds[0], bounds[1])
    return clamped, (clamped != indices).any()


@op("Gather")
def gather(x: Tensor, indices: Annotated[Tensor | int, "scalar", "indices"], *, axis: int = 0) -> Tensor:
    if isinstance(indices, int):
        return x.select(axis, indices)
    return x[(slice(None),) * (axis % x.ndim) + (indices.reshape(-1),)].reshape(
        x.shape[:axis] + indices.shape + x.shape[axis:][1:]
    )


@op("GatherElements")
def gather_elements(x: Tensor, indices: Indices, *, axis: int = 0) -> Tensor:
    return x.gather(axis, indices % x.shape[axis])


def _flat_positions(indices: Tensor, sizes: torch.Size) -> Tensor:
    """Each tuple along the last axis of `indices`, as one position among `sizes`."""
    positions = indices[..., 0] % sizes[0]
    for axis in range(1, len(sizes)):
        positions = positions * sizes[axis] + indices[..., axis] % sizes[axis]
    return positions


@op("GatherND")
def gather_nd(x: Tensor, indices: Indices, *, batch_dims: int = 0) -> Tensor:
    end, batches = batch_dims + indices.shape[-1], math.prod(x.shape[:batch_dims])
    positions = _flat_positions(indices, x.shape[batch_dims:end])
    rows = x.reshape(batches, math.prod(x.shape[batch_dims:end]), *x.shape[end:])
    batch = torch.arange(batches, device=x.device)[:, None]
    picked = rows[batch, positions.reshape(batches, math.prod(positions.shape[batch_dims:]))]
    return picked.reshape(positions.shape + x.shape[end:])


@op("Scatter")
@op("ScatterElements")
def scatter_elements(
    x: Tensor, indices: Indices, updates: Tensor, *, axis: int = 0, reduction: Reduction = "none"
) -> Tensor:
    if reduction == "none":
        return x.scatter(axis, indices % x.shape[axis], updates)
    return x.scatter_reduce(axis, indices % x.shape[axis], updates, _REDUCTIONS[reduction])


@op("ScatterND")
def scatter_nd(x: Tensor, indices: Indices, updates: Tensor, *, reduction: Reduction = "none") -> Tensor:
    depth = indices.shape[-1]
    rows = x.reshape(math.prod(x.shape[:depth]), math.prod(x.shape[depth:]))
    positions = _flat_positions(indices, x.shape[:depth]).reshape(-1, 1).expand(-1, rows.shape[1])
    updated = scatter_elements(rows, positions, updates.reshape(positions.shape), reduction=reduction)
    return updated.reshape(x.shape)


@op("OneHot")
def one_hot(indices: Tensor, depth: Ints, values: Tensor, *, axis: int = -1) -> Tensor:
    classes, wanted = torch.arange(int(depth[0]), device=indices.device), indices.long()[..., None]
    is_hot = (wanted == classes) | (wanted == classes - len(classes))
    return torch.where(is_hot, values[1], values[0]).movedim(-1, axis)


@op("TopK")
def top_k(
    x: Tensor, k: Ints | int, *, axis: int = -1, largest: int = 1, sorted: int = 1, outputs: int
) -> list[Tensor]:
    # `torch.topk` leaves the order of equal elements open, and ONNX does not.
    ranked = x.sort(dim=axis, descending=bool(largest), stable=True)
    return [each.narrow(axis, 0, k if isinstance(k, int) else k[0]) for each in ranked]


@op("GridSample", floats_only=True)
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: Literal["linear", "bilinear", "nearest"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Tensor:
    kind = "nearest" if mode == "nearest" else "bilinear"
    return functional.grid_sample(x, grid.to(x.dtype), kind, padding_mode, bool(align_corners))
