"""OpenVINO."""

import functools
import math
import weakref
from collections.abc import Sequence, Set
from pathlib import Path
from typing import Any

import numpy as np
import openvino

from graphfit.engines import cpu, forks
from graphfit.engines.contract import PROFILED_PASSES, Call, Feed, Kernel, Settings
from graphfit.files import Scratch

_HINTS = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}
_LARGE_ELEMENTS = 1 << 15
_TICK = 1e-6  # Of its performance counters.
_CAPABILITIES = {"FP32": "float32", "BF16": "bfloat16", "FP16": "float16", "INT8": "int8"}

# The public `infer` spends longer on converting its arguments than a small model takes to run.
_infer = openvino.InferRequest.__mro__[1].infer


@functools.cache
def _core() -> openvino.Core:
    core = openvino.Core()
    # The end of any core drops the idle thread pools, which a child would take for living ones.
    forks.on_fork(lambda: forks.abandon(core), before=lambda: openvino.Core().get_versions("CPU"))
    return core


def version() -> str:
    return openvino.__version__.partition("-")[0]


def accelerators() -> list[str]:
    """Such as "npu", and "gpu", or "gpu.0" and "gpu.1" where there are two."""
    return [device.lower() for device in _core().available_devices if device != "CPU"]


def device_name(device: str) -> str | None:
    return _core().get_property(device.upper(), "FULL_DEVICE_NAME") if device in accelerators() else None


def precisions(device: str) -> tuple[str, ...]:
    if device == "cpu" and cpu.instruction_cap():
        return ("float32", "int8")  # The capabilities below ignore the cap.
    reported = _core().get_property(device.upper(), "OPTIMIZATION_CAPABILITIES")
    return tuple(precision for key, precision in _CAPABILITIES.items() if key in reported)


def configuration(settings: Settings) -> dict[str, str]:
    """Every default that would lower the precision unasked is stated here."""
    stated = {
        "INFERENCE_PRECISION_HINT": _HINTS[settings.precision],
        "KV_CACHE_PRECISION": _HINTS[settings.precision],
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
        "INFERENCE_NUM_THREADS": str(settings.threads),
        "PERFORMANCE_HINT": "LATENCY",
    }
    if settings.device != "cpu":  # A plugin rejects a property that it does not have.
        known = _core().get_property(settings.device.upper(), "SUPPORTED_PROPERTIES")
        stated = {key: value for key, value in stated.items() if known.get(key) == "RW"}
    return {**stated, **settings.options}


def _read(model: bytes) -> openvino.Model:
    if model[4:8] != b"TFL3":
        return _core().read_model(model)
    with Scratch() as folder:  # It reads TFLite only from a file.
        (path := folder / "model.tflite").write_bytes(model)
        return _core().read_model(path)


def takes(model: bytes, device: str) -> bool:
    """Whether the device's plugin says that it runs every op of this model."""
    try:
        read = _read(model)
        taken = _core().query_model(read, device.upper())
    except Exception:  # As an NPU does when a size is free.
        return False
    return all(op.get_friendly_name() in taken for op in read.get_ops())


def refusal(model: bytes) -> str | None:
    """Why OpenVINO cannot read this model, if it cannot."""
    try:
        _read(model)
    except Exception as error:  # Its front ends raise several unrelated classes.
        return str(error).strip().splitlines()[-1].strip(" -")
    return None


def _tensor(array: np.ndarray) -> openvino.Tensor:
    if array.dtype.char in "qQ":  # It knows 64-bit integers under only one of their two C names.
        array = array.view(array.dtype.name)
    flags = array.flags
    # OpenVINO shares only writable, contiguous memory, and takes a scalar for a vector if it does.
    if flags.c_contiguous and flags.writeable and array.ndim:
        return openvino.Tensor(array, True)
    return openvino.Tensor(np.array(array, order="C"))


def _name_layers(model: openvino.Model) -> None:
    """Of a TFLite file, it keeps only the names of weights. A profile must lead back to their layers."""
    for op in model.get_ops():
        if op.get_type_name() in ("Convolution", "GroupConvolution", "MatMul"):
            weights = op.input_value(1)
            while not weights.get_names() and weights.get_node().get_input_size():
                weights = weights.get_node().input_value(0)
            op.set_friendly_name(",".join([*weights.get_names(), op.get_friendly_name()]))


