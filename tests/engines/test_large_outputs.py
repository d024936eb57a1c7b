import numpy as np
import onnx
import pytest

from graphfit.engines.contract import Settings, engine
from tests.models import model_of


@pytest.mark.parametrize("name", ["ort", "openvino"])
def test_large_outputs_belong_to_the_caller(name, tmp_path):
    model = model_of(
        """g (float[256,256] x)
            => (float[256,256] y, float[256,256] same, float[65536] flat, bool[256,256] big)
            <int64[1] all = {-1}, float one = {1}> {
            y = Neg(x)  same = Identity(x)  flat = Reshape(y, all)  big = Greater(x, one)
        }"""
    )
    onnx.save(model, tmp_path / "model.onnx")
    settings = Settings("cpu", "float32", 1, {})
    call = (
        engine(name).compile_model(tmp_path / "model.onnx", ["y", "same", "flat", "big"], settings).caller()
    )
    feeds = [{"x": np.full((256, 256), value, np.float32)} for value in (1, 2, 3)]
    results = [call(feed) for feed in feeds]
    for value, feed, outputs in zip((1, 2, 3), feeds, results, strict=True):
        assert [np.unique(each).tolist() for each in outputs] == [[-value], [value], [-value], [value > 1]]
        assert (feed["x"] == value).all()
        assert not any(np.shares_memory(each, feed["x"]) for each in outputs)
