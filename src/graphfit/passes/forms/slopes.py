"""OpenVINO appends a PRelu to the convolution before it, where it costs more than a pass of its own."""

import numpy as np
import onnx_ir as ir

from graphfit.rewrite import Declined, Replacement, Rewriter, rule


@rule(root="PRelu", bit_exact=False)
def spell_out_prelu(node: ir.Node, rw: Rewriter) -> Replacement:
    """PRelu(x, a) -> x + min(x, 0) * (a - 1), for a slope that differs from channel to channel."""
    x, slopes = node.inputs[0], rw.constant(node.inputs[1])
    if slopes is None or slopes.size == 1 or slopes.dtype != np.float32:
        return None
    if rw.opset < 8:
        return Declined("Min does not broadcast before opset 8")
    # This turns -inf into NaN. With max(x, 0) in the place of x, OpenVINO would turn NaN into 0.
    below = rw.op("Min", x, rw.tensor(np.float32(0)))
    return rw.op("Add", x, rw.op("Mul", below, rw.tensor(slopes - 1)))
