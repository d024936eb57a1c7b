"""`graphfit check`, `merge` and `requirements`: what takes a plan to other machines."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from graphfit.cli import options
from graphfit.cli.output import JsonFlag, out, print_json
from graphfit.report.text import plain, print_table

if TYPE_CHECKING:
    from graphfit.deploy.check import Check
    from graphfit.plan.folder import Plan


def variants_as_json(plan: "Plan") -> list[dict[str, Any]]:
    from graphfit.plan.machine import engines_of

    return [
        {
            "machines": variant.machines,
            "engines": engines_of(variant.routes[:1]),
            "exact": variant.exact,
            "seconds": variant.measured.get("seconds"),
        }
        for variant in plan.manifest.variants
    ]


def print_variants(plan: "Plan") -> None:
    from graphfit.plan.machine import spell_machine
    from graphfit.report.summary import spell_time

    rows = [
        [
            "\n".join(map(spell_machine, each["machines"])) or "any other machine",
            " + ".join(each["engines"]) + ", exact" * each["exact"],
            spell_time(each["seconds"] if isinstance(each["seconds"], float) else None),
        ]
        for each in variants_as_json(plan)
    ]
    print_table(out, (["Variant for", "Runs on", "Time when tuned"], rows))


def merge(
    plans: Annotated[
        list[Path],
        typer.Argument(metavar="PLAN...", help="Of two variants for one machine, the later counts."),
    ],
    output: Annotated[Path, typer.Option("-o", "--output", metavar="PLAN", help="The folder to write.")],
    as_json: JsonFlag = False,
) -> None:
    """Join plans of one model, tuned on different machines, into one."""
    from graphfit.plan.folder import require_plan_destination

    require_plan_destination(output)
    from graphfit.deploy.merge import merge

    plan = merge(plans)
    plan.save(output)
    size = sum(file.size for file in plan.manifest.files.values())
    if as_json:
        print_json({"plan": str(output), "size": size, "variants": variants_as_json(plan)})
    else:
        print_variants(plan)
        out.print(plain(f"Wrote {output}: {size / 1e6:.1f} MB."), soft_wrap=True)


def _lines(result: "Check") -> list[str]:
    from graphfit.plan.machine import spell_machine
    from graphfit.report.summary import measured_error, spell_time

    lines = [f"Checked the variant for {spell_machine(machine)}." for machine in result.verified_on[:1]]
    if verdict := result.verdict:
        error = measured_error(verdict, result.budget, "samples")
        lines.append(f"{error}, against {result.reference}. The budget is {verdict.limit:g}.")
    if result.speedup:
        lines.append(f"{spell_time(result.seconds)} a call: {result.speedup:.2f}x {result.reference}.")
    if result.accepted:
        lines.append("The plan now records this variant as verified for this machine and its engines.")
    elif result.difference:
        lines.append(
            f"No variant is verified for this machine: {result.difference}. "
            "Accept one that passes with --accept, or add one with `graphfit tune --add-to`."
        )
    return [*lines, "Passed." if result.passed else f"FAILED: {'; '.join(result.faults)}."]


def check(
    plan: options.PlanArgument,
    samples: Annotated[
        Path, typer.Option(help="Real inputs, as for `tune`, and best not those it was tuned on.")
    ],
    model: Annotated[
        Path | None, typer.Option(help="The original, as the reference. Default: the plan's exact graph.")
    ] = None,
    min_speedup: Annotated[
        float | None, typer.Option(metavar="X", help="Also fail below this speed-up over the reference.")
    ] = None,
    accept: Annotated[
        bool, typer.Option("--accept", help="Record a passing variant as verified for this machine.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Check that a plan keeps its budget on this machine. Exits with 1 if it does not."""
    from graphfit.deploy.check import check

    result = check(plan, samples, model=model, min_speedup=min_speedup, accept=accept)
    if as_json:
        print_json(result)
    else:
        out.print(plain("\n".join(_lines(result))), soft_wrap=True)
    if not result.passed:
        raise typer.Exit(1)


def requirements(plan: options.PlanArgument, as_json: JsonFlag = False) -> None:
    """List, for pip, the few packages that running a plan needs."""
    from graphfit.plan.folder import Plan
    from graphfit.plan.requirements import requirements

    lines = requirements(Plan.open(plan).manifest)
    if as_json:
        print_json({"requirements": lines})
    else:
        print("\n".join(lines))
