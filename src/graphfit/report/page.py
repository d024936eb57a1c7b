"""A summary as one offline page."""

from collections.abc import Mapping, Sequence

import jinja2

from graphfit.report import summary as wording
from graphfit.report.summary import Summary
from graphfit.report.text import Table


def page_of(title: str, headline: str, findings: Sequence[str], tables: Mapping[str, Table]) -> str:
    templates = jinja2.Environment(loader=jinja2.PackageLoader("graphfit", "report"), autoescape=True)
    template = templates.get_template("page.html")
    return template.render(title=title, headline=headline, findings=findings, tables=tables)


def render_page(summary: Summary) -> str:
    tables = {
        "Against the baselines": wording.comparison_table(summary),
        "What runs where": wording.parts_table(summary),
        "Time against error": wording.curve_table(summary),
        "Every candidate, in the order tried": wording.attempts_table(summary),
    }
    return page_of(summary.model, wording.headline(summary), wording.findings(summary), tables)
