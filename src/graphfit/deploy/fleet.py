"""`tune`: on this machine or on a cluster, into a new plan or one for other machines."""

import dataclasses
import importlib.util
from pathlib import Path
from typing import Any

from graphfit.deploy.merge import merge_into, require_real, require_same_budget, require_same_model
from graphfit.errors import InputError
from graphfit.formats import ModelSource
from graphfit.measure.budget import CUSTOM_METRIC, EVERY_OUTPUT
from graphfit.measure.worker import Worker
from graphfit.plan.folder import Plan, PlanSource
from graphfit.plan.schema import Manifest
from graphfit.tuning.packing import in_temporary_folder
from graphfit.tuning.request import Options, Request
from graphfit.tuning.tuner import TunedPlan, tune_here


def _inherited(manifest: Manifest, given: dict[str, Any]) -> dict[str, Any]:
    """The options that make a plan's promise, where the user leaves them out."""
    budget, pooling = manifest.budget, manifest.pooling
    options: dict[str, Any] = {"mask": budget.mask} | given
    if pooling:
        options["pool"] = given.get("pool") or pooling.pool
        options["normalize"] = given.get("normalize") or pooling.normalize
    had_budget = not all(each.exact and each.measured.get("exact", True) for each in manifest.variants)
    if had_budget and given.get("min_cosine") is None:
        if budget.metric == CUSTOM_METRIC and not callable(given.get("metric")):
            raise InputError("This plan's metric is a Python function. Pass it again, as tune(metric=...).")
        options = {"metric": budget.metric, "aggregate": budget.aggregate} | options
        options["max_error"] = given.get("max_error") or {EVERY_OUTPUT: budget.max_error, **budget.outputs}
    return options


def tune(
    model: ModelSource, *, add_to: PlanSource | None = None, ray: str | None = None, **options: Any
) -> TunedPlan:
    """The fastest way found to run `model` within the budget. `Options` lists the other keywords.

    Without `max_error` or `min_cosine` the plan is exact. Ctrl-C ends the search with the best plan so far.
    With `add_to`, the result has that plan's budget, and its variants too. The plan itself is not changed.
    With the address of a cluster as `ray`, it has a variant for each kind of node there, and none for here.
    """
    earlier = None if add_to is None else Plan.of(add_to)
    wishes = Options(**(_inherited(earlier.manifest, options) if earlier else options))
    if earlier:
        require_real(earlier.manifest)
        earlier.require_intact(*earlier.manifest.files)

    def make_request(worker: Worker | None = None) -> Request:
        # Only the nodes know their targets.
        request = Request(model, dataclasses.replace(wishes, targets=None) if ray else wishes, worker)
        if earlier:
            require_same_model(earlier.manifest, request.name, request.digest)
            require_same_budget(earlier.manifest, request.judge.budget)
        return request

    if ray is None:
        tuned = [tune_here(make_request)]
    elif importlib.util.find_spec("ray") is None:
        raise InputError("--ray needs Ray. Run: pip install 'graphfit[ray]'")
    else:
        from graphfit.deploy.cluster.driver import tune_on_cluster

        tuned = tune_on_cluster(ray, model, wishes, make_request())
    if add_to is None and len(tuned) == 1:
        return tuned[0]
    # Opened again, since another machine may have added itself meanwhile.
    plans = [*([] if add_to is None else [Plan.of(add_to)]), *tuned]

    def merge_in(folder: Path) -> TunedPlan:
        return TunedPlan(merge_into(folder, plans), folder, tuned[0].summary)

    return in_temporary_folder(merge_in)
