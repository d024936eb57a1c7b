"""`check`: whether a plan keeps its budget on this machine, with these engines, on these samples."""

import contextlib
import math
import shutil
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from graphfit.deploy.merge import require_same_model
from graphfit.deploy.side_by_side import interface
from graphfit.engines import cpu
from graphfit.errors import EngineError, InputError
from graphfit.files import Scratch, writing
from graphfit.formats import ModelSource, dialect_of, read_model, write_model
from graphfit.formats.digest import digest
from graphfit.formats.samples import SampleSource, read_samples
from graphfit.measure.bench import Workplace
from graphfit.measure.budget import CUSTOM_METRIC, SampleErrors, Verdict
from graphfit.measure.clock import Clock
from graphfit.measure.error import ROUNDING, Distance
from graphfit.measure.lab import Lab
from graphfit.measure.worker import Worker
from graphfit.pipeline.checkable import require_telling
from graphfit.plan.folder import Plan, PlanSource, require_plan_destination
from graphfit.plan.machine import difference, lack, machine_for, tuned_variants, verified_variant
from graphfit.plan.schema import Budget, Guard, Machine, Manifest, Route, Stage, Variant
from graphfit.plan.session import route_for
from graphfit.report.page import write_page
from graphfit.tuning.crew import Crew
from graphfit.tuning.embedding import add_pooling
from graphfit.tuning.request import judge_of, name_of
from graphfit.tuning.traffic import MIN_SAMPLES, Traffic

_TIMED_SAMPLES = 8
_TIMING_SECONDS = 2.0


class Check(msgspec.Struct):
    budget: Budget
    reference: str  # What the error and the speed-up are measured against.
    variant: int  # Its place in the plan.
    verified_on: list[Machine]
    difference: str | None  # Why `load` does not take this variant here.
    passed: bool = False
    faults: list[str] = []
    verdict: Verdict | None = None
    seconds: float | None = None
    speedup: float | None = None
    accepted: bool = False


class _Bench:
    """The plan's files in a folder of their own, and a worker that a variant for another CPU may crash."""

    def __init__(
        self, plan: Plan, samples: SampleSource, model: ModelSource | None, folder: Path, worker: Worker
    ) -> None:
        self._plan, self._folder, manifest = plan, folder, plan.manifest
        self._samples = read_samples(samples, manifest.inputs)
        self.traffic = Traffic(self._samples, manifest.inputs, {})
        inputs, outputs = ([port.name for port in side] for side in (manifest.inputs, manifest.outputs))
        stages = self._exact_stages() if model is None else [self._written(model, inputs, outputs)]
        has_draws = False
        for read in (read_model(folder / str(stage.file)) for stage in stages):
            dialect = dialect_of(read)
            has_draws |= any(map(dialect.is_random, read.graph))
        target, threads = dialect.reference_target, cpu.usable_threads()
        stages = [Stage(target, each.inputs, each.outputs, each.file, threads=threads) for each in stages]
        self._stock = Route(stages)
        self.reference = f"""{"the plan's exact graph" if model is None else name_of(model)} on {target}"""
        reference = Route([replace(stage, options=dialect.reference_options()) for stage in stages])
        self.lab = Lab(worker, Workplace(folder, inputs, outputs, has_draws), self._samples, reference)
        budget, watch = manifest.budget, Clock()
        budgeted = [
            name for name in outputs if budget.outputs.get(name, budget.max_error) > ROUNDING["float32"]
        ]
        self.lab.original_outputs(next(iter(self.traffic.sizes)))
        self.lab.patience = 60 + 50 * watch.elapsed
        require_telling(outputs, map(self.lab.original_outputs, self.traffic.sizes), budgeted)

    def _exact_stages(self) -> list[Stage]:
        exact = [variant.routes[-1] for variant in self._plan.manifest.variants if variant.exact]
        if not exact:
            raise InputError(
                "This plan holds no exact graph to be checked against. Give the original with --model."
            )
        route = next((each for each in reversed(exact) if each.guard == Guard()), exact[-1])
        self.fetch([route])
        return route.stages

    def _written(self, source: ModelSource, inputs: list[str], outputs: list[str]) -> Stage:
        model, manifest = read_model(source), self._plan.manifest
        if manifest.pooling:
            add_pooling(model, manifest.pooling.pool, manifest.pooling.normalize, manifest.budget.mask)
        require_same_model(manifest, name_of(source), digest(model))
        dialect = dialect_of(model)
        file = f"+original{dialect.suffix}"  # No file of a plan is named so.
        write_model(model, self._folder / file)
        return Stage(dialect.reference_target, inputs, outputs, file)

    def copy(self, names: Sequence[str]) -> None:
        for name in names:
            if not (path := self._folder / name).exists():
                self._plan.require_intact(name)
                with writing(path):
                    shutil.copyfile(self._plan.folder / name, path)

    def fetch(self, routes: Sequence[Route]) -> None:
        files = (stage.file for route in routes for stage in route.all_stages if stage.file)
        self.copy([name for file in files for name in self._plan.files_of(file)])

    def routed(self, routes: Sequence[Route], samples: Sequence[int]) -> list[tuple[Route, list[int]]]:
        """The routes that any of the samples take, each with those."""
        taken = {sample: route_for(routes, self._samples[sample]) for sample in samples}
        shares = [(route, [sample for sample in samples if taken[sample] is route]) for route in routes]
        return [(route, share) for route, share in shares if share]

    def speed(self, routes: Sequence[Route]) -> tuple[float, float]:
        """The seconds a call, and the speed-up over the reference with its engine's defaults."""
        timed = self.traffic.spread(list(self.traffic.sizes), _TIMED_SAMPLES)
        seconds = stock_seconds = 0.0
        for route, share in self.routed(routes, timed):
            weight, feeds = len(share) / len(timed), [self._samples[sample] for sample in share]
            ours, theirs = self.lab.time([route, self._stock], feeds, weight * _TIMING_SECONDS)
            seconds += weight * ours.seconds
            stock_seconds += weight * ours.seconds * ours.speedup_over(theirs)
        return seconds, stock_seconds / seconds


