"""One call for one set of sizes as a CUDA graph, with its transfers through pinned memory."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphfit.engines.torch.modes import CARD, on_threads
from graphfit.engines.torch.ops.shapes import tensor_of
from graphfit.engines.torch.program import Function

_LARGE_ELEMENTS = 1 << 17  # From here on, copying on several threads pays for waking them.


def _pinned_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)


def _as_small_array(tensor: Tensor) -> np.ndarray | None:
    """Numpy starts a copy sooner than torch does, but uses one thread and is slow to round to a half."""
    is_small = tensor.numel() < _LARGE_ELEMENTS and tensor.dtype not in (torch.float16, torch.bfloat16)
    return tensor.numpy() if is_small and not tensor.is_cuda else None


class Recorder:
    """Its graphs share their scratch memory, so only one may run at a time."""

    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(CARD)

    def record(self, work: Callable[[], None]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.current_stream().synchronize()
        # So cuBLAS takes its workspace from this pool, and not from that of a graph that may die sooner.
        torch._C._cuda_clearCublasWorkspaces()
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
                torch._C._cuda_clearCublasWorkspaces()
        return graph


class Replay:
    """`inputs` become its own. `from_host` and `resident` say which inputs and outputs need a transfer."""

    def __init__(
        self,
        recorder: Recorder,
        function: Function,
        inputs: Sequence[Tensor],
        from_host: Sequence[bool],
        resident: Sequence[bool],
        threads: int,
    ) -> None:
        self._function, self._inputs = function, inputs  # The graph holds only the addresses of their memory.
        stays = iter(resident)
        # This run also lets the libraries choose and load their kernels, which they cannot while recorded.
        outputs = [
            torch.empty_like(y, memory_format=torch.contiguous_format)
            if next(stays, False)
            else _pinned_like(y)
            for y in function(*inputs)
        ]
        sources = [_pinned_like(x) if is_host else x for x, is_host in zip(inputs, from_host, strict=True)]

        def work() -> None:
            for x, source in zip(inputs, sources, strict=True):
                x.copy_(source, non_blocking=True)
            for destination, y in zip(outputs, function(*inputs), strict=True):
                destination.copy_(y, non_blocking=True)

        self._graph = recorder.record(work)
        self._threads = threads
        self._sources = [(x, _as_small_array(x)) for x in sources]
        self._outputs = [(y, _as_small_array(y)) for y in outputs]

    def _copy(self, destination: Tensor, source: Tensor) -> Tensor:
        with on_threads(self._threads):
            return destination.copy_(source)

    def _handed_over(self, y: Tensor, array: np.ndarray | None) -> Any:
        if array is not None:
            return array.copy()
        return y if y.is_cuda else self._copy(torch.empty(y.shape, dtype=y.dtype, device="cpu"), y).numpy()

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        for (source, array), value in zip(self._sources, values, strict=True):
            if array is not None:
                array[...] = value
            else:
                self._copy(source, value if source.is_cuda else tensor_of(value))
        self._graph.replay()
        torch.cuda.current_stream(CARD).synchronize()
        return [self._handed_over(*output) for output in self._outputs]
