"""The device rewrites on TFLite models, each run before and after on LiteRT, and their refusals."""

import numpy as np
import pytest

pytest.importorskip("ai_edge_litert")
from ai_edge_litert import schema_py_generated as tfl

from graphfit.formats import dialect_of, read_model
from graphfit.passes.device import REWRITES
from graphfit.rewrite import Rewriter
from graphfit.rewrite.testing import assert_declines
from tests.tflite_models import RELU, SAME, Net, assert_same_outputs, ints, ops_of, run, weights

INT8 = {"dtype": "int8", "scale": 0.1, "zero": 3}


def rewritten(name, file):
    rw = Rewriter(read_model(file))
    assert rw.run("test", [REWRITES[name].rule])
    return dialect_of(rw.model).serialize(rw.finish())


def pack(axis=0, batch=2, **form):
    net, shape = Net(), [batch, 3]
    parts = [net.input(*shape, **form) for _ in range(4)]
    shape.insert(axis % 3, 4)
    return net.file(net.op("PACK", parts, tuple(shape), tfl.PackOptionsT(4, axis), **form))


def squared_difference(**form):
    net = Net()
    return net.file(net.same("SQUARED_DIFFERENCE", net.input(2, 3, **form), net.input(3, **form), **form))


def split(rows=4, axis=-2, **form):
    net, half = Net(), rows // 2
    inputs = [net.input(dtype="int32") if axis is None else np.int32(axis), net.input(3, rows, 2, **form)]
    return net.file(*net.op("SPLIT", inputs, [(3, half, 2)] * 2, tfl.SplitOptionsT(2), **form))


def split_v(sizes=(1, 4)):
    net = Net()
    given = net.input(2, dtype="int32") if sizes is None else ints(*sizes)
    inputs, shapes = [net.input(5, 2), given, np.int32(0)], [(1, 2), (4, 2)] if sizes else [(-1, 2)] * 2
    return net.file(*net.op("SPLIT_V", inputs, shapes, tfl.SplitVOptionsT(2)))


def sub(activation=0, **form):
    net = Net()
    operands = net.input(2, 3, **form), net.input(3, **form)
    return net.file(net.same("SUB", *operands, options=tfl.SubOptionsT(activation), **form))


def unbiased_conv(bias=-1, **form):
    net = Net()
    stored = net.constant(np.ones((3, 2, 2, 2), np.int8), scale=0.1) if form else weights(3, 2, 2, 2)
    inputs = [net.input(1, 4, 4, 2, **form), stored, bias]
    return net.file(net.op("CONV_2D", inputs, (1, 4, 4, 3), tfl.Conv2DOptionsT(SAME, 1, 1), **form))


def slice_(batch=4, constant=True):
    net = Net()
    begin = ints(0, 1) if constant else net.input(2, dtype="int32")
    return net.file(net.op("SLICE", [net.input(batch, 5), begin, ints(-1, 3)], (batch, 3)))


def concat(batch=2, **form):
    net = Net()
    parts = [net.input(batch, 3, **form), net.input(batch, 1, **form)]
    return net.file(net.op("CONCATENATION", parts, (batch, 4), tfl.ConcatenationOptionsT(-1), **form))


def dense(*batch, activation=0, stored=None, **form):
    net = Net()
    operands = [net.input(3, 8)] if stored == "input" else [weights(3, 8), weights(3)]
    if stored == "int8":
        operands[0] = net.constant((operands[0] * 50).astype(np.int8), scale=0.01)
        operands[1] = net.constant(ints(50, -70, 0), scale=0.001) if form else operands[1]
    options = tfl.FullyConnectedOptionsT(activation, keepNumDims=len(batch) > 1)
    return net.file(
        net.op("FULLY_CONNECTED", [net.input(*batch, 8, **form), *operands], (*batch, 3), options, **form)
    )


def mean(axes=(1, 2), kept=False, height=3, result=None, **form):
    net = Net()
    given = net.input(2, dtype="int32") if axes is None else ints(*axes)
    sizes = enumerate((1, height, 5, 4))
    shape = tuple(
        1 if axis in (axes or (1, 2)) else n for axis, n in sizes if kept or axis not in (axes or (1, 2))
    )
    inputs = [net.input(1, height, 5, 4, **form), given]
    return net.file(net.op("MEAN", inputs, shape, tfl.ReducerOptionsT(kept), **(result or form)))


def depth_to_space(batch=2, **form):
    net, options = Net(), tfl.DepthToSpaceOptionsT(2)
    return net.file(
        net.op("DEPTH_TO_SPACE", [net.input(batch, 3, 5, 12, **form)], (batch, 6, 10, 3), options, **form)
    )


