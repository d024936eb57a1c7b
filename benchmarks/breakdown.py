"""Where each stored plan's time goes, by kind of op, and how far it is from the CPU's int8 peak."""

import argparse
import functools
import re
import statistics
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx

import graphfit
from benchmarks import machine
from benchmarks.arguments import models
from benchmarks.corpus import HELD_OUT, NAMES, Entry, Feed, common_shapes, read_feeds
from benchmarks.optimizers import FEEDS_OF_MANY_SHAPES, contents
from benchmarks.peers.catalog import load_openvino
from benchmarks.scoreboard import markdown, plans, timing
from graphfit.measure import bench

# Both engines' names for their kernels. The first match counts.
KINDS = {
    "Attention": r"attention|^MatMul:|^Gemm:|^FusedMatMul|softmax",
    "Matrix products": r"fullyconnected|matmul|gemm",
    "Convolutions": r"conv(?!ert)",
    "Normalization": r"mvn|norm|rms",
    "Quantize, convert": r"quantize|convert|cast",
    "Pooling, reductions": r"pool|reduce|topk",
    "Element-wise": r"eltwise|subgraph|^(add|sub|mul|div|pow|sqrt|erf|tanh|clip|where|max)\b|elu|sigmoid",
    "Data movement": r"reorder|transpose|reshape|concat|split|slice|gather|pad|resize|interpol|depth",
    "Other": "",
}
PEAK_SIZES = ((1024, 1024), (2048, 2048), (4096, 1024))  # Rows, and the side of the square weights.
PEAK_MODEL = """<ir_version: 10, opset_import: ["": 17]>
g (uint8[{rows},{width}] x) => (uint8[{rows},{width}] y) <float step = {{0.01}}, uint8 zero = {{0}}> {{
    activations = DequantizeLinear(x, step, zero)
    weights = DequantizeLinear(w, step)
    product = MatMul(activations, weights)
    y = QuantizeLinear(product, step, zero)
}}"""
NOTE = """Shares are of the kernels that the engines report for a plan's first route, without padding to
fixed lengths and without calls that are run again. Attention holds softmax and OpenVINO's products of two
activations, but OpenVINO's fused attention counts as element-wise. Ops fused into a product count with it.
Multiply-adds are the original model's."""


def kind_of(op: str) -> str:
    """OpenVINO adds a colon and its implementation, whose name may mislead."""
    name = "".join(op.partition(":")[:2])
    return next(kind for kind, pattern in KINDS.items() if re.search(pattern, name, re.IGNORECASE))


def int8_peak() -> float:
    """Multiply-adds a second, in the fastest of a few large products."""
    rng, rates = np.random.default_rng(0), []
    for rows, width in PEAK_SIZES:
        model = onnx.parser.parse_model(PEAK_MODEL.format(rows=rows, width=width))
        weights = rng.integers(-127, 128, (width, width), np.int8)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(model, path := Path(folder, "model.onnx"))
            run = load_openvino(path, machine.usable_threads(), precision="f32")
        feed = {"x": rng.integers(0, 256, (rows, width), np.uint8)}
        rates.append(rows * width**2 / timing.measure({"peak": run}, [feed] * 4, seconds=0)["peak"] * 1e3)
    return max(rates)


@functools.cache
def workload(entry: Entry) -> tuple[list[Feed], float]:
    """The feeds to time, and the mean of their multiply-adds."""
    feeds = read_feeds(entry.fresh)
    if common_shapes(feeds):
        return feeds, 1e6 * contents(entry.model, feeds[0])["M multiply-adds"]
    feeds = feeds[:FEEDS_OF_MANY_SHAPES]
    return feeds, 1e6 * statistics.mean(contents(entry.model, feed)["M multiply-adds"] for feed in feeds)


def describe(entry: Entry, path: Path, peak: float) -> list[str]:
    session, (feeds, multiply_adds) = graphfit.load(path), workload(entry)
    run = functools.partial(session.run, None)
    few = timing.feeds_to_time(feeds, run)
    ms = timing.measure({"plan": run}, feeds if plans.refers_calls(path) else few, seconds=0)["plan"]
    names = ([port.name for port in ports] for ports in (session.get_inputs(), session.get_outputs()))
    seconds = Counter()
    for kernel in bench.profile(bench.Workplace(path, *names), session.variant.routes[0], few):
        seconds[kind_of(kernel.op)] += kernel.seconds
    shares = [f"{seconds[kind] / seconds.total():.0%}" for kind in KINDS]
    return [
        path.stem,
        f"{ms:.2f}",
        f"{multiply_adds / 1e9:.2f}",
        f"{multiply_adds / ms * 1e3 / peak:.0%}",
        *shares,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.breakdown", description=__doc__)
    parser.add_argument("--models", type=models, help="default: all that have plans in build/plans")
    entries = parser.parse_args().models or map(Entry, NAMES + HELD_OUT)
    patterns = {entry: plans.plan_path(entry, "*") for entry in entries}
    stored = [
        (entry, path) for entry, each in patterns.items() for path in sorted(each.parent.glob(each.name))
    ]
    if not stored:
        parser.error("there are no plans; first run: python -m benchmarks.scoreboard")
    peak = int8_peak()
    lines = [describe(entry, path, peak) for entry, path in stored]
    table = markdown.table(["Plan", "ms", "G multiply-adds", "Of the int8 peak", *KINDS], lines)
    measured = f"A large int8 MatMul on OpenVINO peaks at {peak / 1e9:.0f} G multiply-adds a second."
    print(table, f"{measured}\n{NOTE}", machine.caption(), sep="\n\n")


if __name__ == "__main__":
    main()
