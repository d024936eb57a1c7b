"""A fingerprint of a model's content."""

import hashlib

import numpy as np
import onnx_ir as ir

from graphfit.formats import dialect_of


def digest(model: ir.Model) -> str:
    """SHA-256 of the graph and its weights, wherever and however they were stored."""
    hashed, skeleton = hashlib.sha256(), model.clone()
    for name, value in list(skeleton.graph.initializers.items()):
        tensor = value.const_value
        if tensor is not None and tensor.dtype != ir.DataType.STRING:
            hashed.update(f"{name}{tensor.dtype}{tensor.shape}".encode())
            hashed.update(np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8).data)
            del skeleton.graph.initializers[name]
    hashed.update(dialect_of(skeleton).serialize(skeleton))
    return hashed.hexdigest()
