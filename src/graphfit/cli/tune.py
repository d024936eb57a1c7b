"""`graphfit tune`."""

import contextlib
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from graphfit.cli import options
from graphfit.cli.output import JsonFlag, out, print_json, split_list
from graphfit.errors import InputError
from graphfit.report.text import plain


def tune_and_save(model: Path, output: Path, as_json: bool, **keywords: Any) -> None:
    from graphfit.plan.folder import require_plan_destination

    require_plan_destination(output)
    import msgspec

    from graphfit.cli.fleet import print_variants, variants_as_json
    from graphfit.deploy.fleet import tune
    from graphfit.report.terminal import print_summary

    # A supervisor's request to stop gets the best plan so far, as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.redirect_stdout(sys.stderr):  # Ray prints what its nodes report.
        plan = tune(model, **{key: value for key, value in keywords.items() if value is not None})
    plan.save(output)
    if as_json:
        summary = msgspec.structs.asdict(plan.summary)
        print_json({"plan": str(output), **summary, "variants": variants_as_json(plan)})
    else:
        print_summary(out, plan.summary)
        if keywords.get("ray") or keywords.get("add_to"):
            out.print()
            print_variants(plan)
        out.print(
            plain(f"Wrote {output}. Run it with graphfit.load({str(output)!r}).run(None, feed)."),
            soft_wrap=True,
        )


def tune(
    model: Annotated[Path, typer.Argument(help="An ONNX or TFLite file.")],
    output: Annotated[
        Path | None,
        typer.Option(
            "-o", "--output", metavar="PLAN", help="The folder to write. Default: that of --add-to."
        ),
    ] = None,
    samples: options.SamplesOption = None,
    max_error: options.MaxErrorOption = None,
    metric: Annotated[str | None, typer.Option(help=options.METRIC_HELP)] = None,
    min_cosine: Annotated[float | None, typer.Option(help="A budget as a cosine, such as 0.999.")] = None,
    aggregate: Annotated[str | None, typer.Option(help=options.AGGREGATE_HELP)] = None,
    mask: Annotated[
        str | None, typer.Option(metavar="INPUT", help="Outputs where this input is zero are of no interest.")
    ] = None,
    pool: Annotated[
        str | None, typer.Option(help="Add pooling over tokens to the plan: mean or cls.")
    ] = None,
    normalize: Annotated[bool, typer.Option("--normalize", help="Scale each embedding to length 1.")] = False,
    targets: options.TargetsOption = None,
    threads: options.ThreadsOption = None,
    objective: Annotated[str | None, typer.Option(help="latency (the default) or throughput.")] = None,
    time_limit: Annotated[float | None, typer.Option(metavar="SECONDS", help="Default: 300.")] = None,
    shape: options.ShapeOption = None,
    seed: Annotated[int, typer.Option(help="Decides which samples calibrate, search and confirm.")] = 0,
    max_size: Annotated[
        float | None, typer.Option(metavar="MB", help="The most that the plan may take.")
    ] = None,
    single_stage: Annotated[
        bool, typer.Option("--single-stage", help="Only plans that can be exported as one file.")
    ] = False,
    exportable_to: Annotated[
        str | None,
        typer.Option(metavar="FORMAT", help="Only plans for this export: onnx, openvino, tflite or triton."),
    ] = None,
    baseline: Annotated[
        Path | None,
        typer.Option(metavar="MODEL", help="What you run today, to time and judge beside the plan."),
    ] = None,
    add_to: Annotated[
        Path | None,
        typer.Option(metavar="PLAN", help="Add this machine to a plan, under that plan's budget."),
    ] = None,
    ray: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Tune on each kind of node of a running Ray cluster."),
    ] = None,
    enable: Annotated[str | None, typer.Option(metavar="P,...", help="Passes to turn on.")] = None,
    disable: Annotated[str | None, typer.Option(metavar="P,...", help="Passes to turn off.")] = None,
    no_plugins: Annotated[
        bool, typer.Option("--no-plugins", help="Leave out installed pass plugins.")
    ] = False,
    no_cache: Annotated[bool, typer.Option("--no-cache", help="Neither use nor store measurements.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Find the fastest way to run a model here, within an error budget. Without one, the plan is exact."""
    if (output := output or add_to) is None:
        raise InputError("Say where the plan goes: -o PLAN for a new one, or --add-to PLAN.")
    tune_and_save(
        model,
        output,
        as_json,
        samples=samples,
        max_error=options.parse_budget(max_error),
        metric=metric,
        min_cosine=min_cosine,
        aggregate=aggregate,
        mask=mask,
        pool=pool,
        normalize=normalize,
        targets=targets,
        threads=threads,
        objective=objective,
        time_limit=time_limit,
        shapes=options.parse_shapes(shape),
        seed=seed,
        max_size=max_size,
        single_stage=single_stage,
        exportable_to=exportable_to,
        baseline=baseline,
        add_to=add_to,
        ray=ray,
        enable=split_list(enable),
        disable=split_list(disable),
        plugins=not no_plugins,
        cache=not no_cache,
    )
