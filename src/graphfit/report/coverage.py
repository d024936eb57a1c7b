"""How much of a model each target can run, and the wording of that."""

import msgspec

from graphfit.report.text import Table


class OpCoverage(msgspec.Struct):
    """How many ops of one type a target runs in which way."""

    op: str
    reasons: list[str]
    supported: int = 0
    rewritten: int = 0  # Legal after an exact rewrite, or when fused.
    needs_budget: int = 0  # Legal in another inference type, or after a rewrite that changes results.
    unsupported: int = 0


class Coverage(msgspec.Struct):
    target: str
    share_of_ops: float
    share_of_ops_with_budget: float
    share_of_multiply_adds: float
    share_of_multiply_adds_with_budget: float
    ops: list[OpCoverage]


class Inspection(msgspec.Struct):
    model: str
    ops: int
    multiply_adds: int
    inference_types: dict[str, int]
    targets: list[Coverage]
    notes: list[str]


def headline(inspection: Inspection) -> str:
    types = ", ".join(f"{count} in {name}" for name, count in inspection.inference_types.items()) or "none"
    return f"{inspection.model}: {inspection.ops} ops ({types}), {inspection.multiply_adds:,} multiply-adds."


def _share(exact: float, with_budget: float) -> str:
    return f"{exact:.1%}" + f" ({with_budget:.1%} with a budget)" * (with_budget > exact)


def shares_table(inspection: Inspection) -> Table:
    rows = [
        [
            each.target,
            _share(each.share_of_ops, each.share_of_ops_with_budget),
            _share(each.share_of_multiply_adds, each.share_of_multiply_adds_with_budget),
        ]
        for each in inspection.targets
    ]
    return ["Target", "Ops covered", "Multiply-adds covered"], rows


def ops_table(coverage: Coverage) -> Table:
    rows = []
    for each in coverage.ops:
        counts = each.supported, each.rewritten, each.needs_budget, each.unsupported
        rows.append([each.op, *(str(count or "") for count in counts), "; ".join(each.reasons[:3])])
    return [coverage.target, "As is", "Rewritten", "With a budget", "No", "Why not"], rows
