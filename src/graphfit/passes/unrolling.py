"""Turns batched MatMuls into products of plain matrices, for targets that have only those."""

import dataclasses
import math
from typing import cast

import numpy as np
import onnx_ir as ir

from graphfit.graph import dims
from graphfit.passes.axes import matrices_transposed, permutation
from graphfit.passes.registry import Pass
from graphfit.passes.remapping import can_be_gemm
from graphfit.passes.reshapes import reshape_to
from graphfit.passes.tflite.products import LOWERINGS
from graphfit.rewrite import Declined, Replacement, Rewriter, rule

Sizes = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class UnrollingOptions:
    max_batch: int = 64  # The most products that one MatMul may become.


def _reshaped(rw: Rewriter, value: ir.Value | None, shape: dims.Shape) -> ir.Value | None:
    array = rw.constant(value)
    if array is not None and array.shape != shape:
        return rw.tensor(array.reshape(cast(Sizes, shape)))
    return reshape_to(rw, value, shape)


def _with_shared_right(
    rw: Rewriter, node: ir.Node, left: dims.Shape, right: dims.Shape, result: dims.Shape
) -> ir.Value | Declined:
    """All matrices on the left, stacked into one, times the one on the right."""
    a, b = node.inputs
    rows = a if len(left) == 2 and rw.rank(a) == 2 else rw.op("Flatten", a, axis=(rw.rank(a) or 0) - 1)
    if (matrix := _reshaped(rw, b, right[-2:])) is not None:
        product = rw.like(node, rows, matrix).outputs[0]
        if (restored := reshape_to(rw, product, result)) is not None:
            return restored
        if rw.opset >= 14 and result == (*left[:-1], right[-1]):
            sizes = rw.op("Slice", rw.op("Shape", a), starts=[0], ends=[-1])
            last = right[-1:] if isinstance(right[-1], int) else None
            width = rw.tensor(last) if last else rw.op("Gather", rw.op("Shape", b), rw.tensor([-1]))
            return rw.op("Reshape", product, rw.op("Concat", sizes, width, axis=0), allowzero=1)
    return Declined("too many sizes are not fixed")


def _with_shared_left(rw: Rewriter, node: ir.Node, left: Sizes, right: Sizes) -> ir.Value | None:
    """The one matrix on the left, times all on the right side by side: [batch, rows, columns]."""
    batch, (depth, width) = math.prod(right[:-2]), right[-2:]
    stack = _reshaped(rw, node.inputs[1], (batch, depth, width))
    columns = _reshaped(rw, rw.op("Transpose", stack, perm=[1, 0, 2]), (depth, batch * width))
    product = rw.like(node, _reshaped(rw, node.inputs[0], left[-2:]), columns).outputs[0]
    return rw.op("Transpose", _reshaped(rw, product, (left[-2], batch, width)), perm=[1, 0, 2])


def _matrices(rw: Rewriter, value: ir.Value | None, shape: Sizes) -> list[ir.Value]:
    count, (height, width) = math.prod(shape[:-2]), shape[-2:]
    if (array := rw.constant(value)) is not None:
        return [rw.tensor(matrix) for matrix in array.reshape(count, height, width)]
    stacked = _reshaped(rw, value, (count * height, width))
    return list(rw.node("Split", stacked, outputs=count, axis=0, split=[height] * count).outputs)


def _one_by_one(
    rw: Rewriter, node: ir.Node, left: Sizes, right: Sizes, batch: Sizes, alone: bool
) -> ir.Value:
    """One product for each entry of the batch, stacked. A Transpose of the matrices becomes a Gemm's flag."""
    sides, flags = [], {}
    for value, shape, flag in zip(node.inputs, (left, right), ("transA", "transB"), strict=True):
        transpose, rank = rw.producer(value, "Transpose"), len(shape)
        is_adjoint = transpose and permutation(rw, transpose) == matrices_transposed(rank)
        if transpose and is_adjoint and not alone and rw.opset >= 11 and can_be_gemm(rw, node):
            value, shape, flags[flag] = transpose.inputs[0], (*shape[:-2], shape[-1], shape[-2]), 1
        matrices = _matrices(rw, value, shape)
        indices = np.broadcast_to(np.arange(len(matrices)).reshape(shape[:-2]), batch)
        sides.append([matrices[index] for index in indices.flat])
    products = [rw.op("Gemm" if flags else "MatMul", a, b, **flags) for a, b in zip(*sides, strict=True)]
    return rw.op("Concat", *products, axis=0)


def _unrolled(node: ir.Node, rw: Rewriter, alone: bool) -> Replacement:
    left, right, result = (rw.shape(value) for value in (*node.inputs, node.outputs[0]))
    if not left or not right or result is None:
        return Declined("a rank is not known")
    if len(left) == len(right) == 2:
        return None
    if 0 in (*left, *right):
        return Declined("an operand is empty")
    left, right = left if len(left) > 1 else (1, *left), right if len(right) > 1 else (*right, 1)
    if dims.product(right[:-2]) == 1:
        return _with_shared_right(rw, node, left, right, result)
    if not dims.is_static(left + right):
        return Declined("the sizes are not fixed")
    a, b = cast(Sizes, left), cast(Sizes, right)
    if math.prod(a[:-2]) == 1:
        return _reshaped(rw, _with_shared_left(rw, node, a, b), result)
    batch, limit = np.broadcast_shapes(a[:-2], b[:-2]), (rw.options or UnrollingOptions()).max_batch
    if math.prod(batch) > limit:
        return Declined(f"the batch has more than {limit} entries")
    return _reshaped(rw, _one_by_one(rw, node, a, b, batch, alone), result)


@rule(root="MatMul", bit_exact=False)
def unroll_batch_matmul(node: ir.Node, rw: Rewriter) -> Replacement:
    """A MatMul of any ranks -> one product of matrices if a side is shared, else one for each batch entry."""
    return _unrolled(node, rw, alone=False)


@rule(root="MatMul", bit_exact=False)
def unroll_matmul(node: ir.Node, rw: Rewriter) -> Replacement:
    """A MatMul of any ranks -> products of matrices. A Transpose ahead of it stays."""
    return _unrolled(node, rw, alone=True)


UNROLLING = Pass(
    "unroll_batch_matmul",
    "Turn batched MatMuls into products of plain matrices.",
    [*LOWERINGS, unroll_batch_matmul],
    order=210,
    default=False,
    when="last",
    options=UnrollingOptions,
)
