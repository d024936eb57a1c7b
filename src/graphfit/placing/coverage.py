"""`inspect`: how much of a model each target can run, before any placing or tuning."""

from collections import Counter
from collections.abc import Mapping, Sequence

from graphfit.formats import ModelSource, dialect_of
from graphfit.formats.samples import SampleSource
from graphfit.graph import walk
from graphfit.pipeline.toggles import PassNames
from graphfit.placement import annotate
from graphfit.placing.choices import Menu, Targets
from graphfit.placing.filters import Restriction
from graphfit.placing.study import Original, Study
from graphfit.report.coverage import Coverage, Inspection, OpCoverage
from graphfit.targets.contract import Target
from graphfit.targets.described import DescribedTarget
from graphfit.targets.registry import TargetNames, default_registry


def _standings(study: Study, target: Target) -> list[tuple[str, str | None]]:
    """For each unit, the field of `OpCoverage` that counts it, and why it does not run as it is."""
    if not isinstance(target, DescribedTarget):
        reasons = (annotate.refusals(unit.node, [target], False).get(target.name) for unit in study.units)
        return [("unsupported" if reason else "supported", reason) for reason in reasons]
    targets, free = Targets([target]), [Restriction()] * len(study.units)
    menu = Menu(study, targets, free)
    lossy = Menu(study, targets, free, noise=dict.fromkeys(range(len(free)), 0))
    found = list[tuple[str, str | None]]()
    for index, unit in enumerate(study.units):
        if (reason := menu.reason(index, target)) is None:
            found.append(("rewritten" if target.op_refusal(unit.op) else "supported", None))
        else:
            found.append(("unsupported" if lossy.reason(index, target) else "needs_budget", reason))
    return found


def _coverage(study: Study, target: Target) -> Coverage:
    counts: dict[str, Counter[str]] = {}
    reasons: dict[str, dict[str, None]] = {}
    work = Counter[str]()
    for unit, (standing, reason) in zip(study.units, _standings(study, target), strict=True):
        counts.setdefault(unit.op.kind, Counter())[standing] += 1
        reasons.setdefault(unit.op.kind, {}).update({reason: None} if reason else {})
        work[standing] += unit.op.multiply_adds
    ops = [OpCoverage(kind, list(reasons[kind]), **counts[kind]) for kind in sorted(counts)]
    total = sum(counts.values(), Counter[str]())

    def shares(amounts: Counter[str]) -> tuple[float, float]:
        exact, whole = amounts["supported"] + amounts["rewritten"], amounts.total()
        return (exact / whole, (exact + amounts["needs_budget"]) / whole) if whole else (1, 1)

    return Coverage(target.name, *shares(total), *shares(work), ops)


def inspect(
    model: ModelSource,
    targets: TargetNames | None = None,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    samples: SampleSource | None = None,
    disable: PassNames = (),
) -> Inspection:
    """Each target's coverage of `model` after the exact passes. The default is every engine target found."""
    with walk.collector_paused():
        original, registry = Original(model, shapes or {}, samples), default_registry()
        dialect = dialect_of(original.model)
        chosen = registry.select(None, dialect) if targets is None else registry.listed(targets, dialect.name)
        optimized = original.optimized([], disable).model
        study = Study(
            optimized if dialect.can_quantize else dialect_of(optimized).modernized(optimized),
            original.typical,
        )
        study.rw.finish()
        ops = [unit.op for unit in study.units]
        return Inspection(
            original.name,
            len(ops),
            sum(op.multiply_adds for op in ops),
            dict(Counter(op.precision for op in ops)),
            [_coverage(study, target) for target in chosen],
            original.notes,
        )
