import random

import numpy as np
import pytest

from graphfit.passes.unrolling import UNROLLING, UnrollingOptions
from graphfit.pipeline import optimize
from graphfit.rewrite.testing import assert_declines, assert_rewrites, assert_same_results
from tests.passes.builders import model


def product(a, b, result):
    return f"g (float[{a}] a, float[{b}] b) => (float[{result}] y) {{ y = MatMul(a, b) }}"


def test_each_batch_entry_gets_a_product_and_broadcast_matrices_are_reused():
    ops = ["Reshape", "Split", "Reshape", "Split", *["MatMul"] * 6, "Concat", "Reshape"]
    assert_rewrites(UNROLLING, product("2,1,4,5", "3,5,6", "2,3,4,6"), ops)


def test_a_shared_side_needs_one_product_whatever_the_cap():
    options = UnrollingOptions(max_batch=1)
    assert_rewrites(
        UNROLLING, product("N,3,4", "4,5", "N,3,5"), ["Flatten", "MatMul", "Reshape"], options=options
    )
    ops = ["Transpose", "Reshape", "MatMul", "Reshape", "Transpose"]
    assert_rewrites(UNROLLING, product("3,4", "7,4,5", "7,3,5"), ops, options=options)


def test_free_sizes_are_restored_even_if_empty():
    feeds = [{"a": np.ones((2, length, 4), "f4"), "b": np.ones((4, 5), "f4")} for length in (0, 3)]
    ops = ["Flatten", "MatMul", "Shape", "Slice", "Concat", "Reshape"]
    assert_rewrites(UNROLLING, product("N,L,4", "4,5", "N,L,5"), ops, feeds=feeds)


def test_a_transposed_operand_becomes_a_flag():
    text = """g (float[2,3,4] a, float[2,5,4] b) => (float[2,3,5] y) {
        t = Transpose<perm = [0, 2, 1]>(b)  y = MatMul(a, t) }"""
    assert_rewrites(
        UNROLLING, text, ["Reshape", "Split", "Reshape", "Split", "Gemm", "Gemm", "Concat", "Reshape"]
    )


@pytest.mark.parametrize(
    ("shapes", "opset", "because"),
    [
        (("65,2,3", "65,3,2", "65,2,2"), 18, "more than 64"),
        (("N,2,3", "N,3,2", "N,2,2"), 18, "not fixed"),
        (("N,L,4", "4,5", "N,L,5"), 13, "not fixed"),
        (("2,0,3", "2,3,2", "2,0,2"), 18, "empty"),
        (("N,3", "3,M", "N,M"), 18, None),
    ],
)
def test_refusals(shapes, opset, because):
    assert_declines(UNROLLING, product(*shapes), because, opset=opset)


@pytest.mark.parametrize("seed", range(80))
def test_random_products_become_products_of_matrices(seed):
    draw = random.Random(seed)
    batch, (rows, depth, columns) = draw.choices([2, 3], k=2), draw.choices([1, 2, 4], k=3)
    name, dtype = draw.choice([("float", "f4"), ("float", "f4"), ("int32", "i4")])
    ports, lines, feed, weights, shapes = [], [], {}, {}, []
    for side, matrix in (("a", [rows, depth]), ("b", [depth, columns])):
        leading = [draw.choice([1, size, size]) for size in batch[draw.randint(0, 2) :]]
        shape = [depth] if draw.random() < 0.2 else leading + matrix
        array = np.random.default_rng(seed).integers(-4, 5, shape).astype(dtype)
        shapes.append(array)
        if len(shape) > 1 and draw.random() < 0.3:
            perm = [*range(len(leading)), len(shape) - 1, len(shape) - 2]
            lines.append(f"{side} = Transpose<perm = {perm}>({side}t)")
            side, array = f"{side}t", array.transpose(perm).copy()
        if draw.random() < 0.2:
            weights[side] = array
        else:
            ports.append(f"{name}{list(array.shape)} {side}")
            feed[side] = array
    result_shape = list(np.matmul(*shapes).shape) or ""
    text = f"g ({', '.join(ports)}) => ({name}{result_shape} y) {{ {' '.join(lines)}  y = MatMul(a, b) }}"
    before = model(text, draw.choice([9, 11, 13, 18]), **weights)
    result = optimize(before, passes=["unroll_batch_matmul"], verify=False)
    assert result.report.rolled_back == []
    assert_same_results(before, result.model, [feed])
    products = [node for node in result.model.graph if node.op_type == "MatMul"]
    assert all(len(value.shape) == 2 for node in products for value in node.inputs)
