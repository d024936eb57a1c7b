"""Removes nodes and outputs that only pass values on."""

import onnx_ir as ir

from graphfit.graph import walk
from graphfit.passes.registry import Pass
from graphfit.rewrite import Declined, Replacement, Rewriter, rule

# Ops whose first output is the same whether or not the later, optional ones are asked for.
_WITH_EXTRA_OUTPUTS = ("GRU", "LayerNormalization", "LSTM", "MaxPool", "RNN", "Unique")


@rule(root="Identity")
def drop_identity(node: ir.Node, rw: Rewriter) -> Replacement:
    """Identity(x) -> x. One that gives an input or another output a second name stays."""
    return node.inputs[0]


@rule(root="Dropout")
def drop_inference_dropout(node: ir.Node, rw: Rewriter) -> Replacement:
    """Dropout(x) -> x, outside training."""
    training = node.inputs[2] if len(node.inputs) > 2 else None
    if training is not None and rw.scalar(training) is not False:
        return Declined("it may be in training mode")
    if any(map(walk.is_needed, node.outputs[1:])):
        return Declined("its mask is needed")
    return node.inputs[0]


@rule(root=_WITH_EXTRA_OUTPUTS)
def drop_unused_outputs(node: ir.Node, rw: Rewriter) -> Replacement:
    """Leave out trailing optional outputs that nothing reads, so that engines need not compute them."""
    count = len(node.outputs)
    while count > 1 and not walk.is_needed(node.outputs[count - 1]):
        count -= 1
    if count == len(node.outputs):
        return None
    shorter = rw.node(rw.kind(node), *node.inputs, outputs=count, **node.attributes)
    for old, new in zip(node.outputs, shorter.outputs, strict=False):
        new.name = old.name and new.name  # An output that was left out stays so.
    return shorter.outputs


_STEPS = [drop_identity, drop_inference_dropout, drop_unused_outputs]
DEPENDENCIES = Pass(
    "dependency_optimization",
    "Remove Identity, Dropout outside training, and unused optional outputs.",
    _STEPS,
    order=35,
    cleanup=_STEPS,
    aliases=["dependency"],
)
