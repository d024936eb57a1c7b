"""Convolutions, matrix products and pools, in the forms that devices insist on."""

import math

import numpy as np
import onnx_ir as ir

from graphfit.graph import wrappers
from graphfit.graph.quantization import quantization_of, set_quantization
from graphfit.passes.axes import spatial_axes
from graphfit.passes.device.arithmetic import with_number
from graphfit.passes.device.movement import NOT_FIXED, are_static, reshaped
from graphfit.passes.tflite.activations import activated
from graphfit.rewrite import Declined, Replacement, Rewriter, rule

_MEANS = ("MEAN", "ReduceMean")  # To rules, TFLite's is a ReduceMean only if it keeps the quantization.


def _can_run(rw: Rewriter, kind: str, dtype: ir.DataType | None) -> bool:
    """ONNX allows convolutions and pools in float64, but ONNX Runtime has none."""
    return dtype != ir.DataType.DOUBLE and rw.dialect.supports(kind, dtype)


def _sizes(rw: Rewriter, value: ir.Value | None) -> list[int]:
    """Of a value whose sizes are all fixed."""
    return [size for size in rw.shape(value) or () if isinstance(size, int)]


def _laid_out(rw: Rewriter, first: int, channels: int, *spatial: int) -> tuple[int, ...]:
    return (first, channels, *spatial) if rw.dialect.channel_axis == 1 else (first, *spatial, channels)


def _as_filters(
    rw: Rewriter, weights: ir.Value | None, shape: tuple[int, ...], transposed: bool = False
) -> ir.Value | None:
    """Constant weights under `shape`, whose first axis is the outputs. Quantized ones stay quantized."""
    holder = wrappers.dequantizer(weights, rw.dialect)
    array = rw.constant(holder.inputs[0] if holder else weights)
    if array is None:
        return None
    if holder and quantization_of(holder.inputs[0]):
        filters = _as_filters(rw, holder.inputs[0], shape) if not transposed else None
        return filters and rw.like(holder, filters).outputs[0]
    if holder and (rw.shape(holder.inputs[1]) or ()) not in ((), (1,)):
        if rw.rank(holder.inputs[1]) != 1 or rw.attribute(holder, "axis", 1) % array.ndim != transposed:
            return None
        filters = rw.tensor(np.reshape(array.T if transposed else array, shape))
        return rw.like(holder, filters, *holder.inputs[1:], axis=0).outputs[0]
    filters = rw.tensor(np.reshape(array.T if transposed else array, shape))
    set_quantization(filters, quantization_of(weights))
    return rw.like(holder, filters, *holder.inputs[1:]).outputs[0] if holder else filters


@rule(root=("Conv", "ConvTranspose"))
def add_conv_bias(node: ir.Node, rw: Rewriter) -> Replacement:
    """A convolution without a bias -> one with a bias of zeros."""
    x, weights, *bias = node.inputs
    if any(bias):
        return None
    shape, dtype = rw.shape(node.outputs[0]), rw.dtype(node.outputs[0])
    channels = shape[rw.dialect.channel_axis] if shape else None
    if not isinstance(channels, int) or dtype is None or not dtype.is_floating_point():
        return Declined("it needs a float result with a fixed number of channels")
    return rw.like(node, x, weights, rw.tensor(np.zeros(channels), dtype)).outputs[0]


@rule(root=("FULLY_CONNECTED", "Gemm", "MatMul"), bit_exact=False)
def dense_to_conv(node: ir.Node, rw: Rewriter) -> Replacement:
    """A fully connected layer -> a 1x1 Conv over its rows, between Reshapes."""
    x, weights, bias = (*node.inputs, None)[:3]
    y, is_channels_first = node.outputs[0], rw.dialect.channel_axis == 1
    if rw.rank(weights) != 2:
        return None
    if not are_static(rw, x, weights, y):
        return NOT_FIXED
    if not (quantization_of(x) or _can_run(rw, "Conv", rw.dtype(x))):
        return Declined("there is no convolution for this type")
    transposed = not rw.attribute(node, "transB", 0)
    width, depth = _sizes(rw, weights)[:: -1 if transposed else 1]
    is_scaled = rw.attribute(node, "alpha", 1) != 1 or rw.attribute(node, "beta", 1) != 1
    if is_scaled or rw.attribute(node, "transA", 0) or (bias and rw.shape(bias) != (width,)):
        return Declined("it does more than a product with one bias for each output")
    if quantization_of(weights) and not (quantization_of(x) and bias):
        return Declined("integer weights need an integer input and a bias")
    if (filters := _as_filters(rw, weights, _laid_out(rw, width, depth, 1, 1), transposed)) is None:
        return Declined("the weights are not constant, with at most one scale for each output")
    rows = math.prod(_sizes(rw, y)) // width
    image = reshaped(rw, x, (1, 1, rows, depth) if rows > 1 else _laid_out(rw, 1, depth, 1, 1))
    if is_channels_first and rows > 1:
        image = rw.op("Transpose", image, perm=[0, 3, 1, 2])
    result = rw.op("Conv", image, filters, *[bias] * bool(bias))
    set_quantization(result, quantization_of(y))
    result = activated(rw, result, node)
    if is_channels_first and rows > 1:
        result = rw.op("Transpose", result, perm=[0, 2, 3, 1])
    return reshaped(rw, result, rw.shape(y))


