import json
import logging
import sys
import warnings

import numpy as np
import onnx
import pytest

import graphfit
from graphfit.cli import main
from tests.models import error_against, perceptron, samples

NPU = 'name = "npu"\n[cost]\nop = 0.01\n[ops]\n"*" = true\nTanh = false\n'


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.getLogger("graphfit"), "handlers", [])
    monkeypatch.setattr(warnings, "showwarning", warnings.showwarning)
    model = perceptron()
    model.graph.node[4].name = "[red]<b>"
    onnx.save(model, "m.onnx")
    (tmp_path / "npu.toml").write_text(NPU)
    (tmp_path / "times.csv").write_text("op,us,multiply_adds\nGemm,2,1000\nGemm,4,2000\n")
    np.savez("x.npz", x=np.ones((2, 64), np.float32))

    def run(line):
        monkeypatch.setattr(sys, "argv", ["graphfit", *line.split()])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capsys.readouterr()

    return run


def test_a_placed_plan_is_explained_and_runs(command, tmp_path):
    code, out, _ = command("place m.onnx --targets npu.toml -o plan --model-out one.onnx")
    assert code == 0
    assert all(words in out for words in ("an estimated", "3 stages", "[red]<b>", "Nothing was timed"))
    assert "[red]&lt;b&gt;" in (tmp_path / "plan" / "report.html").read_text()
    assert error_against(perceptron(), graphfit.load("plan"), samples(2, 3, 64)) < 1e-5
    assert [each.name for each in onnx.load("one.onnx").functions] == [
        "stage_1_npu",
        "stage_2_host",
        "stage_3_npu",
    ]
    assert command("run plan --inputs x.npz -o y.npz")[0] == 0


def test_a_plan_does_not_replace_the_one_that_holds_the_model(command, tmp_path):
    command("place m.onnx --targets npu.toml -o plan")
    before = (tmp_path / "plan" / "stage-3.onnx").read_bytes()
    assert command("place plan/stage-3.onnx --targets gpu -o plan")[0] == 2
    assert (tmp_path / "plan" / "stage-3.onnx").read_bytes() == before


def test_json_and_tacs_spelling(command):
    result = json.loads(command("place m.onnx --device-specs gpu,Cpu -o plan --pin op:Tanh=cpu --json")[1])
    assert (result["estimated"], result["unit"], result["gap"]) == (True, "tac", pytest.approx(0))
    assert "CPU" in [stage["target"] for stage in result["stages"]]
    [coverage] = json.loads(command("inspect m.onnx --targets npu.toml --json")[1])["targets"]
    assert (coverage["share_of_ops"], coverage["share_of_multiply_adds"]) == (0.8, 1)
    assert "Tanh is not supported" in command("inspect m.onnx --targets npu.toml")[1]


def test_a_fitted_file_is_a_target_and_can_be_fitted_again(command):
    for _ in range(2):
        assert "median error is 0.0%" in command("fit --timings times.csv --name dsp -o dsp.toml")[1]
    assert (
        json.loads(command("place m.onnx --targets dsp.toml -o plan --json")[1])["cost_sources"]["dsp"]
        == "measured"
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("place m.onnx --targets tpu -o plan", "no target named"),
        ("place m.onnx --targets none.toml -o plan", "Cannot read none.toml"),
        ("place m.onnx --targets gpu -o m.onnx", "the model itself"),
        ("place m.onnx --targets gpu -o p.tflite", "no name for an ONNX file"),
        ("place m.onnx --targets gpu -o plan --model-out m.onnx", "the model itself"),
        ("place m.onnx --targets gpu -o plan --inline", "--model-out"),
        ("place m.onnx --targets gpu -o plan --exclude op:Tahn", "Perhaps: Tanh"),
        ("place m.onnx --targets gpu -o plan --filters npu.toml", "npu.toml: Unknown key"),
        ("fit --timings times.csv -o npu.toml", "did not fit"),
        ("fit m.onnx --target gpu -o new.toml", "no engine"),
        ("fit -o new.toml", "--timings"),
    ],
)
def test_bad_input_exits_with_2_and_writes_nothing(command, tmp_path, line, message):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    code, _, err = command(line)
    assert (code, message in err) == (2, True), err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
