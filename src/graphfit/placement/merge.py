"""Turn a placement into a route: neighbouring pieces that run alike become one stage, and one file."""

import hashlib
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import onnx_ir as ir

from graphfit.formats import dialect_of, write_model
from graphfit.graph.pieces import extract, with_input_shapes
from graphfit.passes.forms import FORMS, Form
from graphfit.pipeline import Toggles, run_hooks, run_phase
from graphfit.placement.alternatives import Alternative, Placement
from graphfit.placement.layout import Layout
from graphfit.plan.lengths import Lengths
from graphfit.plan.rows import Rows
from graphfit.plan.schema import Guard, Route, Stage
from graphfit.precision.recipes import STATIC, SiteRecipes, write_bfloat16
from graphfit.targets.contract import EngineTarget
from graphfit.targets.phases import Phase
from graphfit.targets.registry import default_registry

Sizes = tuple[tuple[str, tuple[int | None, ...]], ...]


class Settings(msgspec.Struct, frozen=True):
    """How a placement is run."""

    threads: int
    callers: int = 1  # Calls that run at once, and share the threads.
    options: tuple[tuple[str, str, str], ...] = ()  # (target, engine setting, value)
    shapes: Sizes = ()  # Input sizes that are fixed ahead of compiling.
    forms: tuple[str, ...] = ()  # Rewrites of each stage, after its layers are in int8.
    rows: Rows | None = None
    lengths: Lengths | None = None  # Holds only where one stage is the whole model.
    rounded: bool = False  # Bfloat16 stages take weights that were rounded for the samples.

    def __hash__(self) -> int:
        return hash(msgspec.json.encode(self))

    @property
    def concurrency(self) -> int:
        return self.callers * (self.rows.replicas if self.rows else 1)


class Run(NamedTuple):
    """The pieces of one stage."""

    alternative: Alternative
    positions: range
    recipes: tuple[tuple[int, int], ...]


def runs_of(layout: Layout, placement: Placement, merge: bool = True) -> list[Run]:
    runs = []
    for _, group in itertools.groupby(
        range(len(layout.pieces)), lambda p: placement.pieces[p] if merge else p
    ):
        pieces = list(group)
        recipes = tuple(item for item in placement.recipes if layout.piece_of(item[0]) in pieces)
        runs.append(
            Run(
                placement.pieces[pieces[0]],
                range(layout.cuts[pieces[0]], layout.cuts[pieces[-1] + 1]),
                recipes,
            )
        )
    return runs


def rewritten(model: ir.Model, form: Form, toggles: Toggles) -> ir.Model | None:
    """A copy of `model` in this form, or None if the form matches nothing."""
    result = run_hooks(model, form.hooks, toggles)
    before, after = ([(node.op_type, node.name) for node in each.graph] for each in (model, result))
    return None if before == after else result


def files_of(folder: Path, routes: Iterable[Route]) -> list[Path]:
    """The routes' model files, and the weights stored beside them."""
    names = sorted({stage.file for route in routes for stage in route.all_stages if stage.file})
    return [path for name in names for path in sorted(folder.glob(f"{name}*"))]


def size_of(folder: Path, routes: Iterable[Route]) -> int:
    return sum(path.stat().st_size for path in files_of(folder, routes))


def remove_files(folder: Path, keep: Iterable[Route]) -> None:
    """Delete the stage files of all other routes. A builder writes one again when it is needed."""
    for path in set(folder.glob("stage-*")).difference(files_of(folder, keep)):
        path.unlink()


