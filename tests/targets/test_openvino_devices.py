"""The CPU plugin answers the same questions as those of GPUs and NPUs, which are tested where present."""

import pytest

from graphfit.engines import openvino
from graphfit.engines.contract import Settings
from graphfit.formats import dialect_of, read_model
from graphfit.targets.openvino_devices import OpenVinoDevice
from tests.models import convnet, model_of


@pytest.mark.parametrize("device", ["cpu", *openvino.accelerators()])
def test_the_plugin_is_asked_about_each_node(device):
    target, model = OpenVinoDevice(device), read_model(convnet())
    dialect_of(model).infer_shapes(model)
    precision = target.precisions()[0]
    assert device == "npu" or [target.refusal(node, precision) for node in model.graph] == [None] * len(
        model.graph
    )
    unknown = read_model(model_of("g (float[2,2] x) => (float y) { y = Det(x) }")).graph[0]
    assert "Det" in target.refusal(unknown, precision)
    assert openvino.configuration(Settings(device, precision, 1, {}))["INFERENCE_PRECISION_HINT"]


def test_a_device_that_is_not_there_takes_nothing():
    assert openvino.device_name("abacus") is None
    assert not openvino.takes(convnet().SerializeToString(), "abacus")
