"""`graphfit optimize` and `graphfit passes`."""

import contextlib
import dataclasses
import gc
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from graphfit.cli.output import JsonFlag, out, print_json, split_list
from graphfit.errors import InputError
from graphfit.report.text import plain

if TYPE_CHECKING:
    from graphfit.passes import Pass
    from graphfit.pipeline import Report


def _names(help: str) -> Any:
    return typer.Option(metavar="A,B", help=help, show_default=False)


PluginsFlag = Annotated[bool, typer.Option(help="Use the passes and plugins of installed packages.")]


def _require_destination(output: Path, model: Path, samples: Path | None) -> None:
    """The result may take the place of the model, but not that of another input or of a plan's file."""
    from graphfit.files import require_writable
    from graphfit.formats.onnx.weights import weight_files
    from graphfit.plan.folder import MANIFEST, REPORT, Plan

    if output.is_dir():
        raise InputError(f"{output} is a folder. Give -o the path of a file.")
    require_writable(output)
    if not (place := output.resolve()).exists():
        return
    is_sample = samples and samples.exists() and samples.resolve() in (place, *place.parents)
    if place in weight_files(model) or (is_sample and place.suffix.lower() in (".npz", ".npy", ".pb")):
        raise InputError(f"{output} holds the model's weights or its samples. Choose another path.")
    owned = []
    with contextlib.suppress(InputError):
        owned = [MANIFEST, REPORT, *Plan.open(place.parent).manifest.files]
    if place.name in owned:
        raise InputError(f"{output} is part of a plan. Choose another path.")


def optimize(
    model: Annotated[Path, typer.Argument(help="The model to optimize.", show_default=False)],
    output: Annotated[Path, typer.Option("--output", "-o", help="Where to write the result.")],
    enable: Annotated[str | None, _names("Passes to turn on.")] = None,
    disable: Annotated[str | None, _names("Passes to turn off.")] = None,
    passes: Annotated[str | None, _names("Run only these passes, in this order.")] = None,
    option: Annotated[
        list[str] | None, typer.Option(metavar="PASS.NAME=VALUE", help="Set a pass's option. Repeatable.")
    ] = None,
    outputs: Annotated[str | None, _names("Keep only these outputs or inner values.")] = None,
    targets: Annotated[str | None, _names("Targets whose hooks run. The result is made for them.")] = None,
    exclude: Annotated[str | None, _names("Targets to leave out.")] = None,
    devices: Annotated[str | None, _names("Devices whose plugins run. The default is the CPU.")] = None,
    plugins: PluginsFlag = True,
    verify: Annotated[bool, typer.Option(help="Run the result against the original.")] = True,
    samples: Annotated[
        Path | None, typer.Option(help="Inputs to verify on, instead of made-up ones.")
    ] = None,
    max_error: Annotated[float | None, typer.Option(help="The error budget of lossy passes.")] = None,
    metric: Annotated[str, typer.Option(help="What --max-error is measured in.")] = "relative-l2",
    dump: Annotated[Path | None, typer.Option(help="A folder for the graph after each step.")] = None,
    explain: Annotated[bool, typer.Option("--explain", help="List each rule, and why any declined.")] = False,
    json: JsonFlag = False,
) -> None:
    """Write a smaller, portable model with the same inputs, outputs and results."""
    from graphfit import pipeline

    _require_destination(output, model, samples)
    result = pipeline.optimize(
        model,
        enable=enable or (),
        disable=disable or (),
        passes=passes,
        options=_parse_options(option or []),
        plugins=plugins,
        outputs=split_list(outputs),
        verify=verify,
        samples=samples,
        max_error=max_error,
        metric=metric,
        targets=split_list(targets) or (),
        exclude=split_list(exclude) or (),
        devices=split_list(devices) or (),
        dump=dump,
        isolate=True,
    )
    gc.freeze()  # The graph lives until the process ends. Scanning it on the way out would free nothing.
    result.save(output)
    if json:
        print_json({"output": output, **dataclasses.asdict(result.report)})
    else:
        out.print(plain("\n".join(_describe(result.report, output, explain))), soft_wrap=True)