class Builder:
    def __init__(self, layout: Layout, folder: Path, toggles: Toggles) -> None:
        self.layout, self._folder, self.toggles = layout, folder, toggles
        self.recipes = []
        self._ports: dict[str, tuple[list[str], list[str]]] = {}
        self._sizes: dict[Sizes, dict[str, list[int | None]]] = {}

    @property
    def recipes(self) -> Sequence[SiteRecipes | None]:
        """By site. Setting them also sets `recipes_digest`, which goes into each candidate's key."""
        return self._recipes

    @recipes.setter
    def recipes(self, recipes: Sequence[SiteRecipes | None]) -> None:
        forms = (form for each in recipes if each for form in (*each.static, *each.dynamic))
        content = b"".join(form.bias.tobytes() + form.scale.tobytes() for form in forms)
        self._recipes, self.recipes_digest = recipes, hashlib.sha256(content).hexdigest()

    def target_of(self, alternative: Alternative) -> EngineTarget:
        target = self.layout.targets.get(alternative.target) or default_registry().find(alternative.target)
        assert isinstance(target, EngineTarget)
        return target

    def route(self, placement: Placement, settings: Settings, merge: bool = True) -> Route:
        runs = runs_of(self.layout, placement, merge)
        stages = [self._stage(run, settings) for run in runs]
        if (
            settings.lengths
            and len(runs) == 1
            and self.target_of(runs[0].alternative).gains_from_static_shapes
        ):
            stages = [msgspec.structs.replace(stages[0], lengths=settings.lengths)]
        return Route(
            stages, Guard(shapes={name: list(sizes) for name, sizes in settings.shapes}), settings.rows
        )

    def stage_models(self, placement: Placement, settings: Settings) -> list[ir.Model]:
        return [self._model(run, settings) for run in runs_of(self.layout, placement)]

    def _stage(self, run: Run, settings: Settings) -> Stage:
        target = self.target_of(run.alternative)
        file = self._file(run, target, settings)
        threads, options = settings.threads, dict[str, str]()
        if settings.concurrency > 1:
            threads, options = target.concurrent_settings(threads, settings.concurrency)
        if any(recipe != STATIC for _, recipe in run.recipes):
            options |= target.dynamic_options(run.alternative.dynamic_group)
        options |= {key: value for owner, key, value in settings.options if owner == target.name}
        inputs, outputs = self._ports[file]
        known = (
            self._known_sizes(settings.shapes) if settings.shapes and target.gains_from_static_shapes else {}
        )
        return Stage(
            target.name,
            inputs,
            outputs,
            file,
            precision=run.alternative.precision,  # type: ignore[arg-type]
            threads=threads,
            options=options,
            shapes={name: known[name] for name in inputs if name in known},
        )

    def _known_sizes(self, shapes: Sizes) -> dict[str, list[int | None]]:
        """The sizes of the inputs and of all that may cross a cut, as they follow from `shapes`."""
        if shapes not in self._sizes:
            model = with_input_shapes(self.layout.model, dict(shapes))
            dialect_of(model).infer_shapes(model)
            values = [*model.graph.inputs, *(value for node in model.graph for value in node.outputs)]
            self._sizes[shapes] = {
                str(value.name): [size if isinstance(size, int) else None for size in value.shape]
                for value in values
                if value.shape
            }
        return self._sizes[shapes]

    @staticmethod
    def _is_rounded(run: Run, settings: Settings) -> bool:
        return settings.rounded and run.alternative.precision == "bfloat16"

    def _file(self, run: Run, target: EngineTarget, settings: Settings) -> str:
        # Targets share a file unless something of their own goes into it.
        owner = target.name if run.recipes or target.hooks() else None
        forms = settings.forms, self._is_rounded(run, settings)
        key = self.layout.digest, run.positions.start, run.positions.stop, run.recipes, owner, forms
        suffix = dialect_of(self.layout.model).suffix
        name = f"stage-{hashlib.sha256(msgspec.json.encode(key)).hexdigest()[:12]}{suffix}"
        if name not in self._ports or not (self._folder / name).exists():
            model = self._model(run, settings)
            write_model(model, self._folder / name)
            graph = model.graph
            self._ports[name] = [str(v.name) for v in graph.inputs], [str(v.name) for v in graph.outputs]
        return name

    def _model(self, run: Run, settings: Settings) -> ir.Model:
        layout, target = self.layout, self.target_of(run.alternative)
        model = extract(layout.model, layout.nodes[run.positions.start : run.positions.stop])
        if self._is_rounded(run, settings):
            in_int8 = dict(run.recipes)
            rounded = [
                (site, recipes)
                for index, (site, recipes) in enumerate(zip(layout.sites, self.recipes, strict=False))
                if recipes and index not in in_int8 and layout.cuts[layout.piece_of(index)] in run.positions
            ]
            write_bfloat16(model, rounded)
        if run.recipes:
            made = [(layout.sites[site], self.recipes[site], recipe) for site, recipe in run.recipes]
            layers = [
                layer for site, recipes, recipe in made if recipes for layer in recipes.layers(site, recipe)
            ]
            dialect_of(model).quantize(model, layers, target.int8_style())
        for form in (form for form in FORMS if form.name in settings.forms):
            model = rewritten(model, form, self.toggles) or model
        for phase in (Phase.PIECE, Phase.MERGED, Phase.BUILD):
            model = run_phase(model, phase, [target], self.toggles)
        return model
