"""Real models that are more than a feed-forward network: `python -m benchmarks.kinds`."""
