"""Invented targets, and a way to place a model that also checks the plan."""

import tomllib

import msgspec

import graphfit
from benchmarks.placement.legality import illegal_ops
from graphfit.placing.choices import Targets
from graphfit.targets.described import DescribedTarget, Description
from graphfit.targets.registry import default_registry


def device(name, ops, cost="", top=""):
    """Each argument is TOML text, with semicolons for line breaks."""
    text = f'name = "{name}"; {top}; [cost]; {cost}; [ops]; {ops}'.replace(";", "\n")
    return DescribedTarget(msgspec.convert(tomllib.loads(text), Description))


CPU = device("cpu", '"*" = true', "op = 100", "rewrites = []")


def placed(model, *targets, **options):
    plan = graphfit.place(model, targets, **options)
    if "max_error" not in options:
        assert "exact, verified" in plan.summary.check
        assert illegal_ops(plan, Targets(default_registry().listed(targets)).by_name) == []
    return plan


def layout(plan):
    """Each stage as its target and its op types."""
    stages = {}
    for node, assignment in zip(plan.model.graph, plan.assignments, strict=True):
        stages.setdefault(assignment.stage, [f"{assignment.device}:"]).append(node.op_type)
    return [" ".join(stages[stage]) for stage in sorted(stages)]
