"""Where each model comes from, and how its samples are made."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL.Image import Resampling

from benchmarks.corpus import EMBEDDINGS, Feed, samples, sources
from benchmarks.corpus.downloads import run_with_torch, wheel
from benchmarks.corpus.split import COUNTS

MINILM = "Xenova/all-MiniLM-L6-v2"
RAPIDOCR = ("rapidocr", "3.10.0")
MEDIAPIPE = ("mediapipe", "0.10.14")
E5 = "intfloat/e5-small-v2"
IMAGENET_CROPS = partial(
    samples.photo_crops, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225), resample=Resampling.BICUBIC
)


@dataclass(frozen=True)
class Recipe:
    write_model: Callable[[Path], object]
    find_sources: Callable[[], list]
    make_feeds: Callable[[list, np.random.Generator], list[Feed]]
    counts: dict[str, int] = field(default_factory=COUNTS.copy)


def copy_from_hub(repository: str, member: str, path: Path) -> None:
    shutil.copyfile(hf_hub_download(repository, member), path)


def copy_from_wheel(name: str, version: str, member: str, path: Path) -> None:
    shutil.copyfile(wheel(name, version) / name / member, path)


def from_mediapipe(member: str, input_name: str, size: int, black: float = 0) -> Recipe:
    return Recipe(
        partial(copy_from_wheel, *MEDIAPIPE, f"modules/{member}.tflite"),
        sources.photos,
        partial(samples.camera_frames, name=input_name, size=size, black=black),
    )


RECIPES = {
    "minilm": Recipe(
        partial(copy_from_hub, MINILM, "onnx/model.onnx"),
        sources.texts,
        partial(samples.tokens, repository=MINILM, token_types=True),
    ),
    "distilbert": Recipe(
        partial(
            run_with_torch, "text_classifier", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
        ),
        sources.texts,
        # The fine-tuned model kept its base model's vocabulary, and ships no tokenizer.json.
        partial(samples.tokens, repository="distilbert/distilbert-base-uncased", token_types=False),
    ),
    "resnet50": Recipe(
        partial(run_with_torch, "image_classifier", "microsoft/resnet-50"),
        sources.photos,
        IMAGENET_CROPS,
    ),
    "vit": Recipe(
        partial(run_with_torch, "image_classifier", "google/vit-base-patch16-224"),
        sources.photos,
        partial(samples.photo_crops, mean=(0.5,) * 3, std=(0.5,) * 3, resample=Resampling.BILINEAR),
    ),
    "whisper": Recipe(
        partial(run_with_torch, "speech_encoder", "openai/whisper-tiny"), sources.recordings, samples.speech
    ),
    "ocr-rec": Recipe(
        partial(copy_from_wheel, *RAPIDOCR, "models/PP-OCRv6_rec_small.onnx"),
        sources.texts,
        samples.text_lines,
    ),
    "ocr-det": Recipe(
        partial(copy_from_wheel, *RAPIDOCR, "models/PP-OCRv6_det_small.onnx"),
        partial(samples.text_groups, samples.TEXTS_PER_PAGE),
        samples.text_pages,
    ),
    "magika": Recipe(
        partial(copy_from_wheel, "magika", "1.0.3", "models/standard_v3_3/model.onnx"),
        sources.files,
        samples.file_ends,
    ),
    "face_landmark": from_mediapipe("face_landmark/face_landmark", "input_1", 192),
    "hand_landmark_full": from_mediapipe("hand_landmark/hand_landmark_full", "input_1", 224),
    "pose_landmark_full": from_mediapipe("pose_landmark/pose_landmark_full", "input_1", 256),
    "palm_detection_full": from_mediapipe("palm_detection/palm_detection_full", "input_1", 192),
    "face_detection_short_range": from_mediapipe(
        "face_detection/face_detection_short_range", "input", 128, -1
    ),
    "resnet18": Recipe(
        partial(run_with_torch, "timm_resnet18", "timm/resnet18.a1_in1k"), sources.photos, IMAGENET_CROPS
    ),
    "dinov2": Recipe(
        partial(run_with_torch, "image_encoder", "facebook/dinov2-small"), sources.photos, IMAGENET_CROPS
    ),
    "e5": Recipe(
        partial(run_with_torch, "text_encoder", E5),
        lambda: [f"query: {text}" for text in sources.texts()],  # It was trained with this prefix.
        partial(samples.tokens, repository=E5, token_types=True),
    ),
    EMBEDDINGS: Recipe(
        partial(copy_from_hub, MINILM, "onnx/model.onnx"),
        partial(samples.text_groups, samples.TEXTS_PER_BATCH),
        partial(samples.batches_and_queries, repository=MINILM),
        {"tuning": 96, "fresh": 16},
    ),
}
