"""Resize, and its forerunner Upsample."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from graphfit.engines.torch.ops.table import Floats, Ints, op

Mode = Literal["nearest", "linear", "cubic"]
Coordinates = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"
]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
_CENTERED = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")


def _sources(x: Tensor, old: int, new: int, scale: float, coordinates: Coordinates) -> Tensor:
    """Where along an axis of the input each position of the output lies."""
    places = torch.arange(new, device=x.device, dtype=torch.float32)
    # Dividing by a Python number would multiply by its rounded inverse, and land beside whole positions.
    if coordinates == "align_corners":
        return places * (old - 1) / places.new_full((), max(new - 1, 1))
    if coordinates == "asymmetric":
        return places / places.new_full((), scale)
    if coordinates == "pytorch_half_pixel" and new == 1:
        return places
    shift = (old - new / scale) / 2 if coordinates == "half_pixel_symmetric" else 0
    return (places + 0.5) / places.new_full((), scale) - 0.5 + shift


def _rounded(sources: Tensor, rounding: Rounding) -> Tensor:
    if rounding in ("floor", "ceil"):
        return sources.floor() if rounding == "floor" else sources.ceil()
    return (sources - 0.5).ceil() if rounding == "round_prefer_floor" else (sources + 0.5).floor()


def _cubic_weight(distance: Tensor, a: float) -> Tensor:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    return torch.where(distance <= 1, near, a * (((distance - 5) * distance + 8) * distance - 4))


def _resampled(x: Tensor, axis: int, sources: Tensor, mode: Mode, rounding: Rounding, a: float) -> Tensor:
    def at(places: Tensor) -> Tensor:
        return x.index_select(axis, places.long().clamp(0, x.shape[axis] - 1))

    def tap(offset: int) -> Tensor:
        places = sources.floor() + offset
        distance = (sources - places).abs()
        weights = 1 - distance if mode == "linear" else _cubic_weight(distance, a)
        return at(places) * weights.to(x.dtype).reshape(-1, *[1] * (x.ndim - axis - 1))

    if mode == "nearest":
        return at(_rounded(sources, rounding))
    return tap(0) + tap(1) if mode == "linear" else tap(-1) + tap(0) + tap(1) + tap(2)


def _in_one_kernel(
    x: Tensor, sizes: list[int], scales: list[float], mode: Mode, coordinates: Coordinates, rounding: Rounding
) -> Tensor | None:
    """Where torch's own interpolation of images means the same."""
    fits = all(old * scale == new for old, scale, new in zip(x.shape, scales, sizes, strict=True))
    if x.ndim != 4 or scales[:2] != [1, 1] or not fits or min(sizes[2:]) < 2:
        return None
    if mode == "linear" and coordinates != "asymmetric":
        return functional.interpolate(
            x, sizes[2:], mode="bilinear", align_corners=coordinates == "align_corners"
        )
    repeats = (
        coordinates in _CENTERED
        if rounding.startswith("round")
        else (coordinates, rounding) == ("asymmetric", "floor")
    )
    if mode == "nearest" and repeats and all(scale % 1 == 0 for scale in scales):
        return functional.interpolate(x, sizes[2:], mode="nearest-exact")
    return None


@op("Resize", floats_only=True)
def resize(
    x: Tensor,
    roi: Floats | None = None,
    scales: Floats | None = None,
    sizes: Ints | None = None,
    *,
    antialias: Literal[0] = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: Literal[0] = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch"] = "stretch",
    mode: Mode = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
    opset: int,
) -> Tensor:
    coordinates = coordinate_transformation_mode
    if opset < 11:
        scales, coordinates, nearest_mode = roi, "asymmetric", "floor"
    new, factors = list(x.shape), [1.0] * x.ndim
    for index, axis in enumerate(axes or range(x.ndim)):
        if sizes:
            new[axis], factors[axis] = sizes[index], sizes[index] / max(x.shape[axis], 1)
        elif scales:
            new[axis], factors[axis] = int(np.float32(scales[index]) * x.shape[axis]), scales[index]
    if new == list(x.shape):  # ONNX Runtime then ignores the scales.
        return x
    if (result := _in_one_kernel(x, new, factors, mode, coordinates, nearest_mode)) is not None:
        return result
    for axis, (old, factor) in enumerate(zip(x.shape, factors, strict=True)):
        if factor != 1:
            rounding = "ceil" if opset < 11 and factor < 1 else nearest_mode
            x = _resampled(
                x, axis, _sources(x, old, new[axis], factor, coordinates), mode, rounding, cubic_coeff_a
            )
    return x


@op("Upsample", floats_only=True)
def upsample(x: Tensor, scales: Floats, *, mode: Literal["nearest", "linear"] = "nearest") -> Tensor:
    return resize(x, scales, mode=mode, opset=10)
