"""`optimize`: which passes run, in which phases, and the proof that they changed no result."""

from graphfit.pipeline.optimizer import optimize, run_hooks, run_phase
from graphfit.pipeline.result import Optimized, Report
from graphfit.pipeline.toggles import Toggles, resolve_toggles

__all__ = ["Optimized", "Report", "Toggles", "optimize", "resolve_toggles", "run_hooks", "run_phase"]
