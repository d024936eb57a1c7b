"""From the search's candidates to a plan's routes: which feeds each one is verified for."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence

import msgspec

from graphfit.errors import EngineError, InputError
from graphfit.measure.clock import OutOfTime
from graphfit.placement.merge import Settings
from graphfit.plan.feeds import count_elements
from graphfit.plan.schema import Guard, Route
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

    @property
    def _is_general(self) -> bool:
        """Whether the incumbent was seen to keep the budget on shapes that no sample has."""
        return self._general == self._referee.best.candidate

    def _verified(self) -> list[Trial]:
        trials = (trial for trial in self._referee.trials.values() if trial.is_verified)
        fitting = [trial for trial in trials if trial.size <= self._referee.max_bytes]
        return sorted(fitting, key=lambda trial: (trial is not self._referee.best, trial.rank()))

    def improve(self) -> None:
        with contextlib.suppress(OutOfTime):
            unusual = self._unusual_samples()
            self._find_general(unusual)
            self._referee.verify(self._referee.enter(self._on_default_target()))
            self._give_each_group_its_best(unusual)
            self._spare_single_rows(unusual)

    def _on_default_target(self) -> Candidate:
        """The incumbent's graph in float32, which can share a file with the plan's other float stages."""
        best = self._referee.best.candidate
        builder = (best.referring.to if best.referring else best).builder
        settings = Settings(self._request.threads, self._referee.protocol.callers)
        return Candidate(builder, builder.layout.everywhere(builder.layout.last_resort), settings)

    def _unusual_samples(self) -> list[int]:
        """Those of another shape than was asked for, and new ones made of the confirming samples' rows."""
        request, parts = self._request, self._referee.parts
        made = self._search.shaping.unseen_shapes(parts.confirmation or parts.search)
        self._search.lab.samples = request.samples.extended(made)
        usable = request.traffic.others[:_RECHECKED]
        for index in range(len(request.samples), len(request.samples) + len(made)):
            with contextlib.suppress(InputError):  # The original itself may reject a made-up shape.
                self._search.lab.original_outputs(index)
                usable.append(index)
        return usable

    def _holds(self, candidate: Candidate, samples: Sequence[int]) -> bool:
        try:
            return not samples or self._referee.verdict_on(candidate, samples, margin=False).load <= 1
        except EngineError:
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
        referee, best = self._referee, self._referee.best.candidate
        usual = (referee.parts.confirmation or referee.parts.search)[:_RECHECKED]
        trials, has_fixed_sizes = self._verified(), bool(self._request.traffic.fixed_sizes())
        if has_fixed_sizes:  # In a larger batch, some row would nearly always be a close call.
            trials = [trial for trial in trials if not trial.candidate.referring]
        for trial in trials[:_TRIES]:
            general = trial.candidate.with_settings(shapes=())
            if self._holds(general, unusual) and (general == trial.candidate or self._holds(general, usual)):
                self._general = general
                if not (self._is_general or has_fixed_sizes or best.settings.shapes):
                    # No guard can tell the incumbent's feeds from the others, so this one serves all.
                    referee.incumbent = trial
                return
        if not (has_fixed_sizes or best.settings.shapes):
            exact = next((trial for trial in trials if referee.is_known_exact(trial.candidate)), None)
            referee.incumbent = exact or referee.incumbent

    def _give_each_group_its_best(self, unusual: Sequence[int]) -> None:
        referee, traffic, best = self._referee, self._request.traffic, self._referee.best
        groups = traffic.groups()
        if len(groups) < 2 or not self._request.has_samples or not self._is_general:
            return
        plain = self._without_regrouping(best.candidate)
        variations = [best.candidate, *plain, *self._search.on_other_threads(plain[0])]
        variations += [trial.candidate for trial in self._verified()[:_TRIES]]
        rivals = [referee.enter(each) for each in dict.fromkeys(variations)]
        for group, larger in itertools.pairwise(groups):
            winner = self._fastest(rivals, traffic.spread(group, 12))
            sizes = [[traffic.sizes[index] for index in each] for each in (group, larger)]
            limit = math.isqrt(max(sizes[0]) * min(sizes[1]))
            admitted = [
                index for index in unusual if count_elements(self._search.lab.samples[index]) <= limit
            ]
            if not (referee.verify(winner) and self._holds(winner.candidate, admitted)):
                winner = best
            self._by_size.append((limit, winner.candidate))
            if winner is not best:
                self._request.notes.append(
                    f"Calls of up to {limit} input elements run as: {winner.candidate}."
                )

    def _is_verified_exact(self, trial: Trial) -> bool:
        return trial.is_verified and self._referee.is_known_exact(trial.candidate)

    def exact_route(self) -> Route:
        """Right on any machine, for any feed that the original takes."""
        search = self._search
        trial = self._referee.trials.get(self._on_default_target())
        if trial and self._is_verified_exact(trial) and not search.unfed:
            return trial.candidate.route()
        first = search.baselines[0]
        is_default = {*first.candidate.placement.pieces} == {first.candidate.builder.layout.last_resort}
        is_verified = self._is_verified_exact(first) and is_default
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

    def _side_routes(self) -> Iterator[Route]:
        best = self._referee.best.candidate
        if self._for_one_row and best.settings.rows:
            port = next(port for port in self._request.inputs if port.name == best.settings.rows.inputs[0])
            one_row = [1, *[None] * (len(port.shape or [None]) - 1)]
            yield _guarded(self._for_one_row.route(), shapes={port.name: one_row})
        if any(candidate != best for _, candidate in self._by_size):
            yield from (_guarded(candidate.route(), max_elements=limit) for limit, candidate in self._by_size)

    def _main_routes(self) -> Iterator[Route]:
        best = self._referee.best.candidate
        sizes = best.settings.shapes
        if not (sizes or self._is_general or self._referee.is_known_exact(best)):
            sizes = self._request.traffic.fixed_sizes()
        yield _guarded(best.route(), shapes={name: list(each) for name, each in sizes})
        if sizes and self._general:
            yield self._general.route()

    def routes(self) -> tuple[list[Route], list[Route]]:
        """Those that only make some feeds faster; and the incumbent's, then those for ever more feeds."""
        side, main = ([*map(self._with_guards, each)] for each in (self._side_routes(), self._main_routes()))
        return side, main if main[-1].guard == Guard() else [*main, self.exact_route()]

    @property
    def is_exact(self) -> bool:
        used = [self._referee.best.candidate, self._general, self._for_one_row]
        used += [candidate for _, candidate in self._by_size]
        return all(self._referee.is_known_exact(candidate) for candidate in used if candidate)
