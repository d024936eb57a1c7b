"""The peers, and the cheapest way to call each."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import onnxruntime
import openvino
from ai_edge_litert.interpreter import Interpreter

from benchmarks.corpus import Feed
from benchmarks.metric import Outputs

# A call may overwrite the outputs of the one before.
Runner = Callable[[Feed], Outputs]


@dataclass(frozen=True)
class Peer:
    name: str
    recipe: str  # Which model file it runs: a key of recipes.RECIPES.
    load: Callable[[Path, int], Runner]  # Takes that file and a number of threads.
    plain: bool = False  # An engine at a precision, with no tool before it.
    float32: bool = False  # Plain, and nothing computed in less.


def load_ort(path: Path, threads: int, *, optimize: bool = True) -> Runner:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    levels = onnxruntime.GraphOptimizationLevel
    options.graph_optimization_level = levels.ORT_ENABLE_ALL if optimize else levels.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return partial(session.run, [output.name for output in session.get_outputs()])


def load_litert(path: Path, threads: int) -> Runner:
    interpreter = Interpreter(str(path), num_threads=threads)
    interpreter.allocate_tensors()
    inputs = {port["name"]: port["index"] for port in interpreter.get_input_details()}
    outputs = [port["index"] for port in interpreter.get_output_details()]

    def run(feed: Feed) -> Outputs:
        for name, array in feed.items():
            interpreter.set_tensor(inputs[name], array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return run


def load_openvino(path: Path, threads: int, *, precision: str, group_size: int = 0) -> Runner:
    config = {
        "PERFORMANCE_HINT": "LATENCY",
        "NUM_STREAMS": 1,
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,  # Or it may take fewer threads than the others get.
        "INFERENCE_PRECISION_HINT": precision,
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": group_size,
    }
    request = openvino.Core().compile_model(path, "CPU", config).create_infer_request()
    # A port also takes the names of no-op nodes that follow it.
    ports = {name: port for port in request.model_inputs for name in port.names}

    def run(feed: Feed) -> Outputs:
        for name, array in feed.items():
            request.set_tensor(ports[name], openvino.Tensor(array, shared_memory=True))
        return request.infer(share_outputs=True).to_tuple()

    return run


def available_peers(tflite: bool = False) -> dict[str, Peer]:
    """By name. Those that need bfloat16 are left out where the CPU lacks it."""
    peers = [Peer("ort-f32", "original", load_ort, plain=True, float32=True)]
    ort_recipes = ["transformer", "transformer-dynamic8", "nbits-b32", "nbits-b128"]
    ort_recipes += [f"{kind}{bits}" for kind in ("dynamic", "static", "static-products") for bits in (8, 7)]
    peers += [Peer(f"ort-{recipe}", recipe, load_ort) for recipe in ort_recipes]
    if tflite:
        peers = [Peer("litert-f32", "original", load_litert, plain=True, float32=True)]
        peers += [Peer(recipe, recipe, load_litert) for recipe in ("litert-static", "litert-dynamic")]

    has_bfloat16 = "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    for precision in ("f32", "bf16") if has_bfloat16 else ("f32",):
        load = partial(load_openvino, precision=precision)
        peers.append(Peer(f"ov-{precision}", "original", load, plain=True, float32=precision == "f32"))
        peers += [Peer(f"ov-{recipe}-{precision}", recipe, load) for recipe in ("nncf", "nncf-transformer")]
    for size in (32, 128):
        load = partial(load_openvino, precision="f32", group_size=size)
        peers.append(Peer(f"ov-dynamic-g{size}", "nncf-weights", load))
    return {peer.name: peer for peer in peers}
