"""The general passes on TFLite models, run before and after on LiteRT."""

import numpy as np
import pytest

pytest.importorskip("ai_edge_litert")
from ai_edge_litert import schema_py_generated as tfl

import graphfit
from graphfit.formats import dialect_of, read_model
from graphfit.passes.tflite.convolutions import compute_neighbours_at_once
from graphfit.pipeline import run_hooks
from tests.tflite_models import (
    RELU,
    RELU6,
    SAME,
    VALID,
    Net,
    assert_same_outputs,
    ints,
    ops_of,
    quantized_net,
    weights,
)

INT8 = {"dtype": "int8", "scale": 0.1, "zero": 3}


def assert_becomes(file, ops, declined=None, batch=None, **options):
    result = graphfit.optimize(file, **options)
    after = dialect_of(result.model).serialize(result.model)
    assert not result.report.rolled_back
    assert ops_of(after) == ops.split()
    assert_same_outputs(file, after, batch=batch)
    reasons = [each.reason for record in result.report.passes for each in record.declined]
    assert declined is None or any(declined in reason for reason in reasons), reasons
    return after


def arithmetic(net, op, x, y, activation=0, **fields):
    return net.same(op, x, y, options=getattr(tfl, f"{op.title()}OptionsT")(activation), **fields)


def test_pruning_folding_and_common_subexpressions():
    net = Net()
    x = net.input(2, 3)
    net.same("EXP", x)
    folded = net.op("RSQRT", [net.op("TRANSPOSE", [weights(3, 2) ** 2, ints(1, 0)], (2, 3))], (2, 3))
    twins = [net.same("TANH", x) for _ in range(2)]
    assert_becomes(net.file(arithmetic(net, "MUL", arithmetic(net, "ADD", *twins), folded)), "TANH ADD MUL")


def test_equal_ops_with_other_scales_or_types_stay_apart():
    net = Net()
    x = net.input(8)
    results = [net.same("QUANTIZE", x, dtype="int8", scale=scale) for scale in (0.1, 0.01)]
    results = [net.same("DEQUANTIZE", each) for each in results]
    casts = [net.same("CAST", net.same("CAST", x, dtype=dtype)) for dtype in ("int32", "bool")]
    result = graphfit.optimize(net.file(*results, *casts))
    assert (result.report.nodes_after, result.report.rolled_back) == (8, [])


def test_equal_integers_with_other_scales_stay_apart():
    net = Net()
    x, ones = net.input(4, **INT8), np.ones(4, np.int8)
    for scale in (1.0, 2.0):
        x = arithmetic(net, "MUL", x, net.constant(ones, scale=scale), **INT8)
    assert_becomes(net.file(x), "MUL MUL")


def test_no_ops_and_inverse_transposes():
    net = Net()
    x = net.same("ABS", net.input(2, 3, 4))
    x = net.same("PAD", net.same("SLICE", x, ints(0, 0, 0), ints(-1, 3, 4)), np.zeros((3, 2), np.int32))
    x = net.op("TRANSPOSE", [arithmetic(net, "ADD", x, np.float32(0)), ints(2, 0, 1)], (4, 2, 3))
    x = net.op("PAD", [net.same("TANH", x), ints([1, 0], [0, 2], [0, 0])], (5, 4, 3))
    x = net.op(
        "STRIDED_SLICE",
        [x, ints(1, 0, 0), ints(0, 0, 0), ints(2, 1, 1)],
        (2, 4, 3),
        tfl.StridedSliceOptionsT(0, 7),
    )
    assert_becomes(net.file(net.op("TRANSPOSE", [x, ints(1, 2, 0)], (4, 3, 2))), "ABS TANH PAD STRIDED_SLICE")


def test_a_softmax_keeps_its_transposes():
    net = Net()
    x = net.same(
        "SOFTMAX",
        net.op("TRANSPOSE", [net.input(2, 3), ints(1, 0)], (3, 2)),
        options=tfl.SoftmaxOptionsT(1.0),
    )
    assert_becomes(net.file(net.op("TRANSPOSE", [x, ints(1, 0)], (2, 3))), "TRANSPOSE SOFTMAX TRANSPOSE")


