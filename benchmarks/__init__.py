"""The model corpus, the peers and the scoreboard. Run each as `python -m benchmarks.NAME`."""

from pathlib import Path

import graphfit.engines  # noqa: F401  Turns the engines' telemetry off before anything imports them.

BUILD = Path(__file__).resolve().parent.parent / "build"
