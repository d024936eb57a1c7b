"""What the errors of all candidates so far say about one whose own errors keep the budget."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from graphfit.measure.budget import Judge
from graphfit.measure.error import top1, typical
from graphfit.measure.lab import Lab
from graphfit.measure.siblings import with_siblings
from graphfit.measure.spikes import fatal_error, spike_load
from graphfit.plan.executor import shortest_row
from graphfit.tuning.candidate import Candidate
from graphfit.tuning.journal import Entry
from graphfit.tuning.traffic import Parts


@dataclasses.dataclass(frozen=True)
class Evidence:
    """It reads the journal once. A load is a share of the budget, and up to 1 passes."""

    journal: Mapping[str, Entry]
    judge: Judge
    lab: Lab
    parts: Parts
    groups: Sequence[Sequence[int]]

    @functools.cached_property
    def _errors(self) -> list[dict[str, dict[int, float]]]:
        """By output, candidate and sample. Empty unless the budget is on a root mean square of distances."""
        if self.judge.budget.aggregate != "rms" or self.judge.distance is top1:
            return []
        return [
            {
                key: {sample: float(typical(errors[output])) for sample, errors in entry.errors.items()}
                for key, entry in self.journal.items()
            }
            for output in range(len(self.judge.outputs))
        ]

    def _is_close_call(self, candidate: Candidate, sample: int) -> bool:
        # An earlier search's journal also has errors on samples that were made up at its end.
        if (rule := candidate.referring) is None or sample >= len(self.lab.samples):
            return False
        output = self.lab.original_outputs(sample)[self.judge.outputs.index(rule.output)]
        return shortest_row(output) < rule.min_norm

    def load_of_spikes(self, candidate: Candidate) -> float:
        """From rare, large errors that it may just have missed."""
        is_spared = functools.partial(self._is_close_call, candidate)
        loads = (
            spike_load(known[candidate.key], known.values(), limit, is_spared)
            for known, limit in zip(self._errors, self.judge.limits, strict=False)
            if 2 * candidate.head_noise > fatal_error(limit)  # Else it is too little to flip even a Softmax.
        )
        return max(loads, default=0.0)

    def load_without_luck(self, candidate: Candidate) -> float:
        """Its checks once more, on the errors that it and candidates of like noise have on average."""
        own, search = self.journal[candidate.key].errors, self.parts.search
        if not (own.keys() >= {*search} and self._errors):
            return 0.0
        # A sample may be hard only for a piece that this one keeps exact, or for ranges that it lacks.
        kin = [
            key
            for key, entry in self.journal.items()
            if entry.lossy_pieces <= candidate.lossy_pieces and entry.can_clip <= candidate.can_clip
        ]
        means = [
            with_siblings(known[candidate.key], [known[k] for k in kin], search) for known in self._errors
        ]
        errors = {
            sample: rows if self._is_close_call(candidate, sample) else [np.array([m[sample]]) for m in means]
            for sample, rows in own.items()
        }
        parts = [[*itertools.chain(*self.parts)]] if candidate.is_float else self.parts
        checks = ({sample: errors[sample] for sample in part if sample in errors} for part in parts)
        return max((self.judge.worst_verdict(each, self.groups).load for each in checks if each), default=0.0)
