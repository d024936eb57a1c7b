"""`--baseline`: the model that the user runs today, such as one that another tool quantized."""

import contextlib
from collections.abc import Iterator

import msgspec

from graphfit.errors import EngineError, InputError
from graphfit.formats import ModelSource, dialect_of, read_model, write_model
from graphfit.graph.ports import ports
from graphfit.plan.feeds import feed_fault
from graphfit.plan.schema import Route, Stage
from graphfit.report.summary import Baseline
from graphfit.tuning.embedding import OUTPUT, add_pooling
from graphfit.tuning.request import name_of
from graphfit.tuning.search import Search


class Todays:
    """Runs on its format's own engine, with the defaults. It never becomes the plan."""

    def __init__(self, source: ModelSource, search: Search) -> None:
        request, referee, lab = search.request, search.referee, search.lab
        model, options = read_model(source), request.options
        if model.graph.outputs[0].name != OUTPUT:
            add_pooling(model, options.pool, options.normalize, options.mask)
        inputs, outputs = ports(model.graph.inputs), {value.name for value in model.graph.outputs}
        lacks = (f"it has no output {name!r}" for name in lab.place.outputs if name not in outputs)
        if fault := feed_fault(referee.feeds[0], inputs) or next(lacks, None):
            raise InputError(f"The baseline must take and give what {request.name} does, but {fault}.")
        dialect = dialect_of(model)
        write_model(model, lab.place.folder / (file := f"baseline{dialect.suffix}"))
        names, target = [port.name for port in inputs], dialect.reference_target
        threads = max(1, request.threads // referee.protocol.callers)
        self._search, self._route = (
            search,
            Route([Stage(target, names, lab.place.outputs, file, threads=threads)]),
        )
        self._found, self._slowdown = Baseline(f"your baseline ({name_of(source)} on {target})"), 0.0
        with self._at_risk():
            samples = referee.parts.confirmation or referee.parts.search
            errors = dict(referee.crew.errors(lab, request.judge, self._route, samples))
            verdict = request.judge.worst_verdict(errors, referee.protocol.groups, request.is_lossy)
            self._found.error, self._found.within_budget = verdict.error, verdict.load <= 1

    @contextlib.contextmanager
    def _at_risk(self) -> Iterator[None]:
        try:
            yield
        except EngineError as error:
            self._found.failure = str(error)

    def race(self) -> None:
        referee = self._search.referee
        if self._found.failure is None:
            with self._at_risk():
                routes, protocol = [referee.best.candidate.route(), self._route], referee.protocol
                ours, theirs = referee.lab.time(
                    routes, referee.feeds, 4 * protocol.timing_seconds, protocol.callers
                )
                self._slowdown = ours.speedup_over(theirs)

    def outcome(self, plan_seconds: float) -> Baseline:
        return msgspec.structs.replace(self._found, seconds=self._slowdown * plan_seconds or None)
