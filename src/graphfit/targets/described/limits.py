"""Which limit an op breaks, in words."""

import math
from collections.abc import Callable, Iterable

from graphfit.targets.described.op import Op
from graphfit.targets.described.schema import Limits


def _shapes(op: Op) -> list[tuple[int, ...]]:
    return [each.shape for each in op.data if each.shape is not None]


def _spans(op: Op) -> list[int]:
    # In a damaged model their counts may differ. Its engine is the one to say so.
    return [(size - 1) * step + 1 for size, step in zip(op.kernel, op.dilations, strict=False)]


def _channels(op: Op) -> list[int]:
    return [shape[op.channel_axis] for shape in _shapes(op) if len(shape) > 1]


def _depth_multiplier(op: Op) -> list[int]:
    channels = _channels(op) if "DepthwiseConv" in op.names else []
    return [channels[-1] // max(channels[0], 1)] if channels else []


# Each limit's key -> what it is called, and the numbers that it bounds.
_MAXIMA: dict[str, tuple[str, Callable[[Op], Iterable[int]]]] = {
    "max_rank": ("rank", lambda op: map(len, _shapes(op))),
    "max_dim": ("size", lambda op: (size for shape in _shapes(op) for size in shape)),
    "max_batch": ("batch", lambda op: (shape[0] for shape in _shapes(op) if len(shape) >= 4)),
    "max_channels": ("channels", _channels),
    "max_kernel": ("kernel", _spans),
    "max_kernel_area": ("kernel area", lambda op: [math.prod(_spans(op))]),
    "max_stride": ("stride", lambda op: op.strides),
    "max_dilation": ("dilation", lambda op: op.dilations),
    "max_depth_multiplier": ("depth multiplier", _depth_multiplier),
}


def broken_limit(op: Op, limits: Limits) -> str | None:
    kind = op.kind
    if limits.dtypes is not None and op.precision not in limits.dtypes:
        return f"{kind} in {op.precision} is not supported, only in {' or '.join(limits.dtypes) or 'no type'}"
    has_rank_limit = limits.min_rank is not None or limits.max_rank is not None
    if has_rank_limit and any(each.shape is None for each in op.data):
        return f"{kind} has a tensor of unknown rank"
    if limits.min_rank and (rank := min(map(len, _shapes(op)), default=limits.min_rank)) < limits.min_rank:
        return f"{kind} rank {rank} is below {limits.min_rank}"
    for key, (words, numbers) in _MAXIMA.items():
        if (limit := getattr(limits, key)) is not None and (most := max(numbers(op), default=0)) > limit:
            return f"{kind} {words} {most} exceeds {limit}"
    for index, tensor in enumerate(op.inputs):
        if tensor and not tensor.is_constant and index in (limits.constant_inputs or ()):
            return f"{kind} input {index} is not a constant"
    if limits.needs_bias and not op.has_bias:
        return f"{kind} has no bias"
    if limits.same_quantization and op.rescales:
        return f"{kind} changes the quantization"
    for name, value in op.attributes:
        shown = list(value) if isinstance(value, tuple) else value
        if limits.attributes and shown not in limits.attributes.get(name, [shown]):
            return f"{kind} {name} {shown} is not supported"
    return None
