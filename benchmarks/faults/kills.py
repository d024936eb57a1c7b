"""Kill `graphfit tune` at random moments, and fill its disk: python -m benchmarks.faults.kills

Each time, the plan, the cache and the input must be whole, and no process may stay.
"""

import argparse
import contextlib
import functools
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np
import onnx
import psutil

import graphfit
from tests.models import error_against, perceptron, samples

_BUDGET = 0.05
_GRACE_SECONDS = 2  # For a killed process to go.


class Site:
    """A model, samples, a cache and a temporary folder that many runs of `tune` share."""

    def __init__(self, folder: Path, time_limit: float) -> None:
        self.folder, self._time_limit, self._model = folder, time_limit, perceptron(128)
        onnx.save(self._model, folder / "model.onnx")
        np.save(folder / "samples.npy", [feed["x"] for feed in samples(64, 8, 128)])
        self._inputs = {path: path.read_bytes() for path in folder.iterdir()}
        (folder / "tmp").mkdir()
        self._variables = {"TMPDIR": str(folder / "tmp"), "GRAPHFIT_CACHE_DIR": str(folder / "cache")}

    def start(self, seed: int = 0, max_file_bytes: int = resource.RLIM_INFINITY) -> subprocess.Popen:
        """A run with a new seed finds nothing in the cache."""
        command = (
            f"tune model.onnx -o plan --samples samples.npy --max-error {_BUDGET} --threads 1 "
            f"--targets ort:cpu,openvino:cpu --time-limit {self._time_limit} --seed {seed}"
        )
        return subprocess.Popen(
            [sys.executable, "-B", "-m", "graphfit", *command.split()],
            cwd=self.folder,
            env=os.environ | self._variables,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (max_file_bytes,) * 2),
        )

    def finish(self, run: subprocess.Popen) -> list[str]:
        """What is wrong once `run` has ended."""
        printed = run.communicate()[1]
        return [*[printed[-600:]] * ("Traceback" in printed), *self._damage(), *self._stray_processes()]

    def _damage(self) -> list[str]:
        faults = [f"{path} changed" for path, content in self._inputs.items() if path.read_bytes() != content]
        try:
            plan = graphfit.Plan.open(self.folder / "plan")
            for name in plan.manifest.files:
                plan.require_intact(name)
            error = error_against(self._model, graphfit.load(plan), samples(48, 8, 128, seed=1))
            faults += ["the plan breaks its budget"] * (error > _BUDGET)
            faults += ["the report is cut off"] * ("</html>" not in (plan.folder / "report.html").read_text())
            for path in self.folder.glob("cache/*/*.zip"):
                with zipfile.ZipFile(path) as archive:
                    faults += [f"{path} is damaged"] * bool(archive.testzip())
        except Exception as error:
            faults.append(repr(error))
        return faults

    def _stray_processes(self) -> list[str]:
        """This site's processes are those that have its temporary folder."""
        deadline = time.monotonic() + _GRACE_SECONDS
        while True:
            listed = psutil.process_iter(["environ"])
            own = [p for p in listed if (p.info["environ"] or {}).get("TMPDIR") == self._variables["TMPDIR"]]
            if not own or time.monotonic() > deadline:
                return [f"the process {process.pid} stayed" for process in own]
            time.sleep(0.05)

    def litter(self) -> list[str]:
        return [f"{path} stayed" for path in self.folder.rglob("*graphfit-*")]


def kill(site: Site, seed: int, seconds: float) -> list[str] | None:
    """None if the run ended before that time."""
    run = site.start(seed)
    with contextlib.suppress(subprocess.TimeoutExpired):
        run.wait(seconds)
    run.kill()
    faults = site.finish(run)
    return faults if faults or run.returncode else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--full-disks", type=int, default=6)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = random.Random(options.seed)
    with tempfile.TemporaryDirectory() as folder:
        site, start = Site(Path(folder), time_limit=4), time.monotonic()
        faults = site.finish(first := site.start())
        whole, moments = time.monotonic() - start, []
        while len(moments) < options.kills:
            # Every other run resumes the one before it.
            found = kill(site, 1 + len(moments) // 2, moment := rng.uniform(0, whole))
            moments += [moment] * (found is not None)
            faults += [f"After a kill at {moment:.2f} s: {fault}" for fault in found or ()]
        print(f"{len(moments)} kills of a run of {whole:.1f} s, at", *(f"{x:.1f}" for x in sorted(moments)))
        for size in np.geomspace(2_000, 400_000, options.full_disks).astype(int).tolist():
            run = site.start(seed=size, max_file_bytes=size)
            faults += [f"With room for {size} bytes: {fault}" for fault in site.finish(run)]
            faults += [f"Exit code {run.returncode}"] * (run.returncode not in (0, 2))
            print(f"With room for {size:,} bytes a file: exit code {run.returncode}")
        together = [site.start(seed=10**6) for _ in range(2)]
        together[1].wait()
        faults += [fault for run in together for fault in site.finish(run)] + site.litter()
        faults += ["A whole run failed"] * any(run.returncode for run in (first, *together))
    print("\n".join(faults) or "No damage, no stray process, and no litter after two last runs at once.")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
