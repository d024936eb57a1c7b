"""Convolutions and pools."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

from graphfit.engines.torch.ops.shapes import padded
from graphfit.engines.torch.ops.table import Weights, attributes_of, op

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
Sizes = list[int] | None


class Window(NamedTuple):
    strides: list[int]
    dilations: list[int]
    spans: list[int]  # The kernel's sizes, with its gaps.
    before: list[int]
    after: list[int]

    def sharing(self, totals: Sequence[int], auto_pad: AutoPad) -> "Window":
        """With so much padding on each axis, the odd element where `auto_pad` puts it."""
        less, more = [n // 2 for n in totals], [n - n // 2 for n in totals]
        before, after = (less, more) if auto_pad == "SAME_UPPER" else (more, less)
        return self._replace(before=before, after=after)

    def over(self, x: Tensor, auto_pad: AutoPad) -> "Window":
        if not auto_pad.startswith("SAME"):
            return self
        axes = zip(x.shape[2:], self.strides, self.spans, strict=True)
        return self.sharing([max(span - 1 - (n - 1) % stride, 0) for n, stride, span in axes], auto_pad)


def _window(kernel: Sequence[int], strides: Sizes, dilations: Sizes, pads: Sizes) -> Window:
    rank = len(kernel)
    dilations, pads = dilations or [1] * rank, pads or [0] * 2 * rank
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    return Window(strides or [1] * rank, dilations, spans, pads[:rank], pads[rank:])


def _too_many_axes(node: ir.Node) -> str | None:
    shape = node.inputs[0].shape if node.inputs[0] else None
    return f"{node.op_type} is translated for up to 3 spatial axes" if shape and len(shape) > 5 else None


def _finished(y: Tensor, residual: Tensor | None, rectified: bool) -> Tensor:
    y = y if residual is None else y + residual
    return y.relu_() if rectified else y


@op("Conv", declines=_too_many_axes)
def convolve(
    x: Tensor,
    weights: Weights,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
    rectified: bool = False,
) -> Tensor:
    """`residual` and `rectified` are no part of ONNX: they stand for an Add and a Relu that were fused."""
    window = _window(weights.shape[2:], strides, dilations, pads).over(x, auto_pad)
    padding = window.before
    if window.before != window.after:
        x, padding = padded(x, window.before, window.after), [0] * len(padding)
    geometry = window.strides, padding, window.dilations
    cuts_patches = x.ndim == 4 and group == 1 and window.strides == list(weights.shape[2:]) == window.spans
    if cuts_patches and min(window.strides) > 2 and not any(padding):  # As a matrix product it is far faster.
        patches = x.unfold(2, *[window.spans[0]] * 2).unfold(3, *[window.spans[1]] * 2).movedim(1, -1)
        y = functional.linear(patches.flatten(3), weights.movedim(1, -1).flatten(1), bias).movedim(-1, 1)
        return _finished(y, residual, rectified)
    if rectified and x.ndim == 4 and x.numel() and x.dtype != torch.float64 and torch.cudnn_is_acceptable(x):
        if residual is None:
            return torch.cudnn_convolution_relu(x, weights, bias, *geometry, group)
        axes = zip(x.shape[2:], padding, window.spans, window.strides, strict=True)
        sizes = [(n + 2 * pad - span) // stride + 1 for n, pad, span, stride in axes]
        if residual.shape == (len(x), len(weights), *sizes):
            return torch.cudnn_convolution_add_relu(x, weights, residual, 1, bias, *geometry, group)
    y = torch.convolution(x, weights, bias, *geometry, False, [0] * len(padding), group)
    return _finished(y, residual, rectified)


@op("ConvTranspose", declines=_too_many_axes)
def convolve_transposed(
    x: Tensor,
    weights: Weights,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    output_padding: Sizes = None,
    output_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    window, none = _window(weights.shape[2:], strides, dilations, pads), [0] * (x.ndim - 2)
    extra = output_padding or none
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape or [n * stride for n, stride in zip(x.shape[2:], window.strides, strict=True)]
        axes = zip(x.shape[2:], window.strides, window.spans, extra, wanted[-len(none) :], strict=True)
        surplus = [(n - 1) * stride + span + more - size for n, stride, span, more, size in axes]
        window = window.sharing([max(n, 0) for n in surplus], auto_pad)
        if output_shape:
            extra = [more - min(n, 0) for more, n in zip(extra, surplus, strict=True)]
    if window.before == window.after and all(map(int.__lt__, extra, window.strides)):
        return torch.convolution(
            x, weights, bias, window.strides, window.before, window.dilations, True, extra, group
        )
    y = torch.convolution(x, weights, None, window.strides, none, window.dilations, True, none, group)
    y = padded(
        y, [-n for n in window.before], [more - n for more, n in zip(extra, window.after, strict=True)]
    )
    return y if bias is None else y + bias.reshape(-1, *[1] * len(none))


def _overhang(x: Tensor, window: Window, ceil_mode: int) -> list[int]:
    """How far the last window reaches past the padding. None starts beyond the input."""
    reaches = []
    for n, stride, _, span, before, after in zip(x.shape[2:], *window, strict=True):
        room = n + before + after - span
        last = -(-room // stride) * stride
        reaches.append(last - room if ceil_mode and last < n + before else 0)
    return reaches


def _pads_itself(window: Window, kernel: list[int], overhang: list[int]) -> bool:
    is_small = all(2 * pad <= size for pad, size in zip(window.before, kernel, strict=True))
    return window.before == window.after and is_small and not any(overhang)


@op("MaxPool", floats_only=True, declines=_too_many_axes)
def max_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes = None,
    pads: Sizes = None,
    storage_order: int = 0,
    strides: Sizes = None,
) -> Tensor:
    window = _window(kernel_shape, strides, dilations, pads).over(x, auto_pad)
    pool, overhang = getattr(functional, f"max_pool{len(kernel_shape)}d"), _overhang(x, window, ceil_mode)
    if _pads_itself(window, kernel_shape, overhang):
        return pool(x, kernel_shape, window.strides, window.before, window.dilations)
    x = padded(x, window.before, list(map(int.__add__, window.after, overhang)), -math.inf)
    return pool(x, kernel_shape, window.strides, 0, window.dilations)


def _window_sums(x: Tensor, window: Window) -> Tensor:
    for axis, (stride, dilation, span, *_) in enumerate(zip(*window, strict=True), 2):
        x = x.unfold(axis, span, stride)[..., ::dilation].sum(-1)
    return x


def _is_disputed(node: ir.Node) -> str | None:
    given = attributes_of(node)
    if given.get("ceil_mode") and given.get("count_include_pad") and max(given.get("dilations", [1])) > 1:
        return "runtimes disagree on what a dilated AveragePool counts past the padding"
    return _too_many_axes(node)


@op("AveragePool", declines=_is_disputed)
def average_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    window = _window(kernel_shape, strides, dilations, pads).over(x, auto_pad)
    overhang = _overhang(x, window, ceil_mode)
    if x.ndim < 5 and window.spans == kernel_shape and _pads_itself(window, kernel_shape, overhang):
        pool = getattr(functional, f"avg_pool{len(kernel_shape)}d")
        return pool(x, kernel_shape, window.strides, window.before, False, bool(count_include_pad))
    counted = padded(x.new_ones(1, 1, *x.shape[2:]), window.before, window.after, count_include_pad)
    sums, counts = (
        _window_sums(padded(each, [0] * len(overhang), overhang), window)
        for each in (padded(x, window.before, window.after), counted)
    )
    return sums / counts
