"""The facts of a TFLite op's outputs. Ops that ONNX has too go by its rules."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphfit.formats.onnx import kernels, shapes
from graphfit.formats.onnx.call import Call, Unknown, positive_axis
from graphfit.formats.tflite import attributes, vocabulary
from graphfit.formats.tflite.attributes import option
from graphfit.formats.tflite.records import tensor_record
from graphfit.graph import dims, walk
from graphfit.graph.dims import Dim, Shape
from graphfit.graph.facts import MAX_TRACKED_ELEMENTS, Fact, Facts

_SIZED_BY_DATA = ("FILL", "IF", "NON_MAX_SUPPRESSION", "RANGE", "STABLEHLO", "UNIQUE", "WHERE", "WHILE")
_MALFORMED = (Unknown, IndexError, ValueError, TypeError, ZeroDivisionError)
_RULES: dict[str, Callable[[Call], Any]] = {}  # Each gives a shape, or a list of one for each output.


class _Call(Call):
    """`given` holds attributes that take the place of the node's."""

    __slots__ = ("given",)

    def __init__(self, node: ir.Node, inputs: Sequence[Fact | None], **given: Any) -> None:
        super().__init__(node, inputs)
        self.given = given

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.given[name] if name in self.given else attributes.attribute(self.node, name, default)


def _shape_of(*ops: str) -> Callable:
    def register(function: Callable) -> Callable:
        _RULES.update(dict.fromkeys(ops, function))
        return function

    return register


def _like(kind: str, *ops: str) -> None:
    _RULES.update(dict.fromkeys(ops, shapes.SHAPE_RULES[kind]))


for _op, _kind in vocabulary.SHARED.items():
    if _kind in shapes.SHAPE_RULES:
        _like(_kind, _op)
_like("Relu", "DEQUANTIZE", "L2_NORMALIZATION", "QUANTIZE", "REVERSE_V2", "RSQRT", "SQUARE", "ZEROS_LIKE")
_like("Relu", "CUMSUM", "DENSIFY", "FAKE_QUANT", "LOCAL_RESPONSE_NORMALIZATION")
_like("Add", "FLOOR_DIV", "FLOOR_MOD", "NOT_EQUAL", "SQUARED_DIFFERENCE")
_like("ConstantOfShape", "FILL")
_like("Range", "RANGE")


def _positions(call: Call, size: Dim, axis: int) -> Dim:
    kernel, stride, step = (call.attribute(name)[axis] for name in ("kernel_shape", "strides", "dilations"))
    if call.attribute("auto_pad") == "VALID":
        size -= (kernel - 1) * step
    if stride == 1:
        return size
    return -(-size // stride) if isinstance(size, int) else dims.derived("every", stride, size)


@_shape_of("AVERAGE_POOL_2D", "CONV_2D", "DEPTHWISE_CONV_2D", "L2_POOL_2D", "MAX_POOL_2D")
def _window(call: Call) -> Shape:
    batch, height, width, channels = call.shape(0)
    if axes := attributes.weight_axes(call.node):
        channels = call.shape(1)[axes[0]]
    return batch, _positions(call, height, 0), _positions(call, width, 1), channels


@_shape_of("TRANSPOSE_CONV")
def _transposed_window(call: Call) -> Shape:
    return tuple(dims.fresh() if size is None else size for size in call.elements(2) or ())


@_shape_of("FULLY_CONNECTED")
def _fully_connected(call: Call) -> Shape:
    x, (outputs, inputs) = call.shape(0), call.shape(1)
    if option(call.node, "keep_num_dims"):
        return (*x[:-1], outputs)
    total = dims.product(x)
    return dims.quotient(total, inputs) or dims.derived("div", total, inputs), outputs


@_shape_of("BATCH_MATMUL")
def _batch_matmul(call: Call) -> Shape | None:
    sides = [(call.shape(index), option(call.node, flag)) for index, flag in enumerate(("adj_x", "adj_y"))]
    turned = [Fact(None, (*shape[:-2], shape[-1], shape[-2]) if flag else shape) for shape, flag in sides]
    return shapes.SHAPE_RULES["MatMul"](Call(call.node, turned))


@_shape_of(*vocabulary.REDUCTIONS, "REDUCE_ALL", "REDUCE_ANY", "ARG_MAX", "ARG_MIN")
def _reduction(call: Call) -> Shape:
    shape, kept = call.shape(0), option(call.node, "keep_dims")
    axes = {positive_axis(axis, len(shape)) for axis in call.ints(1) or ()}
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape) if kept or axis not in axes)


@_shape_of("MIRROR_PAD", "PAD", "PADV2")
def _pad(call: Call) -> Shape:
    pairs = call.ints(1) or []
    return tuple(size + sum(pairs[2 * axis : 2 * axis + 2]) for axis, size in enumerate(call.shape(0)))


