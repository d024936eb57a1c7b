"""What a rule is."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    import onnx_ir as ir


@dataclasses.dataclass(frozen=True)
class Declined:
    """The pattern is the rule's, but rewriting it is unsafe or no gain. The reason reaches the report."""

    reason: str


# What takes the place of the node's outputs, in order. None leaves an output as it is.
Replacement: TypeAlias = "ir.Value | Sequence[ir.Value | None] | Declined | None"
RuleFunction: TypeAlias = Callable[["ir.Node", Any], Replacement]  # The second argument is the Rewriter.


@dataclasses.dataclass(frozen=True)
class Rule:
    function: RuleFunction
    roots: frozenset[str] | None  # None stands for every node.
    bit_exact: bool

    @property
    def name(self) -> str:
        return self.function.__name__


# A rule, or a function that takes the Rewriter and works on the whole model. Such a function returns
# True if it edited the model behind the rewriter's back.
Step: TypeAlias = Rule | Callable[[Any], bool | None]


def rule(root: str | Iterable[str] | None, *, bit_exact: bool = True) -> Callable[[RuleFunction], Rule]:
    """Make a rule of `function(node, rw)`, which is tried on each node of the kind or kinds `root`.

    It returns the values that replace the node's outputs, `Declined(why)`, or None if the pattern is not
    its own. `bit_exact=False` says that the rewrite changes float rounding.
    """
    roots = None if root is None else frozenset([root] if isinstance(root, str) else root)
    return lambda function: Rule(function, roots, bit_exact)


def step_name(step: Step) -> str:
    return step.name if isinstance(step, Rule) else getattr(step, "__name__", type(step).__name__)


def step_summary(step: Step) -> str:
    function = step.function if isinstance(step, Rule) else step
    return (function.__doc__ or "").strip().partition("\n")[0]
