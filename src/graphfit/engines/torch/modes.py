"""Torch's process-wide switches, set for the length of one call and then put back."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.backends import cuda, cudnn, mkldnn

# Torch's current card differs from thread to thread, and any thread may call a stage.
CARD = torch.device("cuda", 0)

_switching = threading.Lock()


@contextlib.contextmanager
def on_cuda(tf32: bool, has_fixed_sizes: bool) -> Iterator[None]:
    """With free sizes, cuDNN must not search or compile kernels, which it would do for each new size."""
    with _switching:
        families: list[Any] = [cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul]  # type: ignore[attr-defined]
        precisions = [family.fp32_precision for family in families]
        benchmark, cudnn_attention = cudnn.benchmark, cuda.cudnn_sdp_enabled()
        # The older switches set the newer too, and torch refuses to run while the two disagree.
        cuda.matmul.allow_tf32 = cudnn.allow_tf32 = tf32
        for family in families:
            family.fp32_precision = "tf32" if tf32 and family is not families[-1] else "ieee"
        cudnn.benchmark = has_fixed_sizes
        cuda.enable_cudnn_sdp(cudnn_attention and has_fixed_sizes)
        try:
            yield
        finally:
            level = "medium" if precisions[-1] == "bf16" else "high"
            torch.set_float32_matmul_precision(level if precisions[0] == "tf32" else "highest")
            cudnn.allow_tf32 = precisions[1] == "tf32"
            for family, precision in zip(families, precisions, strict=True):
                family.fp32_precision = precision
            cudnn.benchmark = benchmark
            cuda.enable_cudnn_sdp(cudnn_attention)


@contextlib.contextmanager
def on_threads(threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)
