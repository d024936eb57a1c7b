import onnxruntime
import pytest

from graphfit import InputError
from graphfit.plan.requirements import requirements
from tests.plan.plans import plan_for


def test_only_the_plans_engines_are_listed_at_their_verified_versions(tmp_path):
    lines = requirements(plan_for(tmp_path / "a", 2).manifest)
    assert lines == ["msgspec>=0.19", "numpy>=2", f"onnxruntime=={onnxruntime.__version__}"]
    mixed = plan_for(tmp_path / "b", 2, target="openvino:cpu", engines={"openvino": "2026.1.0"})
    assert requirements(mixed.manifest)[2:] == [
        "openvino==2026.1.0",
        "onnxruntime",
        "openvino-telemetry>=2026.5.1",
    ]


@pytest.mark.parametrize("fields", [{"target": "abacus:cpu"}, {"engines": {"ort": "1\nabacus"}}])
def test_a_plan_cannot_name_other_packages(tmp_path, fields):
    with pytest.raises(InputError, match="does not know the engine"):
        requirements(plan_for(tmp_path, 2, **fields).manifest)
