"""Computes and stores each thing once."""

import hashlib
from collections import ChainMap
from collections.abc import Hashable

import numpy as np
import onnx_ir as ir

from graphfit.graph import kinds, walk
from graphfit.graph.identity import attributes_key
from graphfit.graph.origin import set_origin
from graphfit.graph.quantization import quantization_of
from graphfit.passes.registry import Pass
from graphfit.passes.tflite.convolutions import is_bias
from graphfit.rewrite import Rewriter

_SAMPLED_ELEMENTS = 64


def merge_equal_constants(rw: Rewriter) -> None:
    """Keep one of each set of initializers that are equal bit for bit. TFLite's biases stay apart."""
    for graph in dict.fromkeys(node.graph for node in rw.nodes()):
        assert graph is not None
        alike: dict[Hashable, list[ir.Value]] = {}
        for value in graph.initializers.values():
            array = None if value.is_graph_output() or is_bias(value) else rw.constant(value)
            if array is not None:
                # Weights that differ do so within a few elements, and are then never read in full.
                sample = (
                    array
                    if array.size <= _SAMPLED_ELEMENTS
                    else array.flat[:: array.size // _SAMPLED_ELEMENTS]
                )
                key = array.dtype, array.shape, sample.tobytes(), quantization_of(value)
                alike.setdefault(key, []).append(value)
        for values in alike.values():
            kept: dict[bytes, ir.Value] = {}
            for value in values if len(values) > 1 else ():
                first = kept.setdefault(_digest(rw.constant(value)), value)
                if first is not value:
                    rw.replace_constant(value, first)


def _digest(array: np.ndarray | None) -> bytes:
    assert array is not None
    if array.size <= _SAMPLED_ELEMENTS:
        return b""  # The sample was all of it.
    return hashlib.sha256(np.ascontiguousarray(array).view(np.uint8).data).digest()


def merge_equal_nodes(rw: Rewriter) -> None:
    """Keep the first of the nodes that apply one op to the same values. Random and unknown ops all stay."""
    for graph in walk.root_graphs(rw.model):
        _merge_in(rw, graph, ChainMap())


def _merge_in(rw: Rewriter, graph: ir.Graph, outer: ChainMap[Hashable, ir.Node]) -> None:
    seen: dict[Hashable, ir.Node] = {}
    for node in graph:
        if inner_graphs := walk.subgraphs(node):
            for inner in inner_graphs:
                _merge_in(rw, inner, outer.new_child(seen))
            continue
        inputs = node.inputs
        if inputs and inputs[0] is not None and walk.use_count(inputs[0]) == 1:
            continue
        kind = rw.kind(node)
        operands = frozenset(inputs) if kind in kinds.COMMUTATIVE else inputs
        named = len(node.outputs) == 1 or tuple(bool(value.name) for value in node.outputs)
        # In TFLite, only the output of a Cast or of a quantized op states what the op does.
        results = tuple((rw.dtype(value), quantization_of(value)) for value in node.outputs)
        key = node.domain, node.op_type, operands, attributes_key(node), named, results
        first = seen.get(key) or (outer.get(key) if graph is not rw.model.graph else None)
        if first is None or first.graph is None:
            seen[key] = node
        elif not rw.dialect.is_pure(node):
            rw.decline(node, "the op is random or unknown, so equal inputs may give other outputs")
        elif kind != "Identity" and rw.replace(node, first.outputs):
            set_origin(first, [first, node])


_STEPS = [merge_equal_constants, merge_equal_nodes]
COMMON_SUBGRAPHS = Pass(
    "common_subgraph_elimination",
    "Merge equal nodes and equal weights.",
    _STEPS,
    order=65,
    cleanup=_STEPS,
    aliases=["cse"],
)
