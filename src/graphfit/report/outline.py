"""Nest a graph's nodes, so that each level is small enough to draw: stages, then name scopes, then runs."""

import itertools
import math
from collections.abc import Sequence
from typing import Protocol

import msgspec
import numpy as np

MAX_CHILDREN = 24
_MAX_RUNS, _RUN_LENGTH = 12, 14
_MAX_SCOPES = 8
_LEAST_NODES = 3  # A smaller scope is not worth a click.


class Placed(Protocol):
    name: str
    op: str
    stage: int
    sources: list[int]


class Group(msgspec.Struct):
    name: str
    children: list["int | Group"]  # A number stands for a node.


Child = int | Group


def leaves(child: Child) -> list[int]:
    return [child] if isinstance(child, int) else [leaf for each in child.children for leaf in leaves(each)]


class _Nester:
    def __init__(self, nodes: Sequence[Placed]) -> None:
        self._nodes = nodes
        # TensorFlow's converter names a fused op after all its parts, with semicolons between them.
        self._paths = [node.name.partition(";")[0].strip("/").split("/", _MAX_SCOPES) for node in nodes]

    def _label(self, child: Child, end: int) -> str:
        return self._paths[child][-1] if isinstance(child, int) else child.name.split(" … ")[end]

    def _crossing(self, children: Sequence[Child]) -> np.ndarray:
        """For each gap between children, how many values cross it."""
        place = {leaf: index for index, child in enumerate(children) for leaf in leaves(child)}
        last_read: dict[int, int] = {}
        for leaf, index in place.items():
            last_read |= {source: index for source in self._nodes[leaf].sources if source in place}
        change = np.zeros(len(children) + 1)
        for source, index in last_read.items():
            first, last = sorted((place[source], index))
            change[first + 1] += 1
            change[last + 1] -= 1
        return change.cumsum()

    def in_runs(self, children: list[Child]) -> list[Child]:
        """Too many children are cut into runs of like length, where the graph is narrowest."""
        if len(children) <= MAX_CHILDREN:
            return children
        count = min(_MAX_RUNS, math.ceil(len(children) / _RUN_LENGTH))
        crossing, length, cuts = self._crossing(children), len(children) / count, [0]
        for mark in length * np.arange(1, count):
            near = np.arange(round(mark - 0.4 * length), round(mark + 0.4 * length))
            cuts.append(int(near[np.argmin(crossing[near] + np.abs(near - mark) / length)]))
        runs = [children[start:end] for start, end in itertools.pairwise([*cuts, len(children)])]
        return [
            Group(f"{self._label(run[0], 0)} … {self._label(run[-1], -1)}", self.in_runs(run)) for run in runs
        ]

    def in_scopes(self, members: Sequence[int], depth: int = 0) -> list[Child]:
        scopes: dict[str | None, list[int]] = {}
        for member in members:
            path = self._paths[member]
            scopes.setdefault(path[depth] if len(path) > depth + 1 else None, []).append(member)
        children: list[Child] = []
        for name, inside in scopes.items():
            if name is None or len(inside) < _LEAST_NODES:
                children += inside
            elif len(scopes) == 1:
                return self.in_scopes(inside, depth + 1)
            else:
                children.append(Group(name, self.in_scopes(inside, depth + 1)))
        return self.in_runs(sorted(children, key=lambda child: min(leaves(child))))


def outline(nodes: Sequence[Placed]) -> Group:
    """The nodes of stage 0 are the model's inputs and outputs."""
    nester, stages = _Nester(nodes), dict[int, list[int]]()
    for index, node in enumerate(nodes):
        stages.setdefault(node.stage, []).append(index)
    ports = stages.pop(0, [])

    def side(op: str) -> list[Child]:
        members: list[Child] = [index for index in ports if nodes[index].op == op]
        return members if len(members) <= _LEAST_NODES else [Group(f"{op}s", nester.in_runs(members))]

    groups: list[Child] = [Group(f"Stage {n}", nester.in_scopes(stages[n])) for n in sorted(stages)]
    return Group("", [*side("Input"), *nester.in_runs(groups), *side("Output")])
