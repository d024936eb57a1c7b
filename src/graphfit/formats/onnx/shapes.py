"""Shape rules for the ops that are frequent or that compute with sizes. The `onnx` package does the rest."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import onnx_ir as ir

from graphfit.formats.onnx.call import Call, Unknown, positive_axis
from graphfit.graph import dims, kinds
from graphfit.graph.dims import Dim, Shape, Sym

ShapeRule: TypeAlias = Callable[[Call], Shape | None]
SHAPE_RULES: dict[str, ShapeRule] = {}
WINDOWED = ("AveragePool", "Conv", "LpPool", "MaxPool")
_TO_THE_END = 10**9  # The smallest number by which an exporter means "to the end".


def result_type(kind: str, call: Call) -> ir.DataType | None:
    """The element type of an op in SHAPE_RULES."""
    if kind in kinds.PREDICATES:
        return ir.DataType.BOOL
    if kind in ("Shape", "Size"):
        return ir.DataType.INT64
    if kind == "Cast":
        return ir.DataType(call.attribute("to"))
    if kind == "ConstantOfShape":
        value = call.attribute("value")
        return ir.DataType.FLOAT if value is None else value.dtype
    return call.fact(1 if kind in ("Where", "CastLike") else 0).dtype


def _shape_of(*op_kinds: str) -> Callable[[ShapeRule], ShapeRule]:
    def register(function: ShapeRule) -> ShapeRule:
        SHAPE_RULES.update(dict.fromkeys(op_kinds, function))
        return function

    return register


def _sizes(elements: Iterable[Dim | None] | None) -> Shape:
    if elements is None:
        raise Unknown
    sizes = tuple(dims.fresh() if element is None else element for element in elements)
    if any(not isinstance(size, Sym) and size < 0 for size in sizes):
        raise Unknown
    return sizes


@_shape_of(*kinds.UNARY, "Cast", "CastLike", "Clip", "CumSum", "LogSoftmax", "Softmax", "Trilu")
def _same(call: Call) -> Shape:
    return call.shape(0)


@_shape_of(*kinds.BROADCASTING)
def _broadcast(call: Call) -> Shape | None:
    shape: Shape | None = call.shape(0)
    for index in range(1, len(call.inputs)):
        shape = None if shape is None else dims.broadcast(shape, call.shape(index))
    return shape


@_shape_of("MatMul")
def _matmul(call: Call) -> Shape | None:
    a, b = call.shape(0), call.shape(1)
    batch = dims.broadcast(a[:-2], b[:-2])
    return None if batch is None else (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


@_shape_of("Shape")
def _shape(call: Call) -> Shape:
    if call.fact(0).shape is None:
        return (dims.fresh(),)
    return (len(call.shape(0)[call.attribute("start", 0) : call.attribute("end")]),)


@_shape_of("Size")
def _size(call: Call) -> Shape:
    return ()


@_shape_of("Transpose")
def _transpose(call: Call) -> Shape:
    shape, perm = call.shape(0), call.attribute("perm")
    return shape[::-1] if perm is None else tuple(shape[axis] for axis in perm)


@_shape_of("Reshape")
def _reshape(call: Call) -> Shape:
    source, target = call.fact(0).shape, call.elements(1) or []
    if not call.attribute("allowzero"):
        target = [(source[i] if source else None) if size == 0 else size for i, size in enumerate(target)]
    # An element that may be negative at run time is no size.
    target = [None if isinstance(size, Sym) and not dims.at_least(size, 0) else size for size in target]
    open_axes = [axis for axis, size in enumerate(target) if size is None or size == -1]
    if len(open_axes) == 1 and source is not None:
        (axis,) = open_axes
        total, rest = dims.product(source), dims.product(target[:axis] + target[axis + 1 :])
        size = dims.quotient(total, rest)
        target[axis] = size if size is not None or rest == 0 else dims.derived("div", total, rest)
    return _sizes(None if size == -1 else size for size in target)


@_shape_of("Flatten")
def _flatten(call: Call) -> Shape:
    if call.fact(0).shape is None:
        return dims.fresh(), dims.fresh()
    shape, axis = call.shape(0), call.attribute("axis", 1)
    return dims.product(shape[:axis]), dims.product(shape[axis:])


@_shape_of("Squeeze")
def _squeeze(call: Call) -> Shape | None:
    shape, axes = call.shape(0), call.ints(1, "axes")
    if axes is None:
        return tuple(size for size in shape if size != 1) if dims.is_static(shape) else None
    if not axes and (1 in shape or not dims.is_static(shape)):
        return None  # Runtimes disagree on whether an empty list means all axes or none.
    dropped = {positive_axis(axis, len(shape)) for axis in axes}
    return tuple(size for axis, size in enumerate(shape) if axis not in dropped)


@_shape_of("Unsqueeze")
def _unsqueeze(call: Call) -> Shape:
    shape, axes = list(call.shape(0)), call.ints(1, "axes") or []
    for axis in sorted([positive_axis(axis, len(shape) + len(axes)) for axis in axes]):
        shape.insert(axis, 1)
    return tuple(shape)


@_shape_of("Concat")
def _concat(call: Call) -> Shape | None:
    shapes = [call.shape(index) for index in range(len(call.inputs))]
    if len(set(map(len, shapes))) != 1:
        return None
    axis = positive_axis(call.attribute("axis"), len(shapes[0]))
    return tuple(
        sum(sizes) if index == axis else next((size for size in sizes if isinstance(size, int)), sizes[0])
        for index, sizes in enumerate(zip(*shapes, strict=True))
    )


@_shape_of("Gather")
def _gather(call: Call) -> Shape:
    shape = call.shape(0)
    axis = positive_axis(call.attribute("axis", 0), len(shape))
    return (*shape[:axis], *call.shape(1), *shape[axis + 1 :])


@_shape_of("Expand")
def _expand(call: Call) -> Shape | None:
    return dims.broadcast(call.shape(0), _sizes(call.elements(1)))


@_shape_of("ConstantOfShape")
def _constant_of_shape(call: Call) -> Shape:
    return _sizes(call.elements(0))


@_shape_of("Tile")
def _tile(call: Call) -> Shape:
    return tuple(size * times for size, times in zip(call.shape(0), _sizes(call.elements(1)), strict=True))


@_shape_of("Range")
def _range(call: Call) -> Shape:
    dtype = call.fact(0).dtype
    if dtype is None or not dtype.is_integer() or any(call.fact(i).data is None for i in range(3)):
        return (dims.fresh(),)
    start, limit, delta = (call.data(index).item() for index in range(3))
    if all(isinstance(number, int) for number in (start, limit, delta)):
        return (len(range(start, limit, delta)),)
    known = delta == 1 and start is not None and limit is not None and dims.at_least(limit, start)
    return (limit - start if known else dims.fresh(),)


def windowed_shape(call: Call, inferred: Shape | None) -> Shape | None:
    """States the free sizes of a convolution or pool in those of its input, where `onnx` leaves them open."""
    source = call.fact(0).shape
    kernel = call.attribute("kernel_shape") or (len(call.inputs) > 1 and (call.fact(1).shape or ())[2:])
    if inferred is None or source is None or not kernel or call.attribute("ceil_mode"):
        return inferred
    count = len(kernel)
    strides, dilations = (call.attribute(name) or [1] * count for name in ("strides", "dilations"))
    pads, mode = call.attribute("pads") or [0] * 2 * count, call.attribute("auto_pad", "NOTSET")
    if not len(source) - 2 == len(strides) == len(dilations) == len(pads) // 2 == count:
        return inferred
    shape = list(inferred)
    for axis, size in enumerate(source[2:]):
        reach = (kernel[axis] - 1) * dilations[axis]
        positions = size + (pads[axis] + pads[axis + count] if mode == "NOTSET" else 0) - reach
        if mode.startswith("SAME"):
            positions = size if dilations[axis] == 1 else dims.fresh()
        if isinstance(size, Sym):
            shape[axis + 2] = (
                positions if strides[axis] == 1 else dims.derived("every", strides[axis], positions)
            )
    return tuple(shape)


def slice_arguments(call: Call) -> list[tuple[int, Any, Any, Any]]:
    """(axis, start, end, step) for each axis that a Slice names."""
    starts, ends = call.elements(1, "starts") or [], call.elements(2, "ends") or []
    axes = call.ints(3, "axes") or range(len(starts))
    steps = call.elements(4, "steps") or [1] * len(starts)
    rank = len(call.shape(0))
    return list(zip([positive_axis(axis, rank) for axis in axes], starts, ends, steps, strict=True))


@_shape_of("Slice")
def _slice(call: Call) -> Shape:
    shape = list(call.shape(0))
    try:
        arguments = slice_arguments(call)
    except Unknown:
        return tuple(dims.fresh() for _ in shape)
    for axis, *bounds in arguments:
        shape[axis] = dims.fresh() if None in bounds else _slice_length(shape[axis], *bounds)
    return tuple(shape)


@functools.lru_cache(maxsize=4096)
def _slice_length(size: Dim, start: Dim, end: Dim, step: Dim) -> Dim:
    if isinstance(size, int) and isinstance(start, int) and isinstance(end, int) and isinstance(step, int):
        return len(slice_range(size, start, end, step))
    if step == 1 and dims.at_least(start, 0) and dims.at_least(end, 0):
        stop = size if dims.at_least(end, _TO_THE_END) else dims.minimum(end, size)
        if dims.at_least(stop, start):
            return stop - start
    return dims.derived("slice", size, start, end, step)


def slice_range(size: int, start: int, end: int, step: int) -> range:
    """The indices that a Slice selects. Unlike in Python, a backward start never precedes the first."""
    if step < 0 and end in (2**31 - 1, 2**63 - 1):
        raise Unknown  # The standard selects nothing here, and ONNX Runtime everything.
    start, end = (bound + size if bound < 0 else bound for bound in (start, end))
    if step > 0:
        return range(min(max(start, 0), size), min(max(end, 0), size), step)
    return range(min(max(start, 0), size - 1), min(max(end, -1), size - 1), step)
