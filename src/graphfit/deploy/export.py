"""A plan as the files that a stock runtime or server needs, checked before they are put in place."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

import msgspec
import onnx_ir as ir

from graphfit.deploy import export_routes, triton
from graphfit.deploy.export_check import Check, check_export
from graphfit.deploy.ir_files import write_ir
from graphfit.deploy.script import SCRIPT, script
from graphfit.engines.contract import PACKAGES, engine
from graphfit.errors import GraphfitError, InputError
from graphfit.files import Scratch, replacing, require_writable
from graphfit.formats import read_model, write_model
from graphfit.formats.samples import SampleSource
from graphfit.plan.executor import settings_of
from graphfit.plan.exportable import FORMATS, Format, find_format
from graphfit.plan.folder import Plan, PlanSource, describe_file
from graphfit.plan.machine import difference, spell_machine, tuned_variants, verified_variant
from graphfit.plan.schema import File, Route, Stage, Variant

RECORD = "export.json"
_MODEL_SUFFIXES = (".onnx", ".tflite", ".xml")


class Export(msgspec.Struct):
    """The plan's time and error hold for it only on `target`, with the settings that `code` states."""

    path: str
    target: str
    settings: dict[str, str]  # Of the first stage.
    notes: list[str]
    format: str | None = None  # None for one file.
    code: str | None = None  # Python that runs it. A folder holds it as run.py.
    check: Check | None = None


class BeyondBudget(GraphfitError):
    """An export broke its plan's budget, and was not written. The command exits with 1."""

    def __init__(self, result: Export) -> None:
        assert result.check is not None
        verdict, self.result = result.check.verdict, result
        super().__init__(
            f"The export has an error of {verdict.error:.3g} against a budget of {verdict.limit:g}, so it "
            "was not written. Export on a machine like the one that tuned it, or tune with such samples."
        )


class _Record(msgspec.Struct):
    """Says what a folder was made from, and lets a later export tell that nothing in it is the user's."""

    written_by: str
    model_name: str
    format: str
    notes: list[str]
    check: Check | None
    files: dict[str, File]


def _files_in(folder: Path) -> dict[str, File]:
    paths = (path for path in sorted(folder.rglob("*")) if not path.is_dir() and path != folder / RECORD)
    return {
        path.relative_to(folder).as_posix(): describe_file(path)
        for path in paths
        if path.parent.name != "__pycache__"
    }


def _is_earlier_export(path: Path) -> bool:
    with contextlib.suppress(InputError, OSError, msgspec.DecodeError):
        if not path.is_dir():
            return read_model(path).producer_name == "graphfit"
        if not any(path.iterdir()):
            return True
        listed = msgspec.json.decode((path / RECORD).read_bytes(), type=_Record).files
        return all(listed.get(name) == file for name, file in _files_in(path).items())
    return False


def _require_destination(path: Path, plan: Plan, suffix: str | None) -> None:
    """No suffix stands for a folder."""
    if plan.folder.resolve() in (path.resolve(), *path.resolve().parents):
        raise InputError(f"{path} lies inside the plan. Choose a path outside it.")
    if suffix and (path.suffix.lower() != suffix or path.is_dir()):
        raise InputError(
            f"{path} is no name for this plan's model. Choose one that ends in {suffix}, "
            "or give --format to write a folder."
        )
    if not suffix and (path.suffix.lower() in _MODEL_SUFFIXES or path.is_file()):
        raise InputError(f"{path} names a file, and this export is a folder. Choose another path.")
    require_writable(path)
    if path.exists() and not _is_earlier_export(path):
        raise InputError(
            f"{path} holds something that graphfit did not export. Choose another path, or remove it."
        )


def _settings(stage: Stage, shares_cores: bool = False) -> dict[str, str]:
    return engine(stage.engine).configuration(settings_of(stage, shares_cores=shares_cores))


def _stage_model(plan: Plan, file: str) -> ir.Model:
    plan.require_intact(file)
    model = read_model(plan.folder / file)
    model.producer_name, model.producer_version = "graphfit", plan.manifest.written_by.rpartition(" ")[2]
    return model


def _machine_notes(variant: Variant) -> list[str]:
    if variant.exact or not variant.machines:
        return []
    note = (
        f"The budget was verified on {spell_machine(variant.machines[0])}. With other instruction sets or "
        "versions, int8 and bfloat16 give other results, and an export cannot notice that."
    )
    return [note, *([f"This is another machine: {cause}."] if (cause := difference(variant)) else [])]


