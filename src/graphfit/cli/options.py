"""Options that several commands share, and how their text is read."""

import re
from pathlib import Path
from typing import Annotated

import typer

from graphfit.errors import InputError

PlanArgument = Annotated[Path, typer.Argument(help="A folder that `graphfit tune` wrote.")]
SamplesOption = Annotated[
    Path | None,
    typer.Option(
        help="Real inputs: a folder of .npz files or test_data_set_N folders, or one .npy or .npz file."
    ),
]
MaxErrorOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="[OUTPUT=]E", help="The error budget, such as 0.02. Repeat it to give outputs their own."
    ),
]
ShapeOption = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=1x3x224x224", help="An input's sizes. Repeat it for each input."),
]
TargetsOption = Annotated[
    str | None, typer.Option(metavar="T,...", help="Default: every engine target found.")
]
ThreadsOption = Annotated[int | None, typer.Option(min=1, help="Default: all that this process may use.")]
METRIC_HELP = "relative-l2, cosine, top1 or max-abs."
AGGREGATE_HELP = "How errors add up over samples: rms, p99 or worst."


def parse_shapes(items: list[str] | None) -> dict[str, list[int]]:
    shapes = {}
    for item in items or ():
        name, _, sizes = item.rpartition("=")
        if not name or not re.fullmatch(r"\d+(\s*[x,]\s*\d+)*", sizes := sizes.strip(" []()").lower()):
            raise InputError(f"Cannot read the shape {item!r}. Write it as NAME=1x3x224x224.")
        shapes[name.strip()] = [int(size) for size in re.findall(r"\d+", sizes)]
    return shapes


def parse_budget(items: list[str] | None) -> dict[str, float] | None:
    budget = {}
    for item in items or ():
        name, _, number = item.rpartition("=")
        try:
            budget[name or "*"] = float(number)
        except ValueError:
            raise InputError(
                f"The error budget must be a positive number, such as 0.02, not {item!r}."
            ) from None
    return budget or None
