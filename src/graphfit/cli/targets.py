"""`graphfit targets`."""

from graphfit.cli.output import JsonFlag, out, print_json
from graphfit.report.text import plain, print_table


def targets(as_json: JsonFlag = False) -> None:
    """List the targets on this machine, with the precisions that each really has."""
    from graphfit.engines import cpu
    from graphfit.targets.registry import default_registry

    found, threads = default_registry().all(), cpu.usable_threads()
    if as_json:
        listed = [
            {"name": t.name, "device": t.device, "engine": t.describe(), "precisions": t.precisions()}
            for t in found
        ]
        print_json({"targets": listed, "cpu": cpu.name(), "features": cpu.features(), "threads": threads})
        return
    rows = [[target.name, target.describe(), ", ".join(target.precisions())] for target in found]
    print_table(out, (["Target", "What it is", "Precisions"], rows))
    features = ", ".join(cpu.features()) or "not listed by this system"
    out.print(plain(f"\n{cpu.name()}: {threads} usable threads. Features: {features}."), soft_wrap=True)
