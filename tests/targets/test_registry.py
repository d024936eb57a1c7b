import pytest

from graphfit import InputError
from graphfit.targets.contract import Target
from graphfit.targets.ort import OrtCpu
from graphfit.targets.registry import Registry, default_registry


class Npu(Target):
    name, device = "Some-NPU", "npu"

    def precisions(self):
        return ("int8",)


@pytest.fixture
def registry():
    registry = Registry()
    registry.register(OrtCpu())
    registry.register(Npu())
    return registry


@pytest.mark.parametrize(
    ("names", "selected"),
    [
        (None, ["ort:cpu"]),
        (" ORT:Cpu, ort:cpu,", ["ort:cpu"]),
        ("some-npu", ["Some-NPU", "ort:cpu"]),
        ([Npu()], ["Some-NPU", "ort:cpu"]),
    ],
)
def test_a_selection_ignores_case_and_always_has_a_cpu(registry, names, selected):
    assert [target.name for target in registry.select(names)] == selected


def test_unknown_and_duplicate_names_are_errors(registry):
    with pytest.raises(InputError, match="Known targets: ort:cpu, Some-NPU"):
        registry.select("tpu")
    (twin := Npu()).name = "SOME-npu"
    with pytest.raises(InputError, match="already"):
        registry.register(twin)


def test_both_engines_are_there_with_float32():
    assert {"ort:cpu", "openvino:cpu"} <= {target.name for target in default_registry().select(None)}
    assert all("float32" in target.precisions() for target in default_registry().select(None))
