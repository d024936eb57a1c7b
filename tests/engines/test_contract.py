import os
import subprocess
import sys

import onnx
import pytest

from graphfit import EngineError
from graphfit.engines.contract import PACKAGES, Settings, engine
from graphfit.engines.ort import reference_session
from graphfit.measure.error import output_error
from tests.models import perceptron, samples

FLOAT32 = Settings("cpu", "float32", 1, {})


@pytest.mark.parametrize("name", [name for name in PACKAGES if name != "litert"])
def test_float32_is_float32_and_can_be_profiled(tmp_path, name):
    onnx.save(perceptron(), path := tmp_path / "model.onnx")
    (feed,) = samples(1, 8, 64)
    (result,) = engine(name).compile_model(path, ["y"], FLOAT32).caller()(feed)
    assert output_error(reference_session(path).run(None, feed)[0], result) < 1e-5
    kernels = engine(name).profile(path, FLOAT32, [feed])
    assert len(kernels) >= 3 and all(kernel.seconds >= 0 for kernel in kernels)


def test_an_unknown_engine_lists_the_known():
    with pytest.raises(EngineError, match="ort, openvino"):
        engine("tpu")


def test_telemetry_is_off_before_an_engine_is_imported():
    script = """
import os, sys
def watch(event, arguments):
    if event == "import" and arguments[0] in ("onnxruntime", "openvino"):
        print(arguments[0], os.environ["ORT_DISABLE_TELEMETRY"], os.environ["OPENVINO_TELEMETRY_OPTOUT"])
sys.addaudithook(watch)
import graphfit.formats, graphfit.engines.ort, graphfit.engines.openvino
"""
    env = {key: value for key, value in os.environ.items() if "TELEMETRY" not in key}
    lines = subprocess.check_output([sys.executable, "-c", script], env=env, text=True).splitlines()
    assert set(lines) == {"onnxruntime 1 1", "openvino 1 1"}
