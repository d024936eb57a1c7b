"""Build the corpus in build/corpus, skipping what is already there."""

import argparse
import shutil

import numpy as np

from benchmarks.corpus import HELD_OUT, NAMES, TFLITE, Entry
from benchmarks.corpus.recipes import RECIPES
from benchmarks.corpus.split import split_sources

SEED = 0


def build(entry: Entry) -> None:
    """Write the entry's folder, which appears only when it is whole."""
    recipe = RECIPES[entry.name]
    folder = entry.folder.with_name(f".{entry.name}.partial")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    recipe.write_model(folder / entry.model.name)

    rng = np.random.default_rng(SEED)
    found, seen = recipe.find_sources(), set()
    for part, picks in split_sources(len(found), rng, recipe.counts).items():
        (folder / part).mkdir()
        feeds = recipe.make_feeds([found[pick] for pick in picks], rng)
        for number, (pick, feed) in enumerate(zip(picks, feeds, strict=True)):
            content = hash(tuple(array.tobytes() for array in feed.values()))
            if content in seen:
                raise RuntimeError(f"{entry.name}: {part} sample {number} repeats an earlier one")
            seen.add(content)
            np.savez(folder / part / f"{number:03}-source{pick:04}.npz", **feed)
    folder.rename(entry.folder)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.corpus", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help=f"default: {' '.join(NAMES + TFLITE)}; held out: {' '.join(HELD_OUT)}",
    )
    names = parser.parse_args().names or NAMES + TFLITE
    if unknown := [name for name in names if name not in RECIPES]:
        parser.error(f"unknown model {unknown[0]}; the corpus has {', '.join(RECIPES)}")
    for entry in map(Entry, names):
        if not entry.folder.exists():
            build(entry)
        print(entry.folder, flush=True)


if __name__ == "__main__":
    main()
