"""python -m benchmarks.report: how quickly the page of a large plan is written, opens and answers."""

import argparse
import contextlib
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from playwright.sync_api import Browser, Page, sync_playwright

import graphfit
from benchmarks.placement.scaling import four_targets, random_model
from graphfit.report.page import write_page

_PAINTED = "() => new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


@contextlib.contextmanager
def chromium() -> Iterator[Browser]:
    """The one on PATH, unable to look up any host."""
    with sync_playwright() as playwright:
        arguments = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=arguments)


@contextlib.contextmanager
def _timed(page: Page, what: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    page.evaluate(_PAINTED)
    print(f"{what}: {1e3 * (time.perf_counter() - start):.0f} ms")


def measure(folder: Path) -> None:
    start = time.perf_counter()
    write_page(folder, graphfit.Plan.open(folder).manifest, earlier=[folder])
    path = folder.resolve() / "report.html"
    print(f"Write the page: {1e3 * (time.perf_counter() - start):.0f} ms, {path.stat().st_size / 1e3:.0f} kB")
    with chromium() as browser:
        page = browser.new_page()
        with _timed(page, "Open it, and draw the graph"):
            page.goto(path.as_uri())
            page.wait_for_selector(".box")
        page.keyboard.press("/")
        with _timed(page, "Search"):
            page.keyboard.insert_text("MatMul")
        for _ in range(2):
            with _timed(page, "Go to a match"):
                page.keyboard.press("Shift+Enter")
        for key in ("ArrowDown", "ArrowLeft"):
            page.keyboard.press(key)
        for what in ("Close a group", "Open it again"):
            with _timed(page, what):
                page.keyboard.press("Enter")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=10_000)
    parser.add_argument("--plan", type=Path, help="A plan to measure, in place of a random model's.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.plan:
            graphfit.Plan.open(arguments.plan).save(folder)
        else:
            graphfit.place(random_model(arguments.nodes), four_targets(None), verify=False).save(folder)
        measure(Path(folder))


if __name__ == "__main__":
    main()