def _parse_options(settings: list[str]) -> dict[str, dict[str, str]]:
    options: dict[str, dict[str, str]] = {}
    for setting in settings:
        key, equals, value = setting.partition("=")
        owner, dot, name = key.rpartition(".")
        if not equals or not dot:
            raise InputError(
                f"Cannot read --option {setting!r}. Write it like loop_optimization.max_trips=4."
            )
        options.setdefault(owner, {})[name] = value
    return options


def _describe(report: "Report", output: Path, explain: bool) -> list[str]:
    lines = [
        f"Wrote {output}: {report.nodes_before:,} -> {report.nodes_after:,} nodes in {report.seconds:.2f} s"
    ]
    records = [record for record in report.passes if record.applied or (explain and record.declined)]
    width = max((len(record.name) for record in records), default=0)
    for record in records:
        lines.append(f"  {record.name:{width}}  {record.node_change:+7,} nodes")
        if explain:
            lines += [f"    {count:,} x {rule}" for rule, count in record.applied.items()]
            lines += [
                f"    {each.rule} declined {len(each.nodes):,}, first {each.nodes[0]!r}: {each.reason}"
                for each in record.declined
            ]
    states = [each for each in report.references if each.kind == "state"]
    if states:
        lines.append(f"State pairs: {len(states)}, such as {states[0].source!r} <- {states[0].output!r}")
    verification = report.verification
    if verification.status == "verified":
        lines.append(f"Verified: {verification.detail}; the largest error is {verification.error:.2g}.")
    else:
        lines.append(f"Not verified: {verification.detail}.")
    if report.lossy_error is not None:
        lines.append(f"With the lossy passes, the error on held-out samples is {report.lossy_error:.3g}.")
    return lines


def passes(
    names: Annotated[
        list[str] | None, typer.Argument(help="Passes to show in full.", show_default=False)
    ] = None,
    plugins: PluginsFlag = True,
    json: JsonFlag = False,
) -> None:
    """List the passes in running order, or show the rules and options of some."""
    from rich.table import Table

    from graphfit.passes.registry import installed
    from graphfit.pipeline import resolve_toggles

    toggles = resolve_toggles(plugins=plugins, devices=())
    devices = {
        each: plugin.device for plugin in (installed().plugins if plugins else ()) for each in plugin.passes
    }
    listed = [_listing(each, devices.get(each)) for each in map(toggles.find, names or toggles.known)]
    if json:
        print_json(listed)
        return
    table = Table("Pass", "Default", "What it does", box=None, pad_edge=False)
    table.columns[0].no_wrap = table.columns[1].no_wrap = True
    for item in listed:
        marks = [
            item["default"],
            "lossy" * item["lossy"],
            "in tune" * (item["runs"] == "tune"),
            item["device"],
        ]
        table.add_row(item["name"], ", ".join(filter(None, marks)), item["summary"])
        for rule in item["rules"] if names else ():
            table.add_row(f"  {rule['name']}", "" if rule["bit_exact"] else "rounds", rule["summary"])
        for name, default in item["options"].items() if names else ():
            table.add_row(f"  .{name}", repr(default), "An option.")
    out.print(table)


def _listing(each: "Pass", device: str | None) -> dict[str, Any]:
    from graphfit.rewrite.rule import step_name, step_summary

    return {
        "name": each.name,
        "aliases": each.names[1:],
        "summary": each.summary,
        "default": "on" if each.on_by_default else "off",
        "lossy": each.lossy,
        "runs": each.when,
        "device": device,
        "options": dataclasses.asdict(each.options()) if each.options else {},
        "rules": [
            {
                "name": step_name(step),
                "summary": step_summary(step),
                "bit_exact": getattr(step, "bit_exact", True) and not each.lossy,
            }
            for step in each.steps
        ],
    }
