import numpy as np
import onnx
import pytest

import graphfit
from graphfit import InputError
from graphfit.engines.ort import reference_session
from graphfit.plan.schema import Guard, Route
from tests.plan.plans import exact_plan, one_stage_plan, scaling, stage_of


def test_an_export_is_a_standard_model_and_replaces_an_earlier_one(tmp_path):
    path = tmp_path / "out.onnx"
    for factor in (2, 3):
        result = graphfit.export(
            one_stage_plan(tmp_path / str(factor), scaling(factor), "openvino:cpu"), path
        )
    onnx.checker.check_model(path)
    assert reference_session(path).run(None, {"x": np.ones((1, 2), np.float32)})[0].item(0) == 3
    assert result.settings["INFERENCE_PRECISION_HINT"] == "f32"


def test_what_the_file_cannot_guard_is_said(tmp_path):
    route = Route([stage_of(tmp_path / "plan", scaling(2))], Guard(max_elements=10))
    result = graphfit.export(exact_plan(tmp_path / "plan", scaling(2), route), tmp_path / "out.onnx")
    assert "10 elements" in result.notes[0]


@pytest.mark.parametrize("name", ["mine.onnx", "out.txt", "plan/out.onnx"])
def test_nothing_else_is_replaced(tmp_path, name):
    onnx.save(scaling(5), tmp_path / "mine.onnx")
    with pytest.raises(InputError, match="Choose"):
        graphfit.export(one_stage_plan(tmp_path / "plan", scaling(2)), tmp_path / name)
    assert onnx.load(tmp_path / "mine.onnx") == scaling(5)


def test_several_stages_are_refused(tmp_path):
    stages = [stage_of(tmp_path, scaling(2, "x", "a")), stage_of(tmp_path, scaling(2, "a", "y"))]
    with pytest.raises(InputError, match="--single-stage"):
        graphfit.export(exact_plan(tmp_path, scaling(4), Route(stages)), tmp_path.parent / "out.onnx")


def test_a_placed_model_that_only_its_device_can_run_is_written_unchecked(tmp_path):
    model = onnx.parser.parse_model(
        """<ir_version: 9, opset_import: ["" : 17, "acme" : 1]>
        g (float[1,2] x) => (float[1,2] y) { y = acme.Foo(x) }"""
    )
    result = graphfit.export(graphfit.place(model, "CPU"), tmp_path / "out.onnx")
    assert result.check is None and "not checked" in result.notes[-1] and (tmp_path / "out.onnx").exists()
