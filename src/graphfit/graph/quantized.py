"""What a precision recipe hands to a model format: scales and integer weights."""

from dataclasses import dataclass

import numpy as np

from graphfit.graph.layers import Layer


@dataclass(frozen=True, eq=False)
class Grid:
    """A tensor's integer form, for each channel: `round(x / step + shift)`, clipped to eight bits."""

    step: np.ndarray
    shift: np.ndarray  # Whole numbers, so that zero stays exact.
    signed: bool

    @property
    def limits(self) -> tuple[int, int]:
        return (-128, 127) if self.signed else (0, 255)

    def key(self) -> tuple[bytes, bytes, bool]:
        return self.step.tobytes(), self.shift.tobytes(), self.signed


@dataclass(frozen=True, eq=False)
class IntegerForm:
    """`output = (weights @ input on its grid) * scale + bias`."""

    grid: Grid
    weights: np.ndarray  # int8, laid out as the layer's.
    scale: np.ndarray  # [outputs], or [outputs, equal runs of inputs] where the engine rounds at run time.
    bias: np.ndarray
    output_grid: Grid | None = None  # For engines whose integer convolutions cannot give floats.


@dataclass(frozen=True, eq=False)
class QuantizedLayer:
    layer: Layer
    form: IntegerForm
    # If set, the input is only divided by the grid's step. The engine rounds it at run time,
    # with a scale of its own for each run of this many channels in a row.
    dynamic_group: int = 0


@dataclass(frozen=True)
class Int8Style:
    """The way of writing int8 layers that an engine turns into its fast kernels."""

    integer_ops: bool  # Ops that take integers, instead of float ops between Quantize and Dequantize.
    unsigned: bool  # All activations are uint8.
    weight_bits: int
