"""Weight decay leaves some networks with channels that nothing writes to and nothing reads.

They are found from the weights alone, so dropping them is as right for any input as for the samples. Small
weights on one side are not enough: those may stand for a huge input, or for a tiny output.
"""

import dataclasses
from collections.abc import Container, Iterable

import numpy as np
import onnx_ir as ir

from graphfit.graph import kinds
from graphfit.passes.linear import LANES, Linear, linear_at
from graphfit.rewrite import Rewriter

_ONE_INPUT = (kinds.UNARY - {"Log", "Reciprocal"}) | {"Clip"}
# They can turn next to nothing into a number of the usual size.
_LIFTING = kinds.named("Acos Acosh Ceil Cos Cosh Exp Floor HardSigmoid Sigmoid Sign Softplus Sqrt")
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
    others: dict[ir.Node, None] = dataclasses.field(default_factory=dict)  # The nodes that are no layers.

    def axis_from_end(self, rank: int) -> int:
        return self.axis if self.axis < 0 else self.axis - rank

    def spans(self, array: np.ndarray, axis: int) -> bool:
        """Whether a constant has an entry for each channel along `axis`, which is negative."""
        return array.ndim >= -axis and array.shape[axis] == self.channels


def _keeps_channels(rw: Rewriter, node: ir.Node, axis: int, rank: int) -> bool:
    kind = rw.kind(node)
    if kind == "ReduceMean":
        axes = {each % rank for each in rw.ints(node, "axes") or [0]}
        return axes.isdisjoint({0, axis % rank})
    if not node.outputs or rw.rank(node.outputs[0]) != rank:  # A constant may add axes ahead of the channels.
        return False
    if kind in _POOLS:
        return len(node.outputs) == 1 and axis == rw.dialect.channel_axis
    if kind in ("Div", "PRelu"):
        return rw.constant(node.inputs[1]) is not None
    return kind in _ONE_INPUT or kind in ("Add", "Mul", "Sub")


def _tied_by(rw: Rewriter, node: ir.Node, value: ir.Value, bundle: _Bundle) -> list[ir.Value] | None:
    """The tensors that must lose what `value` loses, since `node` makes or reads it. None if it cannot."""
    layer, is_maker = linear_at(rw, node), value in node.outputs
    if layer is None:
        operands = [each for each in node.inputs if each and rw.constant(each) is None]
        rank, *other_ranks = set(map(rw.rank, operands)) or [None]
        if not rank or other_ranks or not _keeps_channels(rw, node, bundle.axis, rank):
            return None
        bundle.others[node] = None
        return [*operands, node.outputs[0]]
    if {layer.input_axis, layer.output_axis} != {bundle.axis % layer.rank}:
        return None
    if layer.is_dense:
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


def _relative(sizes: np.ndarray, typical: np.ndarray | slice = slice(None)) -> np.ndarray:
    """As shares of the root mean square of the `typical` channels."""
    return sizes / max(np.sqrt(np.mean(sizes[typical] ** 2)), 1e-300)


def _largest_share(sizes: Iterable[np.ndarray]) -> np.ndarray:
    return np.max([*map(_relative, sizes)], axis=0)


def _weight_sizes(layer: Linear, of_outputs: bool) -> np.ndarray:
    rows = np.moveaxis(layer.weights, _channel_axis(layer, of_outputs), 0)
    return np.linalg.norm(rows.reshape(len(rows), -1).astype(np.float64), axis=1)


def _constant_sizes(rw: Rewriter, bundle: _Bundle, node: ir.Node) -> np.ndarray | None:
    """For arithmetic with a constant: the most that it adds to each channel, or multiplies it by."""
    array = next((each for each in map(rw.constant, node.inputs) if each is not None), None)
    if array is None or rw.kind(node) not in kinds.ARITHMETIC:
        return None
    sizes = np.abs(array, dtype=np.float64) ** (-1 if rw.kind(node) == "Div" else 1)
    axis = bundle.axis_from_end(rw.rank(node.outputs[0]) or 0)
    rows = np.moveaxis(sizes, axis, 0) if bundle.spans(array, axis) else sizes[None]
    return np.broadcast_to(rows.max(axis=tuple(range(1, rows.ndim)), initial=0), bundle.channels)


