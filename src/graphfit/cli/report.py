"""`graphfit report`."""

from pathlib import Path
from typing import Annotated

import typer

from graphfit.cli.output import JsonFlag, out, print_json
from graphfit.errors import InputError
from graphfit.report.text import plain


def report(
    plan: Annotated[Path, typer.Argument(help="A folder that `graphfit tune` or `place` wrote.")],
    open_page: Annotated[bool, typer.Option("--open", help="Show the plan's page in a browser.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show what was measured when a plan was made."""
    from graphfit.plan.folder import REPORT, Plan
    from graphfit.report import placed
    from graphfit.report.stored import summaries
    from graphfit.report.terminal import print_summary

    opened = Plan.open(plan)
    found, page = [summary for _, summary in summaries(opened.manifest)], opened.folder / REPORT
    if open_page and not page.is_file():
        raise InputError(f"{page} is missing. Copy or tune the plan again.")
    if as_json:
        print_json({"page": page if page.is_file() else None, "summaries": found})
    else:
        for summary in found:
            if isinstance(summary, placed.Summary):
                out.print(
                    plain("\n".join([placed.headline(summary), *placed.findings(summary)])), soft_wrap=True
                )
            else:
                print_summary(out, summary)
            out.print()
        lines = ["The plan holds no summary."] * (not found) + [f"The full report: {page}"] * page.is_file()
        out.print(plain("\n".join(lines)), soft_wrap=True)
    if open_page:
        typer.launch(page.as_uri())
