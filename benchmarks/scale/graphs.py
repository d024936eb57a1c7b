"""Made-up models of any depth and width, written as exporters write them, with samples."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.optimizer_scaling import Builder

NODES_PER_BLOCK = 20  # About.


class _Blocks(Builder):
    def matrix(self, width: int) -> str:
        array = (self._random.random((width, width), np.float32) - 0.5) / np.float32(np.sqrt(width))
        self.weights.append(numpy_helper.from_array(array, next(self._names)))
        return self.weights[-1].name

    def block(self, x: str, width: int) -> str:
        op, constant = self.op, self.constant
        hidden = op("LayerNormalization", x, self.weight(width), self.weight(width))
        hidden = op("Add", op("MatMul", hidden, self.matrix(width)), self.weight(width))
        rows = op("Unsqueeze", op("Gather", op("Shape", hidden), constant(0)), constant([0]))
        heads = op("Softmax", op("Reshape", hidden, op("Concat", rows, constant([4, -1]), axis=0)))
        hidden = op("Identity", op("Reshape", heads, op("Shape", x)))
        hidden = op("Mul", op("MatMul", hidden, self.matrix(width)), constant(np.float32(0.5)))
        return op("Add", hidden, x)


def write_model(path: Path, nodes: int, width: int) -> Path:
    """x [rows, width] -> y [rows, width]"""
    builder, value = _Blocks(), "x"
    for _ in range(nodes // NODES_PER_BLOCK):
        value = builder.block(value, width)
    builder.nodes[-1].output[0] = "y"
    ports = ([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["rows", width])] for name in "xy")
    graph = helper.make_graph(builder.nodes, "blocks", *ports, builder.weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path


def write_samples(folder: Path, count: int, rows: int, width: int) -> Path:
    folder.mkdir()
    random = np.random.default_rng(0)
    for index in range(count):
        np.savez(folder / f"{index}.npz", x=random.standard_normal((rows, width), np.float32))
    return folder
