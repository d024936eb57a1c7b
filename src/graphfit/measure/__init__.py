"""Timing, error metrics, and the worker process in which candidates run."""