RESCALING = {"result": INT8 | {"scale": 0.07, "zero": -20}, **INT8}
REWRITTEN = [
    ("pack_to_concat", pack(), "CONCATENATION RESHAPE"),
    ("pack_to_concat", pack(-2, **INT8), "CONCATENATION RESHAPE"),
    ("pack_to_concat", pack(-1), "RESHAPE " * 4 + "CONCATENATION"),
    ("pack_to_concat", pack(2), "RESHAPE " * 4 + "CONCATENATION"),
    ("expand_squared_difference", squared_difference(), "SUB MUL"),
    ("split_to_slices", split(), "SLICE SLICE"),
    ("split_to_slices", split(**INT8), "SLICE SLICE"),
    ("uneven_split_to_slices", split_v(), "SLICE SLICE"),
    ("uneven_split_to_slices", split_v((-1, 4)), "SLICE SLICE"),
    ("sub_to_add", sub(), "MUL ADD"),
    ("sub_to_add", sub(RELU), "MUL ADD"),
    ("slice_in_rank_4", slice_(), "RESHAPE SLICE RESHAPE"),
    ("concat_in_rank_4", concat(), "RESHAPE RESHAPE CONCATENATION RESHAPE"),
    ("concat_in_rank_4", concat(**INT8), "RESHAPE RESHAPE CONCATENATION RESHAPE"),
    ("dense_to_conv", dense(1), "RESHAPE CONV_2D RESHAPE"),
    ("dense_to_conv", dense(2, 5, activation=RELU), "RESHAPE CONV_2D RESHAPE"),
    ("dense_to_conv", dense(4, activation=RELU, stored="int8", **INT8), "RESHAPE CONV_2D RESHAPE"),
    ("mean_to_pool", mean(), "AVERAGE_POOL_2D RESHAPE"),
    ("mean_to_pool", mean(kept=True, **INT8), "AVERAGE_POOL_2D"),
    ("depth_to_space_to_transpose", depth_to_space(**INT8), "RESHAPE TRANSPOSE RESHAPE"),
]


@pytest.mark.parametrize(("name", "file", "ops"), REWRITTEN, ids=[case[0] for case in REWRITTEN])
def test_a_rewrite_keeps_the_results(name, file, ops):
    after = rewritten(name, file)
    assert ops_of(after) == ops.split()
    assert_same_outputs(file, after, tolerance=1e-6)


def test_a_convolution_gets_a_bias():
    after = rewritten("add_conv_bias", unbiased_conv())
    with pytest.raises(RuntimeError, match="was optional but was expected"):
        run(unbiased_conv())
    assert_same_outputs(unbiased_conv(np.zeros(3, np.float32)), after, tolerance=0)


def test_a_mean_that_rescales_rounds_twice():
    after = rewritten("requantize_after_mean", mean(**RESCALING))
    assert ops_of(after) == ["MEAN", "QUANTIZE"]
    assert REWRITES["requantize_after_mean"].lossy
    assert np.abs(run(after)[0].astype(int) - run(mean(**RESCALING))[0]).max() <= 1
    assert ops_of(rewritten("mean_to_pool", after)) == ["AVERAGE_POOL_2D", "RESHAPE", "QUANTIZE"]


# Without a reason, the op is not the rewrite's own.
REFUSED = [
    ("pack_to_concat", pack(batch=-1), "not fixed"),
    ("expand_squared_difference", squared_difference(**INT8), None),
    ("split_to_slices", split(rows=-1), "not fixed"),
    ("split_to_slices", split(axis=None), None),
    ("uneven_split_to_slices", split_v(None), None),
    ("sub_to_add", sub(**INT8), None),
    ("add_conv_bias", unbiased_conv(**INT8), "float result"),
    ("slice_in_rank_4", slice_(batch=-1), "not fixed"),
    ("slice_in_rank_4", slice_(constant=False), None),
    ("concat_in_rank_4", concat(batch=-1), "not fixed"),
    ("dense_to_conv", dense(-1), "not fixed"),
    ("dense_to_conv", dense(2, stored="input"), "not constant"),
    ("dense_to_conv", dense(2, stored="int8"), "integer input"),
    ("mean_to_pool", mean(axes=(2, 3)), None),
    ("mean_to_pool", mean(axes=None), None),
    ("mean_to_pool", mean(height=-1), "not fixed"),
    ("mean_to_pool", mean(**RESCALING), "cannot change the quantization"),
    ("requantize_after_mean", mean(**INT8), None),
    ("requantize_after_mean", mean(), None),
    ("requantize_after_mean", mean(axes=None, **RESCALING), "not constant"),
    ("depth_to_space_to_transpose", depth_to_space(-1), "not fixed"),
]


@pytest.mark.parametrize(("name", "file", "reason"), REFUSED, ids=[case[0] for case in REFUSED])
def test_a_rewrite_refuses(name, file, reason):
    assert_declines(REWRITES[name].rule, file, because=reason)
