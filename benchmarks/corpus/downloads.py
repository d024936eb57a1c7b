"""Outside files, fetched once into build/sources. Nothing here needs root."""

import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

from benchmarks import BUILD

SOURCES = BUILD / "sources"
EXPORT_REQUIREMENTS = ("torch==2.13.0", "transformers", "onnx")


def debian_package(name: str) -> Path:
    """The folder that holds the package's unpacked files."""
    folder = SOURCES / name
    if not folder.exists():
        with _scratch() as scratch:
            subprocess.run(["apt-get", "download", name], cwd=scratch, check=True)
            subprocess.run(["dpkg-deb", "-x", *Path(scratch).glob("*.deb"), "files"], cwd=scratch, check=True)
            Path(scratch, "files").rename(folder)
    return folder


def wheel(name: str, version: str) -> Path:
    """The folder that holds the wheel's unpacked files."""
    folder = SOURCES / name
    if not folder.exists():
        with _scratch() as scratch:
            download = ["download", "--no-deps", "--dest", scratch, f"{name}=={version}"]
            subprocess.run([sys.executable, "-m", "pip", *download], check=True)
            with zipfile.ZipFile(*Path(scratch).glob("*.whl")) as archive:
                archive.extractall(Path(scratch, "files"))
            Path(scratch, "files").rename(folder)
    return folder


def run_with_torch(*arguments: str | Path) -> None:
    """Run torch_jobs.py in an environment of its own, which keeps torch out of the measured one."""
    python = own_environment("export-venv", *EXPORT_REQUIREMENTS)
    subprocess.run([python, Path(__file__).with_name("torch_jobs.py"), *arguments], check=True)


def own_environment(name: str, *requirements: str) -> Path:
    """The Python of an environment in build/, for a tool that would change the measured versions."""
    folder = BUILD / name
    python, ready = folder / "bin/python", folder / "ready"
    if not ready.exists():
        venv.create(folder, symlinks=True, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", *requirements], check=True)
        ready.touch()
    return python


def _scratch() -> tempfile.TemporaryDirectory:
    SOURCES.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(dir=SOURCES)
