"""Runs a model, or one node, on ONNX Runtime with its optimizations off."""

import threading
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from graphfit.engines.contract import Feed
from graphfit.errors import EngineError, first_line
from graphfit.files import Scratch
from graphfit.formats.onnx import write
from graphfit.formats.onnx.infer import standalone_node
from graphfit.formats.onnx.kernels import is_plain
from graphfit.graph import walk
from graphfit.graph.dialect import EndlessLoop
from graphfit.graph.identity import attributes_key

# Past this, weights reach the engine in a file that it maps, instead of being copied three times.
_MAX_IN_MEMORY_BYTES = 32 << 20
# Past this, the engine multiplies by them where they lie. That is slower, but spares a packed copy.
_MAX_PACKED_BYTES = 512 << 20


def _weight_bytes(model: ir.Model) -> int:
    return sum(t.nbytes for t in model.graph.initializers.tensors() if t.dtype != ir.DataType.STRING)


def reference_options(model: ir.Model) -> dict[str, str]:
    from graphfit.engines.ort import UNOPTIMIZED, UNPACKED

    return UNOPTIMIZED | (UNPACKED if _weight_bytes(model) > _MAX_PACKED_BYTES else {})


def write_mappable(model: ir.Model, path: Path) -> None:
    write.write(model, path, max_file_bytes=0)


def open_session(model: bytes | Path, options: dict[str, str] | None = None) -> Any:
    from graphfit.engines.ort import reference_session

    try:
        return reference_session(model, options=options)
    except Exception as error:  # ONNX Runtime's errors share no base class.
        raise EngineError(first_line(error)) from error


def _run(session: Any, feed: Feed, options: Any = None) -> list[Any]:
    try:
        return session.run(None, dict(feed), options)
    except Exception as error:
        raise EngineError(first_line(error)) from error


class ModelRunner:
    def __init__(self, model: ir.Model, loop_seconds: float | None) -> None:
        self._seconds = loop_seconds if walk.has_loop(model) else None
        if _weight_bytes(model) <= _MAX_IN_MEMORY_BYTES:
            self._session = open_session(write.serialize(model))
            return
        self._folder = Scratch()
        path = self._folder.path / "model.onnx"
        write_mappable(model, path)
        self._session = open_session(path, reference_options(model))

    def __call__(self, feed: Feed) -> list[Any]:
        if self._seconds is None:
            return _run(self._session, feed)
        import onnxruntime

        options = onnxruntime.RunOptions()
        timer = threading.Timer(self._seconds, setattr, (options, "terminate", True))
        timer.start()
        try:
            return _run(self._session, feed, options)
        except EngineError as error:
            if options.terminate:
                raise EndlessLoop(f"a loop did not end within {self._seconds:g} s") from error
            raise
        finally:
            timer.cancel()


class NodeRunner:
    """Keeps one session for each op, attributes and input types, so that repeated layers share it."""

    def __init__(self, opsets: dict[str, int]) -> None:
        self._opsets = opsets
        self._sessions: dict[Hashable, Any] = {}

    def run(self, node: ir.Node, inputs: Sequence[np.ndarray | None]) -> list[np.ndarray] | None:
        feed = {f"i{index}": array for index, array in enumerate(inputs) if array is not None}
        if not all(map(is_plain, feed.values())):
            return None
        types = tuple(None if array is None else (array.dtype, array.ndim) for array in inputs)
        named = tuple(value.name != "" for value in node.outputs)
        key = node.domain, node.op_type, attributes_key(node), types, named
        try:
            if key not in self._sessions:
                self._sessions[key] = None  # Stays so if the engine has no kernel.
                self._sessions[key] = open_session(self._model(node, feed))
            outputs = self._sessions[key] and _run(self._sessions[key], feed)
        except EngineError:
            return None
        if outputs is None or not all(isinstance(a, np.ndarray) and is_plain(a) for a in outputs):
            return None
        results = iter(outputs)
        return [next(results) if is_named else np.empty(0) for is_named in named]

    def _model(self, node: ir.Node, feed: dict[str, np.ndarray]) -> bytes:
        helper = onnx.helper
        proto = standalone_node(node)
        inputs = [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(array.dtype), [None] * array.ndim
            )
            for name, array in feed.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in proto.output if name]
        imports = [
            helper.make_opsetid(domain, self._opsets[domain])
            for domain in {"", node.domain} & self._opsets.keys()
        ]
        graph = helper.make_graph([proto], "fold", inputs, outputs)
        return helper.make_model(graph, opset_imports=imports, ir_version=10).SerializeToString()