def test_a_computed_target_becomes_constant():
    net = Net()
    x = net.input(-1, 2, 3)
    sizes = net.op("SHAPE", [x], (3,), tfl.ShapeOptionsT(tfl.TensorType.INT32), dtype="int32")
    first = tfl.StridedSliceOptionsT(shrinkAxisMask=1)
    batch = net.op("STRIDED_SLICE", [sizes, ints(0), ints(1), ints(1)], (), first, dtype="int32")
    target = net.op("PACK", [batch, np.int32(6)], (2,), tfl.PackOptionsT(2, 0), dtype="int32")
    assert_becomes(net.file(net.op("RESHAPE", [x, target], (-1, 6))), "RESHAPE", batch=5)


@pytest.mark.parametrize(("outputs", "op"), [(5, "CONV_2D"), (None, "DEPTHWISE_CONV_2D")])
def test_scales_and_an_activation_go_into_a_convolution(outputs, op):
    net = Net()
    x = arithmetic(net, "MUL", net.input(1, 6, 6, 5), weights(5))
    x = arithmetic(net, "MUL", net.conv(x, outputs, 3), weights(5, seed=1))
    assert_becomes(net.file(arithmetic(net, "ADD", x, weights(5), RELU6)), op)


def test_a_scale_does_not_pass_an_activation():
    net = Net()
    x = net.conv(net.input(1, 4, 4, 3), 3, activation=RELU)
    x = net.conv(arithmetic(net, "MUL", x, weights(3), RELU), 2)
    assert_becomes(net.file(x), "CONV_2D MUL CONV_2D")


def test_a_product_with_weights_becomes_one_fully_connected():
    net = Net()
    x = net.op(
        "BATCH_MATMUL", [net.input(2, 3, 4), weights(5, 4)], (2, 3, 5), tfl.BatchMatMulOptionsT(adjY=True)
    )
    assert_becomes(net.file(net.same("RELU", arithmetic(net, "ADD", x, weights(5)))), "FULLY_CONNECTED")


@pytest.mark.parametrize(
    ("before", "after", "stride", "ops"),
    [(1, 1, 1, "CONV_2D"), (0, 1, 2, "CONV_2D"), (1, 0, 2, "PAD CONV_2D"), (1, 1, 2, "PAD CONV_2D")],
)
def test_a_pad_goes_into_a_convolution_that_can_state_it(before, after, stride, ops):
    net, side = Net(), 8 + before + after
    pads = ints([0, 0], [before, after], [before, after], [0, 0])
    x = net.conv(net.op("PAD", [net.input(1, 8, 8, 2), pads], (1, side, side, 2)), 3, 3, stride, VALID)
    assert_becomes(net.file(x), ops, "only as SAME does" if "PAD" in ops else None)


def test_quantized_ops_fuse_and_merge():
    assert_becomes(quantized_net("uint8"), "CONV_2D AVERAGE_POOL_2D RESHAPE SOFTMAX")


def test_an_activation_that_rescales_stays():
    net = Net()
    x = net.op(
        "MAX_POOL_2D",
        [net.input(1, 4, 4, 2, **INT8)],
        (1, 2, 2, 2),
        tfl.Pool2DOptionsT(SAME, 2, 2, 2, 2),
        **INT8,
    )
    assert_becomes(
        net.file(net.same("RELU", x, dtype="int8", scale=0.07)), "MAX_POOL_2D RELU", "changes the scale"
    )


@pytest.mark.parametrize(("scale", "ops"), [(0.1, "ABS"), (0.2, "DEQUANTIZE QUANTIZE ABS")])
def test_a_round_trip_through_floats(scale, ops):
    net, form = Net(), INT8 | {"scale": scale}
    x = net.same("QUANTIZE", net.same("DEQUANTIZE", net.input(9, **INT8)), **form)
    assert_becomes(net.file(net.same("ABS", x, **form)), ops)


