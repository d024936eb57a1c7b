import random

import numpy as np
import pytest

from graphfit.formats import dialect_of
from graphfit.graph.rows import Padding, prove_rows
from graphfit.pipeline import optimize
from graphfit.rewrite.testing import parse
from tests.graph.encoders import MASKS, MEAN, POSITIONS, encoder, padded

POOLED = "float[B,4] y"


def prove(model, mask=None):
    return prove_rows(model, dialect_of(model), mask)


@pytest.mark.parametrize("positions", POSITIONS)
@pytest.mark.parametrize("mask", MASKS)
def test_encoders_are_proven_before_and_after_optimizing(positions, mask):
    model = encoder(positions=positions, mask=mask)
    for each in (model, optimize(model, verify=False).model):
        assert prove(each) == (True, Padding("mask", ["ids", "mask"], ["y"]), "")


@pytest.mark.parametrize(
    "head",
    [
        MEAN,
        "y = Gather<axis=1>(h, zero)",
        "first = Slice(h, a0, a1, a1)  y = Squeeze(first, a1)",
        "m3 = Unsqueeze(weights, a1)  total = MatMul(m3, h)  y = Squeeze(total, a1)",
        """on = Cast<to=9>(mask)  m3 = Unsqueeze(on, a2)  kept = Where(m3, h, low)
        y = ReduceMax<keepdims=0>(kept, a1)""",
    ],
)
def test_pooling_that_ignores_padding(head):
    model = encoder(head, POOLED)
    for each in (model, optimize(model, verify=False).model):
        assert prove(each).padding == Padding("mask", ["ids", "mask"], [])


@pytest.mark.parametrize(
    ("head", "output", "why"),
    [
        ("y = ReduceMean<keepdims=0>(h, a1)", POOLED, "reduces over positions"),
        ("m = Unsqueeze(weights, a2)  z = Mul(h, m)  y = ReduceMean<keepdims=0>(z, a1)", POOLED, "reduces"),
        ("m = Unsqueeze(weights, a2)  z = Mul(h, m)  y = ReduceMax<keepdims=0>(z, a1)", POOLED, "reduces"),
        ("y = Gather<axis=1>(h, last)", POOLED, "another position"),
        ("y = Gather<axis=1>(h, one)", POOLED, "another position"),
        ("t = Transpose<perm=[0,2,1]>(h)  y = Conv<pads=[1,1]>(t, kernel)", "float[B,4,L] y", "Conv"),
        ("y = CumSum<reverse=1>(h, one)", "float[B,L,4] y", "sums over positions"),
        ("n = Cast<to=1>(length)  y = Div(h, n)", "float[B,L,4] y", "number of positions"),
        ("y = Identity(shares)", "float[B,2,L,L] y", "elsewhere than on axis 1"),
    ],
)
def test_heads_that_see_padding_are_refused(head, output, why):
    proof = prove(encoder(head, output))
    assert (proof.independent, proof.padding) == (True, None)
    assert why in proof.reason


@pytest.mark.parametrize(
    "masking",
    [
        "masked = Identity(scores)",
        MASKS["additive"].replace("low", "mild"),
        MASKS["additive"].replace("Sub(f1, m4)", "Identity(m4)"),  # Ones mark the padding.
        MASKS["additive"]
        .replace("a12)", "a1)")
        .replace("Sub(f1, m4)", "Sub(f1, m5)")
        .replace(
            "off =", "axis = Constant<value_ints=[3]>()  m5 = Unsqueeze(m4, axis)  off ="
        ),  # It masks the queries.
        "m4 = Unsqueeze(weights, a12)  masked = Mul(scores, m4)",
    ],
)
def test_masks_that_do_not_mask_are_refused(masking):
    proof = prove(encoder(mask=masking))
    assert proof.padding is None
    assert "Softmax" in proof.reason


def test_only_the_named_mask_is_tried():
    assert "with 'ids' as the mask" in prove(encoder(), "ids").reason


def test_an_input_is_not_taken_for_a_mask_without_cause():
    model = parse("g (float[B,L] x) => (float[B,L] y) { y = Relu(x) }")
    assert prove(model) == (True, None, "the model masks nothing")
    assert prove(model, "x").padding == Padding("x", ["x"], ["y"])


def test_sizes_need_no_names():
    model = encoder()
    for value in model.graph.inputs:
        value.shape = type(value.shape)([None, None])
    assert prove(model).padding == Padding("mask", ["ids", "mask"], ["y"])


