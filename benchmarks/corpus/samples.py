"""Each model's preprocessing. A maker turns a list of sources, in which one may repeat, into a feed each."""

import functools
import tempfile
import textwrap
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFont
from tokenizers import Tokenizer

from benchmarks.corpus import Feed, sources
from benchmarks.corpus.downloads import run_with_torch

SAMPLE_RATE = 16_000
TEXTS_PER_PAGE = 8
TEXTS_PER_BATCH = 32


def tokens(texts: list[str], rng: Generator, *, repository: str, token_types: bool) -> list[Feed]:
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    tokenizer.padding = None
    encode = tokenizer.compile().encode
    feeds = []
    for text in texts:
        ids = np.array([encode(text).ids], np.int64)
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        feeds.append(feed | {"token_type_ids": np.zeros_like(ids)} if token_types else feed)
    return feeds


def padded(rows: list[Feed]) -> Feed:
    """Single texts as one batch, filled up with zeros to the longest."""
    length = max(row["input_ids"].size for row in rows)
    return {
        name: np.stack([np.pad(row[name][0], (0, length - row[name].size)) for row in rows])
        for name in rows[0]
    }


def batches_and_queries(groups: list[list[str]], rng: Generator, *, repository: str) -> list[Feed]:
    """In turns, a whole group as a batch, and a group's first text as a query."""
    calls = [group[:1] if number % 2 else group for number, group in enumerate(groups)]
    rows = iter(
        tokens([text for call in calls for text in call], rng, repository=repository, token_types=True)
    )
    return [padded([next(rows) for _ in call]) for call in calls]


def photo_crops(
    paths: list[Path], rng: Generator, *, mean: tuple, std: tuple, resample: Image.Resampling
) -> list[Feed]:
    return [{"pixel_values": _normalized(crop, mean, std)} for crop in _crops(paths, rng, 224, resample)]


def camera_frames(paths: list[Path], rng: Generator, *, name: str, size: int, black: float) -> list[Feed]:
    """As MediaPipe feeds its models: channels last, from `black` up to 1."""
    crops = _crops(paths, rng, size, Image.Resampling.BILINEAR)
    return [{name: (black + (1 - black) * np.asarray(crop)[None] / 255).astype(np.float32)} for crop in crops]


def _crops(paths: list[Path], rng: Generator, size: int, resample: Image.Resampling) -> Iterator[Image.Image]:
    open_photo = functools.lru_cache(1)(lambda path: Image.open(path).convert("RGB"))
    for photo in map(open_photo, paths):
        side = min(photo.size) * rng.uniform(0.55, 1)
        left, top = (rng.uniform(0, length - side) for length in photo.size)
        yield photo.resize((size, size), resample, box=(left, top, left + side, top + side))


def speech(recordings: list[np.ndarray], rng: Generator) -> list[Feed]:
    """Clips of 3 to 30 seconds, each strung from stretches of one recording."""
    clips = []
    for recording in recordings:
        length, stretches = int(rng.uniform(3, 30) * SAMPLE_RATE), []
        while sum(map(len, stretches)) < length:
            size = int(len(recording) * rng.uniform(0.5, 1))
            start = rng.integers(len(recording) - size + 1)
            stretches.append(recording[start : start + size] * rng.uniform(0.4, 1))
        clips.append(np.concatenate(stretches)[:length])
    with tempfile.TemporaryDirectory() as scratch:
        waveforms, features = Path(scratch, "waveforms.npz"), Path(scratch, "features.npy")
        np.savez(waveforms, *clips)
        run_with_torch("log_mel", waveforms, features)
        return [{"input_features": clip} for clip in np.load(features)]


def text_lines(texts: list[str], rng: Generator) -> list[Feed]:
    """A few words, scaled to a height of 48 and padded with zeros to a width of 320."""
    fonts, feeds = sources.fonts(), []
    for text in texts:
        font = ImageFont.truetype(rng.choice(fonts), int(rng.integers(18, 44)))
        words = str(rng.choice(textwrap.wrap(text, int(rng.integers(10, 22)))))
        paper, ink = _paper_and_ink(rng)
        line = Image.new("RGB", (int(font.getlength(words)) + 8, int(font.size * 1.4)), paper)
        ImageDraw.Draw(line).text((4, line.height / 2), words, ink, font, anchor="lm")
        width = min(320, round(48 * line.width / line.height))
        pixels = _ocr_pixels(line.resize((width, 48), Image.Resampling.BILINEAR))
        feeds.append({"x": np.pad(pixels, [(0, 0), (0, 0), (0, 0), (0, 320 - width)])})
    return feeds


def text_groups(size: int) -> list[list[str]]:
    texts = sources.texts()
    count = len(texts) // size
    return [texts[group::count][:size] for group in range(count)]


def text_pages(pages: list[list[str]], rng: Generator) -> list[Feed]:
    fonts, feeds = sources.fonts(), []
    for paragraphs in pages:
        paper, ink = _paper_and_ink(rng)
        page = Image.new("RGB", (480, 480), paper)
        top = rng.integers(8, 60)
        for paragraph in paragraphs:
            font = ImageFont.truetype(rng.choice(fonts), int(rng.integers(12, 28)))
            left = rng.integers(8, 80)
            for line in textwrap.wrap(paragraph, int((460 - left) / font.getlength("n"))):
                ImageDraw.Draw(page).text((left, top), line, ink, font)
                top += int(font.size * 1.5)
            top += rng.integers(8, 50)
        page = page.rotate(rng.uniform(-3, 3), Image.Resampling.BILINEAR, fillcolor=paper)
        feeds.append({"x": _ocr_pixels(page)})
    return feeds


def file_ends(paths: list[Path], rng: Generator) -> list[Feed]:
    """The first and last 1,024 bytes inside the outer whitespace, with 256 as padding between them."""
    feeds = []
    for content in map(Path.read_bytes, paths):
        head, tail = content[:4096].lstrip()[:1024], content[-4096:].rstrip()[-1024:]
        padding = [256] * (2048 - len(head) - len(tail))
        feeds.append({"bytes": np.array([[*head, *padding, *tail]], np.int32)})
    return feeds


def _paper_and_ink(rng: Generator) -> tuple[tuple, tuple]:
    light, dark = tuple(rng.integers(190, 256, 3).tolist()), tuple(rng.integers(0, 90, 3).tolist())
    return (light, dark) if rng.random() < 0.8 else (dark, light)


def _ocr_pixels(image: Image.Image) -> np.ndarray:
    """PP-OCR takes blue, green, red, between -1 and 1."""
    return _normalized(image, 0.5, 0.5)[:, ::-1].copy()


def _normalized(image: Image.Image, mean: tuple | float, std: tuple | float) -> np.ndarray:
    pixels = (np.asarray(image) / 255 - mean) / std
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)
