"""Compare `graphfit.optimize` with onnxsim, onnxslim and onnxscript: their results, and their own costs."""

import argparse
import json
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path

from benchmarks import BUILD, machine
from benchmarks.corpus import NAMES, Entry, Feed, common_shapes, read_feeds

ENGINES = ("ort", "openvino")
PEERS = ("onnxsim", "onnxslim", "onnxscript")
REPEATS = 3
FEEDS_OF_MANY_SHAPES = 8
Figures = dict[str, dict[str, float]]  # By optimizer, then by column.


def optimizer(name: str) -> Callable[[Path, Path], object]:
    """From file to file, with default settings and no verification. Only its own imports are made, here."""
    import onnx
    import onnx_ir as ir

    if name == "onnxsim":
        import onnxsim

        return lambda source, target: onnx.save(onnxsim.simplify(str(source))[0], target)
    if name == "onnxslim":
        import onnxslim

        return lambda source, target: onnx.save(onnxslim.slim(str(source)), target)
    if name == "onnxscript":
        import onnxscript.optimizer

        return lambda source, target: ir.save(onnxscript.optimizer.optimize(ir.load(source)), target)
    import graphfit.engines.ort  # noqa: F401
    from graphfit.pipeline import optimize, resolve_toggles

    resolve_toggles()  # Imports the passes.
    return lambda source, target: optimize(source, verify=False).save(target)


def run_once(name: str, source: Path, target: Path) -> tuple[float, float]:
    """Seconds, and the peak resident megabytes of this process."""
    run = optimizer(name)
    target.unlink(missing_ok=True)
    start = time.perf_counter()
    run(source, target)
    seconds = time.perf_counter() - start
    # Unlike `ru_maxrss`, this does not start from the parent's peak.
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return seconds, int(peak) / 1024


def result_path(entry: Entry, name: str) -> Path:
    if name == "original":
        return entry.model
    return BUILD / "optimizers" / entry.name / f"{name}{f'-{version(name)}' if name in PEERS else ''}.onnx"


def costs(entry: Entry, name: str, repeats: int) -> dict[str, float]:
    """The best of some runs, each in a new process. Those of the peers are kept for the next time."""
    target = result_path(entry, name)
    record = target.with_suffix(".json")
    if name not in PEERS or not record.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            runs = [pool.submit(run_once, name, entry.model, target).result() for _ in range(repeats)]
        seconds, megabytes = map(min, zip(*runs, strict=True))
        record.write_text(json.dumps({"seconds": seconds, "peak MB": megabytes}))
    return json.loads(record.read_text())


def contents(path: Path, feed: Feed) -> dict[str, float]:
    """The nodes of a model, how many are not of its standard opset, and its multiply-adds on `feed`."""
    import onnx_ir as ir

    from graphfit.formats import dialect_of, read_model
    from graphfit.placement.annotate import multiply_adds

    model = read_model(path)
    dialect, nodes = dialect_of(model), list(model.graph)
    for value in model.graph.inputs:
        value.shape = ir.Shape(feed[value.name].shape)
    for value in model.graph.outputs:
        value.shape = None
    dialect.infer_shapes(model).publish_model()
    return {
        "nodes": len(nodes),
        "foreign nodes": sum(not dialect.supports(dialect.kind(node)) for node in nodes),
        "M multiply-adds": sum(map(multiply_adds, nodes)) / 1e6,
    }


def milliseconds(paths: list[Path], name: str, feeds: list[Feed], seconds: float) -> list[float]:
    from graphfit.engines.contract import Settings, engine
    from graphfit.formats import read_model
    from graphfit.measure.timing import time_interleaved

    outputs = [value.name for value in read_model(paths[0]).graph.outputs]
    settings = Settings("cpu", "float32", machine.usable_threads(), {})
    calls = [engine(name).compile_model(path, outputs, settings).caller() for path in paths]
    return [timing.seconds * 1e3 for timing in time_interleaved(calls, feeds, seconds)]


def compare(entry: Entry, repeats: int, seconds: float) -> Figures:
    feeds = read_feeds(entry.tuning)
    feeds = feeds[: 1 if common_shapes(feeds) else FEEDS_OF_MANY_SHAPES]
    figures: Figures = {"original": {}} | {name: costs(entry, name, repeats) for name in (*PEERS, "graphfit")}
    paths = [result_path(entry, name) for name in figures]
    for row, path in zip(figures.values(), paths, strict=True):
        row |= contents(path, feeds[0])
    for name in ENGINES if seconds else ():
        for row, taken in zip(figures.values(), milliseconds(paths, name, feeds, seconds), strict=True):
            row[f"{name} ms"] = taken
    return figures


def print_tables(results: dict[str, Figures]) -> None:
    columns = list(next(iter(results.values()))["graphfit"])
    print("| model | optimizer |", " | ".join(columns), "|\n" + "|---" * (len(columns) + 2) + "|")
    for model, figures in results.items():
        for name, row in figures.items():
            cells = [
                f"{row[c]:.{0 if row[c] >= 100 or 'nodes' in c else 2}f}" if c in row else "-"
                for c in columns
            ]
            print(f"| {model} | {name} |", " | ".join(cells), "|")
    print("\nEach rival's figure over graphfit's, as a geometric mean (and at its lowest):\n")
    for name in ("original", *PEERS):
        means = []
        for column in columns:
            rows = [(figures[name].get(column), figures["graphfit"][column]) for figures in results.values()]
            if ratios := [theirs / ours for theirs, ours in rows if theirs and ours]:
                means.append(f"{column} {statistics.geometric_mean(ratios):.2f} ({min(ratios):.2f})")
        print(f"- {name}: {', '.join(means)}")
    print(f"\n{machine.describe()}, {machine.usable_threads()} threads")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.optimizers", description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help=f"default: all of {', '.join(NAMES)}")
    add("--seconds", type=float, default=10, help="to time the results on each engine; 0 skips that")
    add("--repeats", type=int, default=REPEATS, help="runs of each optimizer; the best counts")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    arguments, results = parser.parse_args(), {}
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    entries = [Entry(name) for name in arguments.models or NAMES]
    if missing := [entry.name for entry in entries if not entry.model.exists()]:
        parser.error(f"{missing[0]} is not in build/corpus; `python -m benchmarks.corpus` builds the corpus")
    for entry in entries:
        results[entry.name] = compare(entry, arguments.repeats, arguments.seconds)
        print(f"{entry.name}: done", file=sys.stderr)
    if arguments.json:
        arguments.json.write_text(json.dumps({"machine": machine.describe(), "models": results}, indent=1))
    print_tables(results)


if __name__ == "__main__":
    main()
