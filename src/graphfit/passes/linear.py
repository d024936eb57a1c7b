"""Conv, ConvTranspose, Gemm and MatMul with constant weights, in one form that rules can rescale."""

import dataclasses

import numpy as np
import onnx_ir as ir

from graphfit.graph import storage, walk
from graphfit.passes.axes import along_axis, own_producer
from graphfit.rewrite import Declined, Rewriter

# TFLite's FULLY_CONNECTED is a Gemm, unless its input has more than two axes.
LINEAR = ("Conv", "ConvTranspose", "FULLY_CONNECTED", "Gemm", "MatMul")
FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.FLOAT16)
LANES = 16  # The output channels that engines compute at once.
_MAX_COPIED_BYTES = 1 << 20


@dataclasses.dataclass(frozen=True, eq=False)
class Linear:
    node: ir.Node
    last: ir.Node  # The Add that gives a MatMul its bias, or else `node`.
    kind: str
    weights: np.ndarray  # As ONNX's op stores them.
    bias: np.ndarray | None  # One number for each output channel.
    rank: int
    groups: int
    outputs_first: bool  # Whether the first axis of the weights runs over output channels.
    input_axis: int
    output_axis: int

    @property
    def blocks(self) -> np.ndarray:
        """The weights as [groups, first axis within a group, second axis, taps]."""
        first, second = self.weights.shape[:2]
        return self.weights.reshape(self.groups, first // self.groups, second, -1)

    @property
    def inputs(self) -> int:
        return self.groups * self.blocks.shape[2 if self.outputs_first else 1]

    @property
    def outputs(self) -> int:
        return self.groups * self.blocks.shape[1 if self.outputs_first else 2]

    @property
    def is_dense(self) -> bool:
        """Whether it can gain or lose channels freely. TFLite's depthwise op states their ratio."""
        return self.groups == 1 and self.node.op_type != "DEPTHWISE_CONV_2D"

    @property
    def takes_bias(self) -> bool:
        """Whether a bias needs no further node."""
        return self.kind != "MatMul" or self.bias is not None

    def scaled(self, factors: np.ndarray, *, of_outputs: bool) -> np.ndarray:
        """The weights, times one factor for each output or input channel; in float32 at least."""
        shape = (self.groups, -1, 1, 1) if of_outputs == self.outputs_first else (self.groups, 1, -1, 1)
        with np.errstate(all="ignore"):
            factors = factors.astype(np.promote_types(self.weights.dtype, np.float32))
            scaled = storage.empty(self.blocks.shape, factors.dtype)
            return np.multiply(self.blocks, factors.reshape(shape), out=scaled).reshape(self.weights.shape)

    def response(self, levels: np.ndarray) -> np.ndarray:
        """The output, without bias or padding, for an input that is constant within each channel."""
        formula = "goit,gi->go" if self.outputs_first else "giot,gi->go"
        total = np.einsum(formula, self.blocks, levels.reshape(self.groups, -1).astype(np.float64))
        return total.reshape(-1) * self.node.attributes.get_float("alpha", 1.0)

    def stored(self, rw: Rewriter, weights: np.ndarray) -> ir.Value:
        """A constant of other weights, laid out as the op wants them."""
        axes = rw.dialect.weight_axes(self.node)
        return rw.tensor(np.ascontiguousarray(weights.transpose(np.argsort(axes)) if axes else weights))

    def applied(self, rw: Rewriter, *operands: ir.Value | None) -> ir.Value:
        """The result of such a layer on an input, weights and, if given, a bias."""
        if self.kind != "MatMul":
            return rw.like(self.node, *operands, beta=None).outputs[0]
        product = rw.like(self.node, *operands[:2]).outputs[0]
        return rw.op("Add", product, operands[2]) if len(operands) > 2 else product


def linear_at(rw: Rewriter, node: ir.Node) -> Linear | None:
    """The layer that starts at `node`, if it has constant float weights and at most a bias vector."""
    kind = rw.kind(node)
    weights = rw.constant(node.inputs[1]) if kind in LINEAR else None
    if weights is None or weights.size == 0 or rw.dtype(node.inputs[1]) not in FLOATS:
        return None
    rank = rw.rank(node.inputs[0]) if kind == "MatMul" else weights.ndim
    if rank is None or rank < 2 or (kind == "MatMul" and weights.ndim != 2):
        return None
    if kind == "FULLY_CONNECTED":
        shape = rw.shape(node.inputs[0])
        if not shape or shape[-1] != weights.shape[1] or len(shape) != rw.rank(node.outputs[0]):
            return None
        rank = len(shape)
    if axes := rw.dialect.weight_axes(node):
        weights = weights.transpose(axes)
    axis = rank - 1 if kind == "MatMul" else rw.dialect.channel_axis % rank
    outputs_first = kind == "Conv" or bool(rw.attribute(node, "transB"))
    input_axis = 0 if rw.attribute(node, "transA") else axis
    groups = rw.attribute(node, "group", 1)
    layer = Linear(node, node, kind, weights, None, rank, groups, outputs_first, input_axis, axis)
    if kind == "MatMul":
        add = rw.sole_reader(node.outputs[0], "Add")
        term = rw.constant(add.inputs[add.inputs[0] is node.outputs[0]]) if add else None
        bias = None if term is None else along_axis(term, rank, axis, layer.outputs)
        return layer if add is None or bias is None else dataclasses.replace(layer, last=add, bias=bias)
    if len(node.inputs) < 3 or node.inputs[2] is None:
        return layer
    term = rw.constant(node.inputs[2])
    bias = None if term is None else along_axis(term, 2, 1, layer.outputs)
    return None if bias is None else dataclasses.replace(layer, bias=bias * rw.attribute(node, "beta", 1))


def linear_ending_at(rw: Rewriter, node: ir.Node) -> Linear | None:
    """The layer whose result `node` makes."""
    is_add = rw.kind(node) == "Add"
    starts = [own_producer(rw, node, value, "MatMul") for value in node.inputs] if is_add else [node]
    layer = next((linear_at(rw, start) for start in starts if start is not None), None)
    return layer if layer is not None and layer.last is node and not rw.dialect.activation(node) else None


def copy_is_costly(rw: Rewriter, weights: ir.Value | None) -> Declined | None:
    """A refusal if changing a constant for one reader would store a large one twice."""
    tensor = rw.constant_tensor(weights)
    if weights is not None and tensor and walk.use_count(weights) > 1 and tensor.nbytes > _MAX_COPIED_BYTES:
        return Declined("the weights are large and shared, and would be stored twice")
    return None


def narrowed(array: np.ndarray, dtype: np.dtype) -> np.ndarray | None:
    """`array` as `dtype`, unless an element is not finite there or the whole is lost in its subnormals."""
    with np.errstate(all="ignore"):
        result = np.asarray(array, dtype)
    peak = max(array.max(initial=0), -array.min(initial=0))
    limits = np.finfo(dtype)
    return result if peak == 0 or float(limits.tiny) <= peak <= float(limits.max) else None


def rebuild(
    rw: Rewriter,
    layer: Linear,
    x: ir.Value | None,
    weights: np.ndarray | None,
    bias: np.ndarray | None,
) -> ir.Value | Declined:
    """The result of `layer` on `x`, with another bias, and with other weights unless they are None."""
    operands = [x, layer.node.inputs[1]]
    for index, array in ((1, weights), (2, bias)):
        if array is None:
            continue
        if (stored := narrowed(array, layer.weights.dtype)) is None:
            return Declined(f"the new weights are out of the range of {layer.weights.dtype}")
        operands[index : index + 1] = [
            layer.stored(rw, stored) if index == 1 else rw.tensor(np.ascontiguousarray(stored))
        ]
    return layer.applied(rw, *operands)
