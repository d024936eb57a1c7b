"""The `graphfit` command. Each subcommand parses, calls and prints, and imports what it needs only then."""

import logging
import sys
import warnings
from typing import Annotated

import typer

from graphfit.cli import demo, fleet, optimize, place, plans, report, targets, tune
from graphfit.cli.output import Progress, print_problem
from graphfit.errors import GraphfitError
from graphfit.files import NO_ROOM

app = typer.Typer(
    help="Fit a trained neural network to the hardware it runs on.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    tune.tune,
    place.place,
    place.inspect,
    place.fit,
    report.report,
    plans.run,
    plans.bench,
    plans.compare,
    plans.export,
    fleet.check,
    fleet.merge,
    fleet.requirements,
    optimize.optimize,
    targets.targets,
    optimize.passes,
    demo.demo,
):
    app.command()(command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib import metadata

        print(f"graphfit {metadata.version('graphfit')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    pass


def main() -> None:
    logger = logging.getLogger("graphfit")
    logger.addHandler(Progress())
    logger.setLevel(logging.INFO)
    warnings.showwarning = lambda message, *_, **__: print_problem("Warning", str(message))
    try:
        app(prog_name="graphfit")
    except GraphfitError as error:
        print_problem("Error", str(error))
        sys.exit(2)
    except OSError as error:
        if error.filename is None and error.errno not in NO_ROOM:
            raise
        print_problem("Error", f"Cannot use {error.filename or 'the disk'}: {error.strerror}.")
        sys.exit(2)
    except ModuleNotFoundError as error:  # As in a light install.
        print_problem("Error", f"This command needs {error.name}. Install graphfit with its dependencies.")
        sys.exit(2)
    except MemoryError:
        print_problem("Error", "There is not enough memory. Check the sizes in the model and the samples.")
        sys.exit(2)
