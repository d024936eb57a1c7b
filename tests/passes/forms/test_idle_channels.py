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


def faint(middle, opset=18, **more):
    """Without a bias, and read just faintly enough to count as idle."""
    text = f"g (float[N,3,5,5] x) => (float[N,4,H,W] y) {{ a = Conv(x, up) {middle} y = Conv(b, down) }}"
    layers = {"up": weights(48, 3, 1, 1, axis=0), "down": weights(4, 48, 1, 1, axis=1, idle=2e-3)}
    return model(text, opset, **layers, **more)


HUGE_WHERE_IDLE = np.where(IDLE, 1e7, 1).astype(np.float32)[:, None, None]


@pytest.mark.parametrize(
    "before",
    [
        faint("b = Mul(a, s)", s=HUGE_WHERE_IDLE),
        faint("b = Div(a, s)", s=1 / HUGE_WHERE_IDLE),
        faint("b = PRelu(a, s)", s=HUGE_WHERE_IDLE),
        faint("b = Conv<group=48>(a, s)", s=HUGE_WHERE_IDLE[:, None]),
        faint("b = Add(a, t)", t=(48, 1, 1)),
        faint("b = Sub(t, a)", t=np.float32(1)),
        faint("b = Sigmoid(a)"),
        faint("g = Sigmoid(a) h = Exp(a) b = Mul(g, h)"),
        faint("b = Clip(a, low)", low=np.float32(1)),
        faint("b = Clip<max=-1.0>(a)", opset=7),
        faint("b = Mul(a, s)", s=np.where(IDLE, np.inf, 1).astype(np.float32)[:, None, None]),
    ],
    ids=[
        "mul",
        "div",
        "prelu",
        "depthwise",
        "add",
        "sub",
        "sigmoid",
        "gates",
        "clip",
        "old clip",
        "infinity",
    ],
)
def test_channels_that_are_revived_on_the_way_stay(before):
    assert_declines(drop_idle_channels, before, None)


@pytest.mark.parametrize(
    "before",
    [
        faint("b = Mul(a, s)", s=(48, 1, 1)),
        faint("g = Sigmoid(a) b = Mul(a, g)"),
        faint("e = Erf(a) g = Add(e, one) b = Mul(g, a)", one=np.float32(1)),
        faint("b = Clip(a, low, high)", low=np.float32(0), high=np.float32(6)),
        faint("b = Clip<min=0.0>(a)", opset=7),
    ],
    ids=["mul", "swish", "gelu", "relu6", "old clip"],
)
def test_channels_that_stay_faint_on_the_way_go(before):
    assert_thinned(before)


def test_a_constant_that_moves_the_channels_to_another_axis_keeps_them():
    text = "g (float[48,3,2] x) => (float[1,4,48,2] y) { a = Conv(x, up) b = Mul(a, s) y = Conv(b, down) }"
    layers = {"up": weights(48, 3, 1, axis=0), "down": weights(4, 48, 1, 1, axis=1)}
    assert_declines(drop_idle_channels, model(text, s=(1, 1, 1, 1), **layers), None)


@pytest.mark.parametrize(("inputs", "left"), [(3, 32), (1, 48)])
def test_a_tflite_block_loses_idle_channels_unless_a_depth_multiplier_counts_them(inputs, left):
    pytest.importorskip("ai_edge_litert")
    from tests.tflite_models import RELU, SAME, Net, assert_same_outputs, tfl

    net = Net()
    x = net.input(-1, 6, 6, inputs)
    if inputs == 1:
        options = tfl.DepthwiseConv2DOptionsT(SAME, 1, 1, 48, RELU)
        x = net.op("DEPTHWISE_CONV_2D", [x, weights(1, 3, 3, 48), weights(48)], (-1, 6, 6, 48), options)
    else:
        x = net.conv(x, 48, activation=RELU)
    wide = net.conv(x, None, 3, activation=RELU)
    before = read_model(net.file(net.conv(wide, 4)))
    dialect = dialect_of(before)
    dialect.infer_shapes(before)
    up, _, down = dialect.layers(before)
    shares = np.where(IDLE, 1e-7, 1).astype(np.float32)
    scaled = [(up, shares[:, None, None]), (down, shares[:, None])]
    dialect.reweigh(before, [dataclasses.replace(each, weights=each.weights * by) for each, by in scaled])
    after = run_hooks(before, [drop_idle_channels])
    dialect.infer_shapes(after)
    assert [len(layer.bias) for layer in dialect_of(after).layers(after)] == [left, left, 4]
    assert_same_outputs(dialect.serialize(before), dialect_of(after).serialize(after), batch=2)
