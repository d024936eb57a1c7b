"""A graph as the ops that can be placed one by one, each with the nodes that only serve it."""

import dataclasses
from collections import Counter
from typing import NamedTuple

import onnx_ir as ir

from graphfit.graph import walk, wrappers
from graphfit.graph.quantization import quantization_of
from graphfit.graph.wrappers import DEQUANTIZE, QUANTIZE
from graphfit.rewrite import Rewriter
from graphfit.targets.described.op import Describer, Op


@dataclasses.dataclass(eq=False)
class Unit:
    node: ir.Node
    nodes: list[ir.Node]  # With those that hold its constants, or that mark it as quantized.
    op: Op
    is_wrapped: bool  # A float op between Dequantize and Quantize nodes, which stands for an integer op.

    @property
    def name(self) -> str:
        return self.node.name or ""


class Flow(NamedTuple):
    """A tensor that may have to cross. The host counts as one more unit, after the last."""

    value: ir.Value
    source: int
    sinks: tuple[int, ...]


def _quantizers(rw: Rewriter, node: ir.Node) -> list[ir.Node] | None:
    """If `node` stands for an integer op, the nodes that round its results, with any clamp ahead of them."""
    dialect = rw.dialect
    sources = [(value, wrappers.dequantizer(value, dialect)) for value in node.inputs if value is not None]
    if not any(source for _, source in sources) or dialect.kind(node) in (QUANTIZE, DEQUANTIZE):
        return None
    data = [
        source for value, source in sources if rw.is_float(value) and not wrappers.is_constant(value, dialect)
    ]
    if not data or not all(source and quantization_of(source.inputs[0]) is None for source in data):
        return None
    found = []
    for value in (each for each in node.outputs if each.name and rw.is_float(each)):
        clamp = wrappers.sole_reader(value, dialect, "Relu", "Clip")
        rounding = wrappers.sole_reader(clamp.outputs[0] if clamp else value, dialect, QUANTIZE)
        if rounding is None:
            return None
        found += [clamp, rounding] if clamp else [rounding]
    settings = (value for each in found for value in each.inputs[1:] if value is not None)
    return found if all(wrappers.is_constant(value, dialect) for value in settings) else None


def _claim_inputs(rw: Rewriter, node: ir.Node, with_dequantizers: bool) -> list[ir.Node]:
    """The nodes that hold the constants of `node`. It gets its own copy of one that others read too."""
    claimed = []
    for index, value in enumerate(node.inputs):
        holder = None if value is None else value.producer()
        if holder is None:
            continue
        if wrappers.holds_constant(holder, rw.dialect) or (
            with_dequantizers and rw.kind(holder) == DEQUANTIZE
        ):
            if not rw.has_one_reader(value):
                with rw.before(node):
                    holder = rw.like(holder, *holder.inputs)
                node.replace_input_with(index, holder.outputs[0])
            claimed += [*_claim_inputs(rw, holder, False), holder]
    return claimed


def _give_constant_outputs_a_node(rw: Rewriter) -> None:
    graph = rw.model.graph
    for value in [each for each in dict.fromkeys(graph.outputs) if each.producer() is None]:
        if not value.is_graph_input():
            with rw.after(value):
                has_identity = rw.dialect.supports("Identity")
                result = (
                    rw.op("Identity", value)
                    if has_identity
                    else rw.op("Reshape", value, shape=rw.shape(value))
                )
            graph.outputs[:] = [result if each is value else each for each in graph.outputs]
            value.name, result.name = result.name, value.name


def find_units(rw: Rewriter, describer: Describer) -> list[Unit]:
    """In running order. Each node of the main graph ends up in one unit."""
    _give_constant_outputs_a_node(rw)
    graph, groups, owned = rw.model.graph, {}, set[ir.Node]()
    marks = ("Constant", "Variable", QUANTIZE, DEQUANTIZE)
    # The marks come last, and readers first among them, so that those which serve an op are taken by then.
    ops = [node for node in graph if rw.dialect.kind(node) not in marks]
    for node in ops + [node for node in reversed(graph) if rw.dialect.kind(node) in marks]:
        if node not in owned:
            after = _quantizers(rw, node)
            nodes = [*_claim_inputs(rw, node, after is not None), node]
            for each in after or ():
                nodes += [*_claim_inputs(rw, each, False), each]
            groups[node] = nodes, after is not None
            owned.update(nodes)
    units = []
    if describer.sized is not rw.facts:
        describer.sized.infer_graph(graph)
    for node in graph:
        if node in groups:
            nodes, is_wrapped = groups[node]
            op = describer.op(node)
            if is_wrapped:
                sources = (each.inputs[0] for each in nodes if rw.kind(each) == DEQUANTIZE and each.inputs[0])
                stored = next(t for t in map(describer.tensor, sources) if not t.is_constant)
                op = op._replace(precision=stored.dtype)
            units.append(Unit(node, nodes, op, is_wrapped))
    return units


def flows_between(units: list[Unit], graph: ir.Graph) -> list[Flow]:
    host = len(units)
    owner = {node: index for index, unit in enumerate(units) for node in unit.nodes}
    sinks: dict[ir.Value, dict[int, None]] = {}
    for node, index in owner.items():
        for value in walk.values_read(node):
            sinks.setdefault(value, {})[index] = None
    for value in graph.outputs:
        sinks.setdefault(value, {})[host] = None
    flows = []
    for value, readers in sinks.items():
        producer = value.producer()
        source = host if producer is None else owner[producer]
        readers.pop(source, None)
        if readers and (producer is not None or value.is_graph_input()):
            flows.append(Flow(value, source, tuple(readers)))
    return flows


def leaders(flows: list[Flow], host: int) -> dict[int, int]:
    """For each unit whose only data is a result that nothing else reads, the unit that makes that."""
    entering = Counter(sink for flow in flows for sink in flow.sinks)
    private = ((flow.sinks[0], flow.source) for flow in flows if len(flow.sinks) == 1)
    return {sink: source for sink, source in private if entering[sink] == 1 and host not in (sink, source)}
