"""Plans whose accelerator is missing, is another one, or is out of memory."""

import subprocess
import sys

import msgspec
import numpy as np
import pytest

import graphfit
from graphfit import EngineError, MachineWarning
from graphfit.engines import accelerators
from graphfit.errors import DeviceError
from graphfit.plan.machine import this_machine
from graphfit.plan.schema import Route, Variant
from tests.plan.plans import scaling, stage_of, write_plan

ONES = {"x": np.ones((1, 2), np.float32)}


def plan_on(folder, target, with_fallback=True):
    variants = [Variant([Route([stage_of(folder, scaling(2), target)])], exact=True)]
    variants += [Variant([Route([stage_of(folder, scaling(3))])], exact=True)] * with_fallback
    return write_plan(folder, scaling(1), *variants)


@pytest.mark.parametrize("target", ["ort:abacus", "openvino:abacus", "torch:abacus"])
def test_a_missing_device_is_an_error_unless_the_cpu_may_stand_in(tmp_path, target):
    plan = plan_on(tmp_path, target)
    with pytest.raises(DeviceError, match=rf"has no {target}.*cpu_fallback=True"):
        graphfit.load(plan)
    with pytest.warns(MachineWarning, match=f"has no {target}"):
        assert graphfit.load(plan, cpu_fallback=True).run(None, ONES)[0][0, 0] == 3


def test_a_plan_without_a_fall_back_offers_none(tmp_path):
    with pytest.raises(DeviceError, match=r"tune the model here\.$"):
        graphfit.load(plan_on(tmp_path, "ort:abacus", with_fallback=False), cpu_fallback=True)


def test_the_command_falls_back_only_when_asked(tmp_path):
    plan_on(tmp_path / "plan", "ort:abacus")
    np.savez(tmp_path / "in.npz", **ONES)
    command = [sys.executable, "-m", "graphfit", "run", "plan", "--inputs", "in.npz", "-o", "out.npz"]
    refused = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert refused.returncode and "--cpu-fallback" in refused.stderr and "Traceback" not in refused.stderr
    subprocess.run([*command, "--cpu-fallback"], cwd=tmp_path, check=True)
    assert np.load(tmp_path / "out.npz")["y"][0, 0] == 3


def test_a_lossy_plan_holds_only_on_the_device_that_it_was_verified_on(tmp_path):
    machine = msgspec.structs.replace(this_machine(["ort:cpu"]), devices={"ort:abacus": "Abacus 3000"})
    variant = Variant([Route([stage_of(tmp_path, scaling(2))])], [machine])
    with pytest.raises(EngineError, match="tuned on Abacus 3000"):
        graphfit.load(write_plan(tmp_path, scaling(1), variant))


@pytest.mark.skipif(
    accelerators.may_have_cuda() or accelerators.may_have_mps(),
    reason="a GPU is found by importing its runtime",
)
def test_without_a_gpu_finding_and_listing_targets_imports_no_torch():
    script = """
import sys
from graphfit.targets.registry import default_registry
assert not [t for t in default_registry().select(None) if "torch" in t.name]
[(target.describe(), target.precisions()) for target in default_registry().all()]
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
