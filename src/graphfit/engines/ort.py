"""ONNX Runtime."""

import functools
import json
import tempfile
from collections import defaultdict
from collections.abc import Sequence, Set
from pathlib import Path

import onnxruntime

from graphfit.engines import cpu
from graphfit.engines.contract import Call, Feed, Kernel, Settings

_PROVIDERS = ["CPUExecutionProvider"]
# Any other option is one of the engine's session config entries.
_LEVEL = "graph_optimization_level"
UNOPTIMIZED = {_LEVEL: "ORT_DISABLE_ALL"}


def version() -> str:
    return onnxruntime.__version__


def precisions(device: str) -> tuple[str, ...]:
    return ("float32", "int8")


def configuration(settings: Settings) -> dict[str, str]:
    return {"intra_op_num_threads": str(settings.threads), **settings.options}


def _options(settings: Settings) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Failures arrive as exceptions.
    options.intra_op_num_threads = settings.threads
    if settings.shares_cores:
        options.add_session_config_entry("session.force_spinning_stop", "1")
    for key, value in settings.options.items():
        if key == _LEVEL:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.__members__[value]
        else:
            options.add_session_config_entry(key, value)
    return options


def _open(model: bytes | Path, options: onnxruntime.SessionOptions) -> onnxruntime.InferenceSession:
    return onnxruntime.InferenceSession(model, options, _PROVIDERS, enable_fallback=False)


def reference_session(
    model: bytes | Path, threads: int | None = None, optimized: bool = False
) -> onnxruntime.InferenceSession:
    """The model as written, with none of the engine's own rewrites unless `optimized`."""
    options = {} if optimized else UNOPTIMIZED
    settings = Settings("cpu", "float32", threads or cpu.usable_threads(), options, shares_cores=True)
    return _open(model, _options(settings))


class _Compiled:
    def __init__(self, session: onnxruntime.InferenceSession, outputs: Sequence[str]) -> None:
        self._call = functools.partial(session.run, list(outputs))

    def caller(self, borrowed: Set[str] = frozenset()) -> Call:
        # Sessions are thread-safe, read inputs in place, and hand over their output buffers.
        return self._call


def compile_model(path: Path, outputs: Sequence[str], settings: Settings) -> _Compiled:
    return _Compiled(_open(path, _options(settings)), outputs)


def profile(path: Path, settings: Settings, feeds: Sequence[Feed]) -> list[Kernel]:
    with tempfile.TemporaryDirectory() as folder:
        options = _options(settings)
        options.enable_profiling = True
        options.profile_file_prefix = str(Path(folder) / "profile")
        session = _open(path, options)
        for feed in [*feeds, *feeds]:
            session.run(None, feed)
        events = json.loads(Path(session.end_profiling()).read_bytes())
    durations = defaultdict(list)
    for event in events:
        if event["cat"] == "Node" and event["name"].endswith("_kernel_time"):
            durations[event["name"], event["args"]["op_name"]].append(event["dur"])
    return [
        Kernel(label, op, sum(micros[len(micros) // 2 :]) / len(feeds) / 1e6)
        for (label, op), micros in durations.items()
    ]
