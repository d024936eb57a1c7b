"""What ten times the nodes or the samples cost: `python -m benchmarks.scale.growth`.

Own time is the CPU time of the main process, less that of starting up. The engines work in another.
The exit code is 1 if own time grows over 15 times, memory grows with the samples, or a time limit breaks.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.scale import graphs, watch

MAX_RATIO, MAX_MEMORY_RATIO = 15, 1.15
NODES, SAMPLES = (1_000, 10_000), (200, 2_000)
Command = tuple[str | Path | float, ...]


def by_nodes(folder: Path, limit: float) -> Iterator[tuple[str, list[Command]]]:
    models = [graphs.write_model(folder / f"{nodes}.onnx", nodes, 32) for nodes in NODES]
    samples = graphs.write_samples(folder / "few", 64, 8, 32)
    tuning = "-o", folder / "plan", "--samples", samples, "--time-limit", limit
    # On fewer nodes, it takes less time than starting up varies by.
    longer = [graphs.write_model(folder / f"{5 * nodes}.onnx", 5 * nodes, 32) for nodes in NODES]
    yield "optimize", [("optimize", model, "-o", folder / "out.onnx") for model in longer]
    yield "tune", [("tune", model, *tuning) for model in models]
    yield "tune in a budget", [("tune", model, *tuning, "--max-error", 0.05) for model in models]


def by_samples(folder: Path, limit: float) -> Iterator[tuple[str, list[Command]]]:
    """Samples of 0.5 MB, so that holding them would show."""
    model = graphs.write_model(folder / "small.onnx", 40, 128)
    sets = [graphs.write_samples(folder / str(count), count, 1024, 128) for count in SAMPLES]
    tuning = "tune", model, "-o", folder / "plan", "--time-limit", limit, "--max-error", 0.05
    yield "tune in a budget", [(*tuning, "--samples", samples) for samples in sets]
    yield "check", [("check", folder / "plan", "--samples", samples) for samples in sets]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--of", choices=["nodes", "samples"], nargs="+", default=["nodes", "samples"])
    parser.add_argument("--time-limit", type=float, default=60)
    arguments = parser.parse_args()
    start_up, missed = watch.graphfit("passes").own_seconds, False
    print("| Ten times the | Command | Own time, s | Ratio | Wall time, s | Peak private MB |")
    print("|---|---|---|---|---|---|")
    for what in arguments.of:
        with tempfile.TemporaryDirectory() as folder:
            pairs = (by_nodes if what == "nodes" else by_samples)(Path(folder), arguments.time_limit)
            for name, commands in pairs:
                few, many = (watch.graphfit(*command) for command in commands)
                own = few.own_seconds - start_up, many.own_seconds - start_up
                print(
                    f"| {what} | {name} | {own[0]:.2f}, {own[1]:.2f} | {own[1] / own[0]:.1f}x "
                    f"| {few.seconds:.1f}, {many.seconds:.1f} | {few.total_mb:.0f}, {many.total_mb:.0f} |",
                    flush=True,
                )
                missed |= own[1] > MAX_RATIO * own[0]
                missed |= "--time-limit" in commands[1] and many.seconds > arguments.time_limit + start_up
                missed |= what == "samples" and many.total_mb > MAX_MEMORY_RATIO * few.total_mb
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
