"""The places where a piece of a model can run."""
