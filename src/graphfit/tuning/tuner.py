"""`tune`: run the search, and pack what it found as a plan."""

import contextlib
import dataclasses
import logging
import shutil
from pathlib import Path
from typing import Any

import msgspec
import threadpoolctl

from graphfit.errors import InputError
from graphfit.formats import ModelSource
from graphfit.measure.clock import Clock, OutOfTime
from graphfit.measure.timing import Timing
from graphfit.measure.worker import Worker
from graphfit.placement.merge import files_of, size_of
from graphfit.plan.folder import REPORT, Plan
from graphfit.plan.machine import engines_of, needs_accelerator, this_machine
from graphfit.plan.schema import Pooling, Route, Variant
from graphfit.report.page import render_page
from graphfit.report.summary import Summary, headline
from graphfit.tuning.candidate import Candidate
from graphfit.tuning.findings import final_race, summarize
from graphfit.tuning.packing import in_temporary_folder, manifest_of
from graphfit.tuning.request import REPORT_BYTES, Options, Request
from graphfit.tuning.routing import Router
from graphfit.tuning.search import Search

_log = logging.getLogger("graphfit")
# Shares of the time limit by which the search, and then the last measurements, must end.
_SEARCH_SHARE, _MEASURING_SHARE = 0.82, 0.94


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TunedPlan(Plan):
    """Lives in a temporary folder until it is saved. `graphfit.load` takes it as it is, too."""

    summary: Summary

    def __repr__(self) -> str:
        return f"<Plan for {headline(self.summary)}>"


def tune(model: ModelSource, **options: Any) -> TunedPlan:
    """The fastest way found to run `model` here within the budget. `Options` lists the keywords.

    Without `max_error` or `min_cosine` the plan is exact. Ctrl-C ends the search with the best plan so far.
    """

    def tune_in(folder: Path) -> TunedPlan:
        watch = Clock()
        with contextlib.closing(Worker()) as worker:
            worker.start()  # It gets ready while the model is read.
            request = Request(model, Options(**options))
            with threadpoolctl.threadpool_limits(request.threads):
                return _tune(request, worker, folder, watch)

    return in_temporary_folder(tune_in)


def _tune(request: Request, worker: Worker, folder: Path, watch: Clock) -> TunedPlan:
    limit = request.options.time_limit
    search = Search(request, worker, folder, Clock(_SEARCH_SHARE * limit - watch.elapsed))
    router = Router(search)
    timings: dict[Candidate, Timing] = {}
    try:
        try:
            search.run()
        except OutOfTime:
            search.request.notes.append(
                "The time limit ended the search. A larger --time-limit may give a faster plan."
            )
        last = Clock(_MEASURING_SHARE * limit - watch.elapsed)
        search.lab.clock = last.share(0.5)
        timings = final_race(search)
        search.lab.clock = last
        router.improve()
    except KeyboardInterrupt:
        if search.referee.incumbent is None:
            raise
        _log.info("Interrupted: keeping the best plan so far")
        search.request.notes.append("The search was interrupted. This is the best plan that it had verified.")
    worker.close()
    try:
        search.remember()
        return _pack(search, router, timings, folder, watch)
    except KeyboardInterrupt:  # The search is over, so only a second one is worth losing the plan for.
        return _pack(search, router, timings, folder, watch)


def _within_size(search: Search, router: Router, folder: Path) -> tuple[list[Route], list[Route]]:
    """The tuned routes, and the exact fall-back. What only adds safety or breadth goes first."""
    side, routes = router.routes()
    fallback = [] if router.is_exact and not needs_accelerator(side + routes) else [router.exact_route()]
    request = search.request
    for kept in (side + routes, routes):
        if size_of(folder, kept + fallback) <= request.max_bytes:
            return kept, fallback
    while len(routes) > 1 and size_of(folder, routes) > request.max_bytes:
        routes.pop()
    if (size := size_of(folder, routes)) > request.max_bytes:
        way_out = "a larger --max-error" if request.is_lossy else "--samples and --max-error to allow int8"
        raise InputError(
            f"No plan fits into {request.options.max_size:g} MB: the smallest found within the error budget "
            f"takes {(size + REPORT_BYTES) / 1e6:.2f} MB. Give a larger --max-size, or {way_out}."
        )
    request.notes.append(
        "To meet --max-size, the plan has no exact fall-back. It refuses what it was not verified for."
    )
    return routes, []


def _pack(
    search: Search, router: Router, timings: dict[Candidate, Timing], folder: Path, watch: Clock
) -> TunedPlan:
    request, options = search.request, search.request.options
    routes, fallback = _within_size(search, router, folder)
    files = files_of(folder, routes + fallback)
    summary = summarize(search, timings, size_of(folder, routes + fallback), watch.elapsed)
    for path in set(folder.iterdir()).difference(files):
        path.unlink() if path.is_file() else shutil.rmtree(path)
    machine = this_machine(engines_of(routes))
    variants = [Variant(routes, [machine], router.is_exact, msgspec.to_builtins(summary))]
    variants += [Variant([route], exact=True) for route in fallback]
    pooling = Pooling(options.pool, options.normalize) if options.pool or options.normalize else None
    manifest = manifest_of(
        folder, request.model, request.name, request.digest, request.judge.budget, variants, pooling
    )
    (folder / REPORT).write_text(render_page(summary), encoding="utf-8")
    return TunedPlan(manifest, folder, summary)
