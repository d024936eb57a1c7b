"""python -m benchmarks.placement.scaling: the time to place a large random model over four targets."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

import graphfit
from graphfit.targets.described import DescribedTarget, Description
from graphfit.targets.described.schema import Entry, Pricing

UNARY = ("Tanh", "Sigmoid", "Softmax", "Erf", "Sin", "Softsign")
BINARY = ("Add", "Mul", "Sub", "Max")
WIDTHS = (32, 64, 128)


def random_model(nodes: int, seed: int = 0) -> onnx.ModelProto:
    """Products and activations of several widths, with branches that join within a few nodes."""
    rng = np.random.default_rng(seed)
    weights = {(a, b): rng.normal(size=(a, b)) / np.sqrt(a) for a in WIDTHS for b in WIDTHS}
    width, recent, made = WIDTHS[0], ["x"], []
    for index in range(nodes):
        kind, inputs = rng.choice(["MatMul", rng.choice(UNARY), rng.choice(BINARY)]), [recent[-1]]
        if kind == "MatMul":
            new = rng.choice(WIDTHS) if rng.random() < 0.3 else width
            inputs.append(f"w{width}_{new}")
            width, recent = new, recent if new == width else []
        elif kind in BINARY and len(recent) > 1:
            inputs.append(rng.choice(recent[-6:-1]))
        elif kind in BINARY:
            kind = "Tanh"
        made.append(onnx.helper.make_node(kind, inputs, [f"v{index}"], f"n{index}"))
        recent.append(f"v{index}")
    ports = [
        [onnx.helper.make_tensor_value_info(name, 1, [64, size])]
        for name, size in (("x", WIDTHS[0]), (recent[-1], int(width)))
    ]
    arrays = [
        onnx.numpy_helper.from_array(w.astype(np.float32), f"w{a}_{b}") for (a, b), w in weights.items()
    ]
    graph = onnx.helper.make_graph(made, "random", *ports, arrays)
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 18)], ir_version=10)


def four_targets(memory_mib: float | None) -> list[DescribedTarget]:
    """Invented devices that lack different ops, so that each of them wins somewhere."""

    def target(name: str, lacks: str, gops: float, memory: float, link: float | None, launch: float, **more):
        pricing = Pricing(
            peak_gops={"float32": gops}, memory_gb_per_s=memory, host_link_gb_per_s=link, launch_us=launch
        )
        ops = {"*": Entry(), **dict.fromkeys(lacks.split(), False)}
        return DescribedTarget(Description(name, ops, cost=pricing, **more))

    return [
        target("cpu", "", 20, 10, None, 0),
        target("gpu", "Softsign Sub", 200, 50, 8, 10),
        target("npu", "Softmax Erf Sin Softsign Exp", 2000, 100, 16, 4, memory_mib=memory_mib),
        target("dsp", "MatMul Conv Gemm", 100, 200, 30, 2),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=10_000)
    parser.add_argument("--memory-mib", type=float, help="A limit on the weights that the NPU holds.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(random_model(options.nodes), path := Path(folder, "model.onnx"))
        start = time.perf_counter()
        summary = graphfit.place(path, four_targets(options.memory_mib)).summary
        seconds = time.perf_counter() - start
    ops = {name: sum(s.ops for s in summary.stages if s.target == name) for name in summary.cost_sources}
    print(f"{options.nodes} nodes: {seconds:.1f} s, gap {summary.gap:.3%}, {len(summary.stages)} stages")
    print(f"Ops by target: {ops}")


if __name__ == "__main__":
    main()
