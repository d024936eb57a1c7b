"""Whether a written plan's stages hold only what their targets support, going by the files alone."""

from graphfit.formats import read_model
from graphfit.graph import kinds
from graphfit.placing.study import Study
from graphfit.placing.units import leaders
from graphfit.plan.folder import Plan
from graphfit.targets.described import DescribedTarget


def illegal_ops(plan: Plan, targets: dict[str, DescribedTarget]) -> list[str]:
    found = []
    for stage in plan.manifest.variants[0].routes[0].stages:
        target = targets[stage.target]
        study = Study(read_model(plan.folder / stage.file), {})
        units, leader = study.units, leaders(study.flows, len(study.units))
        for index, unit in enumerate(units):
            is_fused = index in leader and target.fuses(units[leader[index]].op, unit.op)
            if (
                unit.op.kind not in kinds.QUANTIZING
                and not is_fused
                and (reason := target.op_refusal(unit.op))
            ):
                found.append(f"{stage.file}, {unit.name}: {reason}")
    return found
