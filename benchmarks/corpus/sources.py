"""The texts, photos, recordings and files that samples are made from. No two of a kind share content."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.corpus.downloads import debian_package

# opencv-doc also holds diagrams, screenshots and many views of one scene. These are one photo a scene.
OPENCV_PHOTOS = """
    aero1 aloeL apple baboon board building butterfly ela_original fruits home left left01 leuvenA
    licenseplate_motion messi5 orange pca_test1 squirrel_cls stuff plant scenetext01 scenetext02 scenetext03
    scenetext04 scenetext05 scenetext06 astra_color boat fusion_mertens
    pexels_double_decker_bus space_shuttle sagrada_familia_input studentsSample_input water_coins
    Background_Subtraction_Tutorial_frame retina_TreeHdr_small HDRtoneMapping_candleSample cat_det
    person_multi_det choriginal motion_original
"""
FILE_PACKAGES = ("opencv-doc", "mate-backgrounds")
FILES_PER_KIND = 16


def texts() -> list[str]:
    """Sayings of one to a few sentences, without their attributions."""
    by_letters = {}
    for index in sorted((debian_package("fortunes") / "usr/share/games/fortunes").glob("*.dat")):
        for fortune in index.with_suffix("").read_text(errors="replace").split("\n%\n"):
            text = " ".join(re.split(r"\n\s+-- ", fortune)[0].split())
            letters = re.sub("[^a-z]", "", text.lower())
            is_prose = text.isascii() and text.isprintable() and len(letters) > 0.7 * len(text)
            if is_prose and 40 <= len(text) <= 400:
                by_letters[letters] = text
    return list(by_letters.values())


def photos() -> list[Path]:
    opencv = {path.stem: path for path in sorted(debian_package("opencv-doc").rglob("*.jpg"), reverse=True)}
    nature = debian_package("mate-backgrounds") / "usr/share/backgrounds/mate/nature"
    return [opencv[name] for name in OPENCV_PHOTOS.split()] + sorted(nature.glob("*.jpg"))


def fonts() -> list[Path]:
    return sorted(debian_package("fonts-dejavu-core").rglob("*.ttf"))


def recordings() -> list[np.ndarray]:
    """Speech at 16 kHz, between -1 and 1."""
    folder = debian_package("pocketsphinx-testdata")
    header_bytes = {".wav": 44, ".raw": 0}
    return [
        np.fromfile(path, "<i2", offset=header_bytes[path.suffix]).astype(np.float32) / 32768
        for path in sorted(folder.rglob("*"))
        if path.suffix in header_bytes
    ]


def files() -> list[Path]:
    """A few files of every kind, so that thousands of HTML pages do not crowd out the rest."""
    by_ends = {}
    for package in FILE_PACKAGES:
        for path in sorted(debian_package(package).rglob("*")):
            if path.is_file() and not path.is_symlink() and path.stat().st_size >= 64:
                content = path.read_bytes().strip()
                by_ends[content[:1024], content[-1024:]] = path
    by_kind = defaultdict(list)
    for path in by_ends.values():
        by_kind[path.suffix.lower()].append(path)
    spread = (paths[:: max(1, len(paths) // FILES_PER_KIND)] for paths in by_kind.values())
    return [path for paths in spread for path in paths[:FILES_PER_KIND]]
