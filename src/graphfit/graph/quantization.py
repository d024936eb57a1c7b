"""The real numbers that a tensor's integers stand for, in formats that state this on the tensor itself."""

from typing import NamedTuple

import onnx_ir as ir

_KEY = "graphfit.quantization"


class Quantization(NamedTuple):
    """`real = (integer - zero_point) * scale`, with one pair in all, or one for each index along `axis`."""

    scale: tuple[float, ...]
    zero_point: tuple[int, ...]
    axis: int = 0


def quantization_of(value: ir.Value | None) -> Quantization | None:
    return None if value is None else value.meta.get(_KEY)


def set_quantization(value: ir.Value, quantization: Quantization | None) -> None:
    if quantization is not None:
        value.meta[_KEY] = quantization
