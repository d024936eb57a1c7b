import numpy as np
import pytest

from graphfit.formats import dialect_of, read_model
from graphfit.passes.forms.slopes import spell_out_prelu
from graphfit.pipeline import run_hooks
from graphfit.rewrite.testing import assert_declines, assert_rewrites
from tests.passes.builders import model

PRELU = "g (float[N,4] x) => (float[N,4] y) { y = PRelu(x, a) }"


def test_slopes_of_any_sign_and_a_nan():
    feeds = [{"x": np.float32([[-2] * 4, [3] * 4, [np.nan] * 4])}]
    before = model(PRELU, a=np.float32([0, 0.1, -0.5, 2]))
    assert_rewrites(spell_out_prelu, before, ["Min", "Mul", "Add"], feeds=feeds)


def test_an_opset_whose_min_does_not_broadcast_keeps_its_prelu():
    assert_declines(spell_out_prelu, model(PRELU, 7, a=(4,)), "opset 8")


def test_a_tflite_prelu_gives_the_same_results():
    pytest.importorskip("ai_edge_litert")
    from tests.tflite_models import Net, assert_same_outputs, ops_of, weights

    net = Net()
    file = net.file(net.same("PRELU", net.input(-1, 3, 5, 4), weights(1, 1, 4)))
    after = run_hooks(read_model(file), [spell_out_prelu])
    written = dialect_of(after).serialize(after)
    assert ops_of(written) == ["MINIMUM", "MUL", "ADD"]
    assert_same_outputs(file, written, batch=2)


def test_one_slope_for_all_stays():
    assert_declines(spell_out_prelu, model(PRELU, a=(1,)), None)
