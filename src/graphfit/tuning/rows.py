"""The ways to regroup a batch that are worth measuring, and feeds that put other batch shapes to the test."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np
import onnx_ir as ir

from graphfit.engines.contract import Call, Feed
from graphfit.errors import GraphfitError, InputError, first_line
from graphfit.formats import dialect_of
from graphfit.graph.facts import Facts
from graphfit.graph.rows import Padding, RowProof, prove_rows, required_inputs
from graphfit.measure.error import ROUNDING, sample_errors
from graphfit.passes import masks
from graphfit.pipeline import run_hooks
from graphfit.plan.rows import Rows, by_rows, needed_lengths

Ignore = Callable[[Feed, list[Any]], list[Any]]

_PROBED_FEEDS = 2
_PROBED_ROWS = 4
_REBATCHED_SIZES = (2, 7, 16)
_REBATCHED_SINGLES = 4
# Each call reads all weights once, so its cost in tokens depends little on the model. The optimum is flat.
_CALL_COST_TOKENS = 48
_MAX_GROUP_TOKENS = 2048
# OpenVINO builds kernels for each new shape, so long rows are rounded up to one of this many lengths.
_MAX_LENGTHS = 128


def proof_of(model: ir.Model, mask: str | None) -> RowProof:
    """Exporters pick each row's mask by the row's number. The mask rules turn that into a plain reshape."""
    tidied = run_hooks(model, masks.RULES)
    return prove_rows(tidied, dialect_of(tidied), mask)


def mask_input(model: ir.Model, name: str) -> ir.Value:
    fitting = {
        value.name: value
        for value in required_inputs(model)
        if value.dtype not in (None, ir.DataType.STRING) and (value.shape is None or len(value.shape) == 2)
    }
    if name not in fitting:
        way_out = (
            f"Name one of {', '.join(map(repr, fitting))}" if fitting else "It has none: leave out --mask"
        )
        raise InputError(f"--mask {name!r} is no [batch, length] input of the model. {way_out}.")
    return fitting[name]


def ignoring_masked(model: ir.Model, mask: str) -> Ignore:
    """A function that gives a feed's outputs with zeros where the mask is zero.

    It changes the outputs that start with the mask's two axes, but none whose axis 1 only happens to match.
    """
    value = mask_input(model, mask)
    facts = Facts(model, dialect_of(model))
    facts.infer_model()
    length = (facts[value].shape or (None, None))[1]

    def may_have_length(output: ir.Value) -> bool:
        shape = facts[output].shape or output.shape
        if shape is None:
            return True
        if len(shape) < 2 or not isinstance(shape[1], int):
            return len(shape) >= 2
        return shape[1] == length

    per_token = [may_have_length(output) for output in model.graph.outputs]

    def ignore(feed: Feed, outputs: list[Any]) -> list[Any]:
        masked, outputs = np.asarray(feed[mask]) == 0, list(outputs)
        for index, output in enumerate(outputs):
            if per_token[index] and isinstance(output, np.ndarray) and output.shape[:2] == masked.shape:
                outputs[index] = output.copy()
                outputs[index][masked] = 0
        return outputs

    return ignore


def row_policies(
    model: ir.Model,
    prove: Callable[[str | None], RowProof],
    call: Call,
    feeds: Sequence[Feed],
    *,
    mask: str | None,
    threads: int,
    tolerance: float = ROUNDING["float32"],
) -> tuple[list[Rows], list[str]]:
    """The policies to measure on this traffic, and a sentence for each thing that was refused.

    `prove` is `proof_of` for this model, and is spared where the traffic has no use for a proof. `call` runs
    the model exactly, up to `tolerance`. Past one thread, the last policy has replicas.
    """
    if mask is not None:
        mask_input(model, mask)
    inputs = _input_names(model)
    batches = [feed for feed in feeds if _row_count(feed, inputs) > 1]
    may_be_padded = any(_ends_in_zero(feed.get(name)) for feed in feeds for name in inputs)
    if not batches and not may_be_padded:
        return [], []
    proof, probe = prove(mask), _Probe(model, call, inputs, tolerance)
    if fault := probe.fault_of_rows(batches) if proof.independent else proof.reason:
        return [], [f"Batches are not regrouped: {fault}."]
    trimming, fault = _trimming(proof, probe, inputs, feeds, mask) if may_be_padded else (None, None)
    policies = [trimming] if trimming else []
    if threads > 1 and batches:
        policies.append(msgspec.structs.replace(trimming or Rows(inputs), replicas=threads))
    return policies, [f"Padding is not trimmed: {fault}."] if fault else []


def _trimming(
    proof: RowProof, probe: "_Probe", inputs: list[str], feeds: Sequence[Feed], mask: str | None
) -> tuple[Rows | None, str | None]:
    """The policy that trims this traffic, or why there is none. Neither, if it has no padding."""
    if (padding := proof.padding) is None:
        return None, proof.reason
    if not (padded := [feed for feed in feeds if _is_padded(feed, padding)]):
        return None, None
    if padding.outputs and mask is None:
        return None, (
            f"the output {padding.outputs[0]!r} would change at masked positions. "
            f"If those are of no interest, pass --mask {padding.mask}"
        )
    if fault := probe.fault_of_padding(padded, padding):
        return None, fault
    longest = max(int(needed_lengths(feed[padding.mask]).max()) for feed in padded)
    return Rows(
        inputs,
        padding.mask,
        padding.inputs,
        padding.outputs,
        length_multiple=math.ceil(longest / _MAX_LENGTHS),
        call_cost_tokens=_CALL_COST_TOKENS,
        max_group_tokens=_MAX_GROUP_TOKENS,
    ), None


def rebatched(model: ir.Model, proof: RowProof, feeds: Sequence[Feed]) -> list[Feed]:
    """A few feeds made of the rows of `feeds`, in shapes that none of them has. Empty without the proof."""
    if not proof.independent:
        return []
    inputs, padding, rows = _input_names(model), proof.padding, []
    # A feed that overrides a default cannot share a batch. The others take turns to give a row.
    plain = [feed for feed in feeds if len(feed) == len(inputs)]
    picks = sorted(
        (row, index) for index, feed in enumerate(plain) for row in range(_row_count(feed, inputs))
    )
    for row, index in picks[: sum(_REBATCHED_SIZES)]:
        single = _take(plain[index], inputs, [row])
        if padding and _is_padded(single, padding):
            single = _resized(single, padding, needed_lengths(single[padding.mask])[0])
        rows.append(single)
    known = {_signature(feed) for feed in feeds}
    singles = [row for row in rows if _signature(row) not in known][:_REBATCHED_SINGLES]
    spans = itertools.pairwise([0, *itertools.accumulate(_REBATCHED_SIZES)])
    batches = [_stacked(rows[start:stop], padding) for start, stop in spans if start < len(rows)]
    return singles + [b for b in batches if _row_count(b, inputs) > 1 and _signature(b) not in known]


class _Probe:
    """Runs that would show a proof wrong, as they may where activations rival the mask's number."""

    def __init__(self, model: ir.Model, call: Call, inputs: list[str], tolerance: float) -> None:
        self._model, self._call, self._inputs = model, call, inputs
        self._outputs = [value.name or "" for value in model.graph.outputs]
        self._tolerance = tolerance

    def fault_of_rows(self, batches: Sequence[Feed]) -> str | None:
        for batch in batches[:_PROBED_FEEDS]:
            count = min(_row_count(batch, self._inputs), _PROBED_ROWS)
            expected = self._call(batch)
            for rows in (np.roll(np.arange(count), 1), [count - 1]):
                part = _take(batch, self._inputs, rows)
                if fault := self._fault([y[rows] for y in expected], self._call, part, "the other rows"):
                    return fault
        return None

    def fault_of_padding(self, padded: Sequence[Feed], padding: Padding) -> str | None:
        ignore = ignoring_masked(self._model, padding.mask)
        # Each row at its own length: the most that trimming can change.
        trimming = by_rows(
            self._call, Rows(self._inputs, padding.mask, padding.inputs, padding.outputs), self._outputs
        )
        for whole in padded[:_PROBED_FEEDS]:
            shortest = np.argsort(needed_lengths(whole[padding.mask]))[:_PROBED_ROWS]
            feed = _take(whole, self._inputs, shortest)
            expected = ignore(feed, self._call(feed))
            for call, probe in ((trimming, feed), (self._call, _with_garbage(feed, padding))):
                if fault := self._fault(expected, call, probe, "the padding", ignore):
                    return fault
        return None

    def _fault(
        self, expected: list[Any], call: Call, feed: Feed, changed: str, ignore: Ignore | None = None
    ) -> str | None:
        try:
            outputs = call(feed)
        except GraphfitError as error:
            return f"the model failed when {changed} changed ({first_line(error)})"
        errors = sample_errors(expected, ignore(feed, outputs) if ignore else outputs)
        worst, name = max(zip(errors, self._outputs, strict=True))
        if worst > self._tolerance:
            return f"the output {name!r} moved by {worst:.2g} when {changed} changed"
        return None


