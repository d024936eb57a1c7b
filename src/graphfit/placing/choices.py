"""Each unit's alternatives on each target, with what they cost, or else the reason why it has none."""

import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import msgspec

from graphfit.errors import InputError
from graphfit.placement.alternatives import Alternative, Cost
from graphfit.placing import marking, retyping
from graphfit.placing.calibration import quantizes
from graphfit.placing.filters import Restriction
from graphfit.placing.lowering import Lowering, Recipe, Subject
from graphfit.placing.study import Study
from graphfit.placing.units import Unit, leaders
from graphfit.targets.contract import Target
from graphfit.targets.described import DescribedTarget, Op
from graphfit.targets.described.op import width
from graphfit.targets.described.schema import MICROSECONDS
from graphfit.targets.registry import shipped

FUSED = "fused"  # In place of a rewrite's name: the op comes for free with the one before it.
# Where nothing better is known, each change of results counts alike. Real errors come from running the model.
_NOMINAL_SQUARED_ERROR = 1e-6


class Choice(NamedTuple):
    recipe: Recipe
    cost: Cost


Choices = dict[Alternative, Choice]


class Targets:
    """The listed targets, and the default CPU in their unit."""

    def __init__(self, listed: Sequence[Target]) -> None:
        described = [target for target in listed if isinstance(target, DescribedTarget)]
        if others := [target.name for target in listed if target not in described]:
            raise InputError(
                f"The target {others[0]!r} has no description to estimate from. Make one with "
                f"`graphfit fit MODEL --target {others[0]} -o FILE.toml`, or use `graphfit tune`."
            )
        if not described:
            raise InputError("Name at least one target, such as GPU, or a .toml file.")
        self.unit = described[0].unit
        if odd := next((target for target in described if target.unit != self.unit), None):
            raise InputError(
                f"The costs of {described[0].name} are in {self.unit!r} and those of {odd.name} in "
                f"{odd.unit!r}, so they cannot be compared. List targets of one unit."
            )
        default = shipped("host" if self.unit == MICROSECONDS else "cpu").description
        has_cpu = any(target.device == "cpu" for target in described)
        is_taken = has_cpu or any(target.name.lower() == default.name.lower() for target in described)
        pricing = msgspec.structs.replace(default.cost, unit=self.unit)
        name = "default-cpu" if is_taken else default.name
        self.default = DescribedTarget(msgspec.structs.replace(default, name=name, cost=pricing))
        self.competing = described if has_cpu else [*described, self.default]
        self.all = [*described, self.default]
        self.host = next(target for target in self.all if target.device == "cpu")
        self.by_name = {target.name: target for target in self.all}


def weight_bytes(op: Op, precision: str) -> int:
    """What the constants of `op` take when it runs in `precision`."""
    constants = [each for each in op.inputs if each and each.is_constant]
    if precision == op.precision:
        own = sum(each.bytes for each in constants)
    else:
        own = math.ceil(sum(each.elements for each in constants) * width(precision))
    return own + sum(weight_bytes(each, each.precision) for each in op.inner)


def is_exact(choice: Choice) -> bool:
    return choice.cost.squared_error == 0


class Chooser:
    """If `careful`, it leaves out the exact rewrites that change float rounding."""

    def __init__(self, study: Study, targets: Sequence[DescribedTarget], careful: bool = False) -> None:
        self._study, self._targets = study, targets
        self._lowering = Lowering(
            targets, lambda rewrite: rewrite.rule.bit_exact or rewrite.lossy or not careful
        )
        self._known: dict[Hashable, Choices] = {}
        self._subject = functools.cache(study.subject)

    def _choice(
        self, unit: Unit, subject: Subject, target: DescribedTarget, precision: str, lossy: bool
    ) -> tuple[Alternative, Choice] | None:
        is_own = precision == unit.op.precision
        is_marked = not self._study.rw.dialect.has_scaled_tensors  # Any op can then be given eight bits.
        calibrated = is_marked and unit.op.precision == "float32" and not is_own
        recipe = self._lowering.recipe(
            subject, target, None if is_own and not unit.is_wrapped else precision, lossy, calibrated
        )
        if recipe is None:
            return None
        rewrites = list(dict.fromkeys(recipe.rewrites()))
        changes = (not is_own) + any(rewrite.lossy for rewrite in rewrites)
        cost = Cost(recipe.cost, changes * _NOMINAL_SQUARED_ERROR, weight_bytes(unit.op, precision))
        names = tuple(rewrite.rule.name for rewrite in rewrites)
        return Alternative(target.name, precision, rewrites=names), Choice(recipe, cost)

    def of(self, unit: Unit, lossy: bool) -> Choices:
        """The caller must not change the result, which units that are alike share."""
        subject, study = self._subject(unit), self._study
        of_format = retyping if study.rw.dialect.has_scaled_tensors else marking
        others = of_format.other_precisions(unit, study.rw) if lossy else ()
        if (key := (self._lowering.key(subject), unit.is_wrapped, others, lossy)) not in self._known:
            found = (
                self._choice(unit, subject, target, precision, changes_results)
                for target in self._targets
                for precision in (unit.op.precision, *others)
                for changes_results in {False, lossy}
            )
            self._known[key] = dict(filter(None, found))
        return self._known[key]

    def refusal(self, unit: Unit, target: DescribedTarget) -> str:
        """Why `of` gave `unit` no exact choice on `target`."""
        reason = target.op_refusal(unit.op) or f"{unit.op.kind} is not supported"
        declined = self._lowering.declined(self._subject(unit), target)
        return f"{reason} ({declined})" if declined else reason


