"""RapidOCR on rendered pages: character errors and time, on its own models and on plans."""

import argparse
import textwrap
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from rapidfuzz.distance import Levenshtein

from benchmarks import BUILD, machine
from benchmarks.corpus import sources
from benchmarks.scoreboard import markdown
from examples import rapidocr_on_plans as example
from graphfit.measure.timing import wait_until_idle

BUDGET = 0.02
SIDE, MARGIN, LINES = 736, 24, 10
TUNING_PAGES = 32


def pages(texts: list[str], count: int, rng: np.random.Generator) -> Iterator[tuple[np.ndarray, str]]:
    """Each as blue, green and red pixels, with its text. They are tilted and noisy, as scans are."""
    fonts, unused = sources.fonts(), iter(texts)
    for _ in range(count):
        paper, ink = (tuple(rng.integers(*shades, 3).tolist()) for shades in ((190, 256), (0, 90)))
        page, lines, top = Image.new("RGB", (SIDE, SIDE), paper), [], MARGIN
        while len(lines) < LINES:
            font = ImageFont.truetype(rng.choice(fonts), int(rng.integers(14, 30)))
            width = int(rng.uniform(0.45, 0.8) * SIDE / font.getlength("n"))
            for line in textwrap.wrap(next(unused), width)[: LINES - len(lines)]:
                ImageDraw.Draw(page).text((MARGIN, top), line, ink, font)
                lines.append(line)
                top += int(font.size * 1.7)
            top += int(rng.integers(8, 20))
        page = page.rotate(rng.uniform(-1, 1), Image.Resampling.BILINEAR, fillcolor=paper)
        pixels = np.asarray(page)[..., ::-1] + rng.normal(0, 6, (SIDE, SIDE, 1))
        yield pixels.clip(0, 255).astype(np.uint8), " ".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ocr", description=__doc__)
    parser.add_argument("--pages", type=int, default=100)
    parser.add_argument("--plans", type=Path, default=BUILD / "ocr", help="tuned there unless they exist")
    parser.add_argument("--time-limit", type=float, default=240, help="seconds to tune each model")
    options, rng = parser.parse_args(), np.random.default_rng(0)
    texts = rng.permutation(sources.texts()).tolist()
    plans = options.plans / "det.plan", options.plans / "rec.plan"
    if not all(plan.exists() for plan in plans):
        tuning = [page for page, _ in pages(texts[::2], TUNING_PAGES, np.random.default_rng(1))]
        example.tune(tuning, options.plans, max_error=BUDGET, time_limit=options.time_limit)

    readers = {"Its own models": example.own_reader(), f"Plans at {BUDGET}": example.reader(*plans)}
    seconds, errors, characters = dict.fromkeys(readers, 0.0), dict.fromkeys(readers, 0), 0
    for number, (page, truth) in enumerate(pages(texts[1::2], options.pages, rng)):
        characters += len(truth)
        for name, read in readers.items():
            if number == 0:
                read(page)  # Loads and compiles the models.
            wait_until_idle()
            start = time.perf_counter()
            found = read(page).txts or ()
            seconds[name] += time.perf_counter() - start
            errors[name] += Levenshtein.distance(" ".join(" ".join(found).split()), truth)
    rows = [[name, f"{errors[name] / characters:.2%}", f"{seconds[name]:.1f}"] for name in readers]
    table = markdown.table(["RapidOCR on", "Character errors", f"Seconds for {options.pages} pages"], rows)
    print(table, f"The pages hold {characters} characters. {machine.caption()}", sep="\n\n")


if __name__ == "__main__":
    main()
