"""The eight points at which a target can change a graph on its way to a plan."""

import enum
from collections.abc import Mapping, Sequence
from typing import Protocol, TypeAlias

from graphfit.rewrite.rule import Step


class Phase(enum.IntEnum):
    """In running order. `optimize` runs those up to REFERENCES; the others need a placed graph."""

    PREPARE = 1  # The graph as it was read, before any general pass.
    ORIGINAL = 2  # The target's fusions and lowerings, on the whole graph.
    CONVERSIONS = 3  # Precision and layout: Cast, quantize and Transpose nodes go in.
    CLEANUP = 4  # After the general passes have cancelled conversions and folded again.
    REFERENCES = 5  # Aliases and state pairs are known.
    PIECE = 6  # One piece, seen only by the target that runs it.
    MERGED = 7  # A stage, after neighbouring pieces were merged.
    BUILD = 8  # A stage, just before it is written.


# A rule, a function of the rewriter, or the name of a registered pass such as "unroll_batch_matmul".
Hook: TypeAlias = Step | str


class HookedTarget(Protocol):
    """What the pipeline needs of a target. Hooks of a higher `priority` run first."""

    @property
    def name(self) -> str: ...
    @property
    def device(self) -> str: ...
    @property
    def priority(self) -> int: ...
    def hooks(self) -> Mapping[Phase, Sequence[Hook]]: ...
