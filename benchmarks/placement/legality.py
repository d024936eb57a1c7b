"""Whether a written plan's stages hold only what their targets support, going by the files alone."""

from graphfit.formats import read_model
from graphfit.graph import kinds
from graphfit.placing.study import Study
from graphfit.plan.folder import Plan
from graphfit.targets.described import DescribedTarget


def illegal_ops(plan: Plan, targets: dict[str, DescribedTarget]) -> list[str]:
    found = []
    for stage in plan.manifest.variants[0].routes[0].stages:
        target = targets[stage.target]
        units = Study(read_model(plan.folder / stage.file), {}).units
        ops = {unit.node: unit.op for unit in units}
        for unit in (each for each in units if each.op.kind not in kinds.QUANTIZING):
            leader = ops.get(unit.node.inputs[0].producer()) if unit.node.inputs else None
            if (reason := target.op_refusal(unit.op)) and not (leader and target.fuses(leader, unit.op)):
                found.append(f"{stage.file}, {unit.name}: {reason}")
    return found
