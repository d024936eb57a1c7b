"""A plan's report as one offline page. `html/` holds its templates, styles and scripts."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from graphfit.files import writing
from graphfit.plan.folder import REPORT, encode_manifest
from graphfit.plan.machine import spell_machine
from graphfit.plan.schema import Manifest
from graphfit.report import chart, placed, summary, usage
from graphfit.report.details import Details, Node, key_of, packed, stored_in
from graphfit.report.stored import summaries
from graphfit.report.text import printable

_COLOURS = 8  # As in page.css.
_USUAL_COLOURS = {"float32": 0, "int8": 1, "bfloat16": 2, "float16": 2, "dynamic int8": 3}


def colours(nodes: Sequence[Node]) -> dict[str, int]:
    """By kind. The commonest kinds get the colour that their precision has in every report."""
    found: dict[str, int] = {}
    for kind, _ in Counter(node.kind for node in nodes if node.kind).most_common():
        usual = _USUAL_COLOURS.get(kind.partition(" ")[2], 4)
        free = (colour for colour in (usual, *range(4, _COLOURS), *range(4)) if colour not in found.values())
        found[kind] = next(free, len(found) % _COLOURS)
    return found


def shares(nodes: Sequence[Node], field: str) -> list[tuple[str, float, int]]:
    """For each value of the field: the nodes' summed share, and their number. The largest come first."""
    totals: dict[str, list[float]] = {}
    for node in (each for each in nodes if each.kind):
        totals.setdefault(getattr(node, field), []).append(node.share)
    return sorted(((name, sum(own), len(own)) for name, own in totals.items()), key=lambda row: -row[1])


def _percent(share: float) -> str:
    return "0%" if share <= 0 else "< 0.1%" if share < 0.001 else f"{share:.{int(share < 0.0995)}%}"


@functools.cache
def _template() -> jinja2.Template:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("graphfit", "report/html"),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters: dict[str, Callable[..., Any]] = {
        "time": summary.spell_time,
        "error": summary.spell_error,
        "machine": spell_machine,
    }
    templates.filters |= filters | {"percent": _percent, "packed": packed, "shares": shares}
    templates.globals |= {"tuned": summary, "placed": placed, "chart": chart, "usage": usage}
    templates.globals["asset"] = lambda name: (Path(__file__).parent / "html" / name).read_text("utf-8")
    return templates.get_template("page.html")


def _rendered(manifest: Manifest, details: Mapping[str, Details]) -> str:
    """`details` are by the keys of the variants. One that has none is shown by its summary alone."""
    views = []
    for variant, found in summaries(manifest):
        own = details.get(key := key_of(variant))
        views.append(
            {
                "key": key,
                "variant": variant,
                "summary": found,
                "is_tuned": isinstance(found, summary.Summary),
                "details": own,
                "colours": colours(own.nodes) if own else {},
            }
        )
    return _template().render(manifest=manifest, views=views)


def write_page(
    folder: Path,
    manifest: Manifest,
    details: Details | None = None,
    earlier: Iterable[Path] = (),
    max_bytes: float = math.inf,
) -> None:
    """`details` are the first variant's. Those of others come from the pages in the `earlier` folders.

    All are left out if the plan would take more than `max_bytes` with them.
    """
    known = {key_of(manifest.variants[0]): details} if details else {}
    for path in (each / REPORT for each in earlier):
        if path.is_file():
            known = stored_in(path.read_text("utf-8", "replace")) | known
    page = _rendered(manifest, known).encode()
    if len(page) + len(encode_manifest(manifest)) + sum(f.size for f in manifest.files.values()) > max_bytes:
        page = _rendered(manifest, {}).encode()
    with writing(folder / REPORT):
        (folder / REPORT).write_bytes(page)
