import numpy as np
import pytest

pytest.importorskip("ai_edge_litert")
from ai_edge_litert import schema_py_generated as tfl

from graphfit.formats import dialect_of, read_model
from graphfit.passes.tflite.widening import absorb_channel_pads
from graphfit.pipeline import run_hooks
from tests.tflite_models import RELU, SAME, Net, assert_same_outputs, ops_of


def blaze_net(widths, between=None, shown=False):
    net = Net()
    first = x = net.conv(net.input(-1, 8, 8, 3), widths[0], 3, activation=RELU)
    for width in widths[1:]:
        branch, (*sides, channels) = net.conv(net.conv(x, None, 3), width), net.shape(x)
        x = net.same("MAX_POOL_2D", x, options=tfl.Pool2DOptionsT(SAME, 1, 1, 2, 2))
        x = net.same(between, x) if between else x
        x = net.op("PAD", [x, np.int32([[0, 0]] * 3 + [[0, width - channels]])], (*sides, width))
        x = net.same("ADD", branch, x, options=tfl.AddOptionsT(RELU))
    return net.file(net.conv(x, 2), *[first] * shown)


@pytest.mark.parametrize(
    ("file", "pads"),
    [
        (blaze_net([8, 12, 16]), 0),
        (blaze_net([12, 16, 20, 28], "RELU6"), 1),
        (blaze_net([8, 12], "LOGISTIC"), 1),
        (blaze_net([8, 12], shown=True), 1),
    ],
    ids=["all", "beyond the lanes", "zeros change", "an output"],
)
def test_layers_write_the_padded_channels(file, pads):
    model = run_hooks(read_model(file), [absorb_channel_pads])
    after = dialect_of(model).serialize(model)
    assert ops_of(after).count("PAD") == pads
    assert len(ops_of(after)) - pads == len(ops_of(file)) - ops_of(file).count("PAD")
    assert_same_outputs(file, after, batch=2)
