"""Whether a model's results can be checked at all, and how closely."""

from collections.abc import Iterable, Sequence
from typing import Any

import onnx_ir as ir

from graphfit.errors import InputError
from graphfit.formats import dialect_of
from graphfit.graph import dims, walk
from graphfit.graph.facts import Fact, Facts
from graphfit.measure import error as metrics

MAX_VALUE_BYTES = 16 << 30  # A model that is certain to compute a larger tensor is not run.


class Checkability:
    """`rounding` is what float rounding may cost. `obstacle` says why the model cannot run, if it cannot."""

    def __init__(self, model: ir.Model) -> None:
        dialect = dialect_of(model)
        facts = Facts(model, dialect)
        facts.infer_model()
        nodes = (node for graph in walk.all_graphs(model) for node in graph)
        # Weights that are only stored in a narrow type lose nothing more when the model runs.
        computed = {v: facts[v] for node in nodes if dialect.kind(node) != "Constant" for v in node.outputs}
        dtypes = {fact.dtype for fact in computed.values()}
        self.rounding = metrics.rounding_of({dtype.numpy().name for dtype in dtypes if dtype})
        self.obstacle = dialect.obstacle(model) or _oversized(computed)


def _oversized(computed: dict[ir.Value, Fact]) -> str | None:
    for value, (dtype, shape, *_) in computed.items():
        if dtype and dtype != ir.DataType.STRING and shape and dims.is_static(shape):
            size = dims.product(shape)
            if isinstance(size, int) and size * dtype.itemsize > MAX_VALUE_BYTES:
                return (
                    f"its value {value.name!r} has the shape {list(shape)}, which takes over "
                    f"{MAX_VALUE_BYTES >> 30} GiB. Export it with smaller sizes"
                )
    return None


def random_outputs(model: ir.Model) -> dict[str, ir.Node]:
    """The outputs that differ between calls even with the draws pinned, each with the node at fault."""
    dialect = dialect_of(model)
    causes: dict[ir.Value, ir.Node] = {}
    for node in model.graph:
        inherited = (causes[value] for value in walk.values_read(node) if value in causes) if causes else ()
        if (cause := node if dialect.is_unrepeatable(node) else next(iter(inherited), None)) is not None:
            causes.update(dict.fromkeys(node.outputs, cause))
    return {str(value.name): causes[value] for value in model.graph.outputs if value in causes}


def require_checkable(model: ir.Model, way_out: str) -> float:
    """The bound of rounding, or InputError if no other form of `model` could be held against it."""
    if stateful := next(filter(dialect_of(model).has_effects, model.graph), None):
        raise InputError(
            f"The model keeps a state between calls, at {stateful.name!r}, so no result can be checked "
            f"against it. Make the state an input and an output, or {way_out}."
        )
    for name, node in random_outputs(model).items():
        raise InputError(
            f"The output {name!r} depends on random numbers that cannot be repeated, at {node.name!r}, so no "
            f"result can be checked against it. Make the noise an input of the model, or {way_out}."
        )
    checkability = Checkability(model)
    if checkability.obstacle:
        raise InputError(f"The model cannot be run here, so nothing can be checked: {checkability.obstacle}.")
    return checkability.rounding


def blank_outputs(names: Sequence[str], results: Iterable[Sequence[Any]]) -> list[str]:
    """Those that are empty or not finite in all `results`, which are read only for as long as one may be."""
    blank = list(range(len(names)))
    for outputs in results:
        if not (blank := [index for index in blank if metrics.is_blank(outputs[index])]):
            break
    return [names[index] for index in blank]


def require_telling(
    names: Sequence[str], results: Iterable[Sequence[Any]], budgeted: Sequence[str] | None = None
) -> None:
    """Refuse samples on which any error would pass. By default, every output has a budget."""
    blank = blank_outputs(names, results)
    if len(blank) == len(names):
        raise InputError(
            "Every output is empty or not finite on all the inputs that were tried, so the result cannot be "
            "checked. Give samples on which the model gives numbers."
        )
    for name in blank:
        if budgeted is None or name in budgeted:
            raise InputError(
                f"The output {name!r} is empty or not finite on every confirming sample, so its budget "
                "cannot be checked. Give samples on which it holds numbers, or give it no budget."
            )
