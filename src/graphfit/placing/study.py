"""A model made ready for estimates: rewritten exactly, with typical sizes, and as units."""

import itertools
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from graphfit.formats import ModelSource, dialect_of, read_model
from graphfit.formats.samples import SampleSource, read_samples
from graphfit.graph import dims
from graphfit.graph.facts import Facts
from graphfit.graph.pieces import with_input_shapes
from graphfit.graph.ports import ports
from graphfit.pipeline import optimize
from graphfit.pipeline.result import Optimized
from graphfit.pipeline.toggles import PassNames
from graphfit.placing.lowering import Subject
from graphfit.placing.units import Unit, find_units, flows_between
from graphfit.plan.feeds import require_shapes, spell_shape
from graphfit.rewrite import Rewriter
from graphfit.rewrite.names import Names
from graphfit.targets.contract import Target
from graphfit.targets.described.op import Describer
from graphfit.tuning.request import name_of
from graphfit.tuning.traffic import Traffic

_ASSUMED_SIZE = 64  # Of a free size other than the batch.


class Original:
    """The user's model, with the sizes that `shapes` fixes, and what its samples say about the others."""

    def __init__(
        self, source: ModelSource, shapes: Mapping[str, Sequence[int]], samples: SampleSource | None
    ) -> None:
        self.name = name_of(source)
        model = read_model(source)
        Names(model)  # Filters and reports need a name for each node.
        require_shapes(shapes, ports(model.graph.inputs))
        fixed = {**dialect_of(model).default_shapes(model), **shapes}
        self.model = with_input_shapes(model, fixed) if fixed else model
        self.samples = None if samples is None else read_samples(samples, ports(model.graph.inputs))
        self.traffic = Traffic(self.samples, ports(model.graph.inputs), fixed) if self.samples else None
        self.notes = [
            f"The plan takes {name} only as {spell_shape(sizes)}, the model's default. --shape gives another."
            for name, sizes in fixed.items()
            if name not in shapes
        ]
        if defaults := [port.name for port in ports(model.graph.inputs) if port.optional]:
            self.notes.append(
                f"Inputs with defaults, such as {defaults[0]!r}, count as data and not as constant weights. "
                "Take weights off the model's list of inputs to place them on a device."
            )
        self.typical: dict[str, tuple[int, ...]] = {}
        if self.traffic:
            self.typical = self.traffic.shapes[self.traffic.spread(list(self.traffic.shapes), 1)[0]]
            return
        for port in ports(self.model.graph.inputs):
            if port.shape and not all(isinstance(size, int) for size in port.shape):
                self.typical[port.name] = tuple(
                    size if isinstance(size, int) else _ASSUMED_SIZE if axis else 1
                    for axis, size in enumerate(port.shape)
                )
        if self.typical:
            sizes = ", ".join(f"{name} {spell_shape(shape)}" for name, shape in self.typical.items())
            self.notes.append(f"Free sizes were assumed: {sizes}. Give --shape or --samples for your own.")

    def optimized(self, targets: Sequence[Target], disable: PassNames, careful: bool = False) -> Optimized:
        """After the exact passes. If `careful`, any that changes a result is found and left out."""
        return optimize(self.model, disable=disable, targets=targets, verify=careful, isolate=True)


class Study:
    """It takes `model` over. `typical` holds the sizes of the inputs that have free ones."""

    def __init__(self, model: ir.Model, typical: Mapping[str, Sequence[int]]) -> None:
        self.model, self.rw = model, Rewriter(model)
        self.rw.update_facts()
        facts = sized = self.rw.facts
        free = [value for value in model.graph.inputs if not dims.is_static(facts[value].shape)]
        if free:
            sized = Facts(model, self.rw.dialect)
            for value in (each for each in free if each.name in typical):
                sized[value] = facts[value]._replace(shape=tuple(typical[str(value.name)]))
        self.describer = Describer(self.rw.dialect, facts, sized)
        self.units = find_units(self.rw, self.describer)
        self.flows = flows_between(self.units, model.graph)

    def subject(self, unit: Unit) -> Subject:
        return Subject(unit.node, unit.op, self.rw, self.describer)

    def reads(self) -> list[tuple[int, ...]]:
        """For each unit, those that must run before it."""
        host = len(self.units)
        found: list[dict[int, None]] = [{} for _ in range(host + 1)]
        for flow in self.flows:
            for sink in flow.sinks if flow.source != host else ():
                found[sink][flow.source] = None
        # An op that graphfit does not know may keep a state too.
        stateful = [index for index, unit in enumerate(self.units) if not self.rw.dialect.is_pure(unit.node)]
        for earlier, later in itertools.pairwise(stateful):
            found[later][earlier] = None
        return [tuple(sources) for sources in found[:host]]
