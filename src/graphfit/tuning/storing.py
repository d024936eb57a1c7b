"""Copy the files of variants into a plan's folder, so that equal files and equal weights are stored once."""

import hashlib
import shutil
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from graphfit.files import writing
from graphfit.formats.onnx.stored import StoredModel
from graphfit.plan.folder import describe_file
from graphfit.plan.schema import File, Route, Stage, Variant

_ALIGNMENT = 64  # Engines compute on mapped weights in place.
_NAME_DIGITS = 16

# From the name of a stage's file to its path, followed by those of its weights.
Locate = Callable[[str], Sequence[Path]]


def _renamed(variant: Variant, names: Mapping[str, str]) -> Variant:
    def stages(old: Sequence[Stage]) -> list[Stage]:
        return [replace(stage, file=stage.file and names[stage.file]) for stage in old]

    def route(old: Route) -> Route:
        referral = old.referral and replace(old.referral, stages=stages(old.referral.stages))
        return replace(old, stages=stages(old.stages), referral=referral)

    return replace(variant, routes=[route(each) for each in variant.routes])


def _write_weights(folder: Path, weights: Mapping[str, memoryview]) -> dict[str, tuple[str, int]]:
    name = f"weights-{hashlib.sha256(''.join(weights).encode()).hexdigest()[:_NAME_DIGITS]}.bin"
    places = {}
    with (folder / name).open("wb") as file:
        for digest, content in weights.items():
            file.write(bytes(-file.tell() % _ALIGNMENT))
            places[digest] = name, file.tell()
            file.write(content)
    return places


class _Store:
    def __init__(self) -> None:
        self._paths: dict[str, Sequence[Path]] = {}
        self._models: dict[str, StoredModel] = {}
        self._names: dict[Path, str] = {}

    def add(self, paths: Sequence[Path]) -> str:
        """Its name in the plan. Searches on two machines give one name to files that differ."""
        path, *weight_files = paths
        if path not in self._names:
            model = StoredModel(path, weight_files) if path.suffix == ".onnx" else None
            digest = model.digest if model else hashlib.sha256(path.read_bytes()).hexdigest()
            self._names[path] = name = f"stage-{digest[:_NAME_DIGITS]}{path.suffix}"
            self._paths[name] = paths
            self._models |= {name: model} if model else {}
        return self._names[path]

    def write(self, folder: Path) -> dict[str, File]:
        readers: dict[str, list[str]] = defaultdict(list)
        for name, model in self._models.items():
            for digest in model.weights:
                readers[digest].append(name)
        # A file of weights is read whole by each of its models, so that loading checks no byte in vain.
        groups: dict[tuple[str, ...], dict[str, memoryview]] = defaultdict(dict)
        for digest, models in readers.items():
            groups[tuple(models)][digest] = self._models[models[0]].weights[digest]
        split = {name for names in groups if len(names) > 1 for name in names}
        split.update(name for name in self._models if len(self._paths[name]) > 1)
        places: dict[str, tuple[str, int]] = {}
        for names, group in groups.items():
            places |= _write_weights(folder, group) if names[0] in split else {}
        weight_files = {}
        for name, paths in self._paths.items():
            if name in split:
                self._models[name].write(folder / name, places)
                weight_files[name] = sorted({places[digest][0] for digest in self._models[name].weights})
            else:
                shutil.copyfile(paths[0], folder / name)
        return {
            path.name: replace(describe_file(path), weights=weight_files.get(path.name, []))
            for path in sorted(folder.iterdir())
        }


def store(sources: Sequence[tuple[Variant, Locate]], folder: Path) -> tuple[list[Variant], dict[str, File]]:
    """The variants with the new names of their files, and all that the empty `folder` then holds."""
    held, variants = _Store(), []
    for variant, locate in sources:
        files = [stage.file for route in variant.routes for stage in route.all_stages if stage.file]
        variants.append(_renamed(variant, {file: held.add(locate(file)) for file in files}))
    with writing(folder):
        return variants, held.write(folder)