@pytest.mark.parametrize(
    ("scale", "ops"), [(0.1, "DEPTH_TO_SPACE"), (0.2, "DEQUANTIZE DEPTH_TO_SPACE QUANTIZE")]
)
def test_integers_are_moved_as_they_are(scale, ops):
    net = Net()
    x = net.same("DEQUANTIZE", net.input(1, 2, 3, 8, **INT8))
    x = net.op("DEPTH_TO_SPACE", [x], (1, 4, 6, 2), tfl.DepthToSpaceOptionsT(2))
    assert_becomes(net.file(net.same("QUANTIZE", x, **INT8 | {"scale": scale})), ops)


def test_hard_swish_is_rebuilt():
    net = Net()
    x = net.input(7)
    gate = net.same("RELU6", arithmetic(net, "ADD", x, np.float32(3)))
    assert_becomes(
        net.file(arithmetic(net, "MUL", arithmetic(net, "MUL", x, gate), np.float32(1 / 6))), "HARD_SWISH"
    )


def test_siblings_merge_only_with_one_activation():
    net = Net()
    x = net.input(1, 4, 4, 3)
    file = net.file(*(net.conv(x, count, 3, activation=a) for count, a in ((2, RELU), (3, RELU), (2, RELU6))))
    assert_becomes(file, "CONV_2D SPLIT_V CONV_2D", passes="scoped_allocator_optimization")


