"""What a described target knows of a node, in the same terms for every model format."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import onnx_ir as ir

from graphfit.graph import dims, kinds, walk, wrappers
from graphfit.graph.dialect import Dialect
from graphfit.graph.facts import Facts

UNKNOWN_SIZE = 16  # For a size that depends on the data.
EIGHT_BITS = ("int8", "uint8")
PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
# Each name that a product can be listed as -> its kind.
PRODUCT_NAMES = {kind: kind for kind in PRODUCTS}
PRODUCT_NAMES |= {"BatchMatMul": "MatMul", "DepthwiseConv": "Conv", "GroupedConv": "Conv"}
ATTRIBUTES = ("approximate", "auto_pad", "axis", "coordinate_transformation_mode", "group", "mode", "perm")

_TYPE_NAMES = {dtype: dtype.name.lower() for dtype in ir.DataType}
_TYPE_NAMES |= {ir.DataType.FLOAT: "float32", ir.DataType.DOUBLE: "float64"}
PRECISIONS = (*_TYPE_NAMES.values(), "hybrid")
_WIDTHS = {name: t.itemsize for t, name in _TYPE_NAMES.items() if name not in ("undefined", "string")}

# Ops that compute on integers count as the op that they are a form of: (kind, index of the weights).
_INTEGER_FORMS = {
    "ConvInteger": ("Conv", 1),
    "MatMulInteger": ("MatMul", 1),
    "QLinearConv": ("Conv", 3),
    "QLinearMatMul": ("MatMul", 3),
}
_WINDOWED = ("AveragePool", "Conv", "ConvTranspose", "LpPool", "MaxPool")
_GATHERING = kinds.REDUCTIONS | {"ArgMax", "ArgMin", "GlobalAveragePool", "GlobalMaxPool"}


def width(precision: str) -> float:
    """The bytes that one element takes."""
    return _WIDTHS.get(precision, 4)


def typical_sizes(shape: Iterable[object]) -> tuple[int, ...]:
    return tuple([size if isinstance(size, int) else UNKNOWN_SIZE for size in shape])


class Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...] | None  # With a typical size wherever the model leaves one free.
    is_constant: bool = False
    is_static: bool = True

    @property
    def elements(self) -> int:
        return UNKNOWN_SIZE if self.shape is None else math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return math.ceil(self.elements * width(self.dtype))


class Op(NamedTuple):
    names: tuple[str, ...]  # What a description may list it as. The most specific name comes first.
    precision: str  # The inference type: that of its data, or "hybrid" for float data and 8-bit weights.
    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor, ...]
    channel_axis: int = 1
    attributes: tuple[tuple[str, Any], ...] = ()  # Those of ATTRIBUTES that it has.
    kernel: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    multiply_adds: int = 0
    rescales: bool = False  # Its input and its output are quantized differently.
    inner: tuple["Op", ...] = ()  # The ops of its branches or its body.

    @property
    def kind(self) -> str:
        return self.names[-1]

    @property
    def data(self) -> list[Tensor]:
        """The tensors that change from call to call."""
        return [each for each in (*self.inputs, *self.outputs) if each and not each.is_constant]

    @property
    def has_bias(self) -> bool:
        return len(self.inputs) > 2 and self.inputs[2] is not None

    @property
    def input_elements(self) -> int:
        return sum(each.elements for each in self.inputs if each)

    @property
    def output_elements(self) -> int:
        return sum(each.elements for each in self.outputs)

    @property
    def operations(self) -> int:
        """Two for a multiply-add, and one for each element that is biased, pooled, reduced or else made."""
        if self.multiply_adds:
            return 2 * self.multiply_adds + self.has_bias * self.output_elements
        if self.kind in _GATHERING:
            return self.input_elements
        return self.output_elements * math.prod(self.kernel)


def precision_of(kind: str, inputs: tuple[Tensor | None, ...], outputs: tuple[Tensor, ...]) -> str:
    """Weights that a node dequantizes count with the type in which they are stored."""
    given = [each for each in inputs[kind == "Where" :] if each] or list(outputs)
    if not given or kind in kinds.QUANTIZING:
        return given[0].dtype if given else "float32"
    is_float = any(each.dtype.startswith("float") for each in (given[0], *outputs[:1]))
    if is_float and any(each.is_constant and each.dtype in EIGHT_BITS for each in given):
        return "hybrid"
    return given[0].dtype


def count_multiply_adds(kind: str, x: Tensor, weights: Tensor, y: Tensor, axis: int) -> int:
    if not (x.shape and weights.shape and y.shape):
        return 0
    if kind == "MatMul":
        return y.elements * x.shape[-1]
    if kind == "Gemm":
        return y.elements * weights.elements // max(y.shape[-1], 1)
    positions = x.shape if kind == "ConvTranspose" else y.shape
    return math.prod(positions) // max(positions[axis], 1) * weights.elements


class Describer:
    """`facts` are what is certain, and `sized` are the same model's facts for inputs of typical sizes."""

    def __init__(self, dialect: Dialect, facts: Facts, sized: Facts) -> None:
        self.dialect, self.facts, self.sized = dialect, facts, sized
        self._tensors: dict[ir.Value, Tensor] = {}

    def tensor(self, value: ir.Value) -> Tensor:
        if (known := self._tensors.get(value)) is None:
            fact, shape = self.facts[value], self.sized[value].shape
            constant = wrappers.is_constant(value, self.dialect)
            holder = wrappers.dequantizer(value, self.dialect) if constant else None
            dtype = self.facts[holder.inputs[0]].dtype if holder and holder.inputs[0] else fact.dtype
            sizes = None if shape is None else typical_sizes(shape)
            name = _TYPE_NAMES[dtype or ir.DataType.UNDEFINED]
            known = self._tensors[value] = Tensor(name, sizes, constant, dims.is_static(fact.shape))
        return known

    def op(self, node: ir.Node) -> Op:
        dialect = self.dialect
        native = node.op_type if node.domain in ("", "tfl") else f"{node.domain}::{node.op_type}"
        kind = dialect.kind(node) or ("CUSTOM" if node.domain == "tfl.custom" else native)
        inputs = tuple([None if value is None else self.tensor(value) for value in node.inputs])
        outputs = tuple([self.tensor(value) for value in node.outputs if value.name])
        if kind in _INTEGER_FORMS:
            kind, at = _INTEGER_FORMS[kind]
            inputs = inputs[0], inputs[at], *inputs[8:]
        given = [(name, dialect.attribute(node, name)) for name in ATTRIBUTES]
        inner = (each for graph in walk.subgraphs(node) for each in graph)
        op = Op(
            (native, kind) if native != kind else (kind,),
            precision_of(kind, inputs, outputs),
            inputs,
            outputs,
            dialect.channel_axis,
            tuple([(k, tuple(v) if isinstance(v, list) else v) for k, v in given if v is not None]),
            rescales=wrappers.rescales(node, dialect),
            inner=tuple([self.op(each) for each in inner if not wrappers.holds_constant(each, dialect)]),
        )
        op = self._with_window(op, node) if kind in _WINDOWED else op
        return self._with_product(op, node) if kind in PRODUCTS else op

    def _with_window(self, op: Op, node: ir.Node) -> Op:
        kernel = self.dialect.attribute(node, "kernel_shape")
        if kernel is None:
            kernel = ((op.inputs[1] and op.inputs[1].shape) or ())[2:]
        ones = (1,) * len(kernel)
        strides, dilations = (tuple(self.dialect.attribute(node, k, ones)) for k in ("strides", "dilations"))
        return op._replace(kernel=tuple(kernel), strides=strides, dilations=dilations)

    def _with_product(self, op: Op, node: ir.Node) -> Op:
        x, weights, variant = op.inputs[0], op.inputs[1], []
        if x is None or weights is None:
            return op
        groups = self.dialect.attribute(node, "group", 1)
        if op.kind == "Conv" and groups > 1:
            variant = ["DepthwiseConv" if x.shape and x.shape[op.channel_axis] == groups else "GroupedConv"]
        elif op.kind == "MatMul" and len(weights.shape or ()) != 2:
            variant = ["BatchMatMul"]
        count = count_multiply_adds(op.kind, x, weights, op.outputs[0], op.channel_axis)
        return op._replace(names=(*op.names[:-1], *variant, op.kind), multiply_adds=count)
