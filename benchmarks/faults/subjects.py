"""Small valid files of each kind that graphfit reads, with the commands that read them."""

import io
import json
import subprocess
import sys
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from ai_edge_litert import schema_py_generated as tfl

from benchmarks.faults import mutations
from graphfit.targets.described.files import SHIPPED
from tests import tflite_models
from tests.formats.tflite import test_read_write as odd_tflite
from tests.graph.encoders import MEAN, encoder, padded
from tests.models import convnet, model_of, perceptron
from tests.plan.plans import one_stage_plan

_BRANCHES = """g (float[2,4] x, bool c) => (float[2,4] y) <int64 n = {3}, float[1] k = {2}> {
    a = If(c) <then_branch = t () => (float[2,4] p) { p = Mul(x, k) },
               else_branch = e () => (float[2,4] q) { q = Softmax<axis = 1>(x) }>
    y = Loop(n, "", a) <body = b (int64 i, bool go, float[2,4] v) => (bool on, float[2,4] w) {
        on = Identity(go)  w = Add(v, k) }>
}"""
_WINDOWS = """g (float[1,2,6,6] x) => (float[1,2,H,W] y)
    <int64[8] pads = {0,0,1,1,0,0,1,1}, float[4] scales = {1,1,2,2}, float[2] s = {1,2}, float step = {0.1},
     int64[1] start = {1}, int64[1] stop = {7}, int64[1] axis = {2}> {
    a = Pad(x, pads)  b = MaxPool<kernel_shape = [2,2], strides = [2,2]>(a)
    c = BatchNormalization(b, s, s, s, s)  d = Resize<mode = "nearest">(c, "", scales)
    e = QuantizeLinear(d, step)  f = DequantizeLinear(e, step)  y = Slice(f, start, stop, axis)
}"""
# Folding runs the engines' kernels on these.
_CONSTANTS = """g (float[1,1,2,2] x) => (float[1,1,2,2] y)
    <int32[2] n = {7,9}, int32[2] d = {2,3}, float[1,1,3,3] image = {1,2,3,4,5,6,7,8,9},
     float[1,1,2,2] w = {1,2,3,4}, int64[1] k = {1}> {
    q = Div(n, d)  r = Mod(q, d)  a = Conv<strides = [1,1], dilations = [1,1], group = 1>(image, w)
    b = Gather<axis = 3>(a, r)  c = AveragePool<kernel_shape = [1,1], strides = [1,1]>(b)
    top, at = TopK<axis = 2>(c, k)  y = Add(x, top)
}"""
_FILTERS = b"""[[filter]]
op = "Relu"
pin = "CPU"

[[filter]]
node = "^(a|b)$"
exclude = ["GPU"]
invert = false
"""
_TIMINGS = b"op,multiply_adds,input_elements,output_elements,us\n" + b"".join(
    b"Conv,%d,%d,64,%d.5\nRelu,0,%d,%d,3\n" % (9000 * n, 70 * n, 11 * n, n, n) for n in range(1, 5)
)


class Subject(NamedTuple):
    kind: str
    file: str
    commands: list[str]  # Each writes only to `out.*`.
    mutate: Callable  # One field of it.
    parse: Callable[[bytes], object]  # Another reader. What that cannot parse is invalid.


def _load_arrays(data: bytes) -> object:
    loaded = np.load(io.BytesIO(data))
    return loaded if isinstance(loaded, np.ndarray) else dict(loaded)


def _text(data: bytes) -> str:
    return data.decode("utf-8-sig")


def _toml(data: bytes) -> object:
    return tomllib.loads(_text(data))


def _on_model(file: str) -> list[str]:
    result = f"out{Path(file).suffix}"
    return [
        *[f"optimize {file} -o {result}"] * 3,
        f"place {file} --targets gpu,cpu -o {result}",
        f"inspect {file} --targets ethos-u55,nnapi",
    ]


def _tflite_constants() -> bytes:
    net, ints = tflite_models.Net(), tflite_models.ints
    places = net.op("FLOOR_MOD", [ints(7, 9), ints(2, 3)], (2,), dtype="int32")
    image = net.conv(net.constant(tflite_models.weights(1, 2, 2, 2)), 2)
    image = net.op("RESIZE_BILINEAR", [image, ints(2, 2)], (1, 2, 2, 2), tfl.ResizeBilinearOptionsT())
    image = net.same("GATHER", image, places, options=tfl.GatherOptionsT(3))
    return net.file(net.same("ADD", net.input(1, 2, 2, 2), image, options=tfl.AddOptionsT()))


def _models(folder: Path) -> list[Subject]:
    onnx_models = {
        "perceptron": perceptron(4),
        "convnet": convnet(2),
        "encoder": ir.to_proto(encoder(MEAN, "float[B,4] y")),
        "branches": model_of(_BRANCHES),
        "windows": model_of(_WINDOWS),
        "constants": model_of(_CONSTANTS),
    }
    net = tflite_models.Net()
    image = net.conv(net.conv(net.input(-1, 4, 4, 2), 2, 3, activation=tflite_models.RELU), None, 3, 2)
    tflite_files = {
        "convnet": net.file(net.reshape(net.same("ADD", image, image, options=tfl.AddOptionsT()), -1, 8)),
        "constants": _tflite_constants(),
        "quantized": tflite_models.quantized_net(),
        "sparse": (sparse := odd_tflite.sparse_and_float16())[0].file(sparse[1]),
        **{name: getattr(odd_tflite, name)() for name in ("counter", "described", "loop", "recurrent")},
    }
    subjects, mutate = [], mutations.of_message(onnx.ModelProto)
    for name, model in onnx_models.items():
        onnx.save(model, folder / (file := f"{name}.onnx"))
        subjects.append(Subject("onnx", file, _on_model(file), mutate, onnx.ModelProto.FromString))
    for name, content in tflite_files.items():
        (folder / (file := f"{name}.tflite")).write_bytes(content)
        parse = tfl.ModelT.InitFromPackedBuf
        subjects.append(Subject("tflite", file, _on_model(file), mutations.of_tflite, parse))
    tune = "tune {} -o out.plan --time-limit 1 --threads 1 --no-cache".format
    return subjects + [each._replace(kind="tune", commands=[tune(each.file)]) for each in subjects]


