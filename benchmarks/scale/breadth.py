"""Every command and Python call on a tiny, a usual and a ten times larger model.

Run it as `python -m benchmarks.scale.breadth`. A command's time includes starting Python and its imports.
"""

import argparse
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import graphfit
from benchmarks.scale import graphs, watch

SIZES = {
    "tiny": (20, 16),
    "usual": (600, 600),
    "large": (6_000, 600),
}  # Nodes and width. Usual is MiniLM's size.
Job = tuple[tuple[str | Path | float, ...], Callable[[], object] | None]  # A command, and the same in Python.


def jobs(folder: Path, limit: float) -> Iterator[Job]:
    model, samples, plan, out = (folder / name for name in ("model.onnx", "samples", "model.plan", "out"))
    given, file = ("--samples", samples), out / "model.onnx"
    yield ("optimize", model, "-o", file), lambda: graphfit.optimize(model).save(file)
    yield ("inspect", model, "--targets", "gpu"), lambda: graphfit.inspect(model, "gpu")
    yield ("place", model, "--targets", "gpu", "-o", out), lambda: graphfit.place(model, "gpu").save(out)
    yield ("fit", model, "-o", out / "cpu.toml"), lambda: graphfit.fit([model])
    # In Python it is the same search, which takes as long as it is allowed to.
    yield ("tune", model, "-o", plan, *given, "--time-limit", limit, "--single-stage"), None
    yield ("run", plan, "--inputs", samples / "0.npz", "-o", out / "y.npz"), lambda: graphfit.load(plan)
    yield ("check", plan, *given), lambda: graphfit.check(plan, samples)
    engine = graphfit.Plan.open(plan).manifest.variants[0].routes[0].stages[0].engine
    kind = "onnx" if engine == "ort" else engine
    yield ("export", plan, "-o", out, "--format", kind), lambda: graphfit.export(plan, out, kind)
    yield ("merge", plan, plan, "-o", out), lambda: graphfit.merge([plan, plan]).save(out)
    yield ("report", plan), None
    yield ("requirements", plan), None
    yield ("bench", plan, *given, "--seconds", 0.5), None
    yield ("compare", model, plan, *given, "--seconds", 0.5), None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--time-limit", type=float, default=60)
    arguments = parser.parse_args()
    print("| Model | Job | Command, s | Its private MB | In Python, s |\n|---|---|---|---|---|")
    for size in arguments.sizes:
        with tempfile.TemporaryDirectory() as scratch:
            folder, (nodes, width) = Path(scratch), SIZES[size]
            graphs.write_model(folder / "model.onnx", nodes, width)
            graphs.write_samples(folder / "samples", 16, 8, width)
            for command, call in jobs(folder, arguments.time_limit):
                usage, in_python = watch.graphfit(*command), ""
                shutil.rmtree(folder / "out", ignore_errors=True)
                if call is not None:
                    start = time.perf_counter()
                    call()
                    in_python = f"{time.perf_counter() - start:.2f}"
                    shutil.rmtree(folder / "out", ignore_errors=True)
                print(
                    f"| {size} | {command[0]} | {usage.seconds:.2f} | {usage.total_mb:.0f} | {in_python} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