def _lift(rw: Rewriter, bundle: _Bundle, node: ir.Node) -> np.ndarray | None:
    """What the channels come to after `node` where they were next to zero, unless they stay so."""
    kind = rw.kind(node)
    if kind in ("Add", "Sub"):
        return _constant_sizes(rw, bundle, node)
    if kind == "Clip":
        low, high = (*map(rw.scalar, node.inputs[1:]), None, None)[:2]
        is_lifted = rw.attribute(node, "min", low or 0) > 0 or rw.attribute(node, "max", high or 0) < 0
    else:
        is_lifted = kind in _LIFTING
    return np.ones(bundle.channels) if is_lifted else None


def _is_gate(rw: Rewriter, node: ir.Node, lifting: Container[ir.Node | None]) -> bool:
    """Whether its result only scales a tensor that may be faint, as in Gelu or squeeze-and-excitation."""
    product = rw.sole_reader(node.outputs[0], "Mul")
    other = product.inputs[product.inputs[0] is node.outputs[0]] if product else None
    return other is not None and rw.constant(other) is None and other.producer() not in lifting


def _on_the_way(rw: Rewriter, bundle: _Bundle) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The sizes of what is added to the channels before they are read, and of what they are multiplied by."""
    layers = (*bundle.writers.values(), *bundle.depthwise.values())
    offsets = [np.abs(layer.bias, dtype=np.float64) for layer in layers if layer.bias is not None]
    factors = [_weight_sizes(layer, of_outputs=True) for layer in bundle.depthwise.values()]
    lifts = {node: lift for node in bundle.others if (lift := _lift(rw, bundle, node)) is not None}
    for node in bundle.others:
        if node in lifts:
            (factors if _is_gate(rw, node, lifts) else offsets).append(lifts[node])
        elif (sizes := _constant_sizes(rw, bundle, node)) is not None:
            factors.append(np.maximum(sizes, 1) if rw.kind(node) == "PRelu" else sizes)
    return offsets or [np.zeros(bundle.channels)], factors


@np.errstate(all="ignore")
def _kept(rw: Rewriter, bundle: _Bundle) -> np.ndarray:
    """The channels that are in use, filled up to whole lanes."""
    written = _largest_share(_weight_sizes(layer, of_outputs=True) for layer in bundle.writers.values())
    read = _largest_share(_weight_sizes(layer, of_outputs=False) for layer in bundle.readers.values())
    use = np.maximum(written, read) / _FAINT
    offsets, factors = _on_the_way(rw, bundle)
    gain = np.prod([np.maximum(_relative(each, use > 1), 1) for each in factors], axis=0)
    carried = np.maximum(written / _LOST_SIGNAL, _largest_share(offsets) / _LOST_OFFSET)
    use = np.maximum(use, carried * gain * read)
    count = np.count_nonzero(use > 1) if np.isfinite(use).all() else bundle.channels
    return np.sort(np.argsort(-use, kind="stable")[: max(count + -count % LANES, 1)])


def _thinned(
    rw: Rewriter, node: ir.Node, operands: list[ir.Value | None], bundle: _Bundle, kept: np.ndarray
) -> ir.Value:
    def thinned_constant(value: ir.Value | None, axis: int) -> ir.Value | None:
        array = rw.constant(value)
        return value if array is None or not bundle.spans(array, axis) else rw.tensor(array.take(kept, axis))

    layer = bundle.writers.get(node) or bundle.depthwise.get(node) or bundle.readers.get(node)
    if layer is None:
        if rw.kind(node) in kinds.ARITHMETIC:
            axis = bundle.axis_from_end(rw.rank(node.outputs[0]) or 0)
            operands = [thinned_constant(value, axis) for value in operands]
        return rw.like(node, *operands).outputs[0]
    weights = layer.weights
    if node in bundle.readers:
        weights = weights.take(kept, _channel_axis(layer, of_outputs=False))
    if node.outputs[0] in bundle.values:
        weights = weights.take(kept, _channel_axis(layer, of_outputs=True))
        operands[2:] = [thinned_constant(value, -1) for value in operands[2:]]
    groups = {"group": len(kept)} if node in bundle.depthwise and "group" in node.attributes else {}
    return rw.like(node, operands[0], layer.stored(rw, weights), *operands[2:], **groups).outputs[0]


def drop_idle_channels(rw: Rewriter) -> None:
    """Layers lose the channels whose weights are next to zero, both where they are written and read."""
    graph, seen = rw.model.graph, set[ir.Value]()
    for start in graph:
        layer = linear_at(rw, start)
        bundle = _bundle_from(rw, layer, seen) if layer and layer.is_dense else None
        if bundle is None or len(kept := _kept(rw, bundle)) == bundle.channels:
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
