"""Engines resize a pixel's channels at once, so they are slow where those do not fill a vector."""

import numpy as np
import onnx_ir as ir

from graphfit.passes.linear import LANES
from graphfit.rewrite import Replacement, Rewriter, rule

_DOUBLING = np.array([[0.25, 0.75, 0], [0, 0.75, 0.25]], np.float32)  # [new pixel, old neighbour]


def _doubled_across(rw: Rewriter, x: ir.Value | None, width: int, channels: int) -> ir.Value:
    """Each pair of new pixels comes as the channels of one."""
    left, right = (rw.op("Slice", x, starts=[at], ends=[at + 1], axes=[2]) for at in (0, width - 1))
    weights = np.einsum("pt,oi->poti", _DOUBLING, np.eye(channels, dtype=np.float32))
    return rw.op(
        "Conv", rw.op("Concat", left, x, right, axis=2), rw.tensor(weights.reshape(-1, 1, 3, channels))
    )


@rule(root="RESIZE_BILINEAR", bit_exact=False)
def resize_whole_rows(node: ir.Node, rw: Rewriter) -> Replacement:
    """A bilinear Resize of few channels -> one across, and one down whose channels are whole rows."""
    x = node.inputs[0]
    if rw.dtype(x) != ir.DataType.FLOAT:
        return None
    shapes = (rw.shape(x) or ())[1:], (rw.shape(node.outputs[0]) or ())[1:3]
    sizes = [size for shape in shapes for size in shape if isinstance(size, int)]
    if len(sizes) != 5:
        return None
    height, width, channels, new_height, new_width = sizes
    if channels >= LANES or new_height <= height or new_width <= width:
        return None

    def resized(value: ir.Value | None, *sides: int) -> ir.Value:
        return rw.like(node, value, rw.tensor(np.array(sides, np.int32))).outputs[0]

    is_centred = rw.attribute(node, "coordinate_transformation_mode") == "half_pixel"
    is_doubled = is_centred and new_width == 2 * width
    wide = _doubled_across(rw, x, width, channels) if is_doubled else resized(x, height, new_width)
    rows = resized(rw.op("Reshape", wide, shape=[-1, height, 1, new_width * channels]), new_height, 1)
    return rw.op("Reshape", rows, shape=[-1, new_height, new_width, channels])
