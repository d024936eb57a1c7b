"""How the optimizer's time and memory grow with the graph: `python -m benchmarks.optimizer_scaling`.

Each graph goes from file to file in a process of its own, imports and verification aside. The exit code is 1
if 100,000 nodes take a minute, or over 15 times as long as 10,000.
"""

import argparse
import itertools
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

SIZES = (10_000, 100_000)
MAX_SECONDS, MAX_RATIO = 60, 15
WIDTH = 8


class Builder:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []
        self._random = np.random.default_rng(0)
        self._names = (f"v{index}" for index in itertools.count())

    def op(self, op_type: str, *inputs: str, **attributes: object) -> str:
        name = next(self._names)
        self.nodes.append(helper.make_node(op_type, inputs, [name], f"node_{name}", **attributes))
        return name

    def constant(self, elements: object) -> str:
        return self.op("Constant", value=numpy_helper.from_array(np.asarray(elements)))

    def weight(self, *shape: int) -> str:
        array = self._random.normal(0, 0.3, shape).astype(np.float32)
        self.weights.append(numpy_helper.from_array(array, next(self._names)))
        return self.weights[-1].name


def exported(b: Builder, x: str) -> str:
    """A layer as exporters write it, with shape arithmetic, constants, copies and repeats."""
    hidden = b.op("Add", b.op("MatMul", x, b.op("Transpose", b.weight(WIDTH, WIDTH))), b.weight(WIDTH))
    sizes = [b.op("Gather", b.op("Shape", hidden), b.constant(axis)) for axis in (0, 1)]
    sizes = [b.op("Unsqueeze", size, b.constant([0])) for size in sizes]
    heads = b.op("Reshape", hidden, b.op("Concat", *sizes, b.constant([2, -1]), axis=0))
    heads = b.op("Cast", b.op("Identity", b.op("Softmax", heads)), to=onnx.TensorProto.FLOAT)
    merged = b.op("Reshape", heads, b.op("Concat", *sizes, b.constant([WIDTH]), axis=0))
    return b.op("Add", b.op("Mul", b.op("Tanh", merged), b.op("Tanh", merged)), x)


def lean(b: Builder, x: str) -> str:
    """Nothing to remove."""
    return b.op("Add", b.op("Tanh", b.op("MatMul", x, b.weight(WIDTH, WIDTH))), x)


def collapsing(b: Builder, x: str) -> str:
    """One long chain that merges, link by link, into almost nothing."""
    turned = b.op("Transpose", b.op("Neg", b.op("Neg", x)), perm=[1, 0, 2])
    return b.op("Add", b.op("Transpose", turned, perm=[1, 0, 2]), b.constant(np.float32(2**-10)))


def fan_out(b: Builder, x: str) -> str:
    """The input has a reader in every layer."""
    return b.op("Max", x, b.op("Sin", b.op("Mul", b.op("Identity", "x"), b.weight(WIDTH))))


FAMILIES: dict[str, Callable[[Builder, str], str]] = {
    f.__name__: f for f in (exported, lean, collapsing, fan_out)
}


def write_graph(family: str, nodes: int, path: Path) -> None:
    builder, value = Builder(), "x"
    while len(builder.nodes) < nodes:
        value = FAMILIES[family](builder, value)
    shape = ["batch", "length", WIDTH]
    ports = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)] for name in ("x", value)]
    graph = helper.make_graph(builder.nodes, family, *ports, builder.weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10), path)


def measure(path: Path) -> tuple[float, int, float]:
    """Seconds, nodes left and peak megabytes."""
    from graphfit.pipeline import optimize, resolve_toggles

    resolve_toggles()  # Imports the passes.
    start = time.perf_counter()
    result = optimize(path, verify=False)
    result.save(path.with_name("optimized.onnx"))
    seconds = time.perf_counter() - start
    if result.report.rolled_back:
        raise RuntimeError(result.report.rolled_back)
    return seconds, result.report.nodes_after, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    missed = False
    print("| Graph | Nodes | Nodes left | Seconds | Peak MB | Against 10,000 |\n|---|---|---|---|---|---|")
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
    ):
        path = Path(folder) / "model.onnx"
        for family in parser.parse_args().families:
            times = []
            for size in SIZES:
                pool.submit(write_graph, family, size, path).result()
                seconds, left, megabytes = pool.submit(measure, path).result()
                times.append(seconds)
                ratio = seconds / times[0]
                print(
                    f"| {family} | {size:,} | {left:,} | {seconds:.2f} | {megabytes:.0f} | {ratio:.1f}x |",
                    flush=True,
                )
                missed = missed or seconds > MAX_SECONDS or ratio > MAX_RATIO
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
