"""Where commands print: results to stdout, progress and errors to stderr."""

import json
import logging
from typing import Annotated, Any

import typer
from rich.console import Console

from graphfit.report.text import plain

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

# With markup off, a node name or a path that looks like a tag stays text.
out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True, soft_wrap=True)


def print_json(result: Any) -> None:
    import msgspec

    # msgspec writes an infinite error as null, where `json` would write what no parser takes.
    print(json.dumps(msgspec.json.decode(msgspec.json.encode(result, enc_hook=str)), indent=2))


def split_list(text: str | None) -> list[str] | None:
    """The items of a comma-separated option."""
    return None if text is None else [item.strip() for item in text.split(",") if item.strip()]


def print_problem(kind: str, message: str) -> None:
    err.print(plain(f"{kind}: {message}"))


class Progress(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno > logging.INFO:
            print_problem("Warning", record.getMessage())
        else:
            err.print(plain(f"[{record.relativeCreated / 1000:4.0f} s] {record.getMessage()}"))
