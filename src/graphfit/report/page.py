"""The summary as one offline page."""

import jinja2

from graphfit.report import summary as wording
from graphfit.report.summary import Summary


def render_page(summary: Summary) -> str:
    templates = jinja2.Environment(loader=jinja2.PackageLoader("graphfit", "report"), autoescape=True)
    tables = {
        "Against the baselines": wording.comparison_table(summary),
        "What runs where": wording.parts_table(summary),
        "Time against error": wording.curve_table(summary),
        "Every candidate, in the order tried": wording.attempts_table(summary),
    }
    return templates.get_template("page.html").render(
        title=summary.model,
        headline=wording.headline(summary),
        findings=wording.findings(summary),
        tables=tables,
    )
