"""The summary in a terminal."""

from rich.console import Console

from graphfit.report import summary as wording
from graphfit.report.summary import Summary
from graphfit.report.text import plain, print_table


def print_summary(console: Console, summary: Summary) -> None:
    console.print(plain(wording.headline(summary), "bold"), soft_wrap=True)
    for table in (wording.comparison_table(summary), wording.parts_table(summary)):
        console.print()
        print_table(console, table)
    console.print()
    for line in wording.findings(summary):
        console.print(plain(line), soft_wrap=True)
