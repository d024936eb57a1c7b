"""Real models, each with real samples for tuning and others for judging."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import BUILD

Feed = dict[str, np.ndarray]

NAMES = ("minilm", "distilbert", "resnet50", "vit", "whisper", "ocr-rec", "ocr-det", "magika")
# From the mediapipe wheel. They are scored apart from the ONNX models.
TFLITE = (
    "face_landmark",
    "hand_landmark_full",
    "pose_landmark_full",
    "palm_detection_full",
    "face_detection_short_range",
)
# Scored only on request. Nothing in graphfit was developed on them.
HELD_OUT = ("resnet18", "dinov2", "e5")
# MiniLM again, with padded batches among its samples.
EMBEDDINGS = "embeddings"


@dataclass(frozen=True)
class Entry:
    """Where one model of the corpus and its samples lie."""

    name: str

    @property
    def folder(self) -> Path:
        return BUILD / "corpus" / self.name

    @property
    def is_tflite(self) -> bool:
        return self.name in TFLITE

    @property
    def model(self) -> Path:
        return self.folder / ("model.tflite" if self.is_tflite else "model.onnx")

    @property
    def tuning(self) -> Path:
        return self.folder / "tuning"

    @property
    def fresh(self) -> Path:
        return self.folder / "fresh"


def read_feeds(folder: Path) -> list[Feed]:
    return [dict(np.load(path)) for path in sorted(folder.glob("*.npz"))]


def common_shapes(feeds: list[Feed]) -> dict[str, tuple[int, ...]] | None:
    """The shape of each input, if all feeds agree on all of them."""
    shapes = [{name: array.shape for name, array in feed.items()} for feed in feeds]
    return shapes[0] if all(shape == shapes[0] for shape in shapes) else None
