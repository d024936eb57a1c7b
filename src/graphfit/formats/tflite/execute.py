"""Runs a model, or one node, on LiteRT."""

import queue
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphfit.engines import cpu, litert
from graphfit.engines.contract import Feed
from graphfit.errors import EngineError, first_line
from graphfit.formats.tflite.records import DOMAIN, RECORD, VERSION
from graphfit.graph.dialect import EndlessLoop


class ModelRunner:
    """A call that takes over `seconds` raises EndlessLoop. Nothing stops LiteRT, so its thread runs on."""

    def __init__(self, content: bytes, outputs: Sequence[str], seconds: float | None) -> None:
        self._seconds = seconds
        try:
            self._call = litert.Runner(content, outputs, cpu.usable_threads())
        except (RuntimeError, ValueError) as error:
            raise EngineError(first_line(error)) from error

    def _outcome(self, feed: Feed) -> list[Any] | Exception:
        try:
            return self._call(feed)
        except (RuntimeError, ValueError) as error:
            return error

    def __call__(self, feed: Feed) -> list[Any]:
        if self._seconds is None:
            outcome = self._outcome(feed)
        else:
            done = queue.SimpleQueue[Any]()
            threading.Thread(target=lambda: done.put(self._outcome(feed)), daemon=True).start()
            try:
                outcome = done.get(timeout=self._seconds)
            except queue.Empty:
                raise EndlessLoop(f"a loop did not end within {self._seconds:g} s") from None
        if isinstance(outcome, Exception):
            raise EngineError(first_line(outcome)) from outcome
        return outcome


def _twin(value: ir.Value, name: str, array: np.ndarray | None = None) -> ir.Value:
    constant = value.const_value if array is None else ir.Tensor(array)
    shape = value.shape if constant is None else ir.Shape(constant.shape.numpy())
    twin = ir.Value(name=name, type=value.type, shape=shape, const_value=constant)
    twin.meta.update(value.meta)
    return twin


def alone(node: ir.Node, arrays: Sequence[np.ndarray | None] = ()) -> ir.Model:
    """A model of one node. `arrays` take the place of its inputs, and their sizes may differ from those."""
    given = zip(node.inputs, arrays or [None] * len(node.inputs), strict=True)
    inputs = [value and _twin(value, f"i{index}", array) for index, (value, array) in enumerate(given)]
    outputs = [_twin(value, f"o{index}") for index, value in enumerate(node.outputs)]
    for value in outputs if arrays else ():
        value.meta.pop(RECORD, None)
    twin = ir.Node(node.domain, node.op_type, inputs, node.attributes.values(), outputs=outputs)
    twin.meta.update(node.meta)
    graph = ir.Graph(
        [value for value in inputs if value and value.const_value is None],
        outputs,
        nodes=[twin],
        initializers=[value for value in inputs if value and value.const_value is not None],
        opset_imports={DOMAIN: VERSION},
    )
    return ir.Model(graph, ir_version=10)
