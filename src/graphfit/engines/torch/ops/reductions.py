"""Ops that sum up, or run along, some axes."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from graphfit.engines.torch.ops.table import Ints, op

Reducer = Callable[[Tensor, list[int]], Tensor]  # Keeps the axes.


def _sum(x: Tensor, axes: list[int]) -> Tensor:
    return x.sum(axes, keepdim=True)


def _as_float(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.double()


def widened(x: Tensor) -> Tensor:
    """For sums that would overflow a half."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _product(x: Tensor, axes: list[int]) -> Tensor:
    for axis in axes:
        x = x.prod(axis, keepdim=True)
    return x


def _extreme(x: Tensor, axes: list[int], largest: bool) -> Tensor:
    if x.numel():
        return (torch.amax if largest else torch.amin)(x, axes, keepdim=True)
    if x.is_floating_point():
        limits: tuple[float, float] = -math.inf, math.inf
    else:
        limits = (
            (False, True) if x.dtype == torch.bool else (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
        )
    return x.new_full(_sum(x, axes).shape, limits[not largest])


_REDUCERS: dict[str, Reducer] = {
    "L1": lambda x, axes: _sum(x.abs(), axes),
    "L2": lambda x, axes: torch.linalg.vector_norm(_as_float(x), dim=axes, keepdim=True),
    "LogSum": lambda x, axes: _sum(widened(x), axes).log(),
    "LogSumExp": lambda x, axes: widened(x).logsumexp(axes, keepdim=True),
    "Max": lambda x, axes: _extreme(x, axes, largest=True),
    "Mean": lambda x, axes: _as_float(x).mean(axes, keepdim=True),
    "Min": lambda x, axes: _extreme(x, axes, largest=False),
    "Prod": _product,
    "Sum": _sum,
    "SumSquare": lambda x, axes: _sum(x * x, axes),
}


def _reduction(reducer: Reducer) -> Callable[..., Tensor]:
    def reduce(
        x: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        if not axes and (noop_with_empty_axes or not x.ndim):
            return reducer(x[None], [0])[0].to(x.dtype)
        axes = sorted({axis % x.ndim for axis in axes or range(x.ndim)})
        result = reducer(x, axes).to(x.dtype)
        return result if keepdims else result.squeeze(axes)

    return reduce


def _position_of(find: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def position(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - find(x.flip(axis), axis, bool(keepdims))
        return find(x, axis, bool(keepdims))

    return position


for _name, _reducer in _REDUCERS.items():
    op(f"Reduce{_name}")(_reduction(_reducer))
op("ArgMax")(_position_of(torch.argmax))
op("ArgMin")(_position_of(torch.argmin))


def _normalizing(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def normalize(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
        if opset >= 13:
            return function(x, -1 if axis is None else axis)
        return function(x.flatten(1 if axis is None else axis), -1).reshape(x.shape)

    return normalize


op("Softmax")(_normalizing(torch.softmax))
op("LogSoftmax")(_normalizing(torch.log_softmax))


@op("CumSum")
def running_sum(x: Tensor, axis: Ints, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    sums = (x.flip(axis) if reverse else x).cumsum(axis[0], dtype=x.dtype)
    if exclusive and x.numel():
        first = torch.zeros_like(sums.narrow(axis[0], 0, 1))
        sums = torch.cat([first, sums.narrow(axis[0], 0, x.shape[axis[0]] - 1)], axis[0])
    return sums.flip(axis) if reverse else sums


@op("GlobalAveragePool")
def global_average(x: Tensor) -> Tensor:
    return x.mean(list(range(2, x.ndim)), keepdim=True)


@op("GlobalMaxPool")
def global_maximum(x: Tensor) -> Tensor:
    return x.amax(list(range(2, x.ndim)), keepdim=True)
