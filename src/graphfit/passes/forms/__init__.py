"""Forms: other ways to write a part of a graph, which are faster on some engines and models.

No form is applied on trust. `tune` tries each, and keeps it where it measures faster.
"""

import dataclasses
from collections.abc import Sequence

from graphfit.passes.registry import Pass
from graphfit.rewrite.rule import Step


@dataclasses.dataclass(frozen=True)
class Form:
    name: str
    summary: str
    hooks: Sequence[Step | str]  # For `run_hooks`. They leave a model that they do not match as it is.
    lossy: bool = False  # Changes results by more than float rounding, so it needs an error budget.
    after_int8: bool = False  # For the finished stage. The others make layers, so they precede calibration.


# The most promising come first.
FORMS: list[Form] = [
    Form("merged-siblings", "Layers that read one input become one layer", ["scoped_allocator_optimization"]),
]

IMPLEMENTATION_SELECTOR = Pass(
    "implementation_selector",
    "Try equivalent forms of the graph, and keep those that measure faster",
    order=290,
    when="tune",
)
