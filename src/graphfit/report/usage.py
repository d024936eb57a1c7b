"""How to run a plan, and which calls take which route."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath

from graphfit.plan.feeds import spell_shape
from graphfit.plan.schema import Guard, Manifest, Port, Route


def folder_name(manifest: Manifest) -> str:
    """A likely name. The page puts in that of the folder that it is opened from."""
    return re.sub(r"[^\w.]", "_", PurePath(manifest.model_name).stem) + ".plan"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _array(port: Port, typical: Sequence[int | None] | None) -> str:
    if port.dtype is None:
        return f"...,  # A {port.type}."
    sizes = tuple(size if isinstance(size, int) else 1 for size in typical or port.shape or ())
    if port.dtype == "object":
        return f'np.full({sizes}, "text", object),'
    return f"np.ones({sizes}, {_quoted(port.dtype)}),"


def python_lines(manifest: Manifest, shapes: Mapping[str, Sequence[int | None]]) -> str:
    """What follows the line that loads the plan."""
    feed = [
        f"    {_quoted(p.name)}: {_array(p, shapes.get(p.name))}" for p in manifest.inputs if not p.optional
    ]
    names = ", ".join(_quoted(port.name) for port in manifest.outputs[:4]) + ", ..." * (
        len(manifest.outputs) > 4
    )
    return "\n".join(
        ["feed = {  # Put in your own data.", *feed, "}", f"outputs = session.run(None, feed)  # {names}"]
    )


def spell_guard(guard: Guard) -> str:
    conditions = [f"{name} is {spell_shape(sizes)}" for name, sizes in guard.shapes.items()]
    if guard.max_elements is not None:
        conditions.append(f"the inputs have at most {guard.max_elements:,} elements")
    if guard.unfed:
        conditions.append(
            f"no value is given for {', '.join(guard.unfed[:3])}{', ...' * (len(guard.unfed) > 3)}"
        )
    if guard.int32:
        conditions.append("the integers fit into 32 bits")
    return "; ".join(conditions) or "any"


def spell_route(route: Route) -> str:
    targets = " + ".join(dict.fromkeys(f"{stage.target} {stage.precision}" for stage in route.stages))
    words = [f"{len(route.stages)} stages on {targets}" if len(route.stages) > 1 else targets]
    words += ["rows regrouped"] * bool(route.rows) + ["branches at once"] * route.overlap
    words += ["close calls again exactly"] * bool(route.referral)
    return ", ".join(words)
