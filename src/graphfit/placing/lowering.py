"""The cheapest way to run one op on a target: as it is, or through device rewrites."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from graphfit.errors import InputError, first_line
from graphfit.graph import walk, wrappers
from graphfit.graph.facts import Facts
from graphfit.graph.pieces import extract
from graphfit.graph.wrappers import DEQUANTIZE, QUANTIZE
from graphfit.passes.device import REWRITES, DeviceRewrite
from graphfit.rewrite import Replacement, Rewriter, Rule, rule
from graphfit.rewrite.rewriter import StepFailed
from graphfit.targets.described import DescribedTarget, Op
from graphfit.targets.described.files import require_among
from graphfit.targets.described.op import EIGHT_BITS, PRODUCTS, Describer

# No rewrite depends on the values of these ops' weights, so ops that differ only in those share a trial.
_BLIND_TO_WEIGHTS = {*PRODUCTS, "Add", "BatchNormalization", "Concat", "Gather", "LayerNormalization", "Sub"}


class Recipe(NamedTuple):
    cost: float
    rewrite: DeviceRewrite | None = None
    parts: tuple["Recipe", ...] = ()  # One for each op that the rewrite makes.
    keeps_grid: bool = False  # In eight bits, the target wants the op's result on the grid of its input.

    def rewrites(self) -> Iterator[DeviceRewrite]:
        if self.rewrite:
            yield self.rewrite
        for part in self.parts:
            yield from part.rewrites()


def rewrites_of(target: DescribedTarget) -> list[DeviceRewrite]:
    wanted = target.rewrites()
    wanted = list(REWRITES) if wanted is None else wanted
    require_among(
        [each for each in wanted if isinstance(each, str)], REWRITES, "rewrite", target.source, "rewrites"
    )
    return [DeviceRewrite(each) if isinstance(each, Rule) else REWRITES[each] for each in wanted]


def in_precision(op: Op, precision: str | None) -> Op:
    """`op` as part of a unit that runs in `precision`. Work on sizes and indices keeps its type."""
    is_data = op.precision in ("float32", "float16", "hybrid", *EIGHT_BITS)
    return op._replace(precision=precision) if precision and is_data else op


class Lowerer(Rewriter):
    """A rewriter that gives each node a rule of its own, and tells what became of it."""

    def __init__(self, model: ir.Model) -> None:
        super().__init__(model)
        self._built: list[ir.Node] = []

    def add(self, node: ir.Node) -> ir.Node:
        self._built.append(node)
        return super().add(node)

    def lower(self, wanted: Mapping[ir.Node, Rule]) -> dict[ir.Node, list[ir.Node]]:
        """For each node that went, the new nodes in its place."""
        made: dict[ir.Node, list[ir.Node]] = {}

        @rule(root={self.kind(node) for node in wanted})
        def device_rewrite(node: ir.Node, _: Rewriter) -> Replacement:
            if node not in wanted or node in made:
                return None
            self._built = made[node] = []
            return wanted[node].function(node, self)

        try:
            self.run("place", [device_rewrite])
        except StepFailed as failure:
            cause = first_line(failure.__cause__ or failure)
            raise InputError(
                f"A device rewrite failed on the node {failure.application.node!r}: {cause}. "
                "List the other rewrites under `rewrites` in the target's description."
            ) from failure
        gone = (node for node in made if node.graph is None)
        return {node: [new for new in made[node] if new.graph is not None] for node in gone}


def working(rw: Rewriter, nodes: Sequence[ir.Node]) -> list[ir.Node]:
    """Those of a rewrite's nodes that are ops of their own."""
    return [node for node in nodes if rw.dialect.kind(node) not in ("Constant", QUANTIZE, DEQUANTIZE)]


