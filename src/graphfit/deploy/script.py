"""The lines of Python that run exported routes on a stock runtime."""

from collections.abc import Callable, Mapping, Sequence
from importlib import resources
from typing import Any

import jinja2

from graphfit.engines.contract import PACKAGES
from graphfit.plan.schema import Guard, Route, Stage

SCRIPT = "run.py"


def condition(guard: Guard) -> str:
    """As a Python expression over `feed`. It is empty for a guard that admits all."""
    tests = [f"{name!r} not in feed" for name in guard.unfed]
    for name, sizes in guard.shapes.items():
        shape = f"feed[{name!r}].shape"
        if None in sizes:
            tests += [f"{shape}[{axis}] == {size}" for axis, size in enumerate(sizes) if size is not None]
        else:
            tests.append(f"{shape} == {tuple(sizes)}")
    if guard.max_elements is not None:
        tests.append(f"sum(map(np.size, feed.values())) <= {guard.max_elements}")
    if guard.int32:
        tests.append(f"all((feed[k] == feed[k].astype(np.int32)).all() for k in {guard.int32!r})")
    return " and ".join(tests)


def _definition(stage: Stage, file: str, settings: Mapping[str, str]) -> tuple[str, dict[str, Any]]:
    arguments = {"file": file, "inputs": stage.inputs, "outputs": stage.outputs, "settings": settings}
    if stage.engine != "openvino":  # The others gain nothing from knowing sizes ahead.
        return "stage", arguments
    if lengths := stage.lengths:
        padding = {"mask": lengths.mask, "lengths": sorted(lengths.sizes), "cropped": lengths.cropped_outputs}
        return "padded_stage", arguments | padding
    shapes = {name: [-1 if size is None else size for size in sizes] for name, sizes in stage.shapes.items()}
    return "stage", arguments | ({"shapes": shapes} if shapes else {})


def script(
    routes: Sequence[Route],
    outputs: Sequence[str],
    files: Mapping[str | None, str],
    settings_for: Callable[[Stage], Mapping[str, str]],
) -> str:
    """All stages are on one engine. `files` leads from a stage's file to the exported one."""
    definitions: list[tuple[str, dict[str, Any]]] = []

    def name_of(stage: Stage) -> str:
        definition = _definition(stage, files[stage.file], settings_for(stage))
        if definition not in definitions:
            definitions.append(definition)
        return f"stage_{definitions.index(definition) + 1}"

    described = [
        {
            "condition": condition(route.guard),
            "stages": [*map(name_of, route.stages)],
            "referral": route.referral,
            "again": [*map(name_of, route.referral.stages)] if route.referral else [],
        }
        for route in routes
    ]
    # A plan's names reach the code only as literals.
    environment = jinja2.Environment(trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters["literal"] = ascii
    engine = routes[0].stages[0].engine
    return environment.from_string((resources.files(__package__) / f"{SCRIPT}.jinja").read_text()).render(
        engine=engine,
        package=PACKAGES[engine],
        pads=any(function == "padded_stage" for function, _ in definitions),
        stages=[(f"stage_{number}", *each) for number, each in enumerate(definitions, 1)],
        routes=described,
        outputs=list(outputs),
    )
