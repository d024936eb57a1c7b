"""`--exportable-to`: a search among the plans that one format can express, and what that costs."""

import contextlib
import copy
import dataclasses
import logging
from pathlib import Path

from graphfit.engines.contract import Call
from graphfit.errors import EngineError, InputError
from graphfit.files import Scratch
from graphfit.measure.clock import Clock, OutOfTime
from graphfit.measure.timing import time_interleaved
from graphfit.measure.worker import Worker
from graphfit.plan.executor import compile_stage, route_call
from graphfit.plan.exportable import Format, find_format
from graphfit.report.summary import spell_time
from graphfit.tuning.crew import Crew
from graphfit.tuning.request import Request
from graphfit.tuning.search import Search

_log = logging.getLogger("graphfit")
_LEAST_SHARE = 0.05  # Of the time limit. With less left, a second search would only overrun it.
_SEARCH_SHARE = 0.8  # Of the time left. The rest is for the race.


def search_for(request: Request, worker: Worker, folder: Path, clock: Clock, crew: Crew | None) -> Search:
    """The search that `request` asks for, held to its export format if it has one."""
    if request.options.exportable_to is None:
        return Search(request, worker, folder, clock, crew)
    wanted = find_format(request.options.exportable_to)
    for port in (each for each in (*request.inputs, *request.outputs) if not each.optional):
        # A rank that the model does not state may yet be inferred.
        wanted.require_tensor(port, [None] if port.shape is None else port.shape)
    narrowed = copy.copy(request)
    narrowed.targets = [
        target
        for target in request.targets
        if any(
            wanted.refusal(target.name, precision) is None
            for precision in (target.float_precisions() if request.is_lossy else ["float32"])
        )
    ]
    if not narrowed.targets:
        first = request.targets[0].name
        raise InputError(
            f"No plan for {request.name} can be exported to {wanted.name}: "
            f"{wanted.refusal(first, 'float32')}. Choose another format, or other --targets."
        )
    if wanted.is_server:
        narrowed.options = dataclasses.replace(request.options, single_stage=True)
    return Search(narrowed, worker, folder, clock, crew, wanted)


def note_cost(search: Search, request: Request, clock: Clock) -> None:
    """Search again without the format, in the time that is left, and race the two winners."""
    if (wanted := search.referee.export_format) is None:
        return
    cost = "was not measured, for lack of time"
    try:
        if clock.left > _LEAST_SHARE * request.options.time_limit:
            cost = _cost(search, request, wanted, clock)
    except (EngineError, InputError) as error:  # The plan is verified, and must not be lost over a remark.
        cost = f"is not known, since the search without it failed: {str(error).rstrip('.')}"
    finally:
        request.notes.append(f"The cost of --exportable-to {wanted.name} {cost}.")


def _cost(search: Search, request: Request, wanted: Format, clock: Clock) -> str:
    _log.info("Searching without --exportable-to, to measure its cost")
    unbound = copy.copy(request)
    unbound.notes = []
    with Scratch() as folder:
        # A worker knows stages by their file names, which the two searches may share.
        with contextlib.closing(Worker()) as worker:
            free, is_finished = Search(unbound, worker, folder, clock.share(_SEARCH_SHARE)), False
            with contextlib.suppress(OutOfTime):
                free.run()
                is_finished = True
        free.remember()
        rival, protocol = free.referee.best.candidate, free.referee.protocol
        nil = (
            "is nil: the best plan of a search without it is"
            if is_finished
            else "is not known: the time limit ended a search without it, whose best plan was"
        )
        if (objection := wanted.objection(rival.route())) is None:
            return f"{nil} exportable too"
        ours, theirs = time_interleaved(
            [_call(search), _call(free)], free.referee.feeds, 4 * protocol.timing_seconds, protocol.callers
        )
    if not theirs.beats(ours):
        return f"{nil} no faster"
    caveat = "" if is_finished else ". The time limit ended that search, so the cost may be higher"
    return (
        f"is {theirs.speedup_over(ours):.2f}x the time: a search without it found "
        f"{spell_time(theirs.seconds)} against {spell_time(ours.seconds)}, timed in turns. "
        f"That plan ({rival}) is {objection}{caveat}"
    )


def _call(search: Search) -> Call:
    route, place = search.referee.best.candidate.route(), search.lab.place
    stages = route.all_stages
    compiled = [compile_stage(each, place.folder, search.request.threads, len(stages) > 1) for each in stages]
    return route_call(route, compiled, place.inputs, place.outputs)