def _samples(folder: Path) -> list[Subject]:
    x = np.random.default_rng(0).normal(size=(3, 1, 4)).astype(np.float32)
    (folder / "calls").mkdir()
    (folder / "sets" / "test_data_set_0").mkdir(parents=True)
    np.save(folder / "stacked.npy", x)
    np.savez_compressed(folder / "stacked.npz", x=x)
    np.savez(folder / "one.npz", x=x[0])
    np.savez(folder / "calls" / "0.npz", **padded([3, 2]))
    tensor = "sets/test_data_set_0/input_0.pb"
    onnx.save_tensor(onnx.numpy_helper.from_array(x[0], "x"), folder / tensor)
    verify = "optimize {}.onnx --passes remapping --samples {} -o out.onnx".format
    listed = [
        ("stacked.npy", verify("perceptron", "stacked.npy"), mutations.of_text, _load_arrays),
        ("stacked.npz", verify("perceptron", "stacked.npz"), mutations.of_arrays, _load_arrays),
        ("one.npz", "run small.plan --inputs one.npz -o out.npz", mutations.of_arrays, _load_arrays),
        ("calls/0.npz", verify("encoder", "calls"), mutations.of_arrays, _load_arrays),
        (
            tensor,
            verify("perceptron", "sets"),
            mutations.of_message(onnx.TensorProto),
            onnx.TensorProto.FromString,
        ),
    ]
    return [Subject("samples", file, [command], *rest) for file, command, *rest in listed]


def _tables(folder: Path) -> list[Subject]:
    place = "place perceptron.onnx --no-verify -o out.onnx --targets"
    subjects = []
    for name in ("ethos-u55", "gpu", "nnapi"):
        lines = SHIPPED[name].read_bytes().splitlines(keepends=True)
        (folder / f"{name}.toml").write_bytes(b"".join(line for line in lines if not line.startswith(b"#")))
        subjects.append(
            Subject("targets", f"{name}.toml", [f"{place} {name}.toml"], mutations.of_text, _toml)
        )
    (folder / "filters.toml").write_bytes(_FILTERS)
    (folder / "times.csv").write_bytes(_TIMINGS)
    return [
        *subjects,
        Subject(
            "filters", "filters.toml", [f"{place} gpu,cpu --filters filters.toml"], mutations.of_text, _toml
        ),
        Subject("timings", "times.csv", ["fit --timings times.csv -o out.toml"], mutations.of_text, _text),
    ]


def _plans(folder: Path) -> list[Subject]:
    """The stored plan of the first format has every kind of variant, route and stage."""
    one_stage_plan(folder / "small.plan", perceptron(4))
    (folder / "full.plan").mkdir()
    for path in (tflite_models.ROOT / "tests" / "plan" / "format-1.plan").iterdir():
        (folder / "full.plan" / path.name).write_bytes(path.read_bytes())
    small = ["run small.plan --inputs one.npz -o out.npz", "export small.plan -o out.onnx"]
    full = [*["run full.plan --inputs calls/0.npz -o out.npz"] * 3, "export full.plan -o out.onnx"]
    stage = (folder / "small.plan" / "stage-0.onnx").read_bytes()

    def unchanged(data: bytes) -> None:
        if data != stage:
            raise ValueError("its checksum differs")

    return [
        Subject("plans", "small.plan/plan.json", small, mutations.of_json, json.loads),
        *[Subject("plans", "full.plan/plan.json", full, mutations.of_json, json.loads)] * 3,
        Subject("plans", "small.plan/stage-0.onnx", small, mutations.of_message(onnx.ModelProto), unchanged),
    ]


def tuned_plan(folder: Path) -> list[Subject]:
    """With all that a search measured. It differs from run to run, and so do its mutations."""
    tune = "tune perceptron.onnx -o tuned.plan --samples many.npy --max-error 0.05 --time-limit 3 --no-cache"
    np.save(folder / "many.npy", np.random.default_rng(0).normal(size=(32, 1, 4)).astype(np.float32))
    subprocess.run(
        [sys.executable, "-m", "graphfit", *tune.split()], cwd=folder, capture_output=True, check=True
    )
    quick = ["report {}", "report {} --json", "requirements {}", "merge {0} {0} -o out.plan"]
    commands = [each.format("tuned.plan") for each in [*quick * 5, "check {} --samples stacked.npy"]]
    return [Subject("tuned", "tuned.plan/plan.json", commands, mutations.of_json, json.loads)]


def write_subjects(folder: Path) -> list[Subject]:
    return [*_models(folder), *_samples(folder), *_tables(folder), *_plans(folder)]
