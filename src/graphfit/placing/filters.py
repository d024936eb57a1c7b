"""Pin ops to a target, or keep them off one."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import onnx_ir as ir

from graphfit.errors import InputError
from graphfit.formats import dialect_of
from graphfit.graph import walk
from graphfit.graph.origin import origin
from graphfit.placing.units import Unit
from graphfit.targets.described import DescribedTarget
from graphfit.targets.described.files import converted, read_toml, suggestion

_SELECTORS = ("node", "op", "function")


class Filter(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One of `node`, `op` and `function` selects, and one of `pin`, `exclude` and `include` acts."""

    node: str | None = None  # A pattern that is searched for in the names of nodes and of their results.
    op: str | None = None
    function: str | None = None  # A pattern for the names of functions, branches and loop bodies.
    invert: bool = False
    pin: str | None = None
    exclude: str | list[str] | bool = False  # True keeps the ops off every target that is no CPU.
    include: bool = False  # Undoes what the filters before it did.

    def __post_init__(self) -> None:
        if sum(getattr(self, key) is not None for key in _SELECTORS) != 1:
            raise InputError("A filter needs exactly one of node, op and function")
        if sum(map(bool, (self.pin, self.exclude, self.include))) != 1:
            raise InputError("A filter needs exactly one of pin, exclude and include")
        try:
            re.compile(self.node or self.function or "")
        except (re.error, OverflowError) as error:
            raise InputError(f"{self} is no regular expression: {error}") from error

    def __str__(self) -> str:
        return next(f"{key}:{text}" for key in _SELECTORS if (text := getattr(self, key)) is not None)


class _File(msgspec.Struct, forbid_unknown_fields=True):
    filter: list[Filter]


FilterSource = str | os.PathLike[str] | Iterable[Filter | Mapping[str, object]]


def read_filters(source: FilterSource | None) -> list[Filter]:
    if isinstance(source, str | os.PathLike):
        return converted(read_toml(Path(source)), _File, source).filter
    return [each if isinstance(each, Filter) else converted(each, Filter, "filters") for each in source or ()]


def filter_from_flag(action: str, text: str) -> Filter:
    """From `op:Softmax=GPU` and the like. An exclusion may leave out the target."""
    match = re.fullmatch(r"(node|op|function):(.+?)(?:=([\w.:+-]+))?", text.strip(), re.IGNORECASE)
    if match is None or (action == "pin" and not match[3]):
        raise InputError(
            f"Cannot read --{action} {text!r}. Write it as op:TYPE=TARGET, node:PATTERN=TARGET "
            "or function:PATTERN=TARGET."
        )
    return converted({match[1].lower(): match[2], action: match[3] or True}, Filter, f"--{action}")


class Restriction(NamedTuple):
    barred: frozenset[str] = frozenset()  # Names of targets.
    by: str = ""  # The last filter that had a say.


def labels_of(model: ir.Model) -> dict[str, dict[str, set[str]]]:
    """By selector and label, the names of the nodes that it stands for, before any rewrite."""
    labels: dict[str, dict[str, set[str]]] = {key: {} for key in _SELECTORS}
    dialect = dialect_of(model)
    for top in (node for graph in walk.root_graphs(model) for node in graph):
        graphs = walk.subgraphs(top)
        # Control flow stays whole, so what is inside a node stands for that node.
        for node in (top, *(inner for graph in graphs for inner in walk.nested_nodes(graph))):
            is_call = node.op_identifier() in model.functions
            found: dict[str, list[str | None]] = {
                "node": [node.name, *(value.name for value in node.outputs)],
                "op": [node.op_type, dialect.kind(node)],
                "function": [node.op_type * is_call, *(graph.name for graph in walk.subgraphs(node))],
            }
            for key, names in found.items():
                for label in filter(None, names):
                    labels[key].setdefault(label, set()).add(top.name or "")
    return labels


def _selected(each: Filter, labels: dict[str, dict[str, set[str]]], units: Sequence[Unit]) -> list[int]:
    key, _, text = str(each).partition(":")
    is_op = key == "op"
    pattern = re.compile(f"^{re.escape(text.strip())}$", re.IGNORECASE) if is_op else re.compile(text)
    names = {name for label, nodes in labels[key].items() if pattern.search(label) for name in nodes}
    # An op type means what is there after the rewrites, or else what those made of it.
    hits = [is_op and any(map(pattern.search, unit.op.names)) for unit in units]
    if not any(hits) or any(unit.op.inner for unit in units):
        traced = (any(not names.isdisjoint(origin(node)) for node in unit.nodes) for unit in units)
        hits = [hit or is_traced for hit, is_traced in zip(hits, traced, strict=True)]
    if not (names or any(hits)):
        raise InputError(f"The filter {each} matches nothing. {suggestion(text, labels[key])}")
    selected = [index for index, hit in enumerate(hits) if hit != each.invert]
    if not selected:
        cause = (
            "every op, so its inverse matches none" if each.invert else "only nodes that were optimized away"
        )
        raise InputError(f"The filter {each} matches {cause}. Remove it.")
    return selected


def _named(name: str, targets: Sequence[DescribedTarget], each: Filter) -> str:
    known = {"cpu": next(t.name for t in targets if t.device == "cpu")} | {
        t.name.lower(): t.name for t in targets
    }
    if name.strip().lower() not in known:
        advice = suggestion(name, known.values())
        raise InputError(f"The filter {each} names {name!r}, which is not among the targets. {advice}")
    return known[name.strip().lower()]


def restrictions(
    filters: Sequence[Filter],
    labels: dict[str, dict[str, set[str]]],
    units: Sequence[Unit],
    targets: Sequence[DescribedTarget],
) -> list[Restriction]:
    """For each unit. Function filters go first, with the includes last among them, and a later one wins."""
    found, everything = [Restriction()] * len(units), frozenset(target.name for target in targets)
    for each in sorted(filters, key=lambda each: 2 if each.function is None else each.include):
        if each.pin:
            barred = everything - {_named(each.pin, targets, each)}
        elif isinstance(each.exclude, bool):
            barred = frozenset(target.name for target in targets if each.exclude and target.device != "cpu")
        else:
            names = each.exclude.split(",") if isinstance(each.exclude, str) else each.exclude
            barred = frozenset(_named(name, targets, each) for name in names)
        for index in _selected(each, labels, units):
            together = found[index].barred | barred
            adds_up = each.exclude and together != everything
            found[index] = Restriction(together if adds_up else barred, str(each))
    return found
