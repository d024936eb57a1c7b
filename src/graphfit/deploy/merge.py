"""One plan for many machines, from plans of one model."""

import functools
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec.structs import replace

from graphfit.errors import InputError
from graphfit.plan.folder import Plan, PlanSource
from graphfit.plan.schema import Budget, Machine, Manifest, Variant
from graphfit.report.page import write_page
from graphfit.tuning.packing import in_temporary_folder
from graphfit.tuning.storing import store


def _spell_budget(budget: Budget) -> str:
    limits = [f"{budget.max_error:g}", *(f"{name}={limit:g}" for name, limit in budget.outputs.items())]
    mask = f", masked by {budget.mask!r}" if budget.mask else ""
    return f"{', '.join(limits)} ({budget.metric}, {budget.aggregate}{mask})"


def require_same_model(manifest: Manifest, name: str, digest: str) -> None:
    if digest != manifest.model_sha256:
        raise InputError(
            f"The models differ: {manifest.model_name} has the digest {manifest.model_sha256[:12]}, and "
            f"{name} has {digest[:12]}. Their weights, --pool and --normalize must be the same too."
        )


def require_same_budget(manifest: Manifest, budget: Budget) -> None:
    if budget != manifest.budget:
        raise InputError(
            f"The budgets differ: {_spell_budget(manifest.budget)} against {_spell_budget(budget)}. "
            "A plan makes one promise on all machines, so tune with the same budget."
        )


def require_real(manifest: Manifest) -> None:
    routes = (route for variant in manifest.variants for route in variant.routes)
    if stage := next((each for route in routes for each in route.all_stages if each.simulated_on), None):
        raise InputError(
            f"This plan only simulates {stage.target}, so it is no variant for a machine. "
            "Join only plans that `graphfit tune` wrote."
        )


def _covers(later: Machine, earlier: Machine) -> bool:
    """Whether each machine of the earlier kind is of the later kind too. Each lists only its own engines."""
    is_same_hardware = replace(later, engines={}) == replace(earlier, engines={})
    return is_same_hardware and later.engines.items() <= earlier.engines.items()


def _kept(plans: Sequence[Plan]) -> list[tuple[Variant, Plan]]:
    """The variants that some machine would still pick, and then one fall-back."""
    tuned, fallbacks, replaced = (list[tuple[Variant, Plan]]() for _ in range(3))
    for index, plan in enumerate(plans):
        later = [m for other in plans[index + 1 :] for each in other.manifest.variants for m in each.machines]
        for variant in plan.manifest.variants:
            left = [m for m in variant.machines if not any(_covers(other, m) for other in later)]
            kept = replace(variant, machines=left), plan
            if left or not (variant.machines or variant.exact):
                tuned.append(kept)
            elif variant.exact:
                (replaced if variant.machines else fallbacks).append(kept)
    if not any(variant.exact for variant, _ in tuned):  # An exact plan was its own fall-back.
        fallbacks += replaced
    return tuned + fallbacks[:1]


def _paths(plan: Plan, model_file: str) -> list[Path]:
    plan.require_intact(model_file)
    return [plan.folder / name for name in plan.files_of(model_file)]


def merge_into(folder: Path, plans: Sequence[Plan]) -> Manifest:
    first = plans[0].manifest
    for manifest in (plan.manifest for plan in plans):
        require_real(manifest)
        require_same_model(first, manifest.model_name, manifest.model_sha256)
        require_same_budget(first, manifest.budget)
        if (manifest.inputs, manifest.outputs) != (first.inputs, first.outputs):
            raise InputError("The plans describe the model's inputs or outputs differently. Tune them again.")
    sources = [(variant, functools.partial(_paths, plan)) for variant, plan in _kept(plans)]
    variants, files = store(sources, folder)
    manifest = replace(plans[-1].manifest, variants=variants, files=files)
    write_page(folder, manifest, earlier=[plan.folder for plan in plans])
    return manifest


def merge(plans: Iterable[PlanSource]) -> Plan:
    """A plan with the variants of all. Of two for one kind of machine, the later counts.

    It lives in a temporary folder until it is saved.
    """
    opened = [] if isinstance(plans, Plan | str | Path) else [Plan.of(plan) for plan in plans]
    if not opened:
        raise InputError("Give a list of the plans to merge.")
    return in_temporary_folder(lambda folder: Plan(merge_into(folder, opened), folder))
