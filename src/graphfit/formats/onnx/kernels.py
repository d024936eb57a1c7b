"""NumPy forms of the ops whose results are the same on every engine, bit for bit.

They spare folding a session for each node, and they run on shape tensors that hold symbols.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from graphfit.formats.onnx import shapes
from graphfit.formats.onnx.call import Call, Unknown
from graphfit.graph import dims, kinds
from graphfit.graph.facts import Fact

_WIDE_FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE)
_INDEX_TYPES = (ir.DataType.INT32, ir.DataType.INT64)


def compute(kind: str, call: Call, result: Fact) -> np.ndarray | None:
    """The elements of an output whose type and fixed shape are in `result`, if they can be known."""
    kernel = KERNELS.get(kind)
    if kernel is None or result.dtype is None or result.dtype == ir.DataType.STRING:
        return None
    try:
        with np.errstate(all="ignore"):
            array = np.asarray(kernel(call, result))
        if array.shape != result.shape:
            return None
        if array.dtype == object and any(e is None or isinstance(e, dims.Sym) for e in array.flat):
            return array
        return array.astype(result.dtype.numpy(), copy=False)
    except (
        Unknown,
        IndexError,
        ValueError,
        OverflowError,
    ):  # The last three: the node fails at run time too.
        return None


def is_plain(array: np.ndarray) -> bool:
    """Whether NumPy itself defines the element type. It does not for bfloat16 and narrower types."""
    return issubclass(array.dtype.type, np.floating | np.integer | np.bool_)


def _symbols(elements: Any) -> np.ndarray:
    return np.array(elements, dtype=object)


def _tracked(call: Call, index: int) -> np.ndarray:
    """The elements of an input, with None for each unknown index."""
    fact = call.fact(index)
    if fact.data is None and fact.dtype in _INDEX_TYPES and dims.is_static(fact.shape):
        return np.full(call.shape(index), None, dtype=object)
    return call.data(index)


def _constant(call: Call, index: int) -> np.ndarray:
    if call.data(index).dtype == object:
        raise Unknown
    return call.data(index)


def _elementwise(on_numbers: Callable, on_symbols: Callable | None = None) -> Callable:
    def kernel(call: Call, result: Fact) -> np.ndarray:
        arrays = [call.data(index) for index in range(len(call.inputs))]
        if all(array.dtype != object for array in arrays):
            if not is_plain(arrays[0]) or arrays[0].dtype == np.float16:  # Engines widen it as they like.
                raise Unknown
            return on_numbers(*arrays)
        if on_symbols is None:
            raise Unknown
        each = np.frompyfunc(lambda *items: None if None in items else on_symbols(*items), len(arrays), 1)
        return each(*(array.astype(object) for array in arrays))

    return kernel


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype.kind == "f":
        return a / b
    if not b.all():
        raise Unknown
    return (a - np.fmod(a, b)) // b  # Integers round toward zero.


def _divide_sizes(a: dims.Dim, b: dims.Dim) -> dims.Dim | None:
    exact = dims.quotient(a, b)
    if exact is not None or b == 0 or not (dims.at_least(a, 0) and dims.at_least(b, 0)):
        return exact
    return a // b if isinstance(a, int) and isinstance(b, int) else dims.derived("div", a, b)


def _greater_sizes(a: dims.Dim, b: dims.Dim) -> bool | None:
    return True if dims.at_least(a, b + 1) else False if dims.at_least(b, a) else None


def _equal_sizes(a: dims.Dim, b: dims.Dim) -> bool | None:
    return True if a == b else False if _greater_sizes(a, b) or _greater_sizes(b, a) else None


def _where(call: Call, result: Fact) -> np.ndarray:
    return np.where(_constant(call, 0), call.data(1), call.data(2))


def _cast(call: Call, result: Fact) -> np.ndarray:
    array, source, target = call.data(0), call.fact(0).dtype, result.dtype
    assert target is not None
    if source == target or (array.dtype == object and source in _INDEX_TYPES and target in _INDEX_TYPES):
        return array
    if not all(dtype in (*_INDEX_TYPES, *_WIDE_FLOATS, ir.DataType.BOOL) for dtype in (source, target)):
        raise Unknown
    if array.dtype == object or (
        array.dtype.kind == "f" and target.is_integer() and not (abs(array) < 2**31).all()
    ):
        raise Unknown
    return array.astype(target.numpy())


def _slice(call: Call, result: Fact) -> np.ndarray:
    array = call.data(0)
    for axis, *bounds in shapes.slice_arguments(call):
        if not all(isinstance(bound, int) for bound in bounds):
            raise Unknown
        kept = shapes.slice_range(array.shape[axis], *bounds)
        array = array.take(np.array(kept, np.int64), axis)
    return array


def _concat(call: Call, result: Fact) -> np.ndarray:
    return np.concatenate([_tracked(call, i) for i in range(len(call.inputs))], call.attribute("axis"))


def _constant_of_shape(call: Call, result: Fact) -> np.ndarray:
    value = call.attribute("value")
    return np.full(_constant(call, 0).tolist(), 0 if value is None else value.numpy().reshape(()))


def _reduce_product(call: Call, result: Fact) -> np.ndarray:
    array = call.data(0)
    if result.dtype not in _INDEX_TYPES or dims.product(result.shape or ()) != 1 or None in array.flat:
        raise Unknown
    return _symbols(dims.product(array.ravel().tolist())).reshape([1] * len(result.shape or ()))


def _range(call: Call, result: Fact) -> np.ndarray:
    if result.dtype not in _INDEX_TYPES:
        raise Unknown
    return np.arange(*(_constant(call, index).item() for index in range(3)))


KERNELS: dict[str, Callable[[Call, Any], Any]] = {
    **dict.fromkeys(kinds.RESHAPING, lambda call, result: call.data(0).reshape(result.shape)),
    "Shape": lambda call, _: _symbols(call.shape(0)[call.attribute("start", 0) : call.attribute("end")]),
    "Size": lambda call, _: _symbols(dims.product(call.shape(0))),
    "Transpose": lambda call, _: call.data(0).transpose(call.attribute("perm")),
    "Gather": lambda call, _: call.data(0).take(_constant(call, 1), call.attribute("axis", 0)),
    "Expand": lambda call, result: np.broadcast_to(call.data(0), result.shape).copy(),
    "Tile": lambda call, _: np.tile(call.data(0), _constant(call, 1)),
    "Slice": _slice,
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Range": _range,
    "ReduceProd": _reduce_product,
    "Cast": _cast,
    "CastLike": _cast,
    "Where": _where,
    "Add": _elementwise(np.add, operator.add),
    "Sub": _elementwise(np.subtract, operator.sub),
    "Mul": _elementwise(np.multiply, operator.mul),
    "Div": _elementwise(_divide, _divide_sizes),
    "Neg": _elementwise(np.negative, operator.neg),
    "Sqrt": _elementwise(np.sqrt),
    "Not": _elementwise(np.logical_not, operator.not_),
    "Equal": _elementwise(np.equal, _equal_sizes),
    "Greater": _elementwise(np.greater, _greater_sizes),
    "Less": _elementwise(np.less, lambda a, b: _greater_sizes(b, a)),
}
