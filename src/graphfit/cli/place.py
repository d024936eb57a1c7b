"""`graphfit place`, `inspect` and `fit`."""

from pathlib import Path
from typing import Annotated

import typer

from graphfit.cli import options
from graphfit.cli.output import JsonFlag, out, print_json, print_problem, split_list
from graphfit.errors import InputError
from graphfit.report.text import Table, plain, print_table

_SHOWN_ROWS = 24
_SELECTOR = "op:TYPE, node:PATTERN or function:PATTERN"

ModelArgument = Annotated[Path, typer.Argument(help="A model file.")]
DisableOption = Annotated[str | None, typer.Option(metavar="P,...", help="Passes to turn off.")]


def _print(lines: list[str], style: str = "") -> None:
    for line in lines:
        out.print(plain(line, style), soft_wrap=True)


def _print_tables(tables: list[Table], most: int | None = None) -> None:
    for headers, rows in tables:
        out.print()
        print_table(out, (headers, rows[:most]))
        _print([f"And {len(rows) - most} more. --json lists all."] if most and len(rows) > most else [])
    out.print()


def _require_model_destination(path: Path, model: Path, plan: Path | None) -> None:
    from graphfit.files import require_writable
    from graphfit.formats import require_model_name, suffix_for

    require_writable(path)
    if path.resolve() == model.resolve() or (
        plan and plan.resolve() in (path.resolve(), *path.resolve().parents)
    ):
        raise InputError(f"{path} is the model itself, or lies in the plan. Choose another path.")
    if not model.is_file() or not model.stat().st_size:
        return  # The reader says what is wrong with it.
    require_model_name(path, suffix := suffix_for(model))
    if path.suffix.lower() not in (suffix, model.suffix.lower()) or path.is_dir():
        raise InputError(f"{path} is no name for a {suffix} file. Choose one that ends in that.")


def place(
    model: ModelArgument,
    targets: Annotated[
        str,
        typer.Option(
            "--targets", "--device-specs", metavar="T,...", help="Described targets, or .toml files."
        ),
    ],
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="PLAN", help="The folder to write, or a model file.")
    ],
    filters: Annotated[Path | None, typer.Option(metavar="FILE", help="A TOML file of filters.")] = None,
    pin: Annotated[
        list[str] | None, typer.Option(metavar="OPS=TARGET", help=f"Put ops on a target. OPS is {_SELECTOR}.")
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="OPS[=TARGET]", help="Keep ops off a target, or on the CPU.")
    ] = None,
    samples: options.SamplesOption = None,
    max_error: options.MaxErrorOption = None,
    metric: Annotated[str, typer.Option(help=options.METRIC_HELP)] = "relative-l2",
    shape: options.ShapeOption = None,
    max_stages: Annotated[int | None, typer.Option(help="The most stages that the plan may have.")] = None,
    time_limit: Annotated[float, typer.Option(metavar="SECONDS", help="For each solve.")] = 30,
    model_out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also write one model, with each op's device and costs."),
    ] = None,
    inline: Annotated[
        bool, typer.Option("--inline", help="In that model, make no function of each stage.")
    ] = False,
    disable: DisableOption = None,
    no_verify: Annotated[bool, typer.Option("--no-verify", help="Do not run an exact placement.")] = False,
    seed: Annotated[int, typer.Option(help="Decides which samples calibrate, search and confirm.")] = 0,
    as_json: JsonFlag = False,
) -> None:
    """Place a model across described targets at the least estimated cost. It is exact without a budget."""
    from graphfit.plan.folder import require_plan_destination

    plan_out: Path | None = output
    suffixes = {".onnx", ".tflite", model.suffix.lower()} - {""}
    if output.suffix.lower() in suffixes and model_out is None:  # A model, and no plan.
        plan_out, model_out = None, output
    else:
        require_plan_destination(output)
        if output.resolve() in model.resolve().parents:
            raise InputError(f"The plan would replace {output}, which holds the model. Choose another path.")
    if model_out:
        _require_model_destination(model_out, model, plan_out)
    elif inline:
        raise InputError("--inline says how to write one model file. Name that with --model-out.")
    import msgspec

    from graphfit.placing import placer
    from graphfit.placing.filters import filter_from_flag, read_filters
    from graphfit.report import placed as report

    flags = [*(("exclude", text) for text in exclude or ()), *(("pin", text) for text in pin or ())]
    try:
        plan = placer.place(
            model,
            targets,
            filters=[*read_filters(filters), *(filter_from_flag(*flag) for flag in flags)],
            samples=samples,
            max_error=options.parse_budget(max_error),
            metric=metric,
            shapes=options.parse_shapes(shape),
            max_stages=max_stages,
            time_limit=time_limit,
            disable=split_list(disable) or (),
            verify=not no_verify,
            seed=seed,
            isolate=True,
        )
    except placer.WrongResults as failure:
        print_problem("Error", str(failure))
        raise typer.Exit(1) from failure
    if plan_out:
        plan.save(plan_out)
    written = [plan_out] if plan_out else []
    if model_out:
        written += plan.save_model(model_out, inline)
    if as_json:
        print_json(
            {"plan": plan_out, "files": written, "estimated": True, **msgspec.structs.asdict(plan.summary)}
        )
        return
    _print([report.headline(plan.summary)], "bold")
    _print_tables(list(report.tables(plan.summary).values()), _SHOWN_ROWS)
    _print([*report.findings(plan.summary), f"Wrote {', '.join(map(str, written))}."])


