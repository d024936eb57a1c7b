"""Run an export by its own script, and hold it to the plan's budget."""

import runpy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from graphfit.deploy import side_by_side
from graphfit.engines.contract import Call, Feed
from graphfit.errors import EngineError, InputError, first_line
from graphfit.formats.samples import SampleSource
from graphfit.measure.budget import CUSTOM_METRIC, Verdict
from graphfit.measure.error import DEFAULT_METRIC, ROUNDING
from graphfit.pipeline.checkable import blank_outputs
from graphfit.plan.folder import Plan
from graphfit.plan.machine import difference, lack, needs_accelerator
from graphfit.plan.schema import Budget, Route, Variant
from graphfit.plan.session import route_for

_TIMING_SECONDS = 1
_CLOSE_CALLS = 8  # Float rounding varies little between samples.


class Check(msgspec.Struct):
    against: Literal["exact", "plan"]  # The plan's exact variant, or its tuned routes as graphfit runs them.
    made_up_inputs: bool
    verdict: Verdict
    budget: Budget
    within_budget: bool
    seconds: float | None  # A call. Made-up inputs are not timed.
    plan_seconds: float | None


def _runner(plan: Plan, routes: Sequence[Route]) -> side_by_side.Runner:
    """Of just these routes, wherever they were verified."""
    manifest = replace(plan.manifest, variants=[Variant(list(routes), exact=True)])
    return side_by_side.plan_runner(Plan(manifest, plan.folder), None)


def _load(script: Path) -> Call:
    try:
        run = runpy.run_path(str(script))["run"]
    except Exception as error:  # The engines' exceptions share no base class.
        raise EngineError(f"The export does not load, so it was not written: {first_line(error)}") from error

    def call(feed: Feed) -> list[Any]:
        try:
            return run(feed)
        except Exception as error:
            raise EngineError(
                f"The export fails on a feed, so it was not written: {first_line(error)}"
            ) from error

    return call


def _made_up(runner: side_by_side.Runner, routes: Sequence[Route]) -> list[Feed]:
    """For each route that has sizes of its own. Those that the plan rejects are left out."""
    feeds: list[Feed] = []
    for shapes in {str(route.guard.shapes): route.guard.shapes for route in routes}.values():
        try:
            feeds += side_by_side.samples_for(runner._replace(shapes=shapes), None, {})
        except InputError:
            continue
    return feeds


def _is_repeatable(runner: side_by_side.Runner, feed: Feed) -> bool:
    rounding, _ = side_by_side.budget_for(runner, ROUNDING["float32"], DEFAULT_METRIC, "rms")
    return side_by_side.judged(runner, runner, rounding, [feed])[0].load <= 1


def _close_calls(
    plan: Plan, variant: Variant, routes: Sequence[Route], budget: Budget, feeds: Sequence[Feed]
) -> Iterator[Verdict]:
    """Of the stages that the export moved to its own engine. Close calls are rare, so no feed may be one."""
    own = {tuple(each.file for each in route.all_stages): route.referral for route in variant.routes}
    for route in (each for each in routes if each.referral):
        before, moved = own[tuple(each.file for each in route.all_stages)], route.referral
        taken = [feed for feed in feeds[:_CLOSE_CALLS] if route_for([route], feed)]
        if taken and before and moved and before != moved:
            first, second = (_runner(plan, [Route(each.stages, route.guard)]) for each in (before, moved))
            yield side_by_side.judged(first, second, budget, taken)[0]


def check_export(
    plan: Plan, variant: Variant, routes: Sequence[Route], script: Path, samples: SampleSource | None
) -> Check | str:
    """`routes` are those of `variant` that `script` runs. A text says why it could not be checked."""
    exact = None
    if samples is not None and plan.manifest.budget.metric != CUSTOM_METRIC:
        usable = (v for v in reversed(plan.manifest.variants) if not (needs_accelerator(v.routes) or lack(v)))
        exact = next((each for each in usable if each.exact), None)
    if exact is None and not variant.exact and (cause := difference(variant)):
        return f"the plan is for another machine ({cause}). A check here needs --samples and an exact variant"
    # A lossy plan keeps its budget only on data like its samples. On other data, the export must equal it.
    try:
        reference = _runner(plan, exact.routes if exact else routes)
    except EngineError as error:  # A placed plan may hold ops that only its device knows.
        return f"the plan itself does not run here. {str(error).rstrip('.')}"
    exported = reference._replace(name="export", call=_load(script))
    feeds = (
        _made_up(reference, routes) if samples is None else side_by_side.samples_for(reference, samples, {})
    )
    if not feeds:
        return "the model rejects made-up inputs. Give --samples"
    exported.call(feeds[0])
    if blank_outputs(reference.outputs, map(reference.call, feeds)) == reference.outputs:
        return "all its results are empty or not finite. Give --samples on which they hold numbers"
    if not _is_repeatable(reference, feeds[0]):
        return "its results depend on random numbers. It does run"
    budget, _ = side_by_side.budget_for(exported, None, None, None)
    verdict, budget = side_by_side.judged(reference, exported, budget, feeds)
    verdict = max([verdict, *_close_calls(plan, variant, routes, budget, feeds)], key=lambda each: each.load)
    times: list[Any] = [None, None]
    if samples is not None:
        runners = [exported, _runner(plan, variant.routes)]
        times = [each.seconds for each in side_by_side.timed(runners, feeds, _TIMING_SECONDS)]
    return Check("exact" if exact else "plan", samples is None, verdict, budget, verdict.load <= 1, *times)
