"""ONNX ops as torch functions. Importing a family enters it into the table."""

from graphfit.engines.torch.ops import elementwise, indexing, layers, reductions, resizing, shapes, windows

__all__ = ["elementwise", "indexing", "layers", "reductions", "resizing", "shapes", "windows"]
