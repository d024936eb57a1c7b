"""A plan on disk: `plan.json`, model files and `report.html`."""

import os
import shutil
import zlib
from dataclasses import dataclass
from pathlib import Path

import msgspec

from graphfit.errors import InputError
from graphfit.files import replacing, require_writable
from graphfit.plan.schema import FORMAT_VERSION, File, Manifest

MANIFEST = "plan.json"
REPORT = "report.html"


class _Header(msgspec.Struct):
    format_version: int


def describe_file(path: Path) -> File:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return File(path.stat().st_size, checksum)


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
        folder = Path(path)
        if folder.name == MANIFEST:
            folder = folder.parent
        if not (folder / MANIFEST).is_file():
            cause = f"is no plan, since it has no {MANIFEST}" if folder.exists() else "does not exist"
            raise InputError(f"{folder} {cause}. Give a folder that `graphfit tune` wrote.")
        try:
            text = (folder / MANIFEST).read_text(encoding="utf-8-sig")
            version = msgspec.json.decode(text, type=_Header).format_version
            if version > FORMAT_VERSION:
                raise InputError(
                    f"{folder} has plan format {version}, and this graphfit reads up to {FORMAT_VERSION}. "
                    "Upgrade graphfit."
                )
            return Plan(msgspec.json.decode(text, type=Manifest), folder.absolute())
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise InputError(
                f"{folder / MANIFEST} is damaged: {error}. Copy or tune the plan again, "
                "or upgrade graphfit if a newer one wrote it."
            ) from error
        except OSError as error:
            raise InputError(f"Cannot read {folder / MANIFEST}: {error.strerror}.") from error

    def files_of(self, model_file: str) -> list[str]:
        """A stage's model file and the weights stored beside it."""
        return [name for name in self.manifest.files if f"{name}.".startswith(f"{model_file}.")]

    def require_intact(self, model_file: str) -> None:
        for name in self.files_of(model_file):
            path = self.folder / name
            if not path.is_file() or describe_file(path) != self.manifest.files[name]:
                cause = "is damaged" if path.exists() else "is missing"
                raise InputError(f"{path} {cause}. Copy or tune the plan again.")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as a folder, in place of any earlier plan there."""
        require_plan_destination(Path(path))
        for name in self.manifest.files:
            self.require_intact(name)  # Or a damaged plan would take the place of a good one.
        with replacing(Path(path)) as folder:
            folder.mkdir()
            for name in self.manifest.files:
                shutil.copyfile(self.folder / name, folder / name)
            if (self.folder / REPORT).exists():
                shutil.copyfile(self.folder / REPORT, folder / REPORT)
            (folder / MANIFEST).write_bytes(encode_manifest(self.manifest))
