"""Command-line values that several benchmarks take."""

import argparse

from benchmarks.corpus import HELD_OUT, NAMES, TFLITE, Entry


def models(text: str) -> list[Entry]:
    entries = [Entry(name) for name in text.split(",")]
    known = NAMES + TFLITE + HELD_OUT
    for entry in entries:
        if entry.name not in known:
            raise argparse.ArgumentTypeError(f"unknown model {entry.name}; the corpus has {', '.join(known)}")
        if not entry.folder.exists():
            raise argparse.ArgumentTypeError(f"first run: python -m benchmarks.corpus {entry.name}")
    return entries
