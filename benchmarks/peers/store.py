"""One model's built peers, their errors and the reference outputs, kept in build/peers."""

import hashlib
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import BUILD, machine
from benchmarks.corpus import Entry, read_feeds
from benchmarks.metric import Outputs, error
from benchmarks.peers.catalog import Peer, Runner, load_litert, load_ort


@dataclass(frozen=True)
class Verdict:
    """A peer's error on the fresh samples, or why it has none."""

    error: float | None = None
    failure: str | None = None


class Store:
    """Starts afresh when the model, its samples, the CPU or an engine's version changes."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        files = [entry.model, *sorted(entry.folder.glob("*/*.npz"))]
        stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
        key = hashlib.sha256(repr((stamps, machine.describe())).encode()).hexdigest()[:12]
        self.folder = BUILD / "peers" / entry.name / key
        self.folder.mkdir(parents=True, exist_ok=True)

    def model_file(self, recipe: str) -> Path:
        return self.folder / recipe / ("model.xml" if recipe.startswith("nncf") else self.entry.model.name)

    def error_file(self, peer: Peer) -> Path:
        return self.folder / f"{peer.name}.error"

    def load(self, peer: Peer, threads: int) -> Runner:
        return peer.load(self.model_file(peer.recipe), threads)

    def verdict(self, peer: Peer) -> Verdict:
        """Build and judge the peer in a process of its own, so that a crash costs only this peer."""
        log = self.folder / f"{peer.name}.log"
        failure_file = log.with_suffix(".failure")
        if not (self.error_file(peer).exists() or failure_file.exists()):
            print(f"{self.entry.name}: building {peer.name}", file=sys.stderr)
            command = [sys.executable, "-m", "benchmarks.peers.worker", self.entry.name, peer.name]
            with log.open("w") as stream:
                status = subprocess.call(command, cwd=BUILD.parent, stdout=stream, stderr=stream)
            if status < 0:  # Not kept: the signal may have come from outside.
                return Verdict(failure=f"died of signal {-status}")
            if status > 0:
                failure_file.write_text(log.read_text().strip().splitlines()[-1])
        if failure_file.exists():
            return Verdict(failure=failure_file.read_text())
        return Verdict(error=float(self.error_file(peer).read_text()))

    def better_nncf(self, peers: dict[str, Peer], precision: str = "f32") -> Peer:
        """Of NNCF's default mode and its mode for transformers, the one with the smaller error."""
        modes = [peers[f"ov-{recipe}-{precision}"] for recipe in ("nncf", "nncf-transformer")]
        errors = {peer: self.verdict(peer).error for peer in modes}
        return min((peer for peer in modes if errors[peer] is not None), key=errors.get)

    def fresh_error(self, run: Runner) -> float:
        return error(map(run, read_feeds(self.entry.fresh)), self._references())

    def _references(self) -> Iterator[Outputs]:
        """The outputs of the original model on each fresh sample, from unoptimized ONNX Runtime or LiteRT."""
        folder = self.folder / "references"
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            partial.mkdir(exist_ok=True)
            model, threads = self.entry.model, machine.usable_threads()
            run = (
                load_litert(model, threads)
                if self.entry.is_tflite
                else load_ort(model, threads, optimize=False)
            )
            for number, feed in enumerate(read_feeds(self.entry.fresh)):
                np.savez(partial / f"{number:03}.npz", *run(feed))
            partial.rename(folder)
        return (list(np.load(path).values()) for path in sorted(folder.iterdir()))
