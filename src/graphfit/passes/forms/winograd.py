"""Winograd's way to convolve with fewer products, along one axis. The CPU engines have no such kernel.

Each tile of inputs is evaluated as a polynomial at a few points. One product for each point then does the
work of many taps, and a last small product turns the points into a tile of outputs.
"""

import math

import numpy as np
import onnx_ir as ir

from graphfit.passes.linear import Linear, linear_at
from graphfit.rewrite import Declined, Replacement, Rewriter, rule

_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)  # And infinity. With more, float32 rounding would show.
_TILE = 4  # Outputs.
_LEAST_CHANNELS = 128  # With fewer, moving the tiles costs more than the products saved.
_LEAST_TILES = 32  # With fewer, the time goes into reading the weights, which grow.


def _evaluation(points: int, coefficients: int) -> np.ndarray:
    finite = np.vander(_POINTS[: points - 1], coefficients, increasing=True)
    return np.vstack([finite, np.eye(coefficients)[-1]])


def _is_plain(rw: Rewriter, layer: Linear) -> bool:
    node = layer.node
    steps = [*rw.attribute(node, "strides", []), *rw.attribute(node, "dilations", [])]
    is_stated = rw.attribute(node, "auto_pad", "NOTSET") in ("NOTSET", "VALID")
    return layer.groups == 1 and layer.weights.dtype == np.float32 and set(steps) <= {1} and is_stated


@rule(root="Conv", bit_exact=False)
def convolve_by_tiles(node: ir.Node, rw: Rewriter) -> Replacement:
    """A wide Conv of 3 to 5 taps -> a Conv of one tap with a group for each point, between two products."""
    layer, shape = linear_at(rw, node), rw.shape(node.inputs[0])
    if layer is None or shape is None or rw.dialect.channel_axis != 1 or not _is_plain(rw, layer):
        return None
    kernel, sides = layer.weights.shape[2:], [size for size in shape[2:] if isinstance(size, int)]
    fitting = [axis for axis, taps in enumerate(kernel) if 3 <= taps <= len(_POINTS) + 2 - _TILE]
    if not fitting or min(layer.inputs, layer.outputs) < _LEAST_CHANNELS:
        return None
    if len(sides) != len(kernel):
        return Declined("the size of the input is free")
    axis, pads = fitting[-1], np.reshape(rw.attribute(node, "pads", [0] * 2 * len(kernel)), (2, -1))
    results = (sides + pads.sum(axis=0) - kernel + 1).tolist()
    if set(kernel[axis + 1 :]) - {1} or set(results[axis + 1 :]) - {1}:
        return None
    if math.prod(results) < _LEAST_TILES * _TILE:
        return Declined("the input is too small")
    return _tiled(rw, layer, sides, results, pads, axis)


def _tiled(
    rw: Rewriter, layer: Linear, sides: list[int], results: list[int], pads: np.ndarray, axis: int
) -> ir.Value:
    """All axes after `axis` have size 1. With channels last, the tiles then need no transposing."""
    rank, taps, tiles = layer.rank, layer.weights.shape[2 + axis], -(-results[axis] // _TILE)
    points, (before, after) = _TILE + taps - 1, pads[:, axis].tolist()
    to_last, to_first = [0, *range(2, rank), 1], [0, rank - 1, *range(1, rank - 1)]

    def times(matrix: np.ndarray, x: ir.Value, channels: int) -> ir.Value:
        return rw.op(
            "MatMul", rw.tensor(np.float32(matrix)), rw.op("Reshape", x, shape=[-1, points, channels])
        )

    def shaped(x: ir.Value, outer: list[int], length: int, channels: int) -> ir.Value:
        return rw.op("Reshape", x, shape=[-1, *outer[:axis], length, *outer[axis + 1 :], channels])

    x = rw.op("Transpose", layer.node.inputs[0], perm=to_last)
    if (after := after + -results[axis] % _TILE) or before:
        widths = np.zeros((2, rank), np.int64)
        widths[:, 1 + axis] = before, after
        x = rw.op("Pad", x, pads=widths.ravel().tolist())
    positions = np.add.outer(_TILE * np.arange(tiles), np.arange(points)).ravel()
    x = rw.op("Gather", x, rw.tensor(positions), axis=1 + axis)
    x = times(np.linalg.inv(_evaluation(points, points)).T, x, layer.inputs)
    x = rw.op("Transpose", shaped(x, sides, tiles, points * layer.inputs), perm=to_first)

    weights = np.tensordot(_evaluation(points, taps), layer.weights, (1, 2 + axis))
    weights = np.expand_dims(weights.reshape(-1, *weights.shape[2:]), 2 + axis).astype(np.float32)
    operands = [x, rw.tensor(weights)]
    if layer.bias is not None:  # What the point 1 holds reaches all outputs of its tile alike.
        operands.append(rw.tensor(np.outer(np.arange(points) == 1, layer.bias).ravel().astype(np.float32)))
    other_pads = pads * (np.arange(rank - 2) != axis)
    y = rw.op("Conv", *operands, group=points, pads=other_pads.ravel().tolist())

    y = times(_evaluation(points, _TILE).T, rw.op("Transpose", y, perm=to_last), layer.outputs)
    y = shaped(y, results, tiles * _TILE, layer.outputs)
    if results[axis] % _TILE:
        y = rw.op("Slice", y, starts=[0], ends=[results[axis]], axes=[1 + axis])
    return rw.op("Transpose", y, perm=to_first)
