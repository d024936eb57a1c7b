"""OpenVINO runs a HardSigmoid as three kernels. For one number a channel, starting them is all their cost."""

import numpy as np
import onnx_ir as ir

from graphfit.passes.axes import own_producer
from graphfit.passes.linear import copy_is_costly, linear_at, rebuild
from graphfit.rewrite import Declined, Replacement, Rewriter, rule


@rule(root="HardSigmoid", bit_exact=False)
def clip_for_hard_sigmoid(node: ir.Node, rw: Rewriter) -> Replacement:
    """HardSigmoid(Conv(x)) -> Clip(Conv(x), 0, 1), with the slope and the offset in the convolution."""
    conv = own_producer(rw, node, node.inputs[0], "Conv")
    layer = linear_at(rw, conv) if conv and rw.opset >= 11 else None
    if conv is None or layer is None or rw.dtype(node.inputs[0]) != ir.DataType.FLOAT:
        return None
    if set((rw.shape(node.inputs[0]) or ())[2:]) != {1}:
        return None
    if refusal := copy_is_costly(rw, conv.inputs[1]):
        return refusal
    slope, offset = rw.attribute(node, "alpha", 0.2), rw.attribute(node, "beta", 0.5)
    bias = np.zeros(layer.outputs) if layer.bias is None else layer.bias
    result = rebuild(rw, layer, conv.inputs[0], slope * layer.weights, slope * bias + offset)
    if isinstance(result, Declined):
        return result
    return rw.op("Clip", result, rw.tensor(np.float32(0)), rw.tensor(np.float32(1)))
