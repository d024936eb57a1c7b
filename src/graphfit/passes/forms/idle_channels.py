"""Weight decay leaves some networks with channels that nothing writes to and nothing reads.

They are found from the weights alone, so dropping them is as right for any input as for the samples. Small
weights on one side are not enough: those may stand for a huge input, or for a tiny output.
"""

import dataclasses

import numpy as np
import onnx_ir as ir

from graphfit.graph import kinds
from graphfit.passes.linear import Linear, linear_at
from graphfit.passes.tflite.convolutions import LANES
from graphfit.rewrite import Rewriter

_ONE_INPUT = (kinds.UNARY - {"Log", "Reciprocal"}) | {"Clip"}
_POOLS = ("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool")
# Shares of a typical channel's weights.
_FAINT = 1e-2  # On each side.
_LOST_SIGNAL = 1e-6  # From input to output.
_LOST_OFFSET = 2e-5  # From a bias to the output.


@dataclasses.dataclass
class _Bundle:
    """Tensors that have the same channels, and the layers around them."""

    axis: int
    channels: int
    values: dict[ir.Value, None] = dataclasses.field(default_factory=dict)
    writers: dict[ir.Node, Linear] = dataclasses.field(default_factory=dict)
    readers: dict[ir.Node, Linear] = dataclasses.field(default_factory=dict)
    depthwise: dict[ir.Node, Linear] = dataclasses.field(default_factory=dict)


def _keeps_channels(rw: Rewriter, node: ir.Node, axis: int) -> bool:
    kind, rank = rw.kind(node), rw.rank(node.inputs[0])
    if kind == "ReduceMean" and rank:
        axes = {each % rank for each in rw.ints(node, "axes") or [0]}
        return axes.isdisjoint({0, axis % rank})
    if kind in _POOLS:
        return bool(rank) and len(node.outputs) == 1 and axis == rw.dialect.channel_axis
    if kind in ("Div", "PRelu"):
        return rw.constant(node.inputs[1]) is not None
    return kind in _ONE_INPUT or kind in ("Add", "Mul", "Sub")


def _tied_by(rw: Rewriter, node: ir.Node, value: ir.Value, bundle: _Bundle) -> list[ir.Value] | None:
    """The tensors that must lose what `value` loses, since `node` makes or reads it. None if it cannot."""
    layer, is_maker = linear_at(rw, node), value in node.outputs
    if layer is None:
        operands = [each for each in node.inputs if each and rw.constant(each) is None]
        is_aligned = len(set(map(rw.rank, operands))) == 1
        return [*operands, node.outputs[0]] if is_aligned and _keeps_channels(rw, node, bundle.axis) else None
    if {layer.input_axis, layer.output_axis} != {bundle.axis % layer.rank}:
        return None
    if layer.groups == 1:
        (bundle.writers if is_maker else bundle.readers)[node] = layer
        return []
    bundle.depthwise[node] = layer
    is_depthwise = layer.kind == "Conv" and layer.groups == layer.inputs == layer.outputs
    return [*filter(None, node.inputs[:1]), node.outputs[0]] if is_depthwise else None


def _bundle_from(rw: Rewriter, layer: Linear, seen: set[ir.Value]) -> _Bundle | None:
    bundle = _Bundle(-1 if layer.output_axis == layer.rank - 1 else layer.output_axis, layer.outputs)
    pending = [layer.node.outputs[0]]
    while pending:
        if (value := pending.pop()) in bundle.values:
            continue
        maker, shape = value.producer(), rw.shape(value) or ()
        if maker is None or value in seen or value.is_graph_output():
            return None
        seen.add(value)
        bundle.values[value] = None
        if len(shape) < 2 or shape[bundle.axis] != bundle.channels:
            return None
        for node in (maker, *value.consumers()):
            tied = _tied_by(rw, node, value, bundle) if node.graph is rw.model.graph else None
            if tied is None:
                return None
            pending += tied
    return bundle if bundle.readers else None


