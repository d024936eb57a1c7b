"""Text and tables for people. Users' names stay text: no markup, and no control characters."""

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

Table = tuple[list[str], list[list[str]]]  # Headers and rows.


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def print_table(console: Console, content: Table) -> None:
    headers, rows = content
    table = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*map(plain, row))
    console.print(table)