@_shape_of("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def _resize(call: Call) -> Shape:
    height, width = (dims.fresh() if size is None else size for size in call.elements(1) or ())
    return call.shape(0)[0], height, width, call.shape(0)[3]


@_shape_of("DEPTH_TO_SPACE")
def _depth_to_space(call: Call) -> Shape:
    (batch, height, width, channels), block = call.shape(0), call.attribute("blocksize")
    return batch, height * block, width * block, dims.quotient(channels, block**2) or dims.fresh()


@_shape_of("SPACE_TO_DEPTH")
def _space_to_depth(call: Call) -> Shape:
    (batch, *sides, channels), block = call.shape(0), call.attribute("blocksize")
    return batch, *(dims.quotient(size, block) or dims.fresh() for size in sides), channels * block**2


@_shape_of("SPLIT", "SPLIT_V", "UNPACK")
def _split(call: Call) -> list[Shape]:
    shape, count, op = call.shape(0), len(call.node.outputs), call.node.op_type
    axis = positive_axis(option(call.node, "axis") if op == "UNPACK" else call.attribute("axis"), len(shape))
    sizes: list[Any] = call.ints(1) or [] if op == "SPLIT_V" else [dims.quotient(shape[axis], count)] * count
    sizes = [shape[axis] - sum(sizes) - 1 if size == -1 else size for size in sizes]
    middles = [() if op == "UNPACK" else (dims.fresh() if size is None else size,) for size in sizes]
    return [(*shape[:axis], *middle, *shape[axis + 1 :]) for middle in middles]


@_shape_of("PACK")
def _pack(call: Call) -> Shape:
    shape = call.shape(0)
    axis = positive_axis(option(call.node, "axis"), len(shape) + 1)
    return (*shape[:axis], len(call.inputs), *shape[axis:])


def _needs(attribute: str, *ops: str) -> None:
    """ONNX's rule for these ops would take a missing attribute for its default."""
    general = _RULES[ops[0]]

    @_shape_of(*ops)
    def rule(call: Call) -> Shape | None:
        return None if call.attribute(attribute) is None else general(call)


_needs("perm", "TRANSPOSE")
_needs("starts", "SLICE")
_slice = _RULES["SLICE"]


@_shape_of("STRIDED_SLICE")
def _strided_slice(call: Call) -> Shape | None:
    shape, dropped = _slice(call), option(call.node, "shrink_axis_mask")
    return shape and tuple(size for axis, size in enumerate(shape) if not dropped >> axis & 1)


def _stated_shape(call: Call, value: ir.Value) -> Shape | None:
    """What the file says, as far as it holds for these inputs."""
    record, node = tensor_record(value), call.node
    if record is None or not (record.shape or record.tensor.hasRank):
        return None
    # A free size that no input accounts for, such as a count of boxes, depends on the data.
    given = [
        stated.signature.count(None) for stated in map(tensor_record, filter(None, node.inputs)) if stated
    ]
    is_as_read = record.signature.count(None) <= max(given, default=0)
    is_as_read = is_as_read and not attributes.op_of(node).startswith(_SIZED_BY_DATA)
    for index, (source, fact) in enumerate(zip(node.inputs, call.inputs, strict=True)):
        if source is not None and fact is not None:
            stated = tensor_record(source)
            may_be_sizes = index and fact.dtype == ir.DataType.INT32 and node.op_type in _RULES
            fits = dims.is_static(fact.shape) and (stated is None or stated.shape == fact.shape)
            is_as_read = is_as_read and fits and not (may_be_sizes and fact.constant is None)
    if is_as_read:
        return record.shape
    if None not in record.signature:
        return None
    return tuple(dims.fresh() if size is None else size for size in record.signature)


def _elements(call: Call, result: Fact) -> np.ndarray | None:
    """The one output of an op that only moves elements or computes with sizes, if it can be known."""
    node = call.node
    kind = vocabulary.rule_kind(node)
    if kind in kernels.KERNELS:
        return kernels.compute(kind, call, result)
    sizes: Any = result.shape
    if kind == "Pack" and sizes:
        axis = option(node, "axis") % len(sizes)
        one = (*sizes[:axis], 1, *sizes[axis + 1 :])
        parts = [
            f and Fact(f.dtype, one, None if f.data is None else f.data.reshape(one)) for f in call.inputs
        ]
        return kernels.compute("Concat", _Call(node, parts, axis=axis), result)
    if kind == "STRIDED_SLICE" and (shape := _slice(call)) is not None:
        whole = kernels.compute("Slice", call, Fact(result.dtype, shape))
        return None if whole is None else whole.reshape(sizes)
    return None


def describe(node: ir.Node, inputs: Sequence[Fact | None], max_elements: float) -> list[Fact]:
    """With the elements of an output that has up to `max_elements`."""
    call, rule = _Call(node, inputs), _RULES.get(attributes.op_of(node))
    try:
        found = rule(call) if rule and not option(node, "batch_dims") else None
    except _MALFORMED:
        found = None
    found = found if isinstance(found, list) else [found]
    facts = []
    for index, value in enumerate(node.outputs):
        shape = found[index] if index < len(found) else None
        facts.append(Fact(value.dtype, _stated_shape(call, value) if shape is None else shape))
    size = dims.product(facts[0].shape) if len(facts) == 1 and facts[0].shape is not None else None
    if isinstance(size, int) and size <= max_elements:
        with contextlib.suppress(*_MALFORMED):
            return [facts[0]._replace(data=_elements(call, facts[0]))]
    return facts


def infer(node: ir.Node, facts: Facts) -> list[Fact]:
    for graph in walk.subgraphs(node):
        for value in graph.inputs:  # The file's sizes hold only where no call or turn can change them.
            facts[value] = Fact(value.dtype)
        facts.infer_graph(graph)
    inputs = [None if value is None else facts[value] for value in node.inputs]
    return describe(node, inputs, MAX_TRACKED_ELEMENTS)
