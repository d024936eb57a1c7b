import numpy as np
import pytest

from graphfit.formats import dialect_of, read_model
from graphfit.pipeline import optimize
from graphfit.pipeline.checkable import random_outputs
from tests.models import model_of

FEED = {"x": np.zeros((50, 200), np.float32)}


def outputs(model):
    return dialect_of(model).runner(model)(FEED)


def test_pinned_draws_repeat_and_keep_their_distributions():
    model = read_model(
        model_of("""g (float[N,200] x) => (float[N,200] a, float[N,200] b, double[9000] c) {
            a = RandomNormalLike<mean = 3.0, scale = 2.0>(x)  b = RandomNormalLike<mean = 3.0, scale = 2.0>(x)
            c = RandomUniform<shape = [9000], low = -1.0, high = 5.0, dtype = 11>()
        }""")
    )
    (a, b, c), again = outputs(model), outputs(model)
    assert all(map(np.array_equal, (a, b, c), again))
    assert (a.mean(), a.std(), c.min(), c.max()) == pytest.approx((3, 2, -1, 5), abs=0.1)
    assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.05
    assert (c.dtype, len(model.graph)) == (np.float64, 3)


def test_a_draw_keeps_its_numbers_when_it_is_inlined_renamed_and_stored():
    model = read_model(
        model_of("""g (float[N,200] x) => (float[N,200] y) <bool on = {1}> {
            y = If(on) <then_branch = t () => (float[N,200] p) { p = RandomUniformLike(x) },
                        else_branch = e () => (float[N,200] q) { q = Neg(x) }>
        }""")
    )
    flat = optimize(model).model
    [node] = flat.graph
    node.name = "other"
    np.testing.assert_array_equal(outputs(read_model(dialect_of(flat).serialize(flat))), outputs(model))


@pytest.mark.parametrize(("op", "opset"), [("Bernoulli", 17), ("RandomNormalLike", 10)])
def test_other_draws_stay_random(op, opset):
    text = f"g (float[2] x) => (float[2] y, float[2] z) {{ [draw] a = {op}(x)  y = Neg(a)  z = Neg(x) }}"
    causes = random_outputs(read_model(model_of(text, opset)))
    assert {name: node.name for name, node in causes.items()} == {"y": "draw"}