def inspect(
    model: ModelArgument,
    targets: Annotated[
        str | None,
        typer.Option(
            "--targets", "--device-specs", metavar="T,...", help="Default: every engine target found."
        ),
    ] = None,
    shape: options.ShapeOption = None,
    samples: options.SamplesOption = None,
    disable: DisableOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Show how much of a model each target can run, by op and by multiply-adds, and why not the rest."""
    from graphfit.placing import coverage
    from graphfit.report import coverage as report

    shapes, disabled = options.parse_shapes(shape), split_list(disable) or ()
    found = coverage.inspect(model, targets, shapes=shapes, samples=samples, disable=disabled)
    if as_json:
        print_json(found)
        return
    _print([report.headline(found)], "bold")
    _print_tables([report.shares_table(found), *map(report.ops_table, found.targets)])
    _print(found.notes)


def fit(
    output: Annotated[Path, typer.Option("-o", "--output", metavar="FILE", help="The .toml file to write.")],
    models: Annotated[
        list[Path] | None, typer.Argument(help="The models to time, or the one that was timed.")
    ] = None,
    target: Annotated[
        str | None, typer.Option(help="The engine target to time on. Default: the CPU.")
    ] = None,
    timings: Annotated[
        Path | None, typer.Option(metavar="CSV", help="Your own times of ops, instead.")
    ] = None,
    base: Annotated[str | None, typer.Option(help="A described target whose ops and limits to keep.")] = None,
    name: Annotated[str | None, typer.Option(help="The new target's name.")] = None,
    samples: options.SamplesOption = None,
    shape: options.ShapeOption = None,
    threads: options.ThreadsOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a described target whose costs are fitted to measured times, and report the error of the fit."""
    from graphfit.files import require_writable
    from graphfit.placing import fitting
    from graphfit.report.summary import spell_time

    require_writable(output)
    if output.suffix.lower() != ".toml" or output.is_dir():
        raise InputError(f"{output} is no name for a description. Choose one that ends in .toml.")
    if output.exists() and not output.read_bytes().startswith(fitting.MARK.encode()):
        raise InputError(
            f"{output} holds something that graphfit did not fit. Choose another path, or remove it."
        )
    result = fitting.fit(
        models or [],
        target=target,
        timings=timings,
        base=base,
        name=name,
        samples=samples,
        shapes=options.parse_shapes(shape),
        threads=threads,
    )
    result.save(output)
    if as_json:
        print_json({"path": str(output), **vars(result)})
        return
    unseen = "" if result.held_out_error is None else f", and {result.held_out_error:.1%} on times held out"
    _print([f"Fitted to {result.timings} times. The median error is {result.error:.1%}{unseen}."], "bold")
    rows = [[each, spell_time(taken / 1e6), spell_time(guess / 1e6)] for each, taken, guess in result.models]
    _print_tables([(["Model", "Measured", "Estimated"], rows)] * bool(rows))
    _print([f"Wrote {output}. Use it with --targets {output}."])
