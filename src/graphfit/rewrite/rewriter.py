"""Applies rules from a worklist until none matches, and keeps the record."""

import dataclasses
import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from typing import Any

import onnx_ir as ir

from graphfit.engines.contract import Feed
from graphfit.errors import InputError
from graphfit.graph import walk
from graphfit.graph.check import check_and_sort
from graphfit.graph.dialect import Inexpressible
from graphfit.graph.facts import Facts
from graphfit.rewrite.editor import Editor
from graphfit.rewrite.names import Names
from graphfit.rewrite.rule import Declined, Rule, Step, step_name

_MAX_REWRITES_PER_NODE = 100


@dataclasses.dataclass
class Job:
    """What the user asked of this run."""

    targets: Sequence[Any] = ()
    references: Sequence[Any] = ()  # Aliases and state pairs, from the REFERENCES phase on.
    # These three are set for a lossy pass. `error_of` runs a model on `samples`, against the original.
    samples: Sequence[Feed] = ()
    max_error: float | None = None
    error_of: Callable[[ir.Model], float] | None = None


@dataclasses.dataclass(frozen=True)
class Application:
    owner: str  # The pass, or the target and phase.
    step: str
    node: str | None = None


class StepFailed(Exception):
    """A rule or function raised the exception that is this one's cause. The model may be half edited."""

    def __init__(self, application: Application) -> None:
        super().__init__(application)
        self.application = application


class Halted(Exception):
    """The rewriter has made as many rewrites as it was allowed. The model is whole."""


class Rewriter(Editor):
    """What rules and passes get as `rw`."""

    def __init__(
        self,
        model: ir.Model,
        job: Job | None = None,
        banned: Collection[tuple[str, str]] = (),
        limit: int | None = None,
    ) -> None:
        """`banned` holds (owner, step) pairs to skip. After `limit` rewrites, `run` raises Halted."""
        super().__init__(model)
        self.job = job or Job()
        self.options: Any = None  # Those of the running pass.
        self.applied: Counter[tuple[str, str]] = Counter()
        self.latest: Application | None = None
        self.folded_growth = 0  # By how many bytes constant folding has made the model larger.
        self._declined: dict[tuple[str, str, ir.Node], str] = {}
        self._banned, self._remaining = banned, limit
        self._running = ("", "")
        self._listed: tuple[int, list[ir.Node]] = (-1, [])

    def nodes(self) -> list[ir.Node]:
        """All nodes now, in order, with subgraphs and functions. One that is removed later has no `graph`."""
        if self._listed[0] != self.version:
            # A function on another opset is left alone: new nodes would be built for the model's.
            graphs = [
                g for g in walk.root_graphs(self.model) if g.opset_imports.get("", self.opset) == self.opset
            ]
            self._listed = self.version, [node for graph in graphs for node in walk.nested_nodes(graph)]
        return self._listed[1]

    def decline(self, node: ir.Node, reason: str) -> None:
        """For a whole-graph function, what returning `Declined` is for a rule."""
        self._declined[*self._running, node] = reason

    def declines(self) -> dict[tuple[str, str, str], list[str]]:
        """The nodes that are still there, by (owner, step, reason)."""
        nodes = defaultdict(list)
        for (owner, step, node), reason in self._declined.items():
            if node.graph is not None:
                nodes[owner, step, reason].append(node.name or "")
        return nodes

    def run(self, owner: str, steps: Sequence[Step], options: Any = None) -> bool:
        """Run the steps in order; neighbouring rules share one worklist. True if the model changed."""
        version, self.options = self.version, options
        steps = [step for step in steps if (owner, step_name(step)) not in self._banned]
        for are_rules, group in itertools.groupby(steps, lambda step: isinstance(step, Rule)):
            batch: list[Any] = list(group)
            if are_rules:
                self._apply_rules(owner, batch)
                continue
            for function in batch:
                self._call(owner, function)
        return self.version != version

    def finish(self) -> ir.Model:
        """The model, with the types and shapes that are known stored on its values."""
        self.update_facts()
        self.facts.publish_model()
        return self.model

    def update_facts(self) -> None:
        if self._can_infer_more:
            self._can_infer_more = False
            self.facts.infer_model()

    def _apply_rules(self, owner: str, rules: list[Rule]) -> None:
        self.update_facts()
        general = [rule for rule in rules if rule.roots is None]
        roots = {kind for rule in rules for kind in rule.roots or ()}
        by_root = {
            kind: [rule for rule in rules if rule.roots is None or kind in rule.roots] for kind in roots
        }
        kind_of, nodes = self.kind, self.nodes()
        work = deque(nodes if general else [node for node in nodes if kind_of(node) in by_root])
        waiting = set(work)
        allowance = _MAX_REWRITES_PER_NODE * (len(nodes) + 100)
        while work:
            node = work.popleft()
            waiting.remove(node)
            for rule in by_root.get(kind_of(node), general):
                if node.graph is None or not self._try(owner, rule, node):
                    continue
                allowance -= 1
                if allowance < 0:
                    raise StepFailed(Application(owner, rule.name)) from RuntimeError(
                        "it rewrites without end"
                    )
                for touched in reversed(self._touched):
                    if touched not in waiting:
                        waiting.add(touched)
                        work.appendleft(touched)
                self._touched.clear()
                break

    def _try(self, owner: str, rule: Rule, node: ir.Node) -> bool:
        assert node.graph is not None
        version, self._cursor = self.version, (node.graph, node, False)
        try:
            if (reason := self._refusal_after(rule, node)) is not None:
                self._declined[owner, rule.name, node] = reason
            if self._new_nodes or self._new_constants:
                self._settle()
        except InputError:
            raise
        except Exception as error:
            raise StepFailed(Application(owner, rule.name, node.name)) from error
        if self.version == version:
            return False
        self._record(Application(owner, rule.name, node.name))
        return True

    def _refusal_after(self, rule: Rule, node: ir.Node) -> str | None:
        try:
            result = rule.function(node, self)
            if isinstance(result, Declined):
                return result.reason
            if result is not None:
                self.replace(node, result)
        except Inexpressible as refusal:
            return str(refusal)
        return None

    def _call(self, owner: str, function: Callable[["Rewriter"], bool | None]) -> None:
        self.update_facts()
        application = Application(owner, step_name(function))
        version, self._cursor, self._running = self.version, None, (owner, application.step)
        try:
            edited_directly = function(self)
            self._settle()
            if edited_directly:
                self._start_afresh()
        except InputError:
            raise
        except Exception as error:
            raise StepFailed(application) from error
        self._touched.clear()
        if self.version != version:
            self._record(application)

    def _start_afresh(self) -> None:
        try:
            check_and_sort(self.model)
        except InputError as error:
            raise ValueError(f"it left a broken model: {str(error).partition('. ')[0]}") from error
        self._names = Names(self.model)
        self._function_bodies = set(walk.root_graphs(self.model)[1:])
        self.facts = Facts(self.model, self.dialect)
        self._can_infer_more = True
        self.version += 1

    def _record(self, application: Application) -> None:
        self.applied[application.owner, application.step] += 1
        self.latest = application
        if self._remaining is not None:
            self._remaining -= 1
            if self._remaining == 0:
                raise Halted
