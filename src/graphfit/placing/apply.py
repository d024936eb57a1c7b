"""Carry out a placement: one model in which every op is in the form that its target runs."""

from collections.abc import Mapping
from typing import NamedTuple

import onnx_ir as ir

from graphfit.errors import InputError
from graphfit.placement.solve import Solution
from graphfit.placing.choices import Menu
from graphfit.placing.forms import Converter, Reach
from graphfit.placing.lowering import Lowerer, Recipe, working
from graphfit.placing.retyping import Retyper


class Placed(NamedTuple):
    model: ir.Model
    stages: list[list[ir.Node]]
    owner: dict[ir.Node, int]  # The unit that each node does the work of.


def _lower(rw: Lowerer, owner: dict[ir.Node, int], recipes: dict[ir.Node, Recipe]) -> None:
    while wanted := {node: recipe.rewrite.rule for node, recipe in recipes.items() if recipe.rewrite}:
        made, parts = rw.lower(wanted), dict[ir.Node, Recipe]()
        for node, rule in wanted.items():
            if node not in made or len(ops := working(rw, made[node])) != len(recipes[node].parts):
                raise InputError(
                    f"The rewrite {rule.name} treats the node {node.name!r} unlike others of its kind and "
                    "shape. List the other rewrites under `rewrites` in the target's description."
                )
            owner.update(dict.fromkeys(made[node], owner[node]))
            parts.update(zip(ops, recipes[node].parts, strict=True))
        recipes = parts


def apply(menu: Menu, solution: Solution, reaches: Mapping[str, Reach]) -> Placed:
    study, taken = menu.study, solution.placement.pieces
    rw = Lowerer(study.model.clone())
    twin = dict(zip(study.model.graph, rw.model.graph, strict=True))
    owner = {twin[node]: index for index, unit in enumerate(study.units) for node in unit.nodes}
    _lower(rw, owner, {twin[u.node]: menu.choices[i][taken[i]].recipe for i, u in enumerate(study.units)})
    forms = {
        index: (taken[index].target, taken[index].precision)
        for index, unit in enumerate(study.units)
        if taken[index].precision != unit.op.precision
    }
    if forms:
        converter = (Retyper if rw.dialect.has_scaled_tensors else Converter)(rw, owner, forms)
        rw.run("place", [lambda _: converter.convert(reaches)])
    model, stages = rw.finish(), [list[ir.Node]() for _ in solution.stages.pieces]
    stage_of = {unit: stage for stage, units in enumerate(solution.stages.pieces) for unit in units}
    for node in model.graph:
        if node not in owner:  # An Identity that the rewriter put in to give an output its name.
            producer = node.inputs[0] and node.inputs[0].producer()
            owner[node] = owner[producer] if producer else 0
        stages[stage_of[owner[node]]].append(node)
    return Placed(model, stages, owner)