class Subject:
    """A node on which rewrites can be tried, each on a copy of it alone."""

    def __init__(self, node: ir.Node, op: Op, rw: Rewriter, describer: Describer) -> None:
        self.node, self.op, self.kind = node, op, rw.kind(node)
        self._rw, self._describer = rw, describer

    def _surroundings(self, node: ir.Node) -> list[ir.Node]:
        dialect, producers = self._rw.dialect, (value.producer() for value in node.inputs if value)
        holders = [
            p
            for p in producers
            if p and (dialect.kind(p) == DEQUANTIZE or wrappers.holds_constant(p, dialect))
        ]
        return [*(each for holder in holders for each in self._surroundings(holder)), node]

    @functools.cached_property
    def signature(self) -> Hashable:
        """Equal for nodes that every rewrite treats alike."""
        rw, is_blind = self._rw, self.op.kind in _BLIND_TO_WEIGHTS
        found: list[Hashable] = [self.op, *((rw.shape(v), walk.is_needed(v)) for v in self.node.outputs)]
        for node in self._surroundings(self.node):
            if rw.kind(node) == "Constant":
                continue
            found.append(repr([(name, attribute.value) for name, attribute in node.attributes.items()]))
            for value in node.inputs:
                tensor = rw.constant_tensor(value)
                is_ignored = (
                    tensor is None
                    or tensor.dtype == ir.DataType.STRING
                    or (is_blind and (tensor.dtype.is_floating_point() or tensor.size > 64))
                )
                found += [
                    rw.shape(value),
                    hash(tensor.tobytes()) if tensor is not None and not is_ignored else None,
                ]
        return tuple(found)

    def rewritten(self, rewrite: DeviceRewrite) -> list["Subject"] | str:
        """The ops that `rewrite` makes of it, or why it declines. That is empty for another pattern."""
        nodes, dialect = self._surroundings(self.node), self._rw.dialect
        if self.op.rescales and (rounding := wrappers.sole_reader(self.node.outputs[0], dialect, QUANTIZE)):
            nodes += self._surroundings(rounding)
        rw = Lowerer(extract(self._rw.model, list(dict.fromkeys(nodes))))
        sized = Facts(rw.model, rw.dialect)
        read = {value.name: value for node in nodes for value in walk.values_read(node)}
        for value in (each for each in rw.model.graph.inputs if each.name in read):
            rw.facts[value] = self._describer.facts[read[value.name]]
            sized[value] = self._describer.sized[read[value.name]]
        [copy] = (node for node in rw.model.graph if node.name == self.node.name)
        if (made := rw.lower({copy: rewrite.rule}).get(copy)) is None:
            return next((reason for _, _, reason in rw.declines()), "")
        sized.infer_model()
        describer = Describer(rw.dialect, rw.facts, sized)
        return [Subject(node, describer.op(node), rw, describer) for node in working(rw, made)]


class Lowering:
    def __init__(self, targets: Sequence[DescribedTarget], allows: Callable[[DeviceRewrite], bool]) -> None:
        self._rewrites: dict[tuple[str, str], list[DeviceRewrite]] = defaultdict(list)
        for target in targets:
            for rewrite in filter(allows, rewrites_of(target)):
                for kind in rewrite.rule.roots or ():
                    self._rewrites[target.name, kind].append(rewrite)
        self._kinds = {kind for _, kind in self._rewrites}
        self._trials: dict[Hashable, list[Subject] | str] = {}

    def key(self, subject: Subject) -> Hashable:
        """Equal for subjects that get the same recipes."""
        return subject.signature if subject.kind in self._kinds else subject.op

    def declined(self, subject: Subject, target: DescribedTarget) -> str | None:
        """Why a rewrite that was tried on `subject` did not apply."""
        for rewrite in self._rewrites.get((target.name, subject.kind), ()):
            if isinstance(reason := self._trials.get((subject.signature, rewrite)), str) and reason:
                return f"{rewrite.rule.name}: {reason}"
        return None

    def recipe(
        self,
        subject: Subject,
        target: DescribedTarget,
        precision: str | None,
        lossy: bool,
        calibrated: bool,
        used: tuple[DeviceRewrite, ...] = (),
    ) -> Recipe | None:
        """None if there is no way. `precision` is that of the unit, where it is not the ops' own.

        If `calibrated`, any tensor that a rewrite makes can get a grid of its own.
        """
        op, best = in_precision(subject.op, precision), None
        if not target.op_refusal(op):
            keeps_grid = calibrated and bool(target.op_refusal(op._replace(rescales=True)))
            best = Recipe(target.op_cost(op), keeps_grid=keeps_grid)
        is_quantized = op.precision in (*EIGHT_BITS, "int16") or precision not in (None, "float32")
        for rewrite in self._rewrites.get((target.name, subject.kind), ()):
            suits = rewrite.suits_integers or not is_quantized or (calibrated and rewrite.suits_calibration)
            if rewrite in used or (rewrite.lossy and not lossy) or not suits:
                continue
            if (key := (subject.signature, rewrite)) not in self._trials:
                self._trials[key] = subject.rewritten(rewrite)
            if isinstance(made := self._trials[key], str):
                continue
            parts = [
                self.recipe(each, target, precision, lossy, calibrated, (*used, rewrite)) for each in made
            ]
            if len(found := tuple(filter(None, parts))) == len(parts):
                cost = sum(part.cost for part in found)
                best = Recipe(cost, rewrite, found) if best is None or cost < best.cost else best
        return best
