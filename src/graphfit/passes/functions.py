"""Replaces calls of a model's own functions by their bodies, so that the other passes see through them."""

import dataclasses
import graphlib

import onnx_ir as ir

from graphfit.graph import walk
from graphfit.passes.pruning import drop_dead_functions
from graphfit.passes.registry import Pass
from graphfit.rewrite import Declined, Replacement, Rewriter, rule
from graphfit.rewrite.inline import inline


@dataclasses.dataclass(frozen=True)
class FunctionOptions:
    keep: str = ""  # Comma-separated names of functions that stay calls.


@rule(root="")
def inline_call(node: ir.Node, rw: Rewriter) -> Replacement:
    """f(x) -> the body of f, with the call's attributes."""
    function = rw.model.functions.get(node.op_identifier())
    if function is None:
        return None
    if function.name in rw.options.keep.split(","):
        return Declined("the option `keep` names this function")
    for target in rw.job.targets:
        if function.name in getattr(target, "kernels", ()):
            return Declined(f"{target.name} has a kernel for this function")
    imports = rw.model.opset_imports
    if any(imports.get(domain, version) != version for domain, version in function.opset_imports.items()):
        return Declined("the function uses another opset than the model")
    if _is_recursive(rw.model, function):
        return Declined("the function calls itself")
    imports.update(function.opset_imports)
    defaults = {name: given for name, given in function.attributes.items() if given.value is not None}
    return inline(rw, node, function.graph, node.inputs, {**defaults, **node.attributes})


def _is_recursive(model: ir.Model, function: ir.Function) -> bool:
    calls: dict[ir.OperatorIdentifier, set[ir.OperatorIdentifier]] = {}
    pending = [function.identifier()]
    while pending:
        caller = pending.pop()
        if caller not in calls:
            nodes = walk.nested_nodes(model.functions[caller].graph)
            calls[caller] = {node.op_identifier() for node in nodes} & model.functions.keys()
            pending += calls[caller]
    try:
        graphlib.TopologicalSorter(calls).prepare()
    except graphlib.CycleError:
        return True
    return False


FUNCTIONS = Pass(
    "function_optimization",
    "Inline the model's own functions, unless a target has a kernel for one.",
    [inline_call, drop_dead_functions],
    order=30,
    when="first",
    options=FunctionOptions,
    aliases=["function"],
)
