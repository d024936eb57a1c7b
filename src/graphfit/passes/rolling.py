"""Undoes an unrolling: converters leave a Split, many products and a stack where one MatMul would do."""

import math
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from graphfit.graph import dims, kinds
from graphfit.passes.axes import matrices_transposed, own_producer, permutation
from graphfit.passes.linear import copy_is_costly
from graphfit.passes.registry import Pass
from graphfit.passes.reshapes import before_reshaping, reshape_to
from graphfit.rewrite import Declined, Replacement, Rewriter, rule

_PRODUCTS = ("BATCH_MATMUL", "FULLY_CONNECTED", "Gemm", "MatMul")


class _Matrix(NamedTuple):
    """The elements of `source` are a run of matrices of this shape, and this is one of them."""

    source: ir.Value
    place: int
    shape: tuple[int, int]
    is_transposed: bool


def _place_in_source(rw: Rewriter, part: ir.Value) -> tuple[ir.Value, int]:
    """The tensor of which `part` is one of several equal runs of elements, and which one. Else itself."""
    node = rw.producer(part, "Slice", "Split", "Unpack")
    source = None if node is None else node.inputs[0]
    whole, own = rw.shape(source), rw.shape(part)
    if node is None or source is None or not whole or not own or not dims.is_static(whole + own):
        return part, 0
    long = next((axis for axis, size in enumerate(whole) if size != 1), 0)
    if rw.kind(node) != "Slice":
        is_even = len({rw.shape(value) for value in node.outputs}) == 1
        is_leading = rw.attribute(node, "axis", 0) % len(whole) == long
        return (source, part.index() or 0) if is_even and is_leading else (part, 0)
    starts = rw.ints(node, "starts") or []
    axes, steps = rw.ints(node, "axes", range(len(starts))) or [], rw.ints(node, "steps", [1])
    start = dict(zip((axis % len(whole) for axis in axes), starts, strict=False)).get(long, -1)
    is_run = own[long + 1 :] == whole[long + 1 :] and set(steps or ()) == {1} and start >= 0
    length: Any = own[long]
    is_even = is_run and length > 0 and start % length == 0 and whole[long] % length == 0
    return (source, start // length) if is_even else (part, 0)


def _matrix(rw: Rewriter, value: ir.Value | None, is_transposed: bool) -> _Matrix | None:
    if (swap := rw.producer(value, "Transpose")) and permutation(rw, swap) == [1, 0]:
        value, is_transposed = swap.inputs[0], not is_transposed
    shape: Any = rw.shape(value)
    part = before_reshaping(rw, value)
    if part is None or not dims.is_static(shape) or len(shape) < 2 or rw.dtype(value) != ir.DataType.FLOAT:
        return None
    return _Matrix(*_place_in_source(rw, part), (math.prod(shape[:-1]), shape[-1]), is_transposed)


def _factors(rw: Rewriter, stack: ir.Node, value: ir.Value | None) -> list[_Matrix | None] | None:
    """Of the plain product that `value` is, if only `stack` needs it."""
    reader = stack
    while reshaping := own_producer(rw, reader, value, *kinds.RESHAPING):
        reader, value = reshaping, reshaping.inputs[0]
    product = own_producer(rw, reader, value, *_PRODUCTS)
    if product is None or rw.dialect.activation(product) or rw.attribute(product, "alpha", 1) != 1:
        return None
    a, b, bias = (*product.inputs, None)[:3]
    is_unbiased = bias is None or ((terms := rw.constant(bias)) is not None and not terms.any())
    if not is_unbiased or rw.rank(b) != 2:
        return None
    flags = [bool(rw.attribute(product, flag)) for flag in ("transA", "transB")]
    return None if flags[0] and rw.rank(a) != 2 else [_matrix(rw, a, flags[0]), _matrix(rw, b, flags[1])]


def _operand(rw: Rewriter, matrices: list[_Matrix], batch: tuple[int, int]) -> ir.Value | None:
    """One tensor that broadcasts to these matrices, over a batch of this shape."""
    first, arrays = matrices[0], [rw.constant(each.source) for each in matrices]
    if len({each[2:] for each in matrices}) > 1:
        return None
    is_stored_once = len(set(matrices)) == len(matrices) and not any(
        copy_is_costly(rw, each.source) for each in matrices
    )
    if is_stored_once and all(array is not None for array in arrays):
        runs: Any = zip(arrays, matrices, strict=True)
        stack = np.stack([array.reshape(-1, *first.shape)[each.place] for array, each in runs])
        stack = stack.swapaxes(1, 2) if first.is_transposed else stack
        return rw.tensor(np.ascontiguousarray(stack.reshape(*batch[batch[0] == 1 :], *stack.shape[1:])))
    if any(each.source is not first.source for each in matrices):
        return None
    for sizes in (batch, (batch[0], 1), (1, batch[1]), (1, 1)):
        indices = np.broadcast_to(np.arange(math.prod(sizes)).reshape(sizes), batch).ravel().tolist()
        shape = (*sizes[batch[0] == 1 :], *first.shape)
        is_whole = dims.product(rw.shape(first.source) or ()) == math.prod(shape)
        if is_whole and indices == [each.place for each in matrices]:
            value, swap = reshape_to(rw, first.source, shape), matrices_transposed(len(shape))
            return rw.op("Transpose", value, perm=swap) if first.is_transposed else value
    return None


@rule(root=["Concat", "Pack"], bit_exact=False)
def roll_batch_matmul(node: ir.Node, rw: Rewriter) -> Replacement:
    """A stack of the products of the parts of two tensors -> one batched MatMul."""
    result, count = rw.shape(node.outputs[0]), len(node.inputs)
    if count < 2 or not result or any(size != 1 for size in result[: rw.attribute(node, "axis", 0)]):
        return None
    pairs: list[Any] = []
    for value in node.inputs:
        factors = _factors(rw, node, value)
        if factors is None or None in factors:
            return None
        pairs.append(factors)
    lefts, rights = map(list, zip(*pairs, strict=True))
    if len({each.source for each in lefts}) > 1 and rw.constant(lefts[0].source) is None:
        return None
    for outer in (size for size in range(1, count) if count % size == 0):
        left, right = (_operand(rw, side, (outer, count // outer)) for side in (lefts, rights))
        if left is not None and right is not None:
            product = rw.op("MatMul", left, right)
            if dims.product(rw.shape(product) or ()) == dims.product(result):
                return reshape_to(rw, product, result)
    return Declined("the products do not take the parts of their operands in order")


ROLLING = Pass(
    "roll_batch_matmul",
    "Turn a stack of products of split tensors back into one batched MatMul.",
    [roll_batch_matmul],
    order=100,
)
