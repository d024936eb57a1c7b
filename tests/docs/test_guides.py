"""Runs the code of the guides as it is written there, with a short time limit."""

import re
import shlex
import signal
from pathlib import Path

import huggingface_hub
import numpy as np
import onnx
import pytest

import graphfit
from graphfit.cli import app
from graphfit.cli.demo import REPOSITORY, sentences
from graphfit.deploy import fleet
from tests.models import error_against, perceptron, samples
from tests.tflite_models import mobile_net, run

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def brief_searches(tmp_path, monkeypatch):
    def tune(model, full=fleet.tune, **options):
        return full(model, **{"time_limit": 1.5} | options)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fleet, "tune", tune)
    on_term = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, on_term)


def follow(page, heading="", **names):
    """Run the Python and the commands of a page or one of its sections, and give the names that they bind."""
    text = (ROOT / page).read_text("utf-8")
    text = text.split(f"## {heading}\n")[1].split("\n## ")[0] if heading else text
    blocks = re.findall(r"```(python|sh)\n(.*?)```", text, re.DOTALL)
    assert blocks
    for language, code in blocks:
        if language == "python":
            exec(code, names)
        for program, *arguments in (
            shlex.split(line, True) for line in code.splitlines() if language == "sh"
        ):
            assert program == "graphfit" and not app(arguments, standalone_mode=False)
    return names


def test_the_quick_start_the_check_in_ci_and_the_readme():
    onnx.save(perceptron(), "model.onnx")
    names = follow("docs/quickstart.md", feeds=samples(32, 2, 64))
    Path("fresh").mkdir()
    for index, feed in enumerate(fresh := samples(16, 2, 64, seed=1)):
        np.savez(f"fresh/{index}.npz", **feed)
    assert error_against(perceptron(), names["session"], fresh) <= 0.02
    follow("docs/recipes.md", "A check in CI")
    [y] = follow("README.md", array=fresh[0]["x"])["outputs"]
    assert y.shape == (2, 10)


def test_from_pytorch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.ReLU())
    batches = list(torch.randn(16, 2, 3, 8, 8))
    y = follow("docs/recipes.md", "From PyTorch", model=model, batches=batches)["y"]
    expected = model(batches[0]).detach().numpy()
    assert np.linalg.norm(y - expected) <= 0.04 * np.linalg.norm(expected)  # The budget is over all samples.


def test_from_hugging_face():
    try:
        huggingface_hub.hf_hub_download(REPOSITORY, "onnx/model.onnx")
    except Exception as error:
        pytest.skip(f"needs the hub: {error}")
    y = follow("docs/recipes.md", "From Hugging Face", texts=sentences()[:16])["y"]
    assert y.shape == (1, 384) and np.linalg.norm(y) == pytest.approx(1, abs=0.01)


def test_from_tflite():
    Path("model.tflite").write_bytes(file := mobile_net())
    np.save("inputs.npy", np.random.default_rng(0).normal(size=(32, 16, 16, 3)).astype(np.float32))
    follow("docs/recipes.md", "From TFLite")
    assert graphfit.Plan.open("model.plan").manifest.budget.max_error == 0.05
    assert len(run(Path("tuned.tflite").read_bytes())) == len(run(file))
