"""How much of each corpus model a torch target takes, and how close it comes to the original."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.gpu.peers import first_fit
from graphfit.engines.ort import reference_session
from graphfit.measure.error import overall_error, sample_errors

SAMPLES = 4


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.coverage", description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="Each with model.onnx and fresh/*.npz.")
    parser.add_argument("--target", default="torch:cpu")
    options = parser.parse_args()
    print("| Model | Multiply-adds on torch | Error in float32 |\n|---|---|---|")
    for folder in options.folders:
        feeds = [dict(np.load(path)) for path in sorted(folder.glob("fresh/*.npz"))[:SAMPLES]]
        original = reference_session(folder / "model.onnx")
        with tempfile.TemporaryDirectory() as scratch:
            shapes = {name: array.shape for name, array in feeds[0].items()}
            call, share = first_fit(folder / "model.onnx", options.target, "float32", Path(scratch), shapes)
        error = overall_error([sample_errors(original.run(None, feed), call(feed)) for feed in feeds])
        print(f"| {folder.name} | {share:.1%} | {error:.0e} |", flush=True)


if __name__ == "__main__":
    main()
