"""ONNX files, and what their ops mean."""
