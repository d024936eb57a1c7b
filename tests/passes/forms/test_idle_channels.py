import dataclasses

import numpy as np
import pytest

from graphfit.formats import dialect_of, read_model
from graphfit.passes.forms.idle_channels import drop_idle_channels
from graphfit.pipeline import run_hooks
from graphfit.rewrite.testing import assert_declines, assert_rewrites, op_types
from tests.passes.builders import ints, model

IDLE = np.arange(48) % 5 < 2  # 20 of them, which leaves two lanes.


def weights(*shape, axis=None, idle=1e-7):
    array = np.random.default_rng(len(shape)).normal(size=shape).astype(np.float32)
    if axis is not None:
        np.moveaxis(array, axis, 0)[IDLE] *= idle
    return array


def block(middle, written=1e-7, read=1e-7, outputs="float[N,4,H,W] y", **more):
    return model(
        f"g (float[N,3,5,5] x) => ({outputs}) {{ a = Conv(x, up, bias) {middle} y = Conv(b, down) }}",
        up=weights(48, 3, 1, 1, axis=0, idle=written),
        bias=weights(48),
        down=weights(4, 48, 1, 1, axis=1, idle=read),
        **more,
    )


def assert_thinned(before):
    after = assert_rewrites(drop_idle_channels, before, op_types(before))
    sizes = {size for value in after.graph.initializers.values() for size in value.shape}
    assert 32 in sizes
    assert 48 not in sizes


@pytest.mark.parametrize(
    "before",
    [
        block("b = Relu(a)"),
        block("d = Div(a, two) e = Erf(d) s = Add(e, two) b = Mul(a, s)", two=np.float32(2)),
        block("d = Conv<group=48, pads=[1,1,1,1]>(a, taps, bias) b = Relu(d)", taps=(48, 1, 3, 3)),
        block("p = PRelu(a, slopes) b = MaxPool<kernel_shape=[2,2]>(p)", slopes=(48, 1, 1)),
        block("b = ReduceMean(a, space)", space=ints(2, 3)),
        block("r = Conv(a, both) b = Add(a, r)", both=weights(48, 48, 1, 1, axis=0) * ~IDLE[:, None, None]),
    ],
    ids=["relu", "gelu", "depthwise", "prelu", "mean", "residual"],
)
def test_convolutions_lose_idle_channels(before):
    assert_thinned(before)


def test_products_lose_idle_channels():
    body = "p = MatMul(x, up) a = Add(p, bias) b = Relu(a) y = MatMul(b, down)"
    arrays = {"up": weights(3, 48, axis=1), "bias": weights(48), "down": weights(48, 4, axis=0)}
    assert_thinned(model(f"g (float[N,L,3] x) => (float[N,L,4] y) {{ {body} }}", **arrays))


@pytest.mark.parametrize(
    "before",
    [
        block("b = Relu(a)", written=1),
        block("b = Relu(a)", read=1),
        block("b = Relu(a)", read=1e-3),
        block("b = Softmax<axis=1>(a)"),
        block("b = Relu(a)", outputs="float[N,4,H,W] y, float[N,48,H,W] a"),
        block("b = Conv<group=2>(a, halves)", halves=(48, 24, 1, 1)),
    ],
    ids=["a tiny output", "a huge input", "a bias that is read", "mixed channels", "an output", "groups"],
)
def test_channels_that_may_matter_stay(before):
    assert_declines(drop_idle_channels, before, None)


def test_a_tflite_block_loses_idle_channels():
    pytest.importorskip("ai_edge_litert")
    from tests.tflite_models import RELU, Net, assert_same_outputs

    net = Net()
    wide = net.conv(net.conv(net.input(-1, 6, 6, 3), 48, activation=RELU), None, 3, activation=RELU)
    before = read_model(net.file(net.conv(wide, 4)))
    dialect = dialect_of(before)
    dialect.infer_shapes(before)
    up, _, down = dialect.layers(before)
    faint = np.where(IDLE, 1e-7, 1).astype(np.float32)
    scaled = [(up, faint[:, None, None]), (down, faint[:, None])]
    dialect.reweigh(before, [dataclasses.replace(each, weights=each.weights * by) for each, by in scaled])
    after = run_hooks(before, [drop_idle_channels])
    dialect.infer_shapes(after)
    assert [len(layer.bias) for layer in dialect_of(after).layers(after)] == [32, 32, 4]
    assert_same_outputs(dialect.serialize(before), dialect_of(after).serialize(after), batch=2)
