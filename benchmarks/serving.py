"""What a server sees of a plan: `python -m benchmarks.serving load PLAN...`, or `threads PLAN SAMPLES`."""

import argparse
import json
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil

import graphfit
from graphfit.engines.contract import PACKAGES
from graphfit.formats.samples import read_samples

# In a fresh process that has imported numpy and the engines of the first route, and nothing of graphfit.
_LOAD = """
import importlib, sys, time
for name in ["numpy", *sys.argv[2:]]:
    importlib.import_module(name)
start, compiling = time.perf_counter(), []
from graphfit.plan import executor, session
def timed(function):
    def call(*arguments):
        began = time.perf_counter()
        result = function(*arguments)
        compiling.append(time.perf_counter() - began)
        return result
    return call
# The engines' own work: compiling, and making their requests.
session.compile_stage, executor.stage_callers = timed(session.compile_stage), timed(executor.stage_callers)
kept = session.load(sys.argv[1], strict=True)
print([time.perf_counter() - start - sum(compiling), sum(compiling)])
"""


def load_times(paths: list[str], runs: int = 3) -> None:
    for path in paths:
        stages = graphfit.Plan.open(path).manifest.variants[0].routes[0].all_stages
        command = [sys.executable, "-c", _LOAD, path, *{PACKAGES[stage.engine] for stage in stages}]
        times = [json.loads(subprocess.check_output(command)) for _ in range(runs)]
        own, engines = (1e3 * statistics.median(each) for each in zip(*times, strict=True))
        print(f"{path}: graphfit {own:.0f} ms, engines {engines:.0f} ms")


def threads(path: str, samples: str, seconds: float, count: int = 8) -> None:
    session, process = graphfit.load(path, strict=True), psutil.Process()
    feeds = list(read_samples(samples, session.get_inputs()))
    wanted, end = [session.run(None, feed) for feed in feeds], time.monotonic() + seconds

    def work(seed: int) -> list[int]:
        rng, calls, differing = np.random.default_rng(seed), 0, 0
        while time.monotonic() < end:
            index = rng.integers(len(feeds))
            differing += not all(map(np.array_equal, session.run(None, feeds[index]), wanted[index]))
            calls += 1
        return [calls, differing]

    with ThreadPoolExecutor(count) as pool:
        results, memory = pool.map(work, range(count)), []
        for _ in range(6):
            time.sleep(seconds / 6)
            memory.append(round(process.memory_info().rss / 1e6))
        calls, differing = np.sum(list(results), axis=0)
    print(f"{path}: {calls} calls, {differing} not bit-equal to one thread's. MB after each sixth: {memory}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["load", "threads"])
    parser.add_argument("paths", nargs="+")
    parser.add_argument("--seconds", type=float, default=60)
    given = parser.parse_args()
    if given.what == "load":
        load_times(given.paths)
    else:
        threads(*given.paths, given.seconds)
