"""A compiled stage: from numpy arrays to the device, through the program, and back."""

import contextlib
from collections.abc import Iterator, Sequence, Set
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphfit.engines.contract import Call, Feed, Settings
from graphfit.engines.torch import fusions, modes
from graphfit.engines.torch.ops.shapes import tensor_of
from graphfit.engines.torch.program import Function, program_of, through_inductor
from graphfit.engines.torch.replay import Recorder, Replay
from graphfit.engines.torch.translate import BAD_INDEX, Form
from graphfit.errors import EngineError

_HALVES = {"float16": torch.float16, "bfloat16": torch.bfloat16}
_MAX_REPLAYS = 64  # Calls of further sizes run op by op.


def switches(settings: Settings) -> dict[str, bool]:
    is_cuda = settings.device == "cuda"
    defaults = {
        "cuda_graph": is_cuda,
        # Tensor cores read channels last, and plain float32 does not use them.
        "channels_last": not (is_cuda and settings.precision == "float32"),
        "fused_attention": True,
        "fused_convolution": is_cuda and settings.options.get("compile") != "on",
        # Torch's threads spin for a while afterwards, which can stall the threads of a stage on the CPU.
        "parallel_copies": not settings.shares_cores,
        "compile": False,
    }
    for name, value in settings.options.items():
        if name not in defaults or value not in ("on", "off"):
            raise EngineError(f"it has no setting {name}={value}. Upgrade graphfit")
    return defaults | {name: value == "on" for name, value in settings.options.items()}


class Stage:
    def __init__(self, path: Path, outputs: Sequence[str], settings: Settings) -> None:
        self._settings, self._outputs, self._is_on = settings, list(outputs), switches(settings)
        device = modes.CARD if settings.device == "cuda" else torch.device(settings.device)
        form = Form(device, _HALVES.get(settings.precision), self._is_on["channels_last"])
        wanted = [fusions.linear, fusions.activation]
        wanted += [fusions.attention] * self._is_on["fused_attention"]
        wanted += [fusions.rectified_convolution] * self._is_on["fused_convolution"]
        self.program = program_of(path, outputs, form, wanted)
        shapes = (settings.shapes.get(name, shape) for name, shape in self.program.shapes.items())
        self._has_fixed_sizes = all(
            shape is not None and all(isinstance(size, int) for size in shape) for shape in shapes
        )
        self._functions: dict[tuple[Any, ...], Function] = {}

    @contextlib.contextmanager
    def mode(self) -> Iterator[None]:
        """Sets aside what the caller has set. Later calls could not fill a buffer made in inference mode."""
        settings = self._settings
        with torch.autocast(settings.device, enabled=False), torch.inference_mode(False):
            if settings.device == "cuda":
                tf32 = settings.precision != "float32"
                with torch.cuda.device(modes.CARD), modes.on_cuda(tf32, self._has_fixed_sizes):
                    yield
            else:
                with modes.on_threads(settings.threads):
                    yield

    def values(self, feed: Feed) -> list[Any]:
        return [feed[name] if name in feed else self.program.defaults[name] for name in self.program.shapes]

    def tensors(self, values: Sequence[Any]) -> list[Tensor]:
        program = self.program
        return [
            (x if isinstance(x, Tensor) else tensor_of(x)).to("cpu" if is_size else program.device, dtype)
            for x, is_size, dtype in zip(values, program.takes_sizes, program.input_types, strict=True)
        ]

    def _data(self, values: Sequence[Any]) -> list[Any]:
        return [x for x, is_size in zip(values, self.program.takes_sizes, strict=True) if not is_size]

    def _op_by_op(self, values: Sequence[Any], resident: Sequence[bool]) -> list[Any]:
        with self.mode():
            results = self.program.module(*self.tensors(values))
            # Or the next stage would get its time. Outside the mode, it could break another's recording.
            if any(resident):
                torch.get_device_module(self.program.device).synchronize()
        stays = iter(resident)
        # Always a copy, since a result may be a view of an input or a weight.
        return [
            y if next(stays, False) else y.to("cpu", copy=True, memory_format=torch.contiguous_format).numpy()
            for y in results
        ]

    def _record(
        self, recorder: Recorder, key: tuple[Any, ...], values: Sequence[Any], resident: Sequence[bool]
    ) -> Replay:
        with self.mode():
            tensors = self.tensors(values)
            inputs = [x.clone(memory_format=torch.contiguous_format) for x in self._data(tensors)]
            function = self._functions.get(key)
            if function is None:
                function = module = self.program.specialized(tensors)
                # Compiling takes many seconds, which no call with a new size could wait for.
                if self._is_on["compile"] and self._has_fixed_sizes and not self._functions:
                    function = through_inductor(module, inputs)
                if len(self._functions) < _MAX_REPLAYS:
                    self._functions[key] = function
            from_host = [isinstance(x, np.ndarray) for x in self._data(values)]
            threads = self._settings.threads if self._is_on["parallel_copies"] else 1
            return Replay(recorder, function, inputs, from_host, resident, threads)

    def caller(self, borrowed: Set[str] = frozenset()) -> Call:
        return self.device_caller(frozenset())

    def device_caller(self, resident: Set[str]) -> Call:
        stays, count = [name in resident for name in self._outputs], len(self._outputs)
        recorder = Recorder() if self._is_on["cuda_graph"] and not self.program.waits_for_device else None
        sizes = [index for index, is_size in enumerate(self.program.takes_sizes) if is_size]
        replays: dict[tuple[Any, ...], Replay] = {}

        def run(values: list[Any]) -> list[Any]:
            if recorder is None:
                return self._op_by_op(values, stays)
            key = (*[x.shape for x in values], *[str(values[index].tolist()) for index in sizes])
            if key not in replays:
                if len(replays) >= _MAX_REPLAYS or any(0 in x.shape for x in values):
                    return self._op_by_op(values, stays)
                replays[key] = self._record(recorder, key, values, stays)
            return replays[key](self._data(values) if sizes else values)

        def call(feed: Feed) -> list[Any]:
            results = run(self.values(feed))
            if len(results) > count and results.pop():
                raise IndexError(BAD_INDEX)
            return results

        return call
