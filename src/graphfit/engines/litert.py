"""LiteRT, with XNNPACK for all ops that it has."""

from collections.abc import Sequence, Set
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from graphfit.engines.contract import Call, Feed, Kernel, Settings


def version() -> str:
    return metadata.version("ai-edge-litert")


def precisions(device: str) -> tuple[str, ...]:
    return ("float32", "int8")


def configuration(settings: Settings) -> dict[str, str]:
    return {"num_threads": str(settings.threads)}


class Runner:
    """One interpreter, for one thread at a time. It is sized anew whenever the shape of an input changes."""

    def __init__(self, content: bytes, outputs: Sequence[str], threads: int) -> None:
        self._interpreter = interpreter = Interpreter(model_content=content, num_threads=threads)
        inputs = interpreter.get_input_details()
        self._inputs = {each["name"]: each["index"] for each in inputs}
        places = {each["name"]: each["index"] for each in interpreter.get_output_details()}
        self._outputs = [places[name] for name in outputs]
        self._shapes: list[tuple[int, ...]] | None = None
        # The default sizes of a model's piece need not fit together, so free ones wait for the first call.
        if not any(-1 in each["shape_signature"] for each in inputs):
            self._resize([tuple(each["shape"]) for each in inputs])

    def _resize(self, shapes: list[tuple[int, ...]]) -> None:
        self._shapes = None
        for index, shape in zip(self._inputs.values(), shapes, strict=True):
            self._interpreter.resize_tensor_input(index, np.array(shape, np.int32))
        self._interpreter.allocate_tensors()
        self._shapes = shapes

    def __call__(self, feed: Feed) -> list[Any]:
        interpreter = self._interpreter
        if (shapes := [feed[name].shape for name in self._inputs]) != self._shapes:
            self._resize(shapes)
        for name, index in self._inputs.items():
            interpreter.set_tensor(index, feed[name])
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in self._outputs]


class _Compiled:
    def __init__(self, path: Path, outputs: Sequence[str], settings: Settings) -> None:
        self._arguments = path.read_bytes(), outputs, settings.threads
        self._unused = [Runner(*self._arguments)]  # A model that LiteRT refuses fails here, and not later.

    def caller(self, borrowed: Set[str] = frozenset()) -> Call:
        return self._unused.pop() if self._unused else Runner(*self._arguments)


def compile_model(path: Path, outputs: Sequence[str], settings: Settings) -> _Compiled:
    return _Compiled(path, outputs, settings)


def profile(path: Path, settings: Settings, feeds: Sequence[Feed]) -> list[Kernel]:
    """LiteRT's Python interface reports no times of single ops."""
    return []