class _Exporter:
    def __init__(self, plan: Plan, path: Path, samples: SampleSource | None) -> None:
        self._plan, self._path, self._samples = plan, path, samples
        variants = plan.manifest.variants
        self._variant = verified_variant(variants) or tuned_variants(variants)[0]
        self._outputs = [port.name for port in plan.manifest.outputs]

    def _result(self, routes: Sequence[Route], wanted: Format | None, settings: dict[str, str]) -> Export:
        stage = routes[0].stages[0]
        notes = export_routes.limits(self._variant.routes, routes, wanted) + _machine_notes(self._variant)
        return Export(str(self._path), stage.simulated_on or stage.target, settings, notes)

    def _check(self, result: Export, routes: Sequence[Route], folder: Path, code: str) -> None:
        (folder / SCRIPT).write_text(code, encoding="utf-8")
        result.code = code
        outcome = check_export(self._plan, self._variant, routes, folder / SCRIPT, self._samples)
        if isinstance(outcome, str):
            if result.format and not self._variant.exact and difference(self._variant):
                raise InputError(f"Nothing was exported, since {outcome}. Or export where it was tuned.")
            result.notes.append(f"The export was not checked, since {outcome}.")
            return
        result.check = outcome
        if not outcome.within_budget:
            raise BeyondBudget(result)

    def one_file(self, wanted: Format | None) -> Export:
        route = export_routes.for_one_file(self._variant.routes)
        [stage] = route.stages
        assert stage.file is not None
        if wanted:
            export_routes.for_folder([route], wanted)  # Refuses a file that is meant for another runtime.
        _require_destination(self._path, self._plan, Path(stage.file).suffix)
        model, result = _stage_model(self._plan, stage.file), self._result([route], None, _settings(stage))
        if any(result.target in each.targets for each in FORMATS.values()):
            with Scratch() as folder:
                write_model(model, folder / self._path.name)
                code = script([route], self._outputs, {stage.file: self._path.name}, _settings)
                self._check(result, [route], folder, code)
        else:
            result.notes.append("The export was not checked, since it is not for the CPU.")
        write_model(model, self._path)
        return result

    def _write_models(self, stages: Sequence[Stage], folder: Path, wanted: Format) -> dict[str | None, str]:
        by_file = {stage.file: stage for stage in reversed(stages)}
        names: dict[str | None, str] = {}
        for number, file in enumerate(dict.fromkeys(stage.file for stage in stages if stage.file), 1):
            stem = "model" if len(by_file) == 1 else f"model-{number}"
            suffix = ".xml" if by_file[file].engine == "openvino" else Path(file).suffix
            names[file] = f"{triton.VERSION}/" * wanted.is_server + stem + suffix
            (path := folder / names[file]).parent.mkdir(exist_ok=True)
            if suffix == ".xml":
                self._plan.require_intact(file)
                write_ir(self._plan.folder / file, by_file[file], path, fix_shapes=wanted.is_server)
            else:
                write_model(_stage_model(self._plan, file), path)
        return names

    def folder(self, wanted: Format) -> Export:
        manifest, routes = self._plan.manifest, export_routes.for_folder(self._variant.routes, wanted)
        _require_destination(self._path, self._plan, None)
        stages = [stage for route in routes for stage in route.all_stages]
        shares_cores = any(len(route.all_stages) > 1 for route in routes)

        def settings_for(stage: Stage) -> dict[str, str]:
            return triton.stated_settings(stage) if wanted.is_server else _settings(stage, shares_cores)

        result = self._result(routes, wanted, settings_for(stages[0]))
        result.format = wanted.name
        with replacing(self._path) as folder:
            folder.mkdir()
            names = self._write_models(stages, folder, wanted)
            if wanted.is_server:
                measured = self._variant.measured
                instances = int(measured["threads"]) if measured.get("objective") == "throughput" else 1
                config = triton.configuration(manifest, routes[0], folder / names[stages[0].file], instances)
                (folder / triton.CONFIG).write_text(config, encoding="utf-8")
            name = stages[0].engine
            (folder / "requirements.txt").write_text(f"{PACKAGES[name]}=={engine(name).version()}\n")
            self._check(result, routes, folder, script(routes, self._outputs, names, settings_for))
            record = _Record(
                manifest.written_by,
                manifest.model_name,
                wanted.name,
                result.notes,
                result.check,
                _files_in(folder),
            )
            (folder / RECORD).write_bytes(msgspec.json.format(msgspec.json.encode(record)))
        return result


def export(
    plan: PlanSource,
    path: str | os.PathLike[str],
    format: str | None = None,
    *,
    samples: SampleSource | None = None,
) -> Export:
    """Write a plan as a folder for `format`, or without one as a single model file, and run what was written.

    If that breaks the budget, it raises `BeyondBudget` and writes nothing. It replaces only earlier exports.
    """
    wanted = None if format is None else find_format(format)
    exporter = _Exporter(Plan.of(plan), Path(path), samples)
    if wanted is None or (
        wanted.name in ("onnx", "tflite") and Path(path).suffix.lower() == f".{wanted.name}"
    ):
        return exporter.one_file(wanted)
    return exporter.folder(wanted)
