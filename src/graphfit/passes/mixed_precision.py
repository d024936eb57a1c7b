"""Computes regions of a float32 model in float16, as far as the error budget allows."""

import dataclasses
from collections import deque
from collections.abc import Sequence, Set

import numpy as np
import onnx_ir as ir

from graphfit.formats import read_model
from graphfit.graph import kinds
from graphfit.passes.axes import MOVING
from graphfit.passes.linear import LINEAR, narrowed
from graphfit.passes.registry import Pass
from graphfit.rewrite import Rewriter

_FULL, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
# These gain from float16, and start a region.
_GAINING = frozenset([*LINEAR, "Einsum"])
# These are safe in float16, and join the region that they read from. All other ops stay in float32.
_FOLLOWING = MOVING.union(
    ["Add", "Div", "Max", "Min", "Mul", "Neg", "Sub", "Where"],
    ["Clip", "Elu", "Erf", "Gelu", "LeakyRelu", "PRelu", "Relu"],
    ["HardSigmoid", "HardSwish", "Sigmoid", "Tanh"],
    ["AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool"],
    ["BatchNormalization", "LayerNormalization", "Softmax"],
    ["Concat", "Gather", "Pad", "Slice", "Split"],
)
# Their results can be far out of the range of float16, so what follows stays in float32 too.
_WIDE = kinds.REDUCTIONS | {"Exp", "Pow", "Reciprocal"}
_BUDGET_SHARE = 0.9  # The rest is for the samples that the search does not see.


@dataclasses.dataclass(frozen=True)
class MixedPrecisionOptions:
    max_trials: int = 24  # How many choices of layers may be run on the samples.


def _float_inputs(rw: Rewriter, node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None and rw.dtype(value) == _FULL]


def _eligible(rw: Rewriter, nodes: Sequence[ir.Node]) -> list[int]:
    """The places of the nodes that can be lowered."""
    places = []
    wide: set[ir.Value] = set()
    for place, node in enumerate(nodes):
        kind, inputs = rw.kind(node), _float_inputs(rw, node)
        if kind in _WIDE:
            wide.update(node.outputs)
        if kind not in _GAINING | _FOLLOWING or rw.dtype(node.outputs[0]) != _FULL:
            continue
        if not rw.dialect.supports(kind, None if kind == "Where" else _HALF):
            continue
        constants = [array for array in map(rw.constant, inputs) if array is not None]
        if any(narrowed(array, np.dtype(np.float16)) is None for array in constants):
            rw.decline(node, "a constant is out of the range of float16")
            wide.update(node.outputs)
        elif kind in _FOLLOWING and not wide.isdisjoint(inputs):
            wide.update(node.outputs)
        elif any(rw.producer(value, *kinds.QUANTIZING) for value in inputs):
            rw.decline(node, "it is quantized already")
        elif len(node.outputs) == 1 or kind == "Split":
            places.append(place)
    return places


def _lower(rw: Rewriter, eligible: Sequence[int], chosen: Set[int], emulate: bool) -> None:
    """Lower the `chosen` layers and the ops that follow them, with one Cast for each value that crosses."""
    nodes = list(rw.model.graph)
    halves: dict[ir.Value, ir.Value] = {}
    results: set[ir.Value] = set()

    def half(value: ir.Value) -> ir.Value:
        if value not in halves and (array := rw.constant(value)) is not None:
            halves[value] = rw.tensor(array.astype(np.float16), _FULL if emulate else _HALF)
        elif value not in halves:
            rounded = rw.op("Cast", value, to=_HALF.value)
            halves[value] = rw.op("Cast", rounded, to=_FULL.value) if emulate else rounded
        return halves[value]

    for place in eligible:
        node = nodes[place]
        floats = _float_inputs(rw, node)
        if place not in chosen and (rw.kind(node) in _GAINING or results.isdisjoint(floats)):
            continue
        with rw.before(node):
            outputs = []
            for value in rw.like(node, *(half(v) if v and v in floats else v for v in node.inputs)).outputs:
                outputs.append(half(value) if emulate else rw.op("Cast", value, to=_FULL.value))
                halves[outputs[-1]] = outputs[-1] if emulate else value
            results.update(outputs)
            rw.replace(node, outputs)


def _lower_within_budget(rw: Rewriter, emulate: bool) -> None:
    """Tries all layers at once, and then the halves of each group that breaks the budget.

    Trials are emulated: without float16 kernels, an engine keeps float32 between ops, and hides the error.
    """
    error_of, budget = rw.job.error_of, rw.job.max_error
    nodes = list(rw.model.graph)
    eligible = _eligible(rw, nodes)
    layers = [place for place in eligible if rw.kind(nodes[place]) in _GAINING]

    def fits(candidates: set[int]) -> bool:
        if error_of is None or budget is None:
            return True  # A target's hook, whose result the caller judges.
        trial = Rewriter(read_model(rw.model))
        trial.run("trial", [lambda copy: _lower(copy, eligible, candidates, emulate=True)])
        return error_of(trial.model) <= budget * _BUDGET_SHARE

    chosen: set[int] = set()
    groups = deque([layers] if layers else [])
    for _ in range(rw.options.max_trials):
        group = groups.popleft() if groups else []
        if group and fits(chosen.union(group)):
            chosen.update(group)
        elif len(group) > 1:
            groups += group[: len(group) // 2], group[len(group) // 2 :]
    for place in sorted(set(layers) - chosen):
        rw.decline(nodes[place], "float16 was not shown to keep the error budget")
    _lower(rw, eligible, chosen, emulate)


def compute_in_float16(rw: Rewriter) -> None:
    """Lower layers, and the ops between them, to float16."""
    _lower_within_budget(rw, emulate=False)


def round_to_float16(rw: Rewriter) -> None:
    """Round the values that float16 regions would hold, and compute in float32."""
    _lower_within_budget(rw, emulate=True)


FLOAT16 = Pass(
    "auto_mixed_precision",
    "Compute in float16 where the error budget allows it.",
    [compute_in_float16],
    order=220,
    lossy=True,
    options=MixedPrecisionOptions,
    aliases=["float16"],
)
EMULATED_FLOAT16 = Pass(
    "auto_mixed_precision_cpu",
    "Round as float16 regions would, but compute in float32: a preview of the error, and no faster.",
    [round_to_float16],
    order=224,
    lossy=True,
    options=MixedPrecisionOptions,
)