def _channel_axis(layer: Linear, of_outputs: bool) -> int:
    return int(of_outputs != layer.outputs_first)


def _relative(sizes: list[np.ndarray]) -> np.ndarray:
    """Each channel's largest share of the root mean square, over some layers."""
    return np.max([each / max(np.sqrt(np.mean(each**2)), 1e-300) for each in sizes], axis=0)


def _weight_sizes(layer: Linear, of_outputs: bool) -> np.ndarray:
    rows = np.moveaxis(layer.weights, _channel_axis(layer, of_outputs), 0)
    return np.linalg.norm(rows.reshape(len(rows), -1).astype(np.float64), axis=1)


def _kept(bundle: _Bundle) -> np.ndarray:
    """The channels that are in use, filled up to whole lanes."""
    written = _relative([_weight_sizes(layer, True) for layer in bundle.writers.values()])
    read = _relative([_weight_sizes(layer, False) for layer in bundle.readers.values()])
    layers = (*bundle.writers.values(), *bundle.depthwise.values())
    biases = [np.abs(layer.bias, dtype=np.float64) for layer in layers if layer.bias is not None]
    offset = _relative(biases or [np.zeros(bundle.channels)])
    use = np.max(
        [written / _FAINT, read / _FAINT, written * read / _LOST_SIGNAL, offset * read / _LOST_OFFSET], axis=0
    )
    count = bundle.channels - np.count_nonzero(use <= 1)
    return np.sort(np.argsort(-use, kind="stable")[: max(count + -count % LANES, 1)])


def _thinned(
    rw: Rewriter, node: ir.Node, operands: list[ir.Value | None], bundle: _Bundle, kept: np.ndarray
) -> ir.Value:
    def thinned_constant(value: ir.Value | None, axis: int) -> ir.Value | None:
        array = rw.constant(value)
        if array is None or array.ndim < -axis or array.shape[axis] != bundle.channels:
            return value
        return rw.tensor(array.take(kept, axis))

    layer = bundle.writers.get(node) or bundle.depthwise.get(node) or bundle.readers.get(node)
    if layer is None:
        if rw.kind(node) in kinds.ARITHMETIC:
            axis = bundle.axis if bundle.axis < 0 else bundle.axis - (rw.rank(node.outputs[0]) or 0)
            operands = [thinned_constant(value, axis) for value in operands]
        return rw.like(node, *operands).outputs[0]
    weights = layer.weights
    if node in bundle.readers:
        weights = weights.take(kept, _channel_axis(layer, False))
    if node.outputs[0] in bundle.values:
        weights = weights.take(kept, _channel_axis(layer, True))
        operands[2:] = [thinned_constant(value, -1) for value in operands[2:]]
    groups = {"group": len(kept)} if node in bundle.depthwise and "group" in node.attributes else {}
    return rw.like(node, operands[0], layer.stored(rw, weights), *operands[2:], **groups).outputs[0]


def drop_idle_channels(rw: Rewriter) -> None:
    """Layers lose the channels whose weights are next to zero, both where they are written and read."""
    graph, seen = rw.model.graph, set[ir.Value]()
    for start in graph:
        layer = linear_at(rw, start)
        bundle = _bundle_from(rw, layer, seen) if layer and layer.groups == 1 else None
        if bundle is None or len(kept := _kept(bundle)) == bundle.channels:
            continue
        twins: dict[ir.Value | None, ir.Value] = {}
        touched = {*bundle.readers, *(value.producer() for value in bundle.values)}
        for node in [each for each in graph if each in touched]:
            with rw.before(node):
                result = _thinned(rw, node, [twins.get(value, value) for value in node.inputs], bundle, kept)
                if node.outputs[0] in bundle.values:
                    twins[node.outputs[0]] = result
                else:
                    rw.replace(node, [result])
        seen.update(twins.values())
