"""From the search's candidates to a plan's routes: which feeds each one is verified for."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence

import msgspec

from graphfit.errors import EngineError
from graphfit.measure.clock import OutOfTime
from graphfit.placement.layout import LAST_RESORT
from graphfit.plan.schema import Route
from graphfit.report.summary import spell_time
from graphfit.tuning.candidate import ORIGINAL, Candidate, Trial
from graphfit.tuning.search import Search

_TRIES = 3
_RECHECKED = 16  # Samples, for a candidate that differs from a verified one only in its free sizes.


def _guarded(route: Route, **conditions: object) -> Route:
    return msgspec.structs.replace(route, guard=msgspec.structs.replace(route.guard, **conditions))


class Router:
    """`routes()` is right at any time. `improve()` measures, and puts faster routes ahead of the exact one."""

    def __init__(self, search: Search) -> None:
        self._search, self._referee, self._request = search, search.referee, search.request
        self._by_size: list[tuple[int, Candidate]] = []
        self._general: Candidate | None = None
        self._is_narrow = False  # The incumbent broke the budget on shapes that no sample has.

    def _verified(self) -> list[Trial]:
        trials = (trial for trial in self._referee.trials.values() if trial.is_verified)
        fitting = [trial for trial in trials if trial.size <= self._referee.max_bytes]
        return sorted(fitting, key=lambda trial: (trial is not self._referee.best, trial.seconds or math.inf))

    def improve(self) -> None:
        with contextlib.suppress(OutOfTime):
            self._find_general()
            self._give_each_group_its_best()

    def _find_general(self) -> None:
        """The fastest candidate that keeps the budget with its sizes free, also on shapes that no sample has."""
        referee, unusual = self._referee, self._search.unusual_samples()
        usual = (referee.parts.confirmation or referee.parts.search)[:_RECHECKED]
        for trial in self._verified()[:_TRIES]:
            general = trial.candidate.with_settings(shapes=())
            checks = [
                samples for samples in (unusual, usual if general != trial.candidate else []) if samples
            ]
            with contextlib.suppress(EngineError):
                if all(referee.verdict_on(general, samples, margin=False).load <= 1 for samples in checks):
                    self._general = general
                    return
            self._is_narrow = True

    def _give_each_group_its_best(self) -> None:
        referee, traffic, best = self._referee, self._request.traffic, self._referee.best
        groups = traffic.groups()
        if len(groups) < 2 or not self._request.has_samples:
            return
        rivals = [best, *(referee.enter(each) for each in self._search.variations(best.candidate))]
        rivals += [trial for trial in self._verified() if trial not in rivals][:_TRIES]
        rivals = [trial for trial in rivals if trial.failure is None]
        for group, larger in itertools.pairwise(groups):
            feeds = list(self._request.samples.take(traffic.spread(group, 6)))
            with contextlib.suppress(EngineError):
                timings = referee.timings(rivals, feeds)
                timing, trial = min(zip(timings, rivals, strict=True), key=lambda pair: pair[0].seconds)
                if not (timing.beats(timings[0]) and referee.verify(trial)):
                    timing, trial = timings[0], best
                limit = math.isqrt(
                    max(map(traffic.sizes.__getitem__, group)) * min(map(traffic.sizes.__getitem__, larger))
                )
                self._by_size.append((limit, trial.candidate))
                self._search.notes.append(
                    f"Calls of up to {limit} input elements take {spell_time(timing.seconds)}: {trial.candidate}."
                )

    def exact_route(self) -> Route:
        """Right on any machine, for any feed that the original takes."""
        search, best = self._search, self._referee.best.candidate
        on_default = [
            trial.candidate
            for trial in self._referee.trials.values()
            if trial.is_verified
            and trial.candidate.is_exact
            and {*trial.candidate.placement.pieces} == {LAST_RESORT}
            if not (trial.candidate.settings.shapes or trial.candidate.settings.options)
        ]
        if search.unfed or not on_default:
            is_verified = any(each.builder.layout.name == ORIGINAL for each in on_default)
            return search.as_written if is_verified else search.reference
        # The incumbent's graph shares a file with the incumbent, if that is exact.
        return min(on_default, key=lambda each: each.builder is not best.builder).route()

    def _with_guards(self, route: Route) -> Route:
        targets = {target.name: target for target in self._request.targets}
        narrowing = [
            stage for stage in route.stages if stage.target in targets and targets[stage.target].narrows_int64
        ]
        read = {name for stage in narrowing for name in stage.inputs}
        int32 = [port.name for port in self._request.inputs if port.dtype == "int64" and port.name in read]
        return _guarded(
            route, unfed=self._search.unfed, int32=[name for name in int32 if name not in self._search.unfed]
        )

    def _tuned_routes(self) -> Iterator[Route]:
        best, traffic = self._referee.best.candidate, self._request.traffic
        if any(candidate != best for _, candidate in self._by_size):
            yield from (_guarded(candidate.route(), max_elements=limit) for limit, candidate in self._by_size)
        if best.settings.shapes or not self._is_narrow:
            yield best.route()
        elif sizes := traffic.fixed_sizes():
            yield _guarded(best.route(), shapes={name: list(each) for name, each in sizes})
        if self._general and self._general != best:
            yield self._general.route()

    def routes(self) -> Sequence[Route]:
        routes = [self._with_guards(route) for route in self._tuned_routes()]
        is_complete = routes and routes[-1].guard == Route(routes[-1].stages).guard
        return routes if is_complete else [*routes, self.exact_route()]

    @property
    def is_exact(self) -> bool:
        used = [self._referee.best.candidate, self._general, *(candidate for _, candidate in self._by_size)]
        return all(candidate.is_exact for candidate in used if candidate)