class _Checker:
    def __init__(self, manifest: Manifest, bench: _Bench, metric: str | Distance) -> None:
        self._manifest, self._bench = manifest, bench
        self._judge = judge_of(interface(manifest.inputs, manifest.outputs), manifest.budget, metric)
        self._all = list(bench.traffic.sizes)

    def _verdict(self, routes: Sequence[Route], margin: bool) -> Verdict | None:
        """On the samples that these routes take, if there are any."""
        bench, errors = self._bench, dict[int, SampleErrors]()
        for route, share in bench.routed(routes, self._all):
            errors.update(Crew().errors(bench.lab, self._judge, route, share))
        return self._judge.worst_verdict(errors, bench.traffic.groups(), margin) if errors else None

    def _faults_of_other_routes(self, variant: Variant) -> list[str]:
        """Accepting vouches for feeds of all sizes, so each route runs every sample that it can."""
        faults = []
        for number, route in enumerate(variant.routes, 1):
            if (verdict := self._verdict([route], margin=False)) is None:
                guard = msgspec.json.encode(route.guard).decode()
                raise InputError(
                    f"No sample takes route {number}, so it cannot be accepted. Add some that fit {guard}."
                )
            if verdict.load > 1:
                faults.append(f"route {number}, for other feeds, has an error of {verdict.error:.3g}")
        return faults

    def check(self, variant: Variant, min_speedup: float | None, accept: bool) -> Check:
        bench, place = self._bench, self._manifest.variants.index(variant)
        unlike = None if variant is verified_variant(self._manifest.variants) else difference(variant)
        result = Check(self._manifest.budget, bench.reference, place, variant.machines, unlike)
        if missing := lack(variant):
            return replace(result, faults=[missing])
        bench.fetch(variant.routes)
        if sum(len(share) for _, share in bench.routed(variant.routes, self._all)) < len(self._all):
            return replace(result, faults=["the plan has no route for some of the samples"])
        vouches = accept and unlike is not None  # For fresh samples too, as `tune` does, so with its margin.
        try:
            result.verdict = verdict = self._verdict(variant.routes, margin=vouches)
            if verdict and verdict.load > 1:
                is_beyond = verdict.error > verdict.limit
                standing = "beyond the budget" if is_beyond else "too near the budget for so few samples"
                result.faults.append(f"the error of {verdict.output!r} is {standing}")
            elif vouches and len(variant.routes) > 1:
                result.faults += self._faults_of_other_routes(variant)
            if min_speedup is not None:
                result.seconds, result.speedup = bench.speed(variant.routes)
                if result.speedup < min_speedup:
                    result.faults.append(f"the speed-up is below {min_speedup:g}x")
        except EngineError as error:
            result.faults.append(str(error).rstrip("."))
        result.passed = not result.faults
        return result