@pytest.mark.parametrize(
    ("body", "why"),
    [
        ("m = ReduceMean(x, a0)  y = Sub(x, m)", "reduces over rows"),
        ("y = Softmax<axis=0>(x)", "mixes rows"),
        ("t = Transpose(x)  g = MatMul(x, t)  y = MatMul(g, x)", "pairs each row"),
        ("t = Transpose(x)  s = Shape(x)  y = Reshape(t, s)", "between rows"),
        ("t = Tile(x, twice)  r = Reshape(t, wide)  y, z = Split<axis=1, num_outputs=2>(r)", "repeats"),
        ("f = Gather(x, a0)  y = Add(x, f)", "picks among the rows"),
        ("n = Size(x)  f = Cast<to=1>(n)  y = Div(x, f)", "number of rows"),
        ("r = RandomUniformLike(x)  y = Add(x, r)", "is random"),
        ("q, s, z = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, s, z)", "DynamicQuantizeLinear"),
        ("y = Trilu(x)", "not known to keep rows apart"),
    ],
)
def test_rows_that_meet_are_refused(body, why):
    constants = "int64[1] a0 = {0}, int64[2] twice = {2, 1}, int64[2] wide = {-1, 8}"
    proof = prove(parse(f"g (float[B,4] x) => (float[B,4] y) <{constants}> {{ {body} }}"))
    assert not proof.independent
    assert why in proof.reason


def test_a_fixed_batch_and_a_transposed_output_are_refused():
    assert "free size" in prove(parse("g (float[1,4] x) => (float[1,4] y) { y = Relu(x) }")).reason
    assert "leading axis" in prove(parse("g (float[B,4] x) => (float[4,B] y) { y = Transpose(x) }")).reason


def random_step(rng, x, y):
    """Text that makes `y` from `x`, both [B, L, 4]. Many of these mix rows or positions."""
    axis = rng.randrange(3)
    perm = rng.sample(range(3), 3)
    there = f"{y}t = Transpose<perm={perm}>({x})"
    reduce = rng.choice(["ReduceSum", "ReduceMax", "ReduceMean", "ReduceL2"])
    return rng.choice(
        [
            f"{y} = Tanh({x})",
            f"{y} = MatMul({x}, w)",
            f"{y}m = Unsqueeze(weights, a2)  {y} = {rng.choice(['Mul', 'Mul', 'Add'])}({x}, {y}m)",
            f"{y}m = Unsqueeze(weights, a2)  {y}b = Cast<to=9>({y}m)  {y}l = Where({y}b, {x}, low)"
            f"  {y} = Softmax<axis={axis}>({y}l)",
            f"{y} = Softmax<axis={axis}>({x})",
            f"{y}r = {reduce}({x}, a{axis})  {y} = Add({x}, {y}r)",
            f"{y} = CumSum<reverse={rng.randrange(2)}>({x}, {rng.choice(['zero', 'one', 'last'])})",
            f"{y}g = Gather<axis={axis}>({x}, a{rng.randrange(2)})  {y} = Sub({x}, {y}g)",
            f"{there}  {y} = Reshape({y}t, full)",
            f"{there}  {y}f = Flatten<axis={axis}>({y}t)  {y}n = Softmax({y}f)  {y}s = Shape({y}t)"
            f"  {y}u = Reshape({y}n, {y}s)  {y} = Transpose<perm={np.argsort(perm).tolist()}>({y}u)",
            f"{y}t = Transpose<perm=[0,2,1]>({x})  {y}g = MatMul({y}t, {x})  {y}h = Tanh({y}g)"
            f"  {y} = MatMul({x}, {y}h)",
        ]
    )


def test_whatever_is_proven_of_random_models_is_true():
    feed, proven = padded([7, 3, 5]), {"rows": 0, "padding": 0}
    for seed in range(120):
        rng = random.Random(seed)
        model = encoder(" ".join(random_step(rng, *names) for names in [("h", "i"), ("i", "j"), ("j", "y")]))
        proof = prove(model)
        if not proof.independent:
            continue
        run = dialect_of(model).runner(model)
        (whole,) = run(feed)
        (some,) = run({name: array[[2, 1]] for name, array in feed.items()})
        np.testing.assert_allclose(some, whole[[2, 1]], 1e-3, 1e-3, err_msg=str(seed))
        proven["rows"] += 1
        if proof.padding:
            (short,) = run({name: array[1:2, :3] for name, array in feed.items()})
            np.testing.assert_allclose(short, whole[1:2, :3], 1e-3, 1e-3, err_msg=str(seed))
            proven["padding"] += 1
    assert proven["rows"] > proven["padding"] > 15
