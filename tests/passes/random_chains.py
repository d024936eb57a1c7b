"""Seeded random models that are mostly one chain, with residual branches and extra outputs."""

import random

import numpy as np
from onnx import TensorProto, helper

from graphfit.formats import read_model
from graphfit.pipeline import optimize
from graphfit.rewrite.testing import assert_same_results
from tests.pipeline.random_graphs import RandomGraph, Unfit


class Chain(RandomGraph):
    """Starts from one input of rank 4, whose first two sizes may be free."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.opset = self.random.choice([11, 13, 18])
        is_dynamic = self.random.random() < 0.5
        shapes = [(2, 4, 4, 6), (3, 1, 4, 6), (1, 5, 4, 6)] if is_dynamic else [(2, 4, 4, 6)]
        stated = ("B", "L", 4, 6) if is_dynamic else shapes[0]
        self.inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, stated)]
        self.feeds = [{"x": self.numbers.normal(size=shape).astype("f4")} for shape in shapes]
        self.values = {"x": [feed["x"] for feed in self.feeds]}
        self.nodes, self.weights, self.tensors = [], [], ["x"]

    def grow(self, makers, count):
        for _ in range(count):
            try:
                self.tensors.append(getattr(self, f"make_{self.random.choice(makers)}")(self.tensors[-1]))
            except (Unfit, IndexError, ValueError):
                continue

    def select(self):
        self.grow(["slice", "gather"], 1)

    def weight(self, shape):
        return self.constant(self.numbers.uniform(-1, 1, shape), "f4")

    def make_matmul(self, x):
        if self.random.random() < 0.3:
            return self.op("MatMul", self.weight((4, self.shape(x)[-2])), x)
        return self.op("MatMul", x, self.weight((self.shape(x)[-1], 4)))

    def make_elementwise(self, x):
        if self.random.random() < 0.4:
            return self.op(self.random.choice(["Relu", "Tanh"]), x)
        shape = [self.random.choice([1, size]) for size in self.shape(x)[self.random.randint(0, 4) :]]
        return self.either_way(self.random.choice(["Sub", "Mul", "Max"]), x, self.weight(shape))

    def make_residual(self, x):
        alike = [name for name in self.tensors if self.shape(name) == self.shape(x)]
        return self.either_way("Add", self.op("Tanh", x), self.random.choice(alike))

    def make_on_axis(self, x):
        axis, rank = self.axis(x), len(self.shape(x))
        kind = self.random.choice(["Softmax", "Concat", "Split", "Pad", "reduction", "ones", "slice"])
        if kind == "Split":
            parts = self.op(kind, x, outputs=2, axis=axis, split=[1, self.shape(x)[axis] - 1])
            return self.op("Mul", *parts)
        if kind == "Pad":
            return self.op(kind, x, self.constant(self.random.choices([0, 1], k=2 * rank)))
        if kind.islower():
            return getattr(self, f"make_{kind}")(x)
        return self.op(kind, x, *([self.op("Neg", x)] if kind == "Concat" else []), axis=axis)

    def check(self, name):
        """Whether the pass changed the model. It must keep the results, and have nothing left to do."""
        extra = self.random.sample(self.tensors, int(self.random.random() < 0.3))
        self.original = read_model(self.model(list(dict.fromkeys([self.tensors[-1], *extra]))))
        result = optimize(self.original, passes=["model_pruning", "constant_folding", name], verify=False)
        self.result = result.model
        assert result.report.rolled_back == []
        assert_same_results(self.original, self.result, self.feeds, tolerance=1e-4)
        assert not optimize(self.result, passes=[name], verify=False).report.passes[0].applied
        return any(record.applied for record in result.report.passes if record.name == name)
