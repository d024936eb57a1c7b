"""Runs a command, and watches the memory of its processes. Linux only."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil


class Usage(NamedTuple):
    seconds: float
    own_seconds: float  # CPU time of the main process, which leaves out the engines' work in the worker.
    main_mb: float  # Peak private memory. Mapped files do not count: the system can drop their pages.
    total_mb: float  # The same, of all its processes together.
    output: str


def _private_mb(process: psutil.Process) -> float:
    with contextlib.suppress(psutil.Error):
        memory = process.memory_info()
        return (memory.rss - memory.shared) / 1e6
    return 0.0


def graphfit(*arguments: str | Path | float) -> Usage:
    """With an empty cache. Raises if the command fails."""
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile("w+") as output:
        start, own, main, total = time.perf_counter(), 0.0, 0.0, 0.0
        process = psutil.Popen(
            [sys.executable, "-m", "graphfit", *map(str, arguments)],
            stdout=output,
            stderr=subprocess.STDOUT,
            env=os.environ | {"GRAPHFIT_CACHE_DIR": cache},
        )
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                sizes = [_private_mb(each) for each in (process, *process.children())]
                main, total = max(main, sizes[0]), max(total, sum(sizes))
                own = sum(process.cpu_times()[:2])
            time.sleep(0.02)
        output.seek(0)
        usage = Usage(time.perf_counter() - start, own, main, total, output.read())
    if process.returncode:
        raise RuntimeError(f"graphfit {arguments[0]} exited with {process.returncode}:\n{usage.output}")
    return usage
