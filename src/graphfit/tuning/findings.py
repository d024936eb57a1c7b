"""The summary of a search."""

import contextlib
import math

from graphfit.engines import cpu
from graphfit.errors import EngineError
from graphfit.measure.clock import OutOfTime
from graphfit.measure.timing import Timing
from graphfit.placement.layout import Layout
from graphfit.placement.merge import Run, runs_of
from graphfit.report.summary import Attempt, Baseline, Part, Summary
from graphfit.tuning.candidate import Candidate, Trial
from graphfit.tuning.search import Search

_NOISE = 1.1  # Times that differ by less may be equal.


def final_race(search: Search) -> dict[Candidate, Timing]:
    """Time the incumbent beside the runner-up and all baselines once more. A clear winner takes over."""
    referee = search.referee
    # One disturbed race may have crowned a slower candidate.
    verified = (t for t in referee.trials.values() if t.is_verified and t.seconds and t is not referee.best)
    runner_up = sorted((t for t in verified if t.size <= referee.max_bytes), key=Trial.rank)[:1]
    rivals = (t for t in (*runner_up, *search.baselines) if t.failure is None)
    trials = list({t.candidate: t for t in (referee.best, *rivals)}.values())
    timed = {}
    with contextlib.suppress(EngineError, OutOfTime):
        timings = referee.timings(trials, effort=2)
        timed = {trial.candidate: timing for trial, timing in zip(trials, timings, strict=True)}
        for trial, timing in sorted(zip(trials, timings, strict=True), key=lambda pair: pair[1].seconds):
            if timing.beats(timings[0]) and trial.size <= referee.max_bytes and referee.verify(trial):
                referee.incumbent = trial
                break
    return timed


def _part(layout: Layout, run: Run, wanted: set[str]) -> Part:
    sites = [site for site in range(len(layout.sites)) if layout.cuts[layout.piece_of(site)] in run.positions]
    reasons = (
        f"{layout.users_name(position)}: {reason}"
        for position in run.positions
        for target, reason in layout.refusals[position].items()
        if target in wanted
    )
    ends = [layout.users_name(position) for position in run.positions or ()][
        :: max(1, len(run.positions) - 1)
    ] or ["-"]
    return Part(
        target=run.alternative.target,
        precision=run.alternative.precision,
        first_node=ends[0],
        last_node=ends[-1],
        nodes=len(run.positions),
        layers=sum(len(layout.sites[site].layers) for site in sites),
        int8_layers=sum(len(layout.sites[site].layers) for site, _ in run.recipes),
        boundary=next(reasons, None),
    )


def _outcome(trial: Trial, search: Search) -> str:
    if trial is search.referee.best:
        return "chosen"
    if trial.failure:
        return f"failed: {trial.failure}"
    if trial.size > search.referee.max_bytes:
        return "too large"
    if trial.load > 1:
        is_over = trial.load == math.inf or (trial.verdict and trial.verdict.error > trial.verdict.limit)
        return "beyond the budget" if is_over else "beyond the budget, with its margin"
    if trial.verdict is None and trial.rank() < search.referee.best.rank():
        return "timed for its costs, and not checked"
    if not trial.seconds:
        return "not in a race"
    return "slower" if trial.seconds > _NOISE * search.referee.best.rank() else "not clearly faster"


def summarize(search: Search, timings: dict[Candidate, Timing], size: int, seconds: float) -> Summary:
    request, best = search.request, search.referee.best
    layout, placement = best.candidate.builder.layout, best.candidate.placement
    runs = runs_of(layout, placement)
    timings = timings if best.candidate in timings else {}

    # Earlier times are ratios to the incumbent, so they follow its last measurement.
    drift = timings[best.candidate].seconds / best.seconds if timings and best.seconds else 1.0

    def time_of(trial: Trial) -> float | None:
        if trial.candidate in timings:
            return timings[trial.candidate].seconds
        return trial.seconds and trial.seconds * drift

    def error_of(trial: Trial) -> float | None:
        verdict = trial.confirmed or trial.verdict
        return verdict.error if verdict else None

    baselines = [
        Baseline(
            " + ".join(dict.fromkeys(map(str, trial.candidate.placement.pieces))),
            time_of(trial),
            error_of(trial),
            trial.verdict is not None and trial.load <= 1 and trial.failure is None,
            trial.failure,
        )
        for trial in search.baselines
    ]
    notes = list(request.notes)
    if any(trial is best for trial in search.baselines):
        notes.insert(
            0,
            f"Nothing beat the best single engine: the plan is the model as it is, on {runs[0].alternative}.",
        )
    if not timings:
        notes.append("There was no last race, so the times are estimates, chained from the search's ratios.")
    if rule := best.candidate.referring:
        notes.append(
            f"A call whose {rule.output!r} has a row with a norm below {rule.min_norm:.4g} is a close call, "
            f"and is run again exactly. That is set for about {rule.share:.0%} of calls. "
            "The time is the mean over both kinds."
        )
    curve = search.mixer.estimated_curve() if search.mixer and request.is_lossy else []
    assert best.confirmed is not None
    return Summary(
        model=request.name,
        cpu=cpu.name(),
        threads=request.threads,
        objective=request.options.objective,
        budget=request.judge.budget,
        exact=not request.is_lossy,
        seconds=time_of(best) or 0.0,
        interval=timings[best.candidate].interval if timings else best.interval,
        verdict=best.confirmed,
        baselines=baselines,
        parts=[_part(layout, run, {each.target for each in placement.pieces}) for run in runs],
        int8_share=sum(layout.multiply_adds_of(site) for site, _ in placement.recipes)
        / max(1, sum(layout.multiply_adds)),
        attempts=[
            Attempt(str(trial.candidate), time_of(trial), error_of(trial), _outcome(trial, search))
            for trial in search.referee.trials.values()
        ],
        estimated_curve=[(error, time * drift) for error, time in curve],
        notes=notes,
        size=size,
        search_seconds=seconds,
    )
