"""Hold the Ethos-U description against Arm's own compiler, before and after graphfit's rewrites."""

import argparse
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from ai_edge_litert import schema_py_generated as tfl

import graphfit
from benchmarks import BUILD
from benchmarks.corpus import samples, sources
from benchmarks.corpus.downloads import own_environment, wheel
from benchmarks.corpus.recipes import MEDIAPIPE
from benchmarks.peers.recipes import run_litert_quantizer
from benchmarks.scoreboard.markdown import table
from graphfit.formats import read_model, write_model
from graphfit.placing.study import Original, Study
from graphfit.targets.registry import default_registry

TARGET, ACCELERATOR = "ethos-u55", "ethos-u55-256"
CALIBRATION_PHOTOS = 8


def quantized(source: Path) -> Path | None:
    """By Google's quantizer. None for a model with ops that LiteRT lacks, which it cannot calibrate."""
    path = BUILD / "vela" / source.name
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        model = read_model(source)
        for value in model.graph.initializers.values():
            value.meta.clear()  # Written as plain float32, since the quantizer takes no sparse weights.
        (image,) = model.graph.inputs
        photos, size = sources.photos()[:CALIBRATION_PHOTOS], max(image.shape[1:3])
        feeds = samples.camera_frames(photos, np.random.default_rng(0), name=image.name, size=size, black=0)
        with tempfile.TemporaryDirectory() as folder:
            write_model(model, dense := Path(folder, source.name))
            for number, feed in enumerate(feeds):
                crop = feed[image.name][:, : image.shape[1], : image.shape[2]]
                np.savez(Path(folder, f"{number}.npz"), **{image.name: crop})
            try:
                run_litert_quantizer("static_wi8_ai8", dense, Path(folder), path)
            except subprocess.CalledProcessError:
                return None
        write_model(read_model(path), path)  # Vela mishandles the metadata that it puts behind the file.
    return path


def left_on_cpu(path: Path) -> list[str]:
    """The ops that Vela does not take, by the names of their results."""
    vela = own_environment("vela-venv", "ethos-u-vela==5.2.0").with_name("vela")
    with tempfile.TemporaryDirectory() as folder:
        command = [vela, path, "--accelerator-config", ACCELERATOR, "--output-dir", folder]
        subprocess.run(command, check=True, capture_output=True)
        model = tfl.ModelT.InitFromPackedBuf(Path(folder, f"{path.stem}_vela.tflite").read_bytes())
    graph, on_npu = model.subgraphs[0], [code.customCode == b"ethos-u" for code in model.operatorCodes]
    return [
        graph.tensors[op.outputs[0]].name.decode() for op in graph.operators if not on_npu[op.opcodeIndex]
    ]


def disagreements(path: Path, on_cpu: list[str]) -> tuple[int, Counter]:
    """How many ops the model has, and those that only one of the two puts on the NPU."""
    original, target = Original(path, {}, None), default_registry().find(TARGET)
    units = Study(original.model, original.typical).units
    return len(units), Counter(
        f"{unit.node.op_type} ({'only Vela' if refusal else 'only graphfit'})"
        for unit in units
        if bool(refusal := target.op_refusal(unit.op)) != (unit.name in on_cpu)
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.vela", description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, help="quantized files, besides MediaPipe's models")
    paths, lines, totals = parser.parse_args().models, [], Counter()
    for source in sorted(wheel(*MEDIAPIPE).rglob("*.tflite")):
        if path := quantized(source):
            paths.append(path)
        else:
            lines.append([source.stem, "-", "-", "-", "the quantizer cannot run it"])
    for path in paths:
        on_cpu = left_on_cpu(path)
        count, differing = disagreements(path, on_cpu)
        with tempfile.TemporaryDirectory() as folder:
            graphfit.place(path, TARGET).save_model(placed := Path(folder, path.name))
            after = left_on_cpu(placed)
        totals.update(ops=count, differing=differing.total())
        listed = ", ".join(f"{number} {op}" for op, number in differing.items())
        lines.append([path.stem, str(count), str(len(on_cpu)), str(len(after)), listed or "none"])
    print(table(["Model", "Ops", "On the CPU", "After `place`", "Disagreements"], lines))
    print(f"\nThey agree on {1 - totals['differing'] / totals['ops']:.2%} of {totals['ops']} ops.")


if __name__ == "__main__":
    main()
