"""`graphfit run`, `bench`, `compare` and `export`."""

import contextlib
import shlex
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from graphfit.cli import options
from graphfit.cli.output import JsonFlag, out, print_json, print_problem
from graphfit.errors import InputError
from graphfit.report.text import plain, print_table

if TYPE_CHECKING:
    from graphfit.deploy.export import Export
    from graphfit.deploy.export_check import Check
    from graphfit.deploy.side_by_side import Time

SecondsOption = Annotated[float, typer.Option(min=0, help="How long to time for.")]


def _require_npz_destination(output: Path, inputs: Path, names: Sequence[str]) -> None:
    """Only the outputs of an earlier run are replaced."""
    if output.suffix.lower() != ".npz":
        raise InputError(f"{output} is no name for the outputs. Choose one that ends in .npz.")
    if not output.exists():
        return
    if zipfile.is_zipfile(output) and output.resolve() != inputs.resolve():
        with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(output) as archive:
            if set(archive.namelist()) == {f"{name}.npy" for name in names}:
                return
    raise InputError(f"{output} holds something other than this plan's outputs. Choose another output path.")


def run(
    plan: options.PlanArgument,
    inputs: Annotated[Path, typer.Option(metavar="IN.npz", help="An array for each input, by name.")],
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="OUT.npz", help="Gets each output, by name.")
    ],
    threads: options.ThreadsOption = None,
    cpu_fallback: Annotated[
        bool,
        typer.Option("--cpu-fallback", help="Run on the CPU if the plan's accelerator is missing or full."),
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Run a plan once."""
    import numpy as np

    from graphfit.files import replacing
    from graphfit.plan.arrays import conform, read_arrays, write_arrays
    from graphfit.plan.session import load

    session = load(plan, threads, cpu_fallback=cpu_fallback)
    names = [port.name for port in session.get_outputs()]
    _require_npz_destination(output, inputs, names)
    feed = conform(read_arrays(inputs), session.plan.manifest.inputs, str(inputs))
    results = dict(zip(names, session.run(None, feed), strict=True))
    if others := [name for name, value in results.items() if not isinstance(value, np.ndarray)]:
        raise InputError(
            f"The output {others[0]!r} is no array, so .npz cannot hold it. Use graphfit.load in Python."
        )
    with replacing(output) as scratch:
        write_arrays(scratch, results)
    if as_json:
        described = {
            name: {"dtype": array.dtype.name, "shape": array.shape} for name, array in results.items()
        }
        print_json({"path": str(output), "outputs": described})
    else:
        listed = ", ".join(f"{name} {list(array.shape)}" for name, array in results.items())
        out.print(plain(f"Wrote {output}: {listed}"), soft_wrap=True)


def _print_times(times: Sequence["Time"]) -> None:
    from graphfit.report.summary import spell_time

    rows = [
        [
            each.name,
            spell_time(each.seconds),
            " to ".join(map(spell_time, each.interval)),
            f"{times[0].seconds / each.seconds:.2f}x",
        ]
        for each in times
    ]
    print_table(out, (["Runner", "Time", "90% interval", "Speed"], rows))
    for name in (each.name for each in times if each.simulated):
        note = f"{name} is simulated on the CPU, so its time says nothing about its targets."
        out.print(plain(note), soft_wrap=True)


def bench(
    paths: Annotated[
        list[Path], typer.Argument(metavar="PLAN_OR_MODEL...", help="All must take the same inputs.")
    ],
    samples: options.SamplesOption = None,
    shape: options.ShapeOption = None,
    targets: options.TargetsOption = None,
    threads: options.ThreadsOption = None,
    seconds: SecondsOption = 3,
    as_json: JsonFlag = False,
) -> None:
    """Time plans, and models on each engine, in turns."""
    from graphfit.deploy import side_by_side

    times = side_by_side.bench(paths, samples, options.parse_shapes(shape), targets, threads, seconds)
    if as_json:
        print_json({"times": times, "made_up_inputs": samples is None})
        return
    _print_times(times)
    if samples is None:
        out.print("Timed on made-up inputs. Give --samples to time your own.")


def compare(
    original: Annotated[Path, typer.Argument(help="The model or plan whose outputs count as right.")],
    other: Annotated[Path, typer.Argument(help="The plan or model to judge.")],
    samples: options.SamplesOption = None,
    shape: options.ShapeOption = None,
    max_error: options.MaxErrorOption = None,
    metric: Annotated[str | None, typer.Option(help=options.METRIC_HELP)] = None,
    aggregate: Annotated[str | None, typer.Option(help=options.AGGREGATE_HELP)] = None,
    threads: options.ThreadsOption = None,
    seconds: SecondsOption = 2,
    as_json: JsonFlag = False,
) -> None:
    """Measure error and speed against an original. Exits with 1 beyond the budget: by default the plan's."""
    from graphfit.deploy import side_by_side
    from graphfit.report.summary import measured_error

    shapes, budget = options.parse_shapes(shape), options.parse_budget(max_error)
    result = side_by_side.compare(
        original, other, samples, shapes, budget, metric, aggregate, threads, seconds
    )
    if as_json:
        print_json(result)
    else:
        _print_times(result.times)
        line = measured_error(result.verdict, result.budget, "samples" if samples else "made-up inputs")
        if result.within_budget is not None:
            line += (
                f": {'within' if result.within_budget else 'BEYOND'} the budget of {result.verdict.limit:g}"
            )
        out.print(plain(f"\n{line}."), soft_wrap=True)
    if result.within_budget is False:
        raise typer.Exit(1)


def _check_lines(check: "Check") -> list[str]:
    from graphfit.report.summary import measured_error, spell_time

    error = measured_error(
        check.verdict, check.budget, "made-up inputs" if check.made_up_inputs else "samples"
    )
    against = "the exact model" if check.against == "exact" else "the plan's own results"
    standing = "within" if check.within_budget else "BEYOND"
    lines = [f"{error}, against {against}: {standing} the budget of {check.verdict.limit:g}."]
    if check.seconds and check.plan_seconds:
        speed = check.plan_seconds / check.seconds
        return [
            *lines,
            f"It takes {spell_time(check.seconds)} a call, which is {speed:.2f}x the plan's speed.",
        ]
    return [*lines, "Give --samples to check it against the exact model, and to time it."]


def _usage_lines(result: "Export") -> list[str]:
    path = Path(result.path)
    if result.format == "triton":
        repository = shlex.quote(str(path.resolve().parent))
        return [
            f"Wrote {path}. Serve it as the model {path.resolve().name!r} with:",
            f"  tritonserver --model-repository {repository}",
            "It was checked without Triton, on the same engine with the same settings, as its run.py does.",
        ]
    if result.format:
        return [
            f"Wrote {path}. In that folder, after `pip install -r requirements.txt`:",
            "  from run import run",
            "  outputs = run(feed)",
        ]
    lines = [f"Wrote {path}. The plan's time and error hold on {result.target} with these settings:"]
    lines += [f"  {key} = {value}" for key, value in result.settings.items()]
    return lines + (["These lines, saved beside it, run it:", "", result.code] if result.code else [])


def export(
    plan: options.PlanArgument,
    output: Annotated[
        Path,
        typer.Option(
            "-o", "--output", metavar="PATH", help="A folder with --format, or else a .onnx or .tflite file."
        ),
    ],
    format: Annotated[
        str | None, typer.Option("--format", metavar="FORMAT", help="onnx, openvino, tflite or triton.")
    ] = None,
    samples: options.SamplesOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a plan for a stock runtime or server, and run it. Exits with 1 beyond the plan's budget."""
    from graphfit.deploy.export import BeyondBudget, export

    try:
        result, failure = export(plan, output, format, samples=samples), None
    except BeyondBudget as error:
        result, failure = error.result, str(error)
    if as_json:
        print_json(result)
    else:
        lines = ([] if failure else _usage_lines(result)) + (
            _check_lines(result.check) if result.check else []
        )
        out.print(plain("\n".join(lines + result.notes)), soft_wrap=True)
    if failure:
        print_problem("Error", failure)
        raise typer.Exit(1)
