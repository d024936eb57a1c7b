import json
import logging
import signal
import subprocess
import sys
import warnings

import numpy as np
import onnx
import pytest

import graphfit
from graphfit.cli import main
from tests.models import error_against, perceptron, samples

COMMAND = [sys.executable, "-m", "graphfit"]
MODEL = "[red]<b>model.onnx"
TUNE = f"tune {MODEL} -o new.plan"
LOSSY = f"{TUNE} --max-error 0.05 --samples"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands")
    onnx.save(perceptron(), folder / MODEL)
    (folder / "cut.onnx").write_bytes((folder / MODEL).read_bytes()[:5000])
    x = np.stack([feed["x"] for feed in samples(64, 2, 64)])
    files = {"all": x, "one": x[0], "few": x[:3], "text": x.astype(str), "narrow": x[..., :9]}
    for name, array in files.items():
        np.savez(folder / f"{name}.npz", x=array)
    np.savez(folder / "named.npz", image=x)
    (folder / "cut.npz").write_bytes((folder / "all.npz").read_bytes()[:5000])
    (folder / "mine").mkdir()
    (folder / "mine" / "notes.txt").write_text("mine")
    return folder


@pytest.fixture(scope="module")
def tuned(folder):
    line = f"tune {MODEL} -o plan --samples all.npz --max-error 0.05 --time-limit 6 --single-stage --json"
    done = subprocess.run([*COMMAND, *line.split()], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture
def command(folder, tuned, monkeypatch, capfd):
    """The whole command in this process: its exit code, stdout and stderr."""
    monkeypatch.chdir(folder)
    logger, on_term = logging.getLogger("graphfit"), signal.getsignal(signal.SIGTERM)
    monkeypatch.setattr(logger, "handlers", [])

    def call(line):
        monkeypatch.setattr(sys, "argv", ["graphfit", *line.split()])
        with warnings.catch_warnings(), pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capfd.readouterr()

    yield call
    logger.setLevel(logging.NOTSET)
    signal.signal(signal.SIGTERM, on_term)


def test_tune_writes_a_plan_within_its_budget(folder, tuned):
    assert json.loads(tuned.stdout)["verdict"]["error"] <= 0.05
    assert all(line.startswith("[") for line in tuned.stderr.splitlines()) and tuned.stderr
    assert error_against(perceptron(), graphfit.load(folder / "plan"), samples(48, 2, 64, seed=1)) <= 0.05
    assert "[red]&lt;b&gt;model" in (folder / "plan" / "report.html").read_text()


@pytest.mark.parametrize(
    ("line", "key", "text"),
    [
        ("targets", "targets", "openvino:cpu"),
        ("run plan --inputs one.npz -o out.npz", "outputs", "y [2, 10]"),
        (f"bench plan {MODEL} --seconds 0 --targets ORT:cpu", "times", MODEL),
        ("bench plan --seconds 0 --shape x=3x64", "times", "made-up"),
        (f"compare {MODEL} plan --samples all.npz --seconds 0", "verdict", "within the budget of 0.05"),
        ("export plan -o exported.onnx", "settings", "Wrote exported.onnx"),
    ],
)
def test_each_command_speaks_to_people_and_to_programs(command, line, key, text):
    code, out, err = command(line)
    assert (code, err) == (0, "") and text in out
    code, out, err = command(f"{line} --json")
    assert (code, err) == (0, "") and json.loads(out)[key]


def test_run_writes_the_plan_s_outputs(command, folder):
    command("run plan --inputs one.npz -o out.npz")
    (expected,) = graphfit.load(folder / "plan").run(None, dict(np.load(folder / "one.npz")))
    np.testing.assert_allclose(np.load(folder / "out.npz")["y"], expected, atol=1e-5)


def test_compare_exits_with_1_beyond_the_budget(command, folder):
    changed = perceptron()
    changed.graph.node[2].op_type = "Sigmoid"
    onnx.save(changed, folder / "changed.onnx")
    code, out, _ = command("compare changed.onnx plan --samples few.npz --seconds 0")
    assert code == 1 and "BEYOND" in out


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("tune missing.onnx -o plan", "missing.onnx"),
        ("tune cut.onnx -o plan", "cut.onnx"),
        (f"{LOSSY} missing.npz", "missing.npz"),
        (f"{LOSSY} cut.npz", "cut.npz"),
        (f"{LOSSY} named.npz", "'x' is missing"),
        (f"{LOSSY} text.npz", "takes float32"),
        (f"{LOSSY} narrow.npz", "takes [N, 64]"),
        (f"{LOSSY} few.npz", "at least"),
        (f"{LOSSY} mine", "no samples"),
        (f"{TUNE} --max-error 0.05", "--samples"),
        *(
            (f"{TUNE} --samples all.npz --max-error {wrong}", "positive number")
            for wrong in ("0", "-1", "nan", "inf", "2%", "abc", "0,02")
        ),
        (f"{TUNE} --targets [red]x[/]", "'[red]x[/]'. Known targets"),
        (f"{TUNE} --time-limit 0", "--time-limit"),
        (f"{TUNE} --shape x=big", "NAME=1x3"),
        (f"{TUNE} --shape x=1x9", "takes [N, 64]"),
        (f"tune {MODEL} -o mine", "notes.txt"),
        (f"tune {MODEL} -o {MODEL}", "is a file"),
        (f"tune {MODEL} -o {MODEL}/plan", "Cannot write"),
        ("run mine --inputs one.npz -o new.npz", "no plan"),
        (f"run {'p' * 300} --inputs one.npz -o new.npz", "too long"),
        ("run plan --inputs named.npz -o new.npz", "'x' is missing"),
        ("run plan --inputs one.npz -o one.npz", "Choose another"),
        ("run plan --inputs one.npz -o all.npz", "Choose another"),
        ("bench cut.onnx", "cut.onnx"),
        ("bench plan --shape y=1x64", "--shape"),
        ("bench plan --shape x=1x64 --samples all.npz", "Leave one out"),
        ("compare missing.onnx plan", "missing.onnx"),
        (f"compare {MODEL} plan --metric nope", "Known metrics"),
        (f"export plan -o {MODEL}", "did not export"),
    ],
    ids=lambda text: text[-40:],
)
def test_bad_input_gets_one_line_and_changes_nothing(command, folder, line, cause):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}

    before = contents()
    code, out, err = command(f"{line} --json")
    assert (code, out) == (2, "")
    assert err.startswith("Error: ") and cause in err and err.count("\n") == 1
    assert contents() == before


def test_ctrl_c_writes_the_best_plan_so_far(folder):
    line = f"tune {MODEL} -o stopped.plan --samples all.npz --max-error 0.05 --no-cache"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, *line.split()], cwd=folder, text=True, **pipes) as process:
        next(line for line in process.stderr if "Optimized the graph" in line)
        process.send_signal(signal.SIGINT)
        out, err = process.communicate(timeout=60)
    assert process.returncode == 0, err
    assert "interrupted" in out and MODEL in out
    assert error_against(perceptron(), graphfit.load(folder / "stopped.plan"), samples(8, 5, 64)) <= 0.05


def test_help_imports_no_engine():
    done = subprocess.run([sys.executable, "-X", "importtime", *COMMAND[1:], "--help"], capture_output=True)
    assert b"compare" in done.stdout
    assert not [name for name in (b"onnx", b"openvino", b"numpy") if name in done.stderr]
