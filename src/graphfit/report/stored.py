"""The summaries that a plan's variants store."""

import msgspec

from graphfit.plan.schema import Manifest, Variant
from graphfit.report import placed
from graphfit.report.summary import Summary


def summaries(manifest: Manifest) -> list[tuple[Variant, Summary | placed.Summary]]:
    """Of the variants that were searched for. Nothing runs on a summary, so an unreadable one is left out."""
    found: list[tuple[Variant, Summary | placed.Summary]] = []
    for variant in manifest.variants:
        try:
            if "estimated" in variant.measured:
                found.append((variant, msgspec.convert(variant.measured["estimated"], placed.Summary)))
            else:
                found.append((variant, msgspec.convert(variant.measured, Summary)))
        except msgspec.ValidationError:
            continue
    return found
