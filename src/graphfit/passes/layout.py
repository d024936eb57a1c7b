"""Fewer Transposes: merged, cancelled across ops that do not care, or taken in by a Gemm or its weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphfit.graph import dims, kinds
from graphfit.passes.axes import own_producer, permutation
from graphfit.passes.linear import copy_is_costly, linear_at
from graphfit.passes.registry import Pass
from graphfit.passes.remapping import can_be_gemm
from graphfit.passes.reshapes import reshape_to
from graphfit.passes.transposed_regions import cancel_transposes_around_regions, transposed
from graphfit.rewrite import Declined, Replacement, Rewriter, rule


@rule(root="Transpose")
def merge_transposes(node: ir.Node, rw: Rewriter) -> Replacement:
    """Transpose(Transpose(x)) -> one Transpose, or x."""
    inner, perm = rw.producer(node.inputs[0], "Transpose"), permutation(rw, node)
    if inner is None or perm is None or permutation(rw, inner) is None:
        return None
    return transposed(rw, node.inputs[0], perm)


def _long_axes(shape: dims.Shape, order: Sequence[int]) -> list[int]:
    return [axis for axis in order if shape[axis] != 1]


@rule(root="Transpose")
def merge_transposes_across_ones(node: ir.Node, rw: Rewriter) -> Replacement:
    """Transpose(Unsqueeze(Transpose(x))) -> at most one Transpose and one reshaping op; likewise Squeeze."""
    middle = own_producer(rw, node, node.inputs[0], "Squeeze", "Unsqueeze")
    inner = middle and own_producer(rw, middle, middle.inputs[0], "Transpose")
    if inner is None:
        return None
    x, first, second = inner.inputs[0], permutation(rw, inner), permutation(rw, node)
    source, between = rw.shape(x), rw.shape(node.inputs[0])
    if source is None or between is None or first is None or second is None:
        return None
    before, after = _long_axes(source, first), _long_axes(between, range(len(between)))
    if len(before) != len(after):
        return None
    order = (before[after.index(axis)] for axis in _long_axes(between, second))
    perm = [axis if size == 1 else next(order) for axis, size in enumerate(source)]
    return reshape_to(rw, transposed(rw, x, perm), rw.shape(node.outputs[0]))


@rule(root="Transpose")
def reshape_instead(node: ir.Node, rw: Rewriter) -> Replacement:
    """A Transpose that moves only axes of size 1 -> a Reshape, which moves no data."""
    perm, shape = permutation(rw, node), rw.shape(node.inputs[0])
    if perm is None or shape is None or (order := _long_axes(shape, perm)) != sorted(order):
        return None
    result = reshape_to(rw, node.inputs[0], rw.shape(node.outputs[0]))
    return result or Declined("no constant target gives these sizes")


@rule(root=["Gemm", "MatMul"], bit_exact=False)
def fold_transpose_into_gemm(node: ir.Node, rw: Rewriter) -> Replacement:
    """Transpose(a) @ b -> Gemm(a, b, transA=1), for two matrices."""
    inputs = list(node.inputs)
    flags: dict[str, Any] = {}
    for index, flag in enumerate(("transA", "transB")):
        transpose = rw.producer(inputs[index], "Transpose")
        if transpose is not None and permutation(rw, transpose) == [1, 0]:
            inputs[index], flags[flag] = transpose.inputs[0], int(not rw.attribute(node, flag))
    if not flags or any(rw.rank(value) != 2 for value in node.inputs[:2]):
        return None
    if rw.kind(node) == "Gemm":
        return rw.like(node, *inputs, **flags).outputs
    if rw.opset < 11:
        return Declined("before opset 11, Gemm needs a bias")
    if not can_be_gemm(rw, node) or any(rw.producer(value, *kinds.QUANTIZING) for value in inputs):
        return Declined("the product is of integers or of quantized values")
    return rw.op("Gemm", *inputs, **flags)


@rule(root=["Gemm", "MatMul"], bit_exact=False)
def fold_transpose_into_weights(node: ir.Node, rw: Rewriter) -> Replacement:
    """Flatten(Transpose(x)) @ W -> Flatten(x) @ W with its rows reordered."""
    flatten = own_producer(rw, node, node.inputs[0], "Flatten", "Reshape")
    transpose = flatten and own_producer(rw, flatten, flatten.inputs[0], "Transpose")
    layer = linear_at(rw, node) if transpose else None
    if transpose is None or layer is None or layer.rank != 2 or layer.input_axis != 1:
        return None
    perm, shape = permutation(rw, transpose), rw.shape(transpose.outputs[0])
    if not perm or not shape or perm[0] != 0 or dims.product(shape[1:]) != layer.inputs:
        return None
    if refusal := copy_is_costly(rw, node.inputs[1]):
        return refusal
    rows = np.arange(layer.inputs).reshape(1, *np.array(shape[1:])).transpose(np.argsort(perm)).ravel()
    weights = rw.tensor(layer.weights.take(rows, axis=int(layer.outputs_first)))
    return rw.like(node, rw.op("Flatten", transpose.inputs[0], axis=1), weights, *node.inputs[2:]).outputs


LAYOUT = Pass(
    "layout_optimizer",
    "Merge and cancel Transposes, and fold them into Gemms and weights.",
    [
        merge_transposes,
        cancel_transposes_around_regions,
        merge_transposes_across_ones,
        fold_transpose_into_gemm,
        fold_transpose_into_weights,
        reshape_instead,
    ],
    order=120,
    cleanup=[merge_transposes],
    aliases=["layout"],
)
