"""Collapses the arithmetic on shapes, using sizes that are known as symbols."""

from collections.abc import Hashable

import onnx_ir as ir

from graphfit.graph import kinds
from graphfit.passes import masks, reshapes
from graphfit.passes.registry import Pass
from graphfit.rewrite import Replacement, Rewriter, Step, rule


def merge_equal_sizes(rw: Rewriter) -> None:
    """Compute each size, or list of sizes, once, whichever tensor it is read from."""
    first: dict[Hashable, ir.Node] = {}
    for node in rw.nodes():
        if node.graph is None or len(node.outputs) != 1:
            continue
        fact = rw.facts[node.outputs[0]]
        if fact.data is None or fact.data.dtype != object or rw.kind(node) == "Identity":
            continue
        elements = tuple(fact.data.ravel().tolist())
        if None in elements:
            continue
        key = node.graph, fact.dtype, fact.shape, elements
        earlier = first.get(key)
        if earlier is None or earlier.graph is None:
            first[key] = node
        else:
            rw.replace(node, earlier.outputs)


@rule(root=["Shape", "Size"])
def measure_the_source(node: ir.Node, rw: Rewriter) -> Replacement:
    """Shape(Relu(x)) -> Shape(x), so that a result which is only measured need not be computed."""
    (value,) = node.inputs
    producer = rw.producer(value, *kinds.ELEMENTWISE)
    if producer is None or not rw.has_one_reader(value) or rw.shape(value) is None:
        return None
    source = next((each for each in producer.inputs if rw.shape(each) == rw.shape(value)), None)
    return source and rw.like(node, source).outputs


@rule(root="ReduceProd")
def size_from_shape(node: ir.Node, rw: Rewriter) -> Replacement:
    """ReduceProd(Shape(x)) -> Size(x)."""
    shape = rw.producer(node.inputs[0], "Shape")
    if shape is None or shape.attributes or rw.shape(node.outputs[0]) != ():
        return None
    return rw.op("Size", shape.inputs[0])


@rule(root="Unsqueeze")
def gather_as_list(node: ir.Node, rw: Rewriter) -> Replacement:
    """Unsqueeze(Gather(sizes, 1)) -> Gather(sizes, [1])."""
    gather = rw.producer(node.inputs[0], "Gather")
    if gather is None or not rw.has_one_reader(node.inputs[0]) or rw.shape(node.outputs[0]) != (1,):
        return None
    sizes, index = gather.inputs[0], rw.scalar(gather.inputs[1])
    return None if index is None else rw.like(gather, sizes, rw.tensor([index])).outputs


_STEPS: list[Step] = [
    merge_equal_sizes,
    measure_the_source,
    size_from_shape,
    gather_as_list,
    *reshapes.RULES,
    *masks.RULES,
]
SHAPES = Pass(
    "shape_optimization",
    "Collapse shape arithmetic, chains of Reshapes and the making of attention masks.",
    _STEPS,
    order=70,
    cleanup=[merge_equal_sizes, reshapes.fix_reshape_target, reshapes.merge_reshapes],
    aliases=["shape"],
)
