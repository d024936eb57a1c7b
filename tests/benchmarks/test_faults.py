"""Small, seeded runs of the benchmarks of faults."""

import random
import subprocess
import sys

import pytest

pytest.importorskip("ai_edge_litert")
from benchmarks.faults import kills
from tests.tflite_models import ROOT

_REPEATABLE = "onnx,tflite,samples,targets,filters,timings,plans"


def test_mutated_files_are_taken_or_refused():
    # The fuzzer forks, which a process that has run an engine must not.
    command = [sys.executable, "-m", "benchmarks.faults.fuzz", "--count", "100", "--kinds", _REPEATABLE]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_kills_and_a_full_disk_leave_the_earlier_plan_whole(tmp_path):
    site, rng = kills.Site(tmp_path, time_limit=1), random.Random(0)
    assert site.finish(site.start()) == []
    for seed in (1, 2):
        assert not kills.kill(site, seed, rng.uniform(0.3, 1.2))
    assert site.finish(run := site.start(3, max_file_bytes=2000)) == []
    assert run.returncode == 2
    assert [each for each in site.litter() if "/tmp/.graphfit" in each] == []
