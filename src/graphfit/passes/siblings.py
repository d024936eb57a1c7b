"""Runs the layers that read one tensor as one wider layer."""

from collections import defaultdict
from collections.abc import Hashable

import numpy as np

from graphfit.passes.linear import Linear, copy_is_costly, linear_at
from graphfit.passes.registry import Pass
from graphfit.rewrite import Rewriter


def _settings(rw: Rewriter, layer: Linear) -> Hashable:
    """All that layers must agree on to be merged, with the defaults spelled out."""
    node, kernel = layer.node, layer.weights.shape[2:]
    defaults = {"strides": [1] * len(kernel), "dilations": [1] * len(kernel), "pads": [0, 0] * len(kernel)}
    return (
        node.graph,
        node.inputs[0],
        rw.kind(node),
        rw.dialect.activation(node),
        layer.inputs,
        layer.input_axis,
        kernel,
        rw.attribute(node, "alpha", 1.0),
        rw.attribute(node, "auto_pad", "NOTSET"),
        *(tuple(rw.attribute(node, name, default)) for name, default in defaults.items()),
    )


def _merge(rw: Rewriter, layers: list[Linear]) -> None:
    first = layers[0]
    parts = [each.weights if each.outputs_first == first.outputs_first else each.weights.T for each in layers]
    weights = np.concatenate(parts, axis=0 if first.outputs_first else 1)
    with rw.before(first.node):
        operands = [first.node.inputs[0], first.stored(rw, weights)]
        if any(each.bias is not None for each in layers):
            biases = [np.zeros(each.outputs) if each.bias is None else each.bias for each in layers]
            operands.append(rw.tensor(np.concatenate(biases).astype(weights.dtype)))
        results = rw.node(
            "Split",
            first.applied(rw, *operands),
            outputs=len(layers),
            axis=first.output_axis,
            split=[each.outputs for each in layers],
        ).outputs
    for layer, result in zip(layers, results, strict=True):
        with rw.before(layer.last):
            rw.replace(layer.last, result)


def merge_sibling_layers(rw: Rewriter) -> None:
    """x @ A and x @ B -> Split(x @ [A, B]); likewise for Gemms, and for Convs with one window."""
    siblings: dict[Hashable, list[Linear]] = defaultdict(list)
    for node in rw.nodes():
        layer = linear_at(rw, node) if rw.kind(node) in ("Conv", "Gemm", "MatMul") else None
        if layer is None:
            continue
        if not layer.is_dense:
            rw.decline(node, "the convolution is grouped")
        elif refusal := copy_is_costly(rw, node.inputs[1]):
            rw.decline(node, refusal.reason)
        else:
            siblings[_settings(rw, layer)].append(layer)
    while siblings:  # Each group's old weights are let go as soon as it is merged.
        _, layers = siblings.popitem()
        if len(layers) > 1:
            _merge(rw, layers)


SIBLINGS = Pass(
    "scoped_allocator_optimization",
    "Merge the MatMuls, Gemms or Convs that read one tensor into one, followed by a Split.",
    [merge_sibling_layers],
    order=200,
    default=False,
    when="last",
    aliases=["scoped_allocator"],
)
