"""From the search's candidates to a plan's routes: which feeds each one is verified for."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence

import msgspec

from graphfit.errors import EngineError, InputError
from graphfit.measure.clock import OutOfTime
from graphfit.placement.layout import LAST_RESORT
from graphfit.placement.merge import Settings
from graphfit.plan.schema import Route
from graphfit.tuning.candidate import Candidate, Trial
from graphfit.tuning.search import Search

_TRIES = 3
_RECHECKED = 16  # Samples, for a candidate that differs from a verified one only in its free sizes.


def _guarded(route: Route, **conditions: object) -> Route:
    return msgspec.structs.replace(route, guard=msgspec.structs.replace(route.guard, **conditions))


class Router:
    """`routes()` is right at any time. `improve()` measures, and adds faster routes for other feeds."""

    def __init__(self, search: Search) -> None:
        self._search, self._referee, self._request = search, search.referee, search.request
        self._by_size: list[tuple[int, Candidate]] = []
        self._for_one_row: Candidate | None = None
        self._general: Candidate | None = None
        self._is_narrow = False  # The incumbent broke the budget on shapes that no sample has.

    def _verified(self) -> list[Trial]:
        trials = (trial for trial in self._referee.trials.values() if trial.is_verified)
        fitting = [trial for trial in trials if trial.size <= self._referee.max_bytes]
        return sorted(fitting, key=lambda trial: (trial is not self._referee.best, trial.seconds or math.inf))

    def improve(self) -> None:
        with contextlib.suppress(OutOfTime):
            self._referee.verify(self._referee.enter(self._on_default_target()))
            unusual = self._unusual_samples()
            self._find_general(unusual)
            self._give_each_group_its_best()
            self._spare_single_rows(unusual)

    def _on_default_target(self) -> Candidate:
        """The incumbent's graph in float32, which can share a file with the plan's other float stages."""
        best = self._referee.best.candidate
        builder = (best.referring.to if best.referring else best).builder
        settings = Settings(self._request.threads, self._referee.callers)
        return Candidate(builder, builder.layout.everywhere(LAST_RESORT), settings)

    def _unusual_samples(self) -> list[int]:
        """Those of another shape than was asked for, and new ones made of the confirming samples' rows."""
        request, parts = self._request, self._referee.parts
        made = self._search.shaping.unseen_shapes(parts.confirmation or parts.search)
        self._search.lab.samples = request.samples.extended(made)
        return [
            *request.traffic.others[:_RECHECKED],
            *range(len(request.samples), len(request.samples) + len(made)),
        ]

    def _holds(self, candidate: Candidate, samples: Sequence[int]) -> bool:
        try:
            return not samples or self._referee.verdict_on(candidate, samples, margin=False).load <= 1
        except (EngineError, InputError):  # The latter, where even the original fails on a made-up shape.
            return False

    def _without_regrouping(self, candidate: Candidate) -> list[Candidate]:
        plain, lengths = candidate.with_settings(rows=None), self._search.shaping.lengths
        return (
            [plain, plain.with_settings(lengths=lengths)]
            if lengths and not plain.settings.shapes
            else [plain]
        )

    def _spare_single_rows(self, unusual: Sequence[int]) -> None:
        """Replicas share out the threads, which a single row would want for itself."""
        referee, samples = self._referee, self._search.lab.samples
        rows = referee.best.candidate.settings.rows
        singles = [index for index in unusual if rows and len(samples[index][rows.inputs[0]]) == 1]
        if singles and not self._by_size:
            rivals = [referee.best, *map(referee.enter, self._without_regrouping(referee.best.candidate))]
            winner = self._fastest(rivals, singles)
            if winner is not referee.best and self._holds(winner.candidate, singles):
                self._for_one_row = winner.candidate

    def _fastest(self, rivals: Sequence[Trial], samples: Sequence[int]) -> Trial:
        """The first, unless another beats it on these samples."""
        rivals = [trial for trial in rivals if trial.failure is None]
        with contextlib.suppress(EngineError):
            timings = self._referee.timings(rivals, [self._search.lab.samples[index] for index in samples])
            timing, trial = min(zip(timings, rivals, strict=True), key=lambda pair: pair[0].seconds)
            return trial if timing.beats(timings[0]) else rivals[0]
        return rivals[0]

    def _find_general(self, unusual: Sequence[int]) -> None:
        """The fastest candidate that keeps the budget with free sizes, also on shapes that no sample has."""
        referee = self._referee
        usual = (referee.parts.confirmation or referee.parts.search)[:_RECHECKED]
        trials = self._verified()
        if referee.best.candidate.referring and self._request.traffic.fixed_sizes():
            # In a larger batch some row would nearly always be a close call.
            trials, self._is_narrow = [trial for trial in trials if not trial.candidate.referring], True
        for trial in trials[:_TRIES]:
            general = trial.candidate.with_settings(shapes=())
            if self._holds(general, unusual) and self._holds(general, usual):
                self._general = general
                return
            self._is_narrow = True

    def _give_each_group_its_best(self) -> None:
        referee, traffic, best = self._referee, self._request.traffic, self._referee.best
        groups = traffic.groups()
        if len(groups) < 2 or not self._request.has_samples or self._is_narrow:
            return
        plain = self._without_regrouping(best.candidate)
        variations = [best.candidate, *plain, *self._search.on_other_threads(plain[0])]
        variations += [trial.candidate for trial in self._verified()[:_TRIES]]
        rivals = [referee.enter(each) for each in dict.fromkeys(variations)]
        for group, larger in itertools.pairwise(groups):
            winner = self._fastest(rivals, traffic.spread(group, 12))
            winner = winner if referee.verify(winner) else best
            sizes = [[traffic.sizes[index] for index in each] for each in (group, larger)]
            limit = math.isqrt(max(sizes[0]) * min(sizes[1]))
            self._by_size.append((limit, winner.candidate))
            if winner is not best:
                self._request.notes.append(
                    f"Calls of up to {limit} input elements run as: {winner.candidate}."
                )

    def exact_route(self) -> Route:
        """Right on any machine, for any feed that the original takes."""
        search = self._search
        trial = self._referee.trials.get(self._on_default_target())
        if trial and trial.is_verified and not search.unfed:
            return trial.candidate.route()
        first = search.baselines[0]
        is_verified = first.is_verified and {*first.candidate.placement.pieces} == {LAST_RESORT}
        return search.as_written if is_verified else search.reference

    def _with_guards(self, route: Route) -> Route:
        targets = {target.name: target for target in self._request.targets}
        narrowing = [
            stage
            for stage in route.all_stages
            if stage.target in targets and targets[stage.target].narrows_int64
        ]
        read = {name for stage in narrowing for name in stage.inputs}
        int32 = [port.name for port in self._request.inputs if port.dtype == "int64" and port.name in read]
        return _guarded(
            route, unfed=self._search.unfed, int32=[name for name in int32 if name not in self._search.unfed]
        )

    def _tuned_routes(self) -> Iterator[Route]:
        best, traffic = self._referee.best.candidate, self._request.traffic
        if self._for_one_row and best.settings.rows:
            port = next(port for port in self._request.inputs if port.name == best.settings.rows.inputs[0])
            one_row = [1, *[None] * (len(port.shape or [None]) - 1)]
            yield _guarded(self._for_one_row.route(), shapes={port.name: one_row})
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