def _unaccepted(result: Check, variants: Sequence[Variant]) -> Check:
    """`load` still passes over this variant, and its fall-back keeps the budget but not the speed."""
    if not any(variant.exact and not lack(variant) for variant in variants):
        fault = "the plan does not load here until this variant is accepted"
    elif result.speedup is not None:
        fault = "the plan runs its slower fall-back here until this variant is accepted"
    else:
        return result
    return replace(result, passed=False, faults=[fault])


def _accept(plan: Plan, result: Check, bench: _Bench) -> Check:
    variants, folder = list(plan.manifest.variants), bench.lab.place.folder
    variant = variants[result.variant]
    machines = [*variant.machines, machine_for(variant.routes, variants)]
    variants[result.variant] = replace(variant, machines=machines)
    manifest = replace(plan.manifest, variants=variants)
    bench.copy(list(manifest.files))
    write_page(folder, manifest, earlier=[plan.folder])
    if Plan.open(plan.folder).manifest != plan.manifest:
        raise InputError(f"{plan.folder} changed during the check, so nothing was accepted. Check it again.")
    Plan(manifest, folder).save(plan.folder)
    return replace(result, accepted=True, difference=None, verified_on=machines)


def check(
    plan: PlanSource,
    samples: SampleSource,
    *,
    model: ModelSource | None = None,
    min_speedup: float | None = None,
    accept: bool = False,
    metric: Distance | None = None,
) -> Check:
    """Hold the variant for this machine to the plan's budget. Where there is none, look for one that passes.

    The reference is `model`, or else the plan's exact graph. `accept` records a passing variant as verified
    here, in the plan's folder. `metric` is for a plan that was tuned with a function as its metric.
    """
    plan = Plan.of(plan)
    manifest = plan.manifest
    if min_speedup is not None and not 0 < min_speedup < math.inf:
        raise InputError(f"--min-speedup must be a positive number, such as 1.5, not {min_speedup!r}.")
    if (manifest.budget.metric == CUSTOM_METRIC) != callable(metric):
        raise InputError(
            f"This plan's metric is {manifest.budget.metric!r}. Pass check(metric=...) in Python if, "
            "and only if, it was tuned with a function."
        )
    stages = (
        stage for variant in manifest.variants for route in variant.routes for stage in route.all_stages
    )
    if min_speedup and any(stage.simulated_on for stage in stages):
        raise InputError(
            "This plan is simulated on the CPU, so its time says nothing. Leave out --min-speedup."
        )
    verified = verified_variant(manifest.variants)
    if accept and not verified:
        require_plan_destination(plan.folder)
    with Scratch() as folder, contextlib.closing(Worker()) as worker:
        worker.start()
        bench = _Bench(plan, samples, model, folder, worker)
        if accept and not verified and (count := len(bench.traffic.sizes)) < MIN_SAMPLES:
            raise InputError(
                f"--accept needs at least {MIN_SAMPLES} distinct samples, and there are {count}."
            )
        checker, failed = _Checker(manifest, bench, metric or manifest.budget.metric), []
        for variant in [verified] if verified else tuned_variants(manifest.variants):
            if (result := checker.check(variant, min_speedup, accept)).passed:
                if verified:
                    return result
                return _accept(plan, result, bench) if accept else _unaccepted(result, manifest.variants)
            failed.append(result)
        return failed[0]
