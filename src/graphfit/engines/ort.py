"""ONNX Runtime."""

import functools
import json
import re
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from graphfit.engines import cpu, ort_providers
from graphfit.engines.contract import PROFILED_PASSES, Call, Feed, Kernel, Settings
from graphfit.errors import EngineError, first_line
from graphfit.files import Scratch

_LAYERS = {"Conv", "ConvTranspose", "FusedConv", "FusedGemm", "FusedMatMul", "Gemm", "MatMul"}
# Any other option is one of the engine's session config entries.
_LEVEL = "graph_optimization_level"
UNOPTIMIZED = {_LEVEL: "ORT_DISABLE_ALL"}
UNPACKED = {"session.disable_prepacking": "1"}
# Before the cause come an error code, a temporary path, and often a C++ signature that fills a line.
_PREAMBLE = re.compile(
    r"^\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .*? failed:)?(/\S+:\d+ .*?\) )?"
)


def version() -> str:
    return onnxruntime.__version__


def device_name(device: str) -> str | None:
    return ort_providers.device_name(device)


def precisions(device: str) -> tuple[str, ...]:
    return ("float32", "int8") if device == "cpu" else tuple(ort_providers.options_by_precision(device))


def configuration(settings: Settings) -> dict[str, str]:
    of_provider = ort_providers.options_by_precision(settings.device).get(settings.precision, {})
    return {"intra_op_num_threads": str(settings.threads), **of_provider, **_entries(settings)}


def _entries(settings: Settings) -> dict[str, str]:
    return {**({"session.force_spinning_stop": "1"} if settings.shares_cores else {}), **settings.options}


def _options(settings: Settings) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Failures arrive as exceptions.
    options.intra_op_num_threads = settings.threads
    for key, value in _entries(settings).items():
        if key == _LEVEL:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.__members__[value]
        else:
            options.add_session_config_entry(key, value)
    return options


def _open(
    model: bytes | Path, settings: Settings, options: onnxruntime.SessionOptions | None = None
) -> onnxruntime.InferenceSession:
    options = options or _options(settings)
    if settings.device != "cpu":
        return ort_providers.open_session(model, options, settings.device, settings.precision)
    try:
        return onnxruntime.InferenceSession(model, options, [ort_providers.CPU], enable_fallback=False)
    except Exception as error:  # Its exceptions share no base class.
        raise EngineError(_PREAMBLE.sub("", str(error))) from error


def left_to_cpu(path: Path, device: str) -> dict[str, str]:
    """The nodes of the model as written that the device's provider does not take."""
    try:
        return ort_providers.left_to_cpu(_open(path, Settings(device, precisions(device)[0], 1, UNOPTIMIZED)))
    except Exception as error:  # Its exceptions share no base class.
        raise EngineError(first_line(error)) from error


def reference_session(
    model: bytes | Path,
    threads: int | None = None,
    optimized: bool = False,
    options: Mapping[str, str] | None = None,
) -> onnxruntime.InferenceSession:
    """The model as written, with none of the engine's own rewrites unless `optimized`."""
    options = {**({} if optimized else UNOPTIMIZED), **(options or {})}
    settings = Settings("cpu", "float32", threads or cpu.usable_threads(), options, shares_cores=True)
    return _open(model, settings)


class _Compiled:
    def __init__(self, session: onnxruntime.InferenceSession, outputs: Sequence[str]) -> None:
        self._call = functools.partial(session.run, list(outputs))

    def caller(self, borrowed: Set[str] = frozenset()) -> Call:
        # Sessions are thread-safe, read inputs in place, and hand over their output buffers.
        return self._call


class _OnDevice(_Compiled):
    def __init__(self, session: onnxruntime.InferenceSession, outputs: Sequence[str]) -> None:
        super().__init__(session, outputs)
        self._turn = threading.Lock()  # DirectML and WebGPU take one call at a time.
        if layers := _LAYERS.intersection(ort_providers.left_to_cpu(session).values()):
            raise EngineError(f"ONNX Runtime would run a {min(layers)} on the CPU instead")

    def caller(self, borrowed: Set[str] = frozenset()) -> Call:
        def call(feed: Feed) -> list[Any]:
            with self._turn:
                return self._call(feed)

        return call


def compile_model(path: Path, outputs: Sequence[str], settings: Settings) -> _Compiled:
    return (_Compiled if settings.device == "cpu" else _OnDevice)(_open(path, settings), outputs)


def profile(path: Path, settings: Settings, feeds: Sequence[Feed]) -> list[Kernel]:
    with Scratch() as folder:
        options = _options(settings)
        options.enable_profiling = True
        options.profile_file_prefix = str(folder / "profile")
        session = _open(path, settings, options)
        for feed in [*feeds] * (1 + PROFILED_PASSES):
            session.run(None, feed)
        events = json.loads(Path(session.end_profiling()).read_bytes())
    durations = defaultdict(list)
    for event in events:
        if event["cat"] == "Node" and event["name"].endswith("_kernel_time"):
            durations[event["name"], event["args"]["op_name"]].append(event["dur"])
    kernels = []
    for (label, op), micros in durations.items():
        _, *warm = map(sum, np.array_split(micros, 1 + PROFILED_PASSES))
        kernels.append(Kernel(label, op, float(np.median(warm)) / len(feeds) / 1e6))
    return kernels