class Menu:
    """The choices that the filters leave. `noise` is each unit's estimated squared error in eight bits."""

    def __init__(
        self,
        study: Study,
        targets: Targets,
        restrictions: Sequence[Restriction],
        noise: Mapping[int, float] | None = None,
        careful: bool = False,
    ) -> None:
        self.study, self.targets, self._restrictions = study, targets, restrictions
        self.choices: list[Choices] = []
        self.leaders = leaders(study.flows, len(study.units))
        self._chooser = chooser = Chooser(study, targets.competing, careful)
        fallback = Chooser(study, [targets.default])
        for index, (unit, (barred, by)) in enumerate(zip(study.units, restrictions, strict=True)):
            choices = chooser.of(unit, noise is not None)
            if noise is not None:
                choices = self._with_noise(unit, choices, noise.get(index))
            if index in self.leaders and (fused := self._fused(unit, self.leaders[index])):
                choices = choices | fused
            if barred:
                choices = {each: choice for each, choice in choices.items() if each.target not in barred}
            is_free = any(is_exact(choice) and FUSED not in each.rewrites for each, choice in choices.items())
            if (
                not is_free
                and targets.default.name not in barred
                and not self._barred_from_own_cpu(unit, barred)
            ):
                choices = choices | fallback.of(unit, False)
            if not choices:
                reasons = [
                    f"{t.name}: {chooser.refusal(unit, t)}" for t in targets.competing if t.name not in barred
                ]
                raise InputError(
                    f"The filter {by} leaves no target for the node {unit.name!r} "
                    f"({'; '.join(reasons) or 'all are excluded'}). Change the filter."
                )
            self.choices.append(choices)

    def _barred_from_own_cpu(self, unit: Unit, barred: frozenset[str]) -> bool:
        return self.targets.host.name in barred and not self.targets.host.op_refusal(unit.op)

    @staticmethod
    def _with_noise(unit: Unit, choices: Choices, noise: float | None) -> Choices:
        found = {}
        for alternative, choice in choices.items():
            if quantizes(unit, alternative):
                signed = choices.get(msgspec.structs.replace(alternative, precision="int8"))
                # Where the two types cost the same, the solver would mix them at random.
                is_twin = alternative.precision == "uint8" and signed and signed.cost == choice.cost
                if noise is None or is_twin:
                    continue
                error = choice.cost.squared_error + noise
                choice = choice._replace(cost=msgspec.structs.replace(choice.cost, squared_error=error))
            found[alternative] = choice
        return found

    def _fused(self, unit: Unit, leader: int) -> Choices:
        op = self.study.units[leader].op
        return {
            Alternative(each.target, each.precision, rewrites=(FUSED,)): Choice(Recipe(0), Cost(0))
            for each in self.choices[leader]
            if not each.rewrites and self.targets.by_name[each.target].fuses(op, unit.op)
            if (each.precision == op.precision) == (each.precision == unit.op.precision)
        }

    def reason(self, index: int, target: DescribedTarget) -> str | None:
        """Why the unit has no choice on `target`, or None if it has."""
        if any(each.target == target.name for each in self.choices[index]):
            return None
        barred, by = self._restrictions[index]
        if target.name in barred:
            return f"the filter {by} keeps it off"
        return self._chooser.refusal(self.study.units[index], target)
