"""Carry out a placement: one model in which every op is in the form that its target runs."""

import itertools
from typing import NamedTuple

import onnx_ir as ir

from graphfit.errors import InputError
from graphfit.graph import walk
from graphfit.placement.solve import Solution
from graphfit.placing import marking
from graphfit.placing.calibration import Calibration, Reach, calibrate, quantizes
from graphfit.placing.choices import Menu
from graphfit.placing.lowering import Lowerer, Recipe, working
from graphfit.placing.retyping import Retyper


class Placed(NamedTuple):
    model: ir.Model
    stages: list[list[ir.Node]]
    owner: dict[ir.Node, int]  # The unit that each node does the work of.


def _lower(rw: Lowerer, owner: dict[ir.Node, int], recipes: dict[ir.Node, Recipe]) -> dict[ir.Node, Recipe]:
    """Follow the recipes, and give those of the ops that are there in the end."""
    while wanted := {node: recipe.rewrite.rule for node, recipe in recipes.items() if recipe.rewrite}:
        made = rw.lower(wanted)
        for node, rule in wanted.items():
            parts = recipes.pop(node).parts
            if node not in made or len(ops := working(rw, made[node])) != len(parts):
                raise InputError(
                    f"The rewrite {rule.name} treats the node {node.name!r} unlike others of its kind and "
                    "shape. List the other rewrites under `rewrites` in the target's description."
                )
            owner.update(dict.fromkeys(made[node], owner[node]))
            recipes.update(zip(ops, parts, strict=True))
    return recipes


def _reaches(rw: Lowerer, ops: dict[ir.Node, Recipe], calibration: Calibration) -> dict[str, Reach]:
    """For the tensors of these float ops. Rewrites have made some that the calibration did not see."""
    reaches = calibrate(rw, ops, calibration.feeds, calibration.reaches)
    for node in (each for each in rw.model.graph if each in ops and ops[each].keeps_grid):
        if kept := next((reaches[str(v.name)] for v in node.inputs if v and v.name in reaches), None):
            reaches |= {str(value.name): kept for value in node.outputs if value.name in reaches}
    return reaches


def apply(menu: Menu, solution: Solution, calibration: Calibration) -> Placed:
    study, taken = menu.study, solution.placement.pieces
    rw = Lowerer(study.model.clone())
    twin = dict(zip(study.model.graph, rw.model.graph, strict=True))
    owner = {twin[node]: index for index, unit in enumerate(study.units) for node in unit.nodes}
    ops = _lower(
        rw, owner, {twin[u.node]: menu.choices[i][taken[i]].recipe for i, u in enumerate(study.units)}
    )
    retyped, rewritten = {}, set()
    for index, (unit, each) in enumerate(zip(study.units, taken, strict=False)):
        if each.precision != unit.op.precision:
            retyped[index] = each.target, each.precision
        elif unit.is_wrapped and each.rewrites:
            rewritten.add(index)
    if rewritten:
        rw.run("place", [lambda _: marking.mark_parts(rw, owner, rewritten)])
    if retyped:
        rounded = {n: r for n, r in ops.items() if quantizes(study.units[owner[n]], taken[owner[n]])}
        converter = (Retyper if rw.dialect.has_scaled_tensors else marking.Converter)(rw, owner, retyped)
        reaches = _reaches(rw, rounded, calibration)
        rw.run("place", [lambda _: converter.convert(reaches)])
    model, stages = rw.finish(), [list[ir.Node]() for _ in solution.stages.pieces]
    stage_of = {unit: stage for stage, units in enumerate(solution.stages.pieces) for unit in units}
    for node in model.graph:
        if node not in owner:  # An Identity that the rewriter put in to give an output its name.
            producer = node.inputs[0] and node.inputs[0].producer()
            owner[node] = owner[producer] if producer else 0
        stages[stage_of[owner[node]]].append(node)
    # Stage by stage, since a delegate takes runs of neighbouring ops. The check then runs what gets written.
    for node in itertools.chain.from_iterable(stages):
        walk.unlink(node)
        model.graph.append(node)
    return Placed(model, stages, owner)
