"""Folds constant scales and shifts into the weights before or after them. Part of the remapping pass."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphfit.passes.axes import MOVING, along_axis, own_producer, source_axis
from graphfit.passes.linear import (
    FLOATS,
    LINEAR,
    Linear,
    copy_is_costly,
    linear_at,
    linear_ending_at,
    narrowed,
    rebuild,
)
from graphfit.passes.registry import Pass
from graphfit.passes.tflite.activations import under_activation
from graphfit.rewrite import Declined, Replacement, Rewriter, rule

_AFFINE = ("Add", "BatchNormalization", "Div", "Mul", "Sub")
_ROUNDING = ("Ceil", "Floor", "Mod", "Round")
_MAX_PATH = 6
_MAX_CANCELLED = 256  # Taking a larger mean off after the product, not before it, costs too many digits.
Path = list[tuple[ir.Node, int]]  # Nodes from the last to the first, each with the input that leads on.


class Affine(NamedTuple):
    """`x * scale + shift`. None stands for 1 or 0; the arrays are float64 and broadcast against x."""

    x: ir.Value | None
    scale: np.ndarray | None
    shift: np.ndarray | None

    def along(self, rank: int, axis: int, size: int) -> "Affine | None":
        """The same with vectors, if it varies along `axis` only."""
        scale, shift = (a if a is None else along_axis(a, rank, axis, size) for a in self[1:])
        fits = (scale is None) == (self.scale is None) and (shift is None) == (self.shift is None)
        return Affine(self.x, scale, shift) if fits else None

    def of(self, level: np.ndarray | None) -> np.ndarray | None:
        if level is not None and self.scale is not None:
            level = level * self.scale
        return level if self.shift is None else self.shift if level is None else level + self.shift


@np.errstate(all="ignore")
def _affine(rw: Rewriter, node: ir.Node) -> Affine | None:
    kind = rw.kind(node)
    if rw.dtype(node.outputs[0]) not in FLOATS:
        return None
    if kind == "BatchNormalization":
        return _batch_norm(rw, node)
    left, right = map(rw.constant, node.inputs)
    x, array = (node.inputs[0], right) if left is None else (node.inputs[1], left)
    if array is None or rw.constant(x) is not None or (kind == "Div" and left is not None):
        return None
    if sum(size != 1 for size in array.shape) > 1:
        return None
    array = array.astype(np.float64)
    if kind == "Sub":
        return Affine(x, None, -array) if left is None else Affine(x, np.array(-1.0), array)
    return Affine(x, None, array) if kind == "Add" else Affine(x, array if kind == "Mul" else 1 / array, None)


def _batch_norm(rw: Rewriter, node: ir.Node) -> Affine | None:
    rank, arrays = rw.rank(node.inputs[0]), [rw.constant(value) for value in node.inputs[1:]]
    vectors = [array.astype(np.float64) for array in arrays if array is not None and array.ndim == 1]
    if len(vectors) != 4 or (rank or 0) < 2 or len(node.outputs) > 1 or rw.attribute(node, "training_mode"):
        return None
    gain, offset, mean, variance = (vector.reshape(-1, *[1] * ((rank or 0) - 2)) for vector in vectors)
    scale = gain / np.sqrt(variance + rw.attribute(node, "epsilon", 1e-5))
    return Affine(node.inputs[0], scale, offset - mean * scale)


def _layer_above(
    rw: Rewriter, reader: ir.Node, value: ir.Value | None, through: tuple[str, ...], steps: int = _MAX_PATH
) -> tuple[Linear, Path] | None:
    """The layer whose result reaches `reader`, and nothing else, by way of ops of the kinds `through`."""
    node = own_producer(rw, reader, value, "Add", *LINEAR, *through)
    if node is None:
        return None
    if (layer := linear_ending_at(rw, node)) is not None:
        return layer, []
    if rw.kind(node) not in through or steps == 0:
        return None
    for index in range(2 if rw.kind(node) == "MatMul" else 1):
        if found := _layer_above(rw, node, node.inputs[index], through, steps - 1):
            return found[0], [(node, index), *found[1]]
    return None


def _for_outputs(rw: Rewriter, affine: Affine, layer: Linear, path: Path) -> Affine | None:
    rank = rw.rank(affine.x) if path else layer.rank
    arrays = [array for array in affine[1:] if array is not None]
    if rank is None or any(array.ndim > rank for array in arrays):
        return None
    if all(array.size == 1 for array in arrays):
        return affine.along(max(rank, 1), 0, layer.outputs)
    for axis in range(rank):
        source: int | None = axis
        for node, _ in path:
            source = None if source is None else source_axis(rw, node, source)
        if source == layer.output_axis:
            return affine.along(rank, axis, layer.outputs)
    return None


def _is_rounded(rw: Rewriter, value: ir.Value) -> Declined | None:
    if any(rw.kind(reader) in _ROUNDING for reader in value.consumers()):
        return Declined("the result is rounded, which would magnify a change in its last bit")
    return None


@under_activation
@rule(root=_AFFINE, bit_exact=False)
def fold_into_layer_before(node: ir.Node, rw: Rewriter) -> Replacement:
    """BatchNormalization(Conv(x)), (x @ W + b) * s, (x @ W) @ y / s and their like -> other weights."""
    affine = _affine(rw, node)
    if affine is None:
        return None
    is_factor = affine.shift is None and affine.scale is not None and affine.scale.size == 1
    # In float16, scaling one side of a product early can take it out of range.
    is_factor = is_factor and rw.dtype(affine.x) != ir.DataType.FLOAT16
    found = _layer_above(rw, node, affine.x, (*MOVING, "MatMul") if is_factor else tuple(MOVING))
    if found is None:
        source = rw.producer(affine.x, *LINEAR)
        is_shared = source is not None and not rw.has_one_reader(affine.x) and linear_at(rw, source)
        return Declined("the layer's own result is needed elsewhere") if is_shared else None
    layer, path = found
    if affine.scale is None and not layer.takes_bias:
        return None
    vectors = _for_outputs(rw, affine, layer, path)
    if vectors is None:
        return Declined("the constant is not one number for each channel")
    weights = None
    if vectors.scale is not None:
        if refusal := copy_is_costly(rw, layer.node.inputs[1]) or _is_rounded(rw, node.outputs[0]):
            return refusal
        weights = layer.scaled(vectors.scale, of_outputs=True)
    result = rebuild(rw, layer, layer.node.inputs[0], weights, vectors.of(layer.bias))
    for step, index in reversed(path):
        if isinstance(result, Declined):
            break
        result = rw.like(step, *step.inputs[:index], result, *step.inputs[index + 1 :]).outputs[0]
    return result


@rule(root=["Add", "Div", "Mul", "Sub"], bit_exact=False)
def fold_into_batch_norm(node: ir.Node, rw: Rewriter) -> Replacement:
    """BatchNormalization(x) * s + t -> one BatchNormalization."""
    norms = (own_producer(rw, node, value, "BatchNormalization") for value in node.inputs)
    norm = next(filter(None, norms), None)
    affine = _affine(rw, node) if norm and _batch_norm(rw, norm) else None
    if norm is None or affine is None:
        return None
    gain, offset = (rw.constant(value) for value in norm.inputs[1:3])
    assert gain is not None and offset is not None
    vectors = affine.along(rw.rank(affine.x) or 0, 1, gain.size)
    if vectors is None:
        return Declined("the constant is not one number for each channel")
    exact = vectors._replace(shift=None).of(gain), vectors.of(offset)
    stored = [narrowed(array, gain.dtype) for array in exact if array is not None]
    if any(array is None for array in stored):
        return Declined(f"the new weights are out of the range of {gain.dtype}")
    operands = norm.inputs[0], *map(rw.tensor, stored), *norm.inputs[3:]
    return _is_rounded(rw, node.outputs[0]) or rw.like(norm, *operands).outputs[0]


def _layers_below(rw: Rewriter, node: ir.Node) -> list[Linear]:
    """The readers of the result of `node`, if all of them are layers."""
    value, layers = node.outputs[0], []
    for reader in () if value.is_graph_output() else value.consumers():
        layer = linear_at(rw, reader) if reader.graph is node.graph else None
        if layer is None:
            return []
        layers.append(layer)
    return layers


def _is_padded(rw: Rewriter, node: ir.Node) -> bool:
    is_point = set(rw.attribute(node, "kernel_shape", ())) == {1}
    is_same = rw.attribute(node, "auto_pad", "").startswith("SAME") and not is_point
    return rw.kind(node) == "ConvTranspose" or is_same or any(rw.attribute(node, "pads", ()))


def _fold_into_inputs(rw: Rewriter, affine: Affine, layers: list[Linear]) -> Declined | None:
    """Make `layers`, which read the result of `affine`, read its x."""
    shape, results = rw.shape(affine.x), []
    if affine.shift is not None:
        limit = _MAX_CANCELLED * (1.0 if affine.scale is None else np.abs(affine.scale).max())
        if not np.abs(affine.shift).max() <= limit or rw.dtype(affine.x) == ir.DataType.FLOAT16:
            return Declined("the shift may cancel the leading digits of its operand")
    for layer in layers:
        fits = shape is not None and len(shape) == layer.rank
        vectors = affine.along(layer.rank, layer.input_axis, layer.inputs) if fits else None
        widens = any(array is not None and array.size > 1 for array in affine[1:])
        if shape is None or vectors is None or (widens and shape[layer.input_axis] != layer.inputs):
            return Declined("the constant is not one number for each channel")
        weights, bias = None, layer.bias
        if vectors.shift is not None:
            if _is_padded(rw, layer.node):
                return Declined("the padding would be shifted too")
            if not layer.takes_bias:
                return Declined("a layer has no bias to take the shift")
            bias = layer.response(vectors.shift) + (0 if bias is None else bias)
        if vectors.scale is not None:
            if refusal := copy_is_costly(rw, layer.node.inputs[1]):
                return refusal
            weights = layer.scaled(vectors.scale, of_outputs=False)
        with rw.before(layer.last):
            result = _is_rounded(rw, layer.last.outputs[0]) or rebuild(rw, layer, affine.x, weights, bias)
        if isinstance(result, Declined):
            return result
        results.append(result)
    for layer, value in zip(layers, results, strict=True):
        rw.replace(layer.last, value)
    return None


def _comes_from(rw: Rewriter, value: ir.Value | None, op_kinds: tuple[str, ...], steps: int = 3) -> bool:
    node = rw.producer(value, "Add", "Div", "Mul", *op_kinds)
    if node is None or rw.kind(node) in op_kinds:
        return node is not None
    return steps > 1 and any(_comes_from(rw, operand, op_kinds, steps - 1) for operand in node.inputs)


@rule(root=_AFFINE, bit_exact=False)
def fold_into_layers_after(node: ir.Node, rw: Rewriter) -> Replacement:
    """(x * s + t) @ W + b, Conv(BatchNormalization(x)) and their like -> other weights."""
    affine = _affine(rw, node)
    layers = _layers_below(rw, node) if affine else []
    if affine is None or not layers or linear_ending_at(rw, node):
        return None
    is_gated = rw.producer(affine.x, "Add", "Div", "Mul") or rw.kind(node) == "Div"
    if is_gated and _comes_from(rw, affine.x, ("Clip", "Erf", "Sqrt", "Tanh")):
        return Declined("engines recognise an activation or a norm by this last step")
    return _fold_into_inputs(rw, affine, layers)


@rule(root=["Add", "Mul"], bit_exact=False)
def fold_plain_norm_affine(node: ir.Node, rw: Rewriter) -> Replacement:
    """The scale or shift that ends a norm made of plain ops -> the weights of the layers that read it."""
    affine = _affine(rw, node)
    layers = _layers_below(rw, node) if affine and _comes_from(rw, affine.x, ("Sqrt",)) else []
    return _fold_into_inputs(rw, affine, layers) if affine and layers else None


@rule(root="LayerNormalization", bit_exact=False)
def fold_layer_norm_affine(node: ir.Node, rw: Rewriter) -> Replacement:
    """The scale and shift of a LayerNormalization -> the weights of the layers that read it."""
    operands = [value for value in node.inputs[1:] if value is not None]
    scale, shift = (*map(rw.constant, operands), None)[:2]
    if scale is None or len(node.outputs) > 1 or (len(operands) > 1 and shift is None):
        return None
    layers = _layers_below(rw, node) if shift is not None or (scale != 1).any() else []
    if not layers:
        return None
    plain = rw.like(node, node.inputs[0], rw.tensor(np.ones_like(scale))).outputs[0]
    return _fold_into_inputs(rw, Affine(plain, scale.astype(np.float64), shift), layers)


RULES = [fold_into_layer_before, fold_into_batch_norm, fold_into_layers_after]
NORM_AFFINE = Pass(
    "norm_affine_folding",
    "Fold the scale and shift of layer norms into the weights that follow them.",
    [fold_layer_norm_affine, fold_plain_norm_affine],
    order=132,
    default=False,
)
