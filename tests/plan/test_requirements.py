import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

import graphfit
from graphfit import InputError
from graphfit.plan.requirements import requirements
from tests.plan.plans import plan_for


def test_only_the_plans_engines_are_listed_at_their_verified_versions(tmp_path):
    lines = requirements(plan_for(tmp_path / "a", 2).manifest)
    assert lines[4:] == [f"onnxruntime=={onnxruntime.__version__}"]
    mixed = plan_for(tmp_path / "b", 2, target="openvino:cpu", engines={"openvino": "2026.1.0"})
    assert requirements(mixed.manifest)[4:] == [
        "openvino==2026.1.0",
        "onnxruntime",
        "openvino-telemetry>=2026.5.1",
    ]


@pytest.mark.parametrize("fields", [{"target": "abacus:cpu"}, {"engines": {"ort": "1\nabacus"}}])
def test_a_plan_cannot_name_other_packages(tmp_path, fields):
    with pytest.raises(InputError, match="does not know the engine"):
        requirements(plan_for(tmp_path, 2, **fields).manifest)


def test_this_machine_gets_the_versions_that_it_was_verified_with(tmp_path):
    other = plan_for(tmp_path / "b", 5, architecture="vax", engines={"ort": "0.1"})
    lines = requirements(graphfit.merge([plan_for(tmp_path / "a", 2), other]).manifest)
    assert f"onnxruntime=={onnxruntime.__version__}" in lines


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        ("run plan --inputs in.npz -o out.npz", 0, "Wrote out.npz"),
        ("bench plan", 2, "This command needs onnx"),
    ],
)
def test_a_light_install_runs_plans_and_says_what_other_commands_lack(tmp_path, line, code, words):
    plan_for(tmp_path / "plan", 2)
    np.savez(tmp_path / "in.npz", x=np.ones((1, 2), np.float32))
    absent = [
        "onnx",
        "onnx_ir",
        "openvino",
        "highspy",
        "jinja2",
        "ml_dtypes",
        "platformdirs",
        "sympy",
        "threadpoolctl",
    ]
    script = f"import sys; sys.modules.update(dict.fromkeys({absent})); import graphfit.__main__"
    command = [sys.executable, "-c", script, *line.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == code and words in done.stdout + done.stderr, done.stderr
