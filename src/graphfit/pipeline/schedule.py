"""Runs passes and hooks in their order, and keeps the record of each."""

import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from graphfit.passes.registry import Pass
from graphfit.pipeline.references import find_references
from graphfit.pipeline.result import PassRecord, Refusal
from graphfit.pipeline.toggles import Toggles
from graphfit.rewrite import Rewriter, Step
from graphfit.targets.phases import Hook, HookedTarget, Phase

_MAX_ROUNDS = 12  # Real models settle in three to five.


class Dump:
    """Numbered copies of the model in a folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._written: list[Path] = []

    def may_replace(self, path: Path) -> bool:
        steps = self._folder.glob("[0-9][0-9][0-9]-*")
        return path.exists() and any(step.exists() and step.samefile(path) for step in steps)

    def write(self, rw: Rewriter, label: str) -> None:
        name = "".join(letter if letter.isalnum() else "_" for letter in label)
        self._written.append(self._folder / f"{len(self._written):03}-{name}{rw.dialect.suffix}")
        rw.dialect.write(rw.model, self._written[-1])

    def clear(self) -> None:
        """Remove the steps of a run that was rolled back."""
        while self._written:
            self._written.pop().unlink(missing_ok=True)


class Schedule:
    def __init__(self, rw: Rewriter, toggles: Toggles, dump: Dump | None = None) -> None:
        self.rw = rw
        self.nodes_before = len(rw.nodes())
        self._toggles = toggles
        self._dump = dump
        self._records: dict[str, PassRecord] = {}

    def whole_graph(self, targets: Sequence[HookedTarget]) -> None:
        """The exact passes, and the phases that see the whole graph."""
        if self._dump is not None:
            self._dump.clear()
            self._dump.write(self.rw, "input")
        self.phase(Phase.PREPARE, targets)
        self.once("first")
        self._until_settled([(each, each.steps) for each in self._exact("repeat")])
        lowered = self.phase(Phase.ORIGINAL, targets)
        if self.phase(Phase.CONVERSIONS, targets) or lowered:
            self.clean_up()
        self.phase(Phase.CLEANUP, targets)
        self.once("last")
        self.rw.update_facts()
        self.rw.job.references = find_references(self.rw)
        self.phase(Phase.REFERENCES, targets)

    def once(self, when: str) -> None:
        for each in self._exact(when):
            self.run(each)

    def clean_up(self) -> None:
        self._until_settled([(each, each.cleanup) for each in self._toggles.on if each.cleanup])

    def phase(self, phase: Phase, targets: Iterable[HookedTarget]) -> bool:
        version = self.rw.version
        for target in sorted(targets, key=lambda target: -target.priority):
            self.hooks(f"{target.name}/{phase.name.lower()}", target.hooks().get(phase, ()))
        return self.rw.version != version

    def hooks(self, owner: str, hooks: Sequence[Hook]) -> None:
        steps: list[Step] = []
        for hook in hooks:
            if isinstance(hook, str):
                self._run(owner, steps)
                steps = []
                self._run(owner, self._toggles.find(hook).steps, self._toggles.options(hook))
            else:
                steps.append(hook)
        self._run(owner, steps)

    def run(self, each: Pass) -> bool:
        return self._run(each.name, each.steps, self._toggles.options(each))

    def records(self) -> list[PassRecord]:
        for (owner, step), count in self.rw.applied.items():
            self._records[owner].applied[step] = count
        for record in self._records.values():
            record.declined = []
        for (owner, step, reason), nodes in self.rw.declines().items():
            self._records[owner].declined.append(Refusal(step, reason, nodes))
        return list(self._records.values())

    def _exact(self, when: str) -> list[Pass]:
        return [each for each in self._toggles.on if each.when == when and not each.lossy]

    def _until_settled(self, passes: list[tuple[Pass, Sequence[Step]]]) -> None:
        unchanged = 0
        for each, steps in passes * _MAX_ROUNDS:
            unchanged = 0 if self._run(each.name, steps, self._toggles.options(each)) else unchanged + 1
            if unchanged == len(passes):
                return

    def _run(self, owner: str, steps: Sequence[Step], options: Any = None) -> bool:
        if not steps:
            return False
        record = self._records.setdefault(owner, PassRecord(owner))
        start, count = time.perf_counter(), len(self.rw.nodes())
        changed = self.rw.run(owner, steps, options)
        record.node_change += len(self.rw.nodes()) - count
        record.seconds += time.perf_counter() - start
        if changed and self._dump is not None:
            self._dump.write(self.rw, owner)
        return changed
