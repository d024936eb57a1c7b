"""BlazeFace and its kin pad a residual with channels of zeros. The layers before can write those for free."""

import numpy as np
import onnx_ir as ir

from graphfit.formats.tflite.attributes import op_of
from graphfit.passes.linear import LANES
from graphfit.rewrite import Rewriter

_KEEPING_ZEROS = ("ADD", "DEPTHWISE_CONV_2D", "MAX_POOL_2D", "RELU", "RELU6")


def _channels(rw: Rewriter, value: ir.Value | None) -> int:
    shape = rw.shape(value) if rw.dtype(value) == ir.DataType.FLOAT else None
    return shape[3] if shape and len(shape) == 4 and isinstance(shape[3], int) else 0


def _added_channels(rw: Rewriter, node: ir.Node) -> int:
    """Zero unless all that `node` does is append channels of zeros."""
    pads = rw.ints(node, "pads") if op_of(node) == "PAD" and _channels(rw, node.inputs[0]) else None
    return pads[-1] if pads and not any(pads[:-1]) else 0


def _data(node: ir.Node) -> list[ir.Value | None]:
    return list(node.inputs if op_of(node) == "ADD" else node.inputs[:1])


def _can_widen(rw: Rewriter, node: ir.Node) -> bool:
    op = op_of(node)
    if op == "PAD":
        return _added_channels(rw, node) > 0
    if op in ("CONV_2D", "DEPTHWISE_CONV_2D"):
        arrays = [rw.constant(value) for value in node.inputs[1:]]
        is_plain = op != "CONV_2D" or rw.attribute(node, "group", 1) == 1
        return is_plain and len(arrays) == 2 and all(a is not None and a.dtype == np.float32 for a in arrays)
    return op in _KEEPING_ZEROS


def _alike(rw: Rewriter, start: ir.Value, extra: int) -> list[ir.Value] | None:
    """The tensors that must get `extra` channels if `start` does. None if one of them cannot."""
    found = [start]
    for value in found:
        maker = value.producer()
        if maker is None or value.is_graph_output() or _channels(rw, value) != _channels(rw, start):
            return None
        for node in (maker, *value.consumers()):
            is_too_narrow = node is not maker and 0 < _added_channels(rw, node) < extra
            if node.graph is not maker.graph or is_too_narrow or not _can_widen(rw, node):
                return None
            for each in (*_data(node), *node.outputs) if op_of(node) in _KEEPING_ZEROS else ():
                found += [each] if each and each not in found else []
    return found


def _widened(
    rw: Rewriter, node: ir.Node, data: list[ir.Value | None], gained: int, given: int
) -> ir.Value | None:
    """The result of `node` with `given` more channels, for `data` that have `gained` more."""
    op = op_of(node)
    if op == "PAD":
        left = _added_channels(rw, node) + given - gained
        return rw.op("Pad", data[0], pads=[0] * 7 + [left]) if left else data[0]
    if op in ("CONV_2D", "DEPTHWISE_CONV_2D"):
        weights, bias = (np.asarray(rw.constant(value)) for value in node.inputs[1:])
        weights = np.pad(weights, [(0, given * (op == "CONV_2D")), (0, 0), (0, 0), (0, gained)])
        data = [*data, rw.tensor(weights), rw.tensor(np.pad(bias, (0, given)))]
    return rw.like(node, *data).outputs[0]


def absorb_channel_pads(rw: Rewriter) -> None:
    """PAD(f(x)) -> f(x) with more channels, where those fill lanes that the engine computes anyway."""
    graph = rw.model.graph
    for pad in graph:
        x, extra = pad.inputs[0] if pad.inputs else None, _added_channels(rw, pad)
        group = _alike(rw, x, extra) if x and 0 < extra <= -_channels(rw, x) % LANES else None
        if group is None:
            continue
        twins: dict[ir.Value | None, ir.Value | None] = {}
        touched = {node for value in group for node in (value.producer(), *value.consumers())}
        for node in [each for each in graph if each in touched]:
            data, is_inside = _data(node), node.outputs[0] in group
            with rw.before(node):
                operands = [twins.get(value, value) for value in data]
                result = _widened(rw, node, operands, extra * (data[0] in twins), extra * is_inside)
                if is_inside:
                    twins[node.outputs[0]] = result
                else:
                    rw.replace(node, [result])