class _Source:
    """A file as read. Its clones share their constants, so compiling it for more sizes copies no table."""

    def __init__(self, path: Path) -> None:
        self.model = _core().read_model(path)
        if path.suffix == ".tflite":
            _name_layers(self.model)


_sources: weakref.WeakValueDictionary[tuple[Path, int, int], _Source] = weakref.WeakValueDictionary()


def _source(path: Path) -> _Source:
    status = path.stat()
    key = path.absolute(), status.st_ino, status.st_mtime_ns
    return _sources.get(key) or _sources.setdefault(key, _Source(path))


class _Compiled:
    def __init__(self, path: Path, outputs: Sequence[str], settings: Settings) -> None:
        self._source = _source(path)
        model = self._source.model.clone()
        places = {name: i for i, port in enumerate(model.outputs) for name in port.get_names()}
        self._outputs = [(places[name], name) for name in outputs]
        if settings.shapes:
            model.reshape({k: [-1 if n is None else n for n in v] for k, v in settings.shapes.items()})
        self.model = _core().compile_model(model, settings.device.upper(), configuration(settings))
        self._inputs = {name: i for i, port in enumerate(self.model.inputs) for name in port.get_names()}

    def caller(self, borrowed: Set[str] = frozenset()) -> Call:
        return self.bind(self.model.create_infer_request(), borrowed)

    def _is_large_and_fixed(self, place: int) -> bool:
        shape = self.model.output(place).get_partial_shape()
        return shape.is_static and math.prod(shape.to_shape()) >= _LARGE_ELEMENTS

    def bind(self, request: openvino.InferRequest, borrowed: Set[str] = frozenset()) -> Call:
        inputs, output = self._inputs, request.get_output_tensor
        lent = [(place, name in borrowed) for place, name in self._outputs]
        # A large output of fixed size is computed straight into an array for the caller, which spares a copy.
        buffers = {i: output(i).data for i, is_lent in lent if not is_lent and self._is_large_and_fixed(i)}
        in_place = [(i, buffer.shape, buffer.dtype) for i, buffer in buffers.items()]

        def call(feed: Feed) -> list[Any]:
            # Each call sets these anew, so the request never writes into an earlier caller's array.
            arrays = {}
            for i, shape, dtype in in_place:
                arrays[i] = np.empty(shape, dtype)
                request.set_output_tensor(i, openvino.Tensor(arrays[i], True))
            _infer(request, {inputs[k]: _tensor(v) for k, v in feed.items() if k in inputs}, True, False)
            return [
                arrays[i] if i in arrays else output(i).data if is_lent else output(i).data.copy()
                for i, is_lent in lent
            ]

        return call


def compile_model(path: Path, outputs: Sequence[str], settings: Settings) -> _Compiled:
    return _Compiled(path, outputs, settings)


def profile(path: Path, settings: Settings, feeds: Sequence[Feed]) -> list[Kernel]:
    compiled = _Compiled(path, [], settings._replace(options={**settings.options, "PERF_COUNT": "YES"}))
    request = compiled.model.create_infer_request()
    call = compiled.bind(request)

    def totals_after(passes: int) -> dict[str, float]:
        for feed in feeds:
            call(feed)
        # The counters hold a mean over all runs so far.
        return {i.node_name: i.real_time.total_seconds() * passes for i in request.get_profiling_info()}

    totals = [totals_after(passes) for passes in range(1, PROFILED_PASSES + 2)]
    kernels = []
    for op in compiled.model.get_runtime_model().get_ordered_ops():
        name, info = op.get_friendly_name(), op.get_rt_info()
        warm = np.diff([each.get(name, 0.0) for each in totals])
        # Each pass's figure is off by several ticks, so the mean is better unless a stall is in it.
        seconds = max(0.0, float(min(warm.mean(), np.median(warm) + PROFILED_PASSES * _TICK)))
        label = f"{name},{info['originalLayersNames'].astype(str)}"
        kernels.append(
            Kernel(label, f"{info['layerType'].astype(str)}:{info['primitiveType'].astype(str)}", seconds)
        )
    return kernels
