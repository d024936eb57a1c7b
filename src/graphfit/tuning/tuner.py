"""`tune`: run the search, and pack what it found as a plan."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable
from pathlib import Path

import msgspec
import onnx_ir as ir
import threadpoolctl

from graphfit.engines.contract import Kernel
from graphfit.errors import DiskFull, EngineError, InputError
from graphfit.files import Scratch
from graphfit.measure.clock import Clock, OutOfTime
from graphfit.measure.timing import Timing
from graphfit.measure.worker import Worker
from graphfit.placement.merge import size_of
from graphfit.plan.folder import Plan
from graphfit.plan.machine import machine_for, needs_accelerator
from graphfit.plan.schema import About, Pooling, Route, Variant
from graphfit.report.page import write_page
from graphfit.report.summary import Summary, headline
from graphfit.tuning.candidate import Candidate
from graphfit.tuning.crew import Crew
from graphfit.tuning.exporting import note_cost, search_for
from graphfit.tuning.findings import final_race, summarize
from graphfit.tuning.insights import details_of, profile
from graphfit.tuning.packing import in_temporary_folder, manifest_of
from graphfit.tuning.request import REPORT_BYTES, Request
from graphfit.tuning.routing import Router
from graphfit.tuning.search import Search
from graphfit.tuning.storing import store
from graphfit.tuning.todays import Todays

_log = logging.getLogger("graphfit")
# Shares of the time limit by which the search, and then the last measurements, must end.
_SEARCH_SHARE, _MEASURING_SHARE = 0.82, 0.94


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TunedPlan(Plan):
    """Lives in a temporary folder until it is saved. `graphfit.load` takes it as it is, too."""

    summary: Summary

    def __repr__(self) -> str:
        return f"<Plan for {headline(self.summary)}>"


def tune_here(make_request: Callable[[Worker], Request], crew: Crew | None = None) -> TunedPlan:
    """Ctrl-C ends the search with the best plan so far."""

    def tune_in(folder: Path) -> TunedPlan:
        watch = Clock()
        with Scratch() as work, contextlib.closing(Worker()) as worker:
            worker.start()  # It gets ready while the model is read.
            request = make_request(worker)
            # Packing, and a step under way when time is up, grow with the model as reading it does.
            limit = request.options.time_limit - 2 * watch.elapsed
            with threadpoolctl.threadpool_limits(request.threads):
                clock = Clock(_SEARCH_SHARE * limit - watch.elapsed)
                search = search_for(request, worker, work, clock, crew)
                return _tune(request, search, worker, folder, watch, limit)

    return in_temporary_folder(tune_in)


def _tune(
    request: Request, search: Search, worker: Worker, folder: Path, watch: Clock, limit: float
) -> TunedPlan:
    baseline = request.options.baseline
    todays = None if baseline is None else Todays(baseline, search)
    router = Router(search)
    timings: dict[Candidate, Timing] = {}
    kernels: list[Kernel] = []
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
        if todays:  # It was asked for, so it is owed whatever the time limit.
            search.lab.clock = Clock()
            todays.race()
            search.lab.clock = last
        kernels = profile(search)
        note_cost(search, request, last)
    except KeyboardInterrupt:
        if search.referee.incumbent is None:
            raise
        _log.info("Interrupted: keeping the best plan so far")
        search.request.notes.append("The search was interrupted. This is the best plan that it had verified.")
    except (DiskFull, EngineError) as error:
        if search.referee.incumbent is None:
            raise
        request.notes.append(f"This is the best plan that was verified before the search failed: {error}")
    worker.close()
    pack = functools.partial(_pack, search, router, timings, kernels, todays, folder, watch)
    try:
        search.remember()
        return pack()
    except KeyboardInterrupt:  # The search is over, so only a second one is worth losing the plan for.
        for path in folder.iterdir():
            path.unlink()
        return pack()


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


def _about(model: ir.Model) -> About:
    texts = model.producer_name, model.graph.name, model.domain, model.doc_string, model.graph.doc_string
    producer, graph, domain, description, graph_description = (text or "" for text in texts)
    return About(producer, graph, domain, description, graph_description, model.model_version or 0)


def _pack(
    search: Search,
    router: Router,
    timings: dict[Candidate, Timing],
    kernels: list[Kernel],
    todays: Todays | None,
    folder: Path,
    watch: Clock,
) -> TunedPlan:
    request, options, work = search.request, search.request.options, search.lab.place.folder
    routes, fallback = _within_size(search, router, work)
    variants = [Variant([route], exact=True) for route in fallback]
    variants.insert(0, Variant(routes, [machine_for(routes, variants)], router.is_exact))
    variants, files = store([(each, lambda file: sorted(work.glob(f"{file}*"))) for each in variants], folder)
    summary = summarize(search, timings, sum(file.size for file in files.values()), watch.elapsed)
    summary.todays = todays.outcome(summary.seconds) if todays else None
    variants[0] = msgspec.structs.replace(variants[0], measured=msgspec.to_builtins(summary))
    pooling = Pooling(options.pool, options.normalize) if options.pool or options.normalize else None
    manifest = manifest_of(
        folder, request.model, request.name, request.digest, request.judge.budget, variants, pooling
    )
    manifest = msgspec.structs.replace(manifest, files=files, about=_about(request.model))
    write_page(folder, manifest, details_of(search, kernels), max_bytes=request.max_bytes + REPORT_BYTES)
    return TunedPlan(manifest, folder, summary)
