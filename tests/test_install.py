"""graphfit as users get it: installed outside the checkout, with the dependencies that are here."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from graphfit.cli import app
from tests.models import perceptron, samples

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
ALONE = ["--no-deps", "--no-index", "--no-build-isolation"]
COMMANDS = [
    "tune m.onnx -o plan --samples all.npz --max-error 0.05 --time-limit 4 --single-stage",
    "report plan",
    "run plan --inputs one.npz -o out.npz",
    "bench plan m.onnx --seconds 0",
    "compare m.onnx plan --samples all.npz --seconds 0",
    "check plan --samples all.npz",
    "export plan -o exported.onnx",
    "merge plan plan -o merged",
    "requirements plan",
    "optimize m.onnx -o small.onnx",
    "place m.onnx --targets GPU,CPU -o placed",
    "inspect m.onnx",
    "fit --timings times.csv -o fitted.toml",
    "targets",
    "passes",
]
IN_ONE_PROCESS = """
import socket, sys
import graphfit.cli
assert graphfit.__file__.startswith(sys.argv[1])
for line in sys.argv[2:]:
    assert not graphfit.cli.app(line.split(), standalone_mode=False), line
socket.socket(socket.AF_INET, socket.SOCK_DGRAM).close()  # The trace must show this one, which goes nowhere.
"""


def call(command, folder, **variables):
    """In a bare environment, so that no setting of the tests turns telemetry off."""
    variables |= {"PATH": os.environ["PATH"], "HOME": str(folder), "PYTHONPATH": str(folder / "site")}
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def install(source, folder):
    call([*PIP, "install", *ALONE, "--no-compile", "--target", "site", source], folder)
    onnx.save(perceptron(), folder / "m.onnx")
    return folder / "site" / "bin" / "graphfit"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    call([*PIP, "wheel", *ALONE, ROOT], folder)
    install(next(folder.glob("*.whl")), folder)
    return folder


def test_the_wheel_holds_every_file_of_the_package(installed):
    packed = set(zipfile.ZipFile(next(installed.glob("*.whl"))).namelist())
    files = (path for path in (ROOT / "src").rglob("*.*") if "__pycache__" not in path.parts)
    assert {"graphfit/py.typed", *(path.relative_to(ROOT / "src").as_posix() for path in files)} <= packed


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_the_wheel_runs_every_command_without_opening_a_network_socket(installed):
    names = {command.callback.__name__ for command in app.registered_commands}
    assert {line.split()[0] for line in COMMANDS} == names - {"demo"}
    x = np.stack([feed["x"] for feed in samples(32, 2, 64)])
    np.savez(installed / "all.npz", x=x)
    np.savez(installed / "one.npz", x=x[0])
    (installed / "times.csv").write_text("op,us,multiply_adds\nGemm,2,1000\nGemm,4,2000\n")
    # Should anything try to connect, strace stops it.
    strace = [
        "strace",
        "-fqq",
        "--seccomp-bpf",
        "-e",
        "socket,connect",
        "-e",
        "inject=connect:error=ENETUNREACH",
        "-o",
        "trace",
    ]
    call([*strace, sys.executable, "-c", IN_ONE_PROCESS, installed / "site", *COMMANDS], installed)
    lines = [line for line in (installed / "trace").read_text().splitlines() if "AF_INET" in line]
    assert len(lines) == 1, lines
    assert "dagre" in (installed / "plan" / "report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("words", "completed"), [("graphfit tu", "tune"), ("graphfit tune --max-e", "--max-error")]
)
def test_the_shell_completes_commands_and_options(installed, words, completed):
    variables = {
        "_GRAPHFIT_COMPLETE": "complete_bash",
        "COMP_WORDS": words,
        "COMP_CWORD": str(words.count(" ")),
    }
    assert call([installed / "site" / "bin" / "graphfit"], installed, **variables).split() == [completed]


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a clone")
def test_a_git_url_installs_and_tunes(tmp_path):
    (tmp_path / ".gitconfig").write_text("[safe]\ndirectory = *\n")
    command = install(f"git+{ROOT.as_uri()}", tmp_path)
    assert call([command, "--version"], tmp_path).startswith("graphfit 0.")
    summary = json.loads(
        call([command, *["tune", "m.onnx", "-o", "plan", "--time-limit", "1", "--json"]], tmp_path)
    )
    assert summary["verdict"]["error"] < 1e-4
