import contextlib
import os
import select
import signal
import subprocess
import sys
import time

import pytest

from graphfit import EngineError, InputError
from graphfit.measure.error import find_metric
from graphfit.measure.worker import Worker, WorkerTimeout


class Unreadable:
    def __reduce__(self):
        return int, ("no number",)


@pytest.fixture
def worker():
    with contextlib.closing(Worker()) as worker:
        yield worker


@pytest.mark.parametrize(
    ("function", "argument", "cause"),
    [
        (signal.raise_signal, signal.SIGKILL, "Killed"),
        (os._exit, 3, "exit code 3"),
        (str, Unreadable(), "crashed"),
    ],
)
def test_a_crash_costs_one_call(worker, function, argument, cause):
    with pytest.raises(EngineError, match=cause):
        worker.call(30, function, argument)
    assert worker.call(30, abs, -1) == 1


def test_a_hang_costs_one_call(worker):
    process = worker.start()
    with pytest.raises(WorkerTimeout):
        worker.call(0.1, time.sleep, 60)
    assert process.poll() is not None
    assert worker.call(30, abs, -1) == 1


def test_errors_keep_their_kind_and_the_process(worker):
    pid = worker.call(30, os.getpid)
    with pytest.raises(InputError, match="no metric"):
        worker.call(30, find_metric, "nope")
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        worker.call(30, divmod, 1, 0)
    assert worker.call(30, os.getpid) == pid


def test_what_an_engine_prints_goes_nowhere(worker, capfd):
    assert [worker.call(30, os.write, stream, b"noise") for stream in (1, 2)] == [5, 5]
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    "wait",
    ["time.sleep(20)", "ctypes.PyDLL(None).sleep(20)", "subprocess.run(['sleep', '20'], stdout=pipe)"],
    ids=["plainly", "holding Python's lock", "for its own child"],
)
def test_a_busy_worker_ends_with_its_parent(tmp_path, wait):
    os.mkfifo(pipe := tmp_path / "pipe")
    busy = f"import ctypes, subprocess, time; print(file=(pipe := open({str(pipe)!r}, 'w', 1))); {wait}"
    script = (
        "import sys; from graphfit.measure.worker import Worker; Worker().call(None, exec, sys.argv[1], {})"
    )
    with subprocess.Popen([sys.executable, "-c", script, busy]) as parent, pipe.open() as held:
        assert held.read(1) == "\n"
        time.sleep(0.1)
        parent.kill()
        assert select.select([held], [], [], 15)[0] and held.read() == ""
