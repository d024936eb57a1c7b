"""What a one-stage plan costs a call over its engine called directly. The exit code is 1 above the limit."""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import openvino

import graphfit
from benchmarks import machine
from benchmarks.corpus import Feed
from benchmarks.peers.catalog import Runner, load_ort
from benchmarks.scoreboard import markdown, timing
from graphfit.engines.contract import engine
from graphfit.formats import read_model
from graphfit.graph.ports import ports
from graphfit.plan.executor import settings_of
from graphfit.plan.folder import Plan, describe_file
from graphfit.plan.schema import FORMAT_VERSION, Budget, Guard, Manifest, Route, Stage, Variant
from graphfit.targets.registry import default_registry

LIMIT_MICROSECONDS = 15
CALLS_PER_TURN = 500
HEADER = '<ir_version: 10, opset_import: ["": 17]>'
MODELS = {
    "one float input": ("g (float[1,16] x) => (float[1,16] y) { y = Relu(x) }", ["x"], "float32"),
    "three int64 inputs": (
        """g (int64[1,16] a, int64[1,16] b, int64[1,16] c) => (float[1,16] y) {
            s = Add(a, b)
            t = Add(s, c)
            y = Cast<to = 1>(t)
        }""",
        ["a", "b", "c"],
        "int64",
    ),
}


def one_stage_plan(path: Path, target: str, feed: Feed) -> Plan:
    """Written out, since a search is free to choose another engine."""

    graph = read_model(path).graph
    # The route that `tune` writes for OpenVINO checks that 64-bit inputs fit into 32 bits.
    narrows = default_registry().find(target).narrows_int64
    guard = Guard(int32=[name for name, array in feed.items() if narrows and array.dtype == np.int64])
    route = Route([Stage(target, list(feed), ["y"], path.name)], guard)
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        written_by="benchmarks.overhead",
        model_name=path.name,
        model_sha256="",
        inputs=ports(graph.inputs),
        outputs=ports(graph.outputs),
        budget=Budget("relative-l2", 0),
        variants=[Variant([route], exact=True)],
        files={path.name: describe_file(path)},
    )
    return Plan(manifest, path.parent)


def direct_calls(path: Path, stage: Stage) -> dict[str, Runner]:
    """The engine's public calls whose results belong to the caller, with the stage's settings."""
    if stage.target == "ort:cpu":
        return {"run": load_ort(path, stage.threads)}
    configuration = engine("openvino").configuration(settings_of(stage))
    compiled = openvino.Core().compile_model(path, "CPU", configuration)
    plain, bound = compiled.create_infer_request(), compiled.create_infer_request()

    def set_tensors(feed: Feed) -> list[np.ndarray]:
        for index, array in enumerate(feed.values()):
            bound.set_input_tensor(index, openvino.Tensor(array, True))
        return bound.infer().to_tuple()

    return {"infer": partial(plain.infer, share_inputs=True), "set_input_tensor, infer": set_tensors}


def main() -> int:
    argparse.ArgumentParser(prog="python -m benchmarks.overhead", description=__doc__).parse_args()
    lines, worst = [], 0.0
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        for name, (text, inputs, dtype) in MODELS.items():
            onnx.save(onnx.parser.parse_model(HEADER + text), path)
            feed = {each: np.arange(16, dtype=dtype)[None] for each in inputs}
            for target in ("ort:cpu", "openvino:cpu"):
                session = graphfit.load(one_stage_plan(path, target, feed))
                [stage] = session.variant.routes[0].stages
                direct, run = direct_calls(path, stage), partial(session.run, None)
                for call in direct.values():
                    np.testing.assert_array_equal(run(feed)[0], call(feed)[0])
                times = timing.measure(direct | {"plan": run}, [feed] * CALLS_PER_TURN)
                cheapest = min(direct, key=times.get)
                theirs, ours = 1e3 * times[cheapest], 1e3 * times["plan"]
                worst = max(worst, ours - theirs)
                figures = [f"{theirs:.1f}", f"{ours:.1f}", f"{ours - theirs:+.1f}"]
                lines.append([name, stage.target, f"`{cheapest}`", *figures])
    header = ["Model", "Engine", "Cheapest direct call", "Direct, µs", "Plan, µs", "Overhead, µs"]
    print(
        markdown.table(header, lines),
        f"The limit is {LIMIT_MICROSECONDS} µs. {machine.caption(1)}",
        sep="\n\n",
    )
    return int(worst > LIMIT_MICROSECONDS)


if __name__ == "__main__":
    sys.exit(main())