@pytest.mark.parametrize("adjoint", [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize(("left", "right"), [((3,), (3,)), ((2, 1), (1, 3)), ((2, 2), (2,))])
def test_unrolling_and_its_undoing(left, right, adjoint):
    net = Net()
    a = net.input(*left, *(4, 5)[:: -1 if adjoint[0] else 1])
    b = net.input(*right, *(5, 6)[:: -1 if adjoint[1] else 1])
    batch = np.broadcast_shapes(left, right)
    file = net.file(net.op("BATCH_MATMUL", [a, b], (*batch, 4, 6), tfl.BatchMatMulOptionsT(*adjoint)))
    model = graphfit.optimize(file, enable="unroll_batch_matmul").model
    unrolled = dialect_of(model).serialize(model)
    assert ops_of(unrolled).count("FULLY_CONNECTED") == np.prod(batch)
    assert "BATCH_MATMUL" not in ops_of(unrolled)
    assert_same_outputs(file, unrolled)
    model = graphfit.optimize(unrolled).model
    rolled = dialect_of(model).serialize(model)
    assert [op for op in ops_of(rolled) if op not in ("RESHAPE", "TRANSPOSE")] == ["BATCH_MATMUL"]
    assert_same_outputs(file, rolled)


def converted(order=(0, 1, 2), constant=False):
    """As TensorFlow's converter unrolls [3, 4, 5] @ [3, 5, 6]."""
    net = Net()
    sides = [net.input(3, 4, 5), net.input(3, 5, 6)]
    lefts, rights = (
        net.op("SPLIT", [np.int32(0), each], [(1, *net.shape(each)[1:])] * 3, tfl.SplitOptionsT(3))
        for each in sides
    )
    products = []
    for index, other in enumerate(order):
        turned = net.op("TRANSPOSE", [net.reshape(rights[other], 5, 6), ints(1, 0)], (6, 5))
        inputs = [lefts[index], weights(6, 5, seed=index) if constant else turned, -1]
        products.append(net.op("FULLY_CONNECTED", inputs, (4, 6), tfl.FullyConnectedOptionsT()))
    return net.file(net.op("PACK", products, (3, 4, 6), tfl.PackOptionsT(3, 0)))


@pytest.mark.parametrize("constant", [False, True])
def test_a_converter_s_unrolling_is_undone(constant):
    assert_becomes(converted(constant=constant), "BATCH_MATMUL")


def test_products_out_of_order_stay():
    report = graphfit.optimize(converted((0, 2, 1))).report
    assert any("in order" in each.reason for record in report.passes for each in record.declined)
    assert report.verification.status == "verified" and not report.rolled_back


def test_no_two_convolutions_share_a_bias():
    net = Net()
    x, shared = net.input(1, 4, 4, 2), net.constant(weights(2))
    for seed, bias in enumerate([shared, shared, weights(2)]):
        x = net.same(
            "CONV_2D", x, weights(2, 3, 3, 2, seed=seed), bias, options=tfl.Conv2DOptionsT(SAME, 1, 1)
        )
    graph = tfl.ModelT.InitFromPackedBuf(assert_becomes(net.file(x), "CONV_2D " * 3)).subgraphs[0]
    assert len({op.inputs[2] for op in graph.operators}) == 3


@pytest.mark.parametrize(
    ("width", "outputs", "stride", "padding", "ops"),
    [
        (32, 1, 1, SAME, "CONV_2D RESHAPE"),
        (16, 4, 2, SAME, "CONV_2D RESHAPE"),
        (15, 4, 2, SAME, "CONV_2D RESHAPE"),
        (12, 3, 1, VALID, "CONV_2D RESHAPE"),
        (30, 1, 1, SAME, "CONV_2D"),
        (32, 8, 1, SAME, "CONV_2D"),
    ],
)
def test_neighbouring_pixels_become_channels(width, outputs, stride, padding, ops):
    net = Net()
    file = net.file(net.conv(net.input(-1, 5, width, 4), outputs, 3, stride, padding, RELU))
    model = run_hooks(read_model(file), [compute_neighbours_at_once])
    after = dialect_of(model).serialize(model)
    assert ops_of(after) == ops.split()
    assert_same_outputs(file, after, batch=3)


def test_a_size_that_the_data_decide_is_not_taken_for_its_default():
    net = Net()
    boxes = net.op("CUSTOM", [net.input(8)], (-1, 4), custom="Boxes")
    file = net.file(net.op("SUM", [boxes, ints(0)], (4,), tfl.ReducerOptionsT()))
    model = graphfit.optimize(file).model
    assert ops_of(dialect_of(model).serialize(model)) == ["CUSTOM", "SUM"]


def test_an_lstm_keeps_the_outputs_that_it_works_in():
    net = Net()
    inputs = [net.input(1, 2), net.input(1, 3), weights(12, 5), weights(12), net.input(1, 3)]
    results = net.op("LSTM", inputs, [(1, 3), (1, 3), (1, 5), (1, 12)], tfl.LSTMOptionsT(4, 0, 0, 1))
    assert_becomes(net.file(*results[:2]), "LSTM")


def test_a_variable_is_read_before_it_changes():
    net = Net()
    x, state = net.input(1, 3), net.tensor((1, 3), isVariable=True)
    copied, summed = net.reshape(state, 1, 3), arithmetic(net, "ADD", state, x)
    y = net.same(
        "RNN", x, weights(3, 3), weights(3, 3, seed=1), weights(3), state, options=tfl.RNNOptionsT(4)
    )
    file = net.file(arithmetic(net, "SUB", y, copied), net.same("RELU", summed))
    assert_becomes(file, "RESHAPE ADD RNN SUB RELU")


@pytest.mark.parametrize(("op", "ops"), [("MAXIMUM", "MAXIMUM"), ("ADD_N", "BROADCAST_TO ADD_N")])
def test_a_broadcast_goes_only_where_the_op_can_do_it(op, ops):
    net = Net()
    wide = net.op("BROADCAST_TO", [net.input(1, 3), ints(2, 3)], (2, 3))
    net.model.operatorCodes[-1].version = 2
    assert_becomes(net.file(net.same(op, net.input(2, 3), wide)), ops)


def test_a_concatenation_without_options():
    net = Net()
    x = net.input(2, 3)
    assert_becomes(net.file(net.op("CONCATENATION", [x, x], (4, 3))), "CONCATENATION")