def _input_names(model: ir.Model) -> list[str]:
    return [value.name or "" for value in required_inputs(model)]


def _row_count(feed: Feed, inputs: Sequence[str]) -> int:
    """Zero unless all inputs agree on it."""
    counts = {len(x) if isinstance(x, np.ndarray) and x.ndim else 0 for x in map(feed.get, inputs)}
    return counts.pop() if len(counts) == 1 else 0


def _ends_in_zero(array: Any) -> bool:
    """Whether it looks like a mask with padding. That spares other traffic the proof."""
    is_matrix = isinstance(array, np.ndarray) and array.ndim == 2 and array.size > 0
    return is_matrix and array.dtype.kind in "biuf" and bool(needed_lengths(array).min() < array.shape[1])


def _is_padded(feed: Feed, padding: Padding) -> bool:
    mask = feed[padding.mask]
    return _ends_in_zero(mask) and all(feed[name].shape[:2] == mask.shape for name in padding.inputs)


def _take(feed: Feed, inputs: Sequence[str], rows: Any) -> Feed:
    return {name: array[rows] if name in inputs else array for name, array in feed.items()}


def _resized(row: Feed, padding: Padding, length: int) -> Feed:
    """Cut or padded with zeros, which are a valid index into any table."""
    resized = dict(row)
    for name in padding.inputs:
        kept = row[name][:, :length]
        resized[name] = np.pad(kept, [(0, 0), (0, length - kept.shape[1]), *[(0, 0)] * (kept.ndim - 2)])
    return resized


def _stacked(rows: Sequence[Feed], padding: Padding | None) -> Feed:
    """One batch of the rows that fit the first."""
    if padding:
        length = max(row[padding.mask].shape[1] for row in rows)
        rows = [_resized(row, padding, length) for row in rows]
    rows = [row for row in rows if _signature(row) == _signature(rows[0])]
    return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}


def _signature(feed: Feed) -> frozenset:
    return frozenset((name, np.shape(array)) for name, array in feed.items())


def _with_garbage(feed: Feed, padding: Padding) -> Feed:
    """The feed's own tokens, which are certain to be valid, put under its trailing padding."""
    mask, garbled = feed[padding.mask], dict(feed)
    trailing = np.arange(mask.shape[1]) >= needed_lengths(mask)[:, None]
    for name in padding.inputs:
        if name != padding.mask:
            garbled[name] = feed[name].copy()
            garbled[name][trailing] = np.random.default_rng(0).choice(feed[name][~trailing], trailing.sum())
    return garbled
