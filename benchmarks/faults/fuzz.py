"""Give graphfit's commands mutated files: python -m benchmarks.faults.fuzz

Each must end in time, with no crash or traceback. An invalid file must give exit code 2 and write nothing.
"""

import argparse
import contextlib
import faulthandler
import io
import logging
import multiprocessing
import os
import random
import re
import resource
import shutil
import signal
import sys
import tempfile
import traceback
import types
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.faults import mutations
from benchmarks.faults.subjects import Subject, tuned_plan, write_subjects
from graphfit import cli
from graphfit.measure.worker import Worker
from graphfit.pipeline import optimizer
from graphfit.placing import placer

# In percent. A case of "tune" gives a mutated model to that command, and one of "tuned" mutates its plan.
SHARES = {"onnx": 28, "tflite": 28, "samples": 12, "targets": 9, "filters": 4, "timings": 3, "plans": 12}
SHARES |= {"tuned": 3.5, "tune": 0.5}
_MAX_DATA_BYTES = 4 << 30  # A mutated size may ask for all of the machine's memory.


class Case(NamedTuple):
    name: str  # Such as tflite-17. It seeds the mutation.
    subject: Subject
    command: str
    content: bytes


def make_case(name: str, subjects: Sequence[Subject], folder: Path) -> Case:
    rng = random.Random(name)
    subject = rng.choice([each for each in subjects if name.startswith(f"{each.kind}-")])
    original = content = (folder / subject.file).read_bytes()
    while content == original:
        content = rng.choice([mutations.of_bytes, subject.mutate, subject.mutate])(original, rng)
    return Case(name, subject, rng.choice(subject.commands), content)


def _exit_code(command: str) -> tuple[object, str]:
    sys.argv, printed = ["graphfit", *command.split()], io.StringIO()
    logging.getLogger("graphfit").handlers.clear()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed), warnings.catch_warnings():
        try:
            cli.main()
        except SystemExit as stop:
            return stop.code, printed.getvalue()
    return 0, printed.getvalue()


def _is_parsed(case: Case) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            case.subject.parse(case.content)
    except Exception:
        return False
    return True


def _outcome(case: Case) -> str:
    """It is "done" or "refused", or else says what went wrong."""
    before = set(Path().iterdir())
    try:
        code, printed = _exit_code(case.command)
    except Exception as error:
        frames = [each for each in traceback.extract_tb(error.__traceback__) if "graphfit" in each.filename]
        where = " < ".join(f"{Path(each.filename).name}:{each.lineno}" for each in frames[:-4:-1])
        return f"{type(error).__name__} at {where}\n{str(error)[-300:]}"
    written = set(Path().iterdir()) - before
    if code == 0 or (code == 1 and not written):  # A valid file may fail a check.
        return "done" if _is_parsed(case) else "an invalid file was accepted"
    if code != 2 or "Error: " not in printed:
        return f"exit code {code}\n{printed[-300:]}"
    return f"refused, but wrote {min(written)}" if written else "refused"


@contextlib.contextmanager
def _in_place(case: Case, folder: Path) -> Iterator[None]:
    path, before = folder / case.subject.file, set(folder.iterdir())
    original = path.read_bytes()
    path.write_bytes(case.content)
    yield
    path.write_bytes(original)
    for each in set(folder.iterdir()) - before:
        shutil.rmtree(each) if each.is_dir() else each.unlink()


def _serve(cases: Sequence[Case], folder: Path, log: Path, connection) -> None:
    os.chdir(folder)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    faulthandler.enable(stack := log.open("w"), all_threads=False)
    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_DATA_BYTES, _MAX_DATA_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.register(signal.SIGUSR1, stack, all_threads=False, chain=True)
    # Starting a worker takes ten times as long as a case, so one serves all commands until it is lost.
    kept = Worker()
    lent = types.SimpleNamespace(start=kept.start, call=kept.call, close=lambda: None)
    optimizer.Worker = placer.Worker = lambda: lent
    while True:
        connection.send(_outcome(cases[connection.recv()]))


def outcomes(cases: Sequence[Case], folder: Path, patience: float) -> Iterator[str]:
    """The cases run in a fork of this process, which is replaced only after a crash or a hang."""
    context, log, done = multiprocessing.get_context("fork"), folder.with_name("stack.txt"), 0
    while done < len(cases):
        ours, theirs = context.Pipe()
        child = context.Process(target=_serve, args=(cases, folder, log, theirs), daemon=True)
        child.start()
        theirs.close()
        while done < len(cases) and child.is_alive():
            with _in_place(cases[done], folder):
                ours.send(done)
                if is_hung := not ours.poll(patience):
                    os.kill(child.pid, signal.SIGUSR1)
                try:
                    outcome = ours.recv()
                except (EOFError, ConnectionResetError):
                    child.join()
                    frames = re.findall(r'graphfit/(\S+)", line (\d+)', log.read_text())
                    cause = "hang" if is_hung else f"crash ({child.exitcode})"
                    outcome = f"{cause} at {' < '.join(map(':'.join, frames[:4]))}"
            done += 1
            yield outcome
        child.kill()
        child.join()


def _names(numbers: range, kinds: Sequence[str]) -> list[str]:
    shares = [SHARES[kind] for kind in kinds]
    return [f"{random.Random(number).choices(kinds, shares)[0]}-{number}" for number in numbers]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="Only these, such as tflite-17.")
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0, help="The number of the first case.")
    parser.add_argument("--kinds", default=",".join(SHARES))
    parser.add_argument("--patience", type=float, default=60, help="Seconds after which a command hangs.")
    parser.add_argument("--keep", type=Path, help="A folder for the files on which graphfit fails.")
    options = parser.parse_args()
    tally, faults = Counter(), {}
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch) / "files").mkdir()
        numbers = range(options.first, options.first + options.count)
        chosen = options.cases or _names(numbers, options.kinds.split(","))
        subjects = write_subjects(folder)
        subjects += tuned_plan(folder) if any(name.startswith("tuned") for name in chosen) else []
        cases = [make_case(name, subjects, folder) for name in chosen]
        for case, outcome in zip(cases, outcomes(cases, folder, options.patience), strict=True):
            is_fault = outcome not in ("done", "refused")
            tally[case.subject.kind, "fault" if is_fault else outcome] += 1
            if is_fault:
                faults.setdefault(outcome.partition("\n")[0], []).append((case, outcome))
            if is_fault and options.keep:
                (options.keep / f"{case.name}{Path(case.subject.file).suffix}").write_bytes(case.content)
    print("| Files | Done | Refused | Faults |\n|---|---|---|---|")
    for kind in dict.fromkeys(kind for kind, _ in tally):
        print(f"| {kind} | {tally[kind, 'done']} | {tally[kind, 'refused']} | {tally[kind, 'fault']} |")
    for found in faults.values():
        case, outcome = found[0]
        print(f"\n{len(found)} like {case.name}, graphfit {case.command}: {outcome}")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
