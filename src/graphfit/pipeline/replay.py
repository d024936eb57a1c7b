"""Rollback. Rewriting is deterministic and never changes its source, so going back is starting again.

That costs nothing while all is well, where a snapshot before each pass would cost more than the pass.
"""

import contextlib
import dataclasses
import gc
import logging
from collections.abc import Callable

import onnx_ir as ir

from graphfit.errors import first_line
from graphfit.pipeline.result import Rollback, Verification
from graphfit.pipeline.schedule import Dump, Schedule
from graphfit.pipeline.toggles import Toggles
from graphfit.pipeline.verify import Verifier
from graphfit.rewrite.rewriter import Halted, Job, Rewriter, StepFailed

_log = logging.getLogger("graphfit")


@dataclasses.dataclass
class Replay:
    load: Callable[[], ir.Model]  # Gives a fresh copy of the source each time.
    script: Callable[[Schedule], object]
    toggles: Toggles
    job: Job = dataclasses.field(default_factory=Job)
    dump: Dump | None = None
    rolled_back: list[Rollback] = dataclasses.field(default_factory=list)

    def run(self) -> Schedule:
        """Run the script to its end, leaving out each step that fails."""
        while True:
            try:
                return self._attempt(self.dump)
            except StepFailed as failure:
                step, cause = failure.application, failure.__cause__ or failure
                _log.debug("%s failed", step.step, exc_info=cause)
                reason = f"it failed with {type(cause).__name__}: {first_line(cause)}"
                self._leave_out(Rollback(step.owner, step.step, step.node, reason))
            gc.collect()

    def run_verified(self, verifier: Verifier) -> tuple[Schedule, Verification]:
        """Like `run`, also leaving out each step that changes a result."""
        while True:
            schedule = self.run()
            verdict = verifier.check(schedule.rw.model)
            if isinstance(verdict, Verification):
                return schedule, verdict
            if not schedule.rw.applied or isinstance(verifier.check(self.load()), str):
                return schedule, Verification("not verified", "two runs of the original differ")
            self._leave_out(self._bisect(verifier, schedule, verdict))

    def _bisect(self, verifier: Verifier, schedule: Schedule, fault: str) -> Rollback:
        """Find a rewrite before which the model is right, and after which it is not."""
        good, bad, guilty = 0, schedule.rw.applied.total(), schedule.rw.latest
        while bad - good > 1:
            middle = (good + bad) // 2
            gc.collect()
            rw = self._attempt(None, limit=middle).rw
            verdict = verifier.check(rw.model)
            if isinstance(verdict, str):
                bad, guilty, fault = middle, rw.latest, verdict
            else:
                good = middle
        assert guilty is not None
        return Rollback(guilty.owner, guilty.step, guilty.node, fault)

    def _attempt(self, dump: Dump | None, limit: int | None = None) -> Schedule:
        banned = {(each.owner, each.rule or "") for each in self.rolled_back}
        schedule = Schedule(Rewriter(self.load(), self.job, banned, limit), self.toggles, dump)
        with contextlib.suppress(Halted):
            self.script(schedule)
        schedule.rw.finish()
        return schedule

    def _leave_out(self, rollback: Rollback) -> None:
        _log.warning("%s", rollback)
        self.rolled_back.append(rollback)