@rule(root="Gemm", bit_exact=False)
def split_gemm(node: ir.Node, rw: Rewriter) -> Replacement:
    """Gemm -> MatMul and Add."""
    sides, bias = list(node.inputs[:2]), (*node.inputs, None)[2]
    if rw.dialect.activation(node) or rw.rank(sides[0]) != 2 or any(map(quantization_of, sides)):
        return Declined("it does more than a product and a sum")
    for index, flag in enumerate(("transA", "transB")):
        if rw.attribute(node, flag, 0):
            array = rw.constant(sides[index])
            flipped = rw.op("Transpose", sides[index], perm=[1, 0]) if array is None else None
            sides[index] = flipped if array is None else rw.tensor(np.ascontiguousarray(array.T))
    result = rw.op("MatMul", *sides)
    alpha, beta = (rw.attribute(node, name, 1) for name in ("alpha", "beta"))
    result = result if alpha == 1 else with_number(rw, "Mul", result, alpha)
    if bias is None or beta == 0:
        return result
    return rw.op("Add", result, bias if beta == 1 else with_number(rw, "Mul", bias, beta))


@rule(root="Conv", bit_exact=False)
def conv_in_2d(node: ir.Node, rw: Rewriter) -> Replacement:
    """A Conv along one axis -> one over an image of height 1."""
    x, weights, *bias = node.inputs
    if rw.rank(x) != 3 or rw.dialect.channel_axis != 1:
        return None
    if not are_static(rw, weights) or not (filters := _as_filters(rw, weights, _with_height(rw, weights))):
        return Declined("the weights are not constant")
    widened = {
        name: [1, *given]
        for name in ("kernel_shape", "strides", "dilations")
        if (given := rw.attribute(node, name))
    }
    if pads := rw.attribute(node, "pads"):
        widened["pads"] = [0, pads[0], 0, pads[1]]
    conv = rw.like(node, rw.op("Unsqueeze", x, axes=[2]), filters, *bias, **widened)
    return rw.op("Squeeze", conv.outputs[0], axes=[2])


def _with_height(rw: Rewriter, weights: ir.Value | None) -> tuple[int, ...]:
    *channels, length = _sizes(rw, weights)
    return *channels, 1, length


@rule(root=_MEANS, bit_exact=False)
def mean_to_pool(node: ir.Node, rw: Rewriter) -> Replacement:
    """A mean over height and width -> an AveragePool over the whole image."""
    x, shape, axes = node.inputs[0], rw.shape(node.inputs[0]), rw.ints(node, "axes")
    spatial = spatial_axes(rw, 4)
    if shape is None or len(shape) != 4 or sorted(axis % 4 for axis in axes or ()) != spatial:
        return None
    if wrappers.rescales(node, rw.dialect):
        return Declined("a pool cannot change the quantization")
    kernel, dtype = [shape[axis] for axis in spatial], rw.dtype(x)
    if not all(isinstance(size, int) for size in kernel):
        return NOT_FIXED
    if not _can_run(rw, "AveragePool", dtype):
        return Declined("there is no pool for this type")
    pooled = rw.op("AveragePool", x, kernel_shape=kernel)
    if rw.attribute(node, "keepdims", 1):
        return pooled
    if are_static(rw, node.outputs[0]):
        return reshaped(rw, pooled, rw.shape(node.outputs[0]))
    return rw.op("Squeeze", pooled, axes=spatial)


@rule(root=("GlobalAveragePool", "GlobalMaxPool"), bit_exact=False)
def expand_global_pool(node: ir.Node, rw: Rewriter) -> Replacement:
    """GlobalAveragePool -> ReduceMean, and GlobalMaxPool -> a MaxPool over the whole image."""
    x, shape = node.inputs[0], rw.shape(node.inputs[0])
    if shape is None:
        return Declined("the rank is not known")
    spatial = spatial_axes(rw, len(shape))
    if rw.kind(node) == "GlobalAveragePool":
        return rw.op("ReduceMean", x, axes=spatial, keepdims=1)
    kernel = [shape[axis] for axis in spatial]
    return rw.op("MaxPool", x, kernel_shape=kernel) if all(isinstance(k, int) for k in kernel) else NOT_FIXED


@rule(root=_MEANS, bit_exact=False)
def requantize_after_mean(node: ir.Node, rw: Rewriter) -> Replacement:
    """A mean that changes the quantization -> one at its input's scale, then that change. It rounds twice."""
    if quantization_of(node.inputs[0]) and wrappers.rescales(node, rw.dialect):
        axes, kept = rw.ints(node, "axes"), rw.attribute(node, "keepdims")
        if axes is None:
            return Declined("the axes are not constant")
        mean = rw.op("ReduceMean", node.inputs[0], axes=axes, keepdims=kept)
        return rw.op("QUANTIZE", mean, dtype=rw.dtype(node.outputs[0]))
    source = wrappers.dequantizer(node.inputs[0], rw.dialect)
    if source is None or not wrappers.rescales(node, rw.dialect):
        return None
    grid = source.inputs[1:]
    if rw.scalar(grid[0]) is None:
        return Declined("the input has more than one scale")
    mean = rw.like(node, *node.inputs).outputs[0]
    return rw.op(wrappers.DEQUANTIZE, rw.op(wrappers.QUANTIZE, mean, *grid), *grid)


RULES = (add_conv_bias, dense_to_conv, conv_in_2d, mean_to_pool, expand_global_pool)
