"""Run the GPU tests, then time a tuned plan of each network against its peers at batch 1."""

import argparse
import functools
import logging
import subprocess
import sys
import tempfile
from pathlib import Path

import onnx
import torch

import graphfit
from benchmarks.gpu import peers
from benchmarks.gpu.models import NETWORKS
from graphfit.engines import cpu
from graphfit.engines.ort import reference_session
from graphfit.measure.error import overall_error, sample_errors
from graphfit.measure.timing import time_interleaved

BUDGET, TUNING_SAMPLES, FRESH_SAMPLES = 0.02, 48, 48
TESTS = Path(__file__).parents[2] / "tests" / "engines" / "torch"


def contest(name, folder, time_limit):
    """One row of the table. Each peer runs at the fastest precision that keeps the budget on fresh inputs."""
    network = NETWORKS[name]
    module, fresh = network.module(), network.feeds(FRESH_SAMPLES, seed=2)
    onnx.save(network.exported(module), path := folder / f"{name}.onnx")
    original = reference_session(path)
    expected = [original.run(None, feed) for feed in fresh]

    def error_of(call):
        return overall_error(
            [sample_errors(want, call(feed)) for feed, want in zip(fresh, expected, strict=True)]
        )

    def within_budget(make):
        """Float32 counts even beyond the budget, since a peer has nothing more exact."""
        calls = ((precision, make(precision)) for precision in peers.DTYPES)
        return ((each, call) for each, call in calls if each == "float32" or error_of(call) <= BUDGET)

    samples = network.feeds(TUNING_SAMPLES, seed=1)
    plan = graphfit.tune(path, samples=samples, max_error=BUDGET, time_limit=time_limit, cache=False)
    session = graphfit.load(plan)
    stages = " + ".join(f"{stage.target} {stage.precision}" for stage in session.variant.routes[0].stages)

    eager = list(within_budget(functools.partial(peers.pytorch, network, module)))
    eager_times = time_interleaved([call for _, call in eager], fresh[:4], 0.5)
    precision = eager[0][0]
    runners = [
        (stages, functools.partial(session.run, None)),
        min(zip(eager, eager_times, strict=True), key=lambda pair: pair[1].seconds)[0],
        (precision, peers.pytorch(network, module, precision, compiled=True)),
        next(within_budget(lambda each: peers.first_fit(path, "torch:cuda", each, folder, {})[0])),
    ]
    errors = [error_of(call) for _, call in runners]
    timings = time_interleaved([call for _, call in runners], fresh[:4], 3)
    cells = [
        f"{timing.seconds * 1e3:.3f} ({label}; {error:.1g}{', BEYOND the budget' * (error > BUDGET)})"
        for timing, (label, _), error in zip(timings, runners, errors, strict=True)
    ]
    speedups = [timings[0].speedup_over(peer) for peer in timings[1:]]
    return [name, *cells, f"{speedups[0]:.2f}x", f"{min(speedups):.2f}x"]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--models", nargs="*", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--time-limit", type=float, default=180, help="Seconds for each search.")
    parser.add_argument("--no-tests", action="store_true")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA device here.")
    if not options.no_tests and subprocess.call([sys.executable, "-m", "pytest", TESTS, "-k", "cuda"]):
        sys.exit("The GPU tests failed.")
    logging.basicConfig(format="%(relativeCreated)7d ms  %(message)s")
    logging.getLogger("graphfit").setLevel(logging.INFO)
    print(f"{torch.cuda.get_device_name()}, {cpu.name()}, torch {torch.__version__}. Milliseconds (error).\n")
    print(
        "| Model | Plan | Eager | torch.compile | First-fit | Over eager | Over the best |\n"
        + "|---" * 7
        + "|"
    )
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            print("|", " | ".join(contest(name, Path(folder), options.time_limit)), "|", flush=True)


if __name__ == "__main__":
    main()
