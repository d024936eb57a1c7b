"""A plan on disk: `plan.json`, model files and `report.html`."""

import mmap
import os
import shutil
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from graphfit.errors import InputError
from graphfit.files import homes_of, replacing, require_writable
from graphfit.plan.schema import FORMAT_VERSION, File, Manifest

MANIFEST = "plan.json"
REPORT = "report.html"


class _Header(msgspec.Struct):
    format_version: int


def describe_file(path: Path) -> File:
    if not path.stat().st_size:
        return File(0, 0)
    # Reading would take longer than the checksum does.
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return File(len(content), zlib.crc32(content))


def _require_inside(folder: Path, names: Iterable[str]) -> None:
    """The engines hold the paths within a model file to its folder themselves."""
    homes = homes_of(folder / MANIFEST)
    for path in (folder / name for name in names):
        if not any(map(Path(os.path.realpath(path)).is_relative_to, homes)):
            raise InputError(f"{path} is a link that leads out of the plan. Copy the file into its place.")


def encode_manifest(manifest: Manifest) -> bytes:
    return msgspec.json.format(msgspec.json.encode(manifest), indent=2) + b"\n"


def require_plan_destination(path: Path) -> None:
    """A plan may replace an empty folder or an earlier plan, but never anything of the user's."""
    require_writable(path)
    if not path.exists():
        return
    advice = "Choose another output path, or remove it yourself."
    if not path.is_dir():
        raise InputError(f"{path} is a file, and a plan is a folder. {advice}")
    entries = {entry.name for entry in path.iterdir()}
    if MANIFEST in entries:
        try:
            entries -= {MANIFEST, REPORT, *Plan.open(path).manifest.files}
        except InputError as error:
            raise InputError(f"{path} holds a {MANIFEST} that graphfit cannot read. {advice}") from error
    if entries:
        raise InputError(f"{path} holds {min(entries)!r}, which is no part of a plan. {advice}")


@dataclass(frozen=True, eq=False)
class Plan:
    manifest: Manifest
    folder: Path

    @staticmethod
    def open(path: str | os.PathLike[str]) -> "Plan":
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"A plan is a folder, so give its path, not a {type(path).__name__}.")
        folder = Path(path)
        if folder.name == MANIFEST:
            folder = folder.parent
        if not (folder / MANIFEST).is_file():
            cause = f"is no plan, since it has no {MANIFEST}" if folder.exists() else "does not exist"
            raise InputError(f"{folder} {cause}. Give a folder that `graphfit tune` wrote.")
        try:
            _require_inside(folder, [MANIFEST])
            text = (folder / MANIFEST).read_text(encoding="utf-8-sig")
            version = msgspec.json.decode(text, type=_Header).format_version
            if version > FORMAT_VERSION:
                raise InputError(
                    f"{folder} has plan format {version}, and this graphfit reads up to {FORMAT_VERSION}. "
                    "Upgrade graphfit."
                )
            manifest = msgspec.json.decode(text, type=Manifest)
            _require_inside(folder, [REPORT, *manifest.files])
            return Plan(manifest, folder.absolute())
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise InputError(
                f"{folder / MANIFEST} is damaged: {error}. Copy or tune the plan again, "
                "or upgrade graphfit if a newer one wrote it."
            ) from error
        except OSError as error:
            raise InputError(f"Cannot read {folder / MANIFEST}: {error.strerror}.") from error

    @staticmethod
    def of(plan: "PlanSource") -> "Plan":
        return plan if isinstance(plan, Plan) else Plan.open(plan)

    def files_of(self, model_file: str) -> list[str]:
        """A stage's model file and those that hold its weights."""
        files = self.manifest.files
        return [name for name in files if f"{name}.".startswith(f"{model_file}.")] + files[model_file].weights

    def require_intact(self, *model_files: str) -> None:
        for name in dict.fromkeys(name for each in model_files for name in self.files_of(each)):
            path, listed = self.folder / name, self.manifest.files[name]
            if not path.is_file() or describe_file(path) != File(listed.size, listed.crc32):
                cause = "is damaged" if path.exists() else "is missing"
                raise InputError(f"{path} {cause}. Copy or tune the plan again.")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as a folder, in place of any earlier plan there."""
        require_plan_destination(Path(path))
        self.require_intact(*self.manifest.files)  # Or a damaged plan would take the place of a good one.
        with replacing(Path(path)) as folder:
            folder.mkdir()
            for name in self.manifest.files:
                shutil.copyfile(self.folder / name, folder / name)
            if (self.folder / REPORT).is_file():
                shutil.copyfile(self.folder / REPORT, folder / REPORT)
            (folder / MANIFEST).write_bytes(encode_manifest(self.manifest))


PlanSource = Plan | str | os.PathLike[str]
