"""The summaries that a plan's variants store."""

import contextlib

import msgspec

from graphfit.plan.schema import Manifest, Variant
from graphfit.report import placed
from graphfit.report.summary import Summary


def _is_sound(summary: Summary | placed.Summary) -> bool:
    """Whether its ratios can be taken."""
    if summary.verdict and not summary.verdict.limit > 0:
        return False
    if isinstance(summary, placed.Summary):
        return True
    is_compared = any(each and each.seconds for each in (summary.todays, *summary.baselines))
    return bool(summary.baselines) and (summary.seconds > 0 or not is_compared)


def summaries(manifest: Manifest) -> list[tuple[Variant, Summary | placed.Summary]]:
    """Of the variants that were searched for. Nothing runs on a summary, so a damaged one is left out."""
    found: list[tuple[Variant, Summary | placed.Summary]] = []
    for variant in manifest.variants:
        with contextlib.suppress(msgspec.ValidationError):
            if "estimated" in variant.measured:
                found.append((variant, msgspec.convert(variant.measured["estimated"], placed.Summary)))
            else:
                found.append((variant, msgspec.convert(variant.measured, Summary)))
    return [(variant, summary) for variant, summary in found if _is_sound(summary)]
