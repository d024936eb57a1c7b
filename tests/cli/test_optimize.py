import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import typer
from typer.testing import CliRunner

from graphfit.cli.optimize import optimize, passes
from graphfit.errors import InputError
from graphfit.formats import read_model, write_model
from graphfit.passes.registry import built_in_passes
from graphfit.rewrite.testing import op_types, parse
from tests.models import perceptron
from tests.plan.plans import one_stage_plan

EXAMPLE = Path(__file__).parents[2] / "examples" / "plugin"
app = typer.Typer()
app.command()(optimize)
app.command()(passes)


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture
def files(tmp_path):
    model = parse("""g (float[N] x) => (float[N] y) <float three = {3}, float[1,1] ones = {1}> {
        a = Identity(x)  ["[red]half"] b = Cast<to = 10>(a)
        ["[bold]back"] c = Cast<to = 1>(b)  y = Div(c, three)
    }""")
    write_model(model, tmp_path / "in.onnx")
    return tmp_path / "in.onnx", "-o", tmp_path / "new" / "out.onnx"


def test_the_summary_says_what_was_done_and_why_not(files):
    text = run("optimize", *files, "--explain")
    assert "4 -> 3 nodes" in text
    assert "merge_casts declined 1, first '[bold]back'" in text
    assert "Verified" in text
    assert op_types(read_model(files[-1])) == ["Cast", "Cast", "Div"]


def test_control_characters_in_a_model_never_reach_the_terminal(tmp_path):
    model = perceptron()
    model.graph.node[2].op_type, model.graph.node[2].domain = "Clear\x1b[2J", "my"
    model.opset_import.add(domain="my", version=1)
    onnx.save(model, tmp_path / "in.onnx")
    assert r"custom op my.Clear\x1b[2J" in run("optimize", tmp_path / "in.onnx", "-o", tmp_path / "out.onnx")


@pytest.mark.parametrize("name", ["weights.bin", "0.npz"])
def test_the_result_never_replaces_weights_or_samples(tmp_path, name):
    onnx.save(perceptron(), model := tmp_path / "in.onnx", save_as_external_data=True, location="weights.bin")
    np.savez(tmp_path / "0.npz", x=np.ones((1, 64)))
    with pytest.raises(InputError, match="weights or its samples"):
        run("optimize", model, "-o", tmp_path / name, "--samples", tmp_path)
    assert "Verified" in run("optimize", model, "-o", model, "--samples", tmp_path)


def test_the_result_never_replaces_a_file_of_a_plan(tmp_path):
    stage = one_stage_plan(tmp_path / "plan", perceptron()).folder / "stage-0.onnx"
    with pytest.raises(InputError, match="part of a plan"):
        run("optimize", stage, "-o", stage)


def test_json(files):
    report = json.loads(run("optimize", *files, "--json", "--no-verify", "--disable", "dependency,loop"))
    assert (report["nodes_after"], report["verification"]["status"]) == (4, "off")


@pytest.mark.parametrize(
    "arguments", [["--option", "max_trips"], ["--enable", "nothing"], ["--targets", "nowhere"], ["-o", "."]]
)
def test_bad_input_writes_nothing(files, arguments):
    with pytest.raises(InputError):
        run("optimize", *files, *arguments)
    assert not files[-1].parent.exists()


def test_passes_lists_the_registry():
    names = [each.name for each in built_in_passes()]
    assert [item["name"] for item in json.loads(run("passes", "--json", "--no-plugins"))] == names
    assert all(name in run("passes") for name in names)
    assert "unroll_loop" in run("passes", "loop")


def test_the_example_plugin_installs_and_runs_beside_a_broken_one(files, tmp_path):
    site = tmp_path / "site"
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", site, EXAMPLE], check=True)
    broken = site / "broken-1.dist-info"
    broken.mkdir()
    (broken / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (broken / "entry_points.txt").write_text("[graphfit.passes]\nbroken = not_there:PLUGIN\n")

    def optimized(*arguments):
        script = "import typer, graphfit.cli.optimize as m; typer.run(m.optimize)"
        environment = os.environ | {"PYTHONPATH": str(site)}
        command = [sys.executable, "-c", script, *files, *arguments]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
        return op_types(read_model(files[-1]))[-1], done.stderr

    op, messages = optimized("--devices", "dsp", "--enable", "loop")
    assert op == "Mul"
    assert "'broken' failed to load" in messages
    assert ["loop_optimization", "on", "off", "off"] in [line.split() for line in messages.splitlines()]
    assert optimized()[0] == "Div"
    assert optimized("--devices", "dsp", "--no-plugins") == ("Div", "")
