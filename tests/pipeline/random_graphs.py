"""Seeded random models, rich in the patterns that rules look for and in near misses of them."""

import random

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from graphfit.engines.ort import reference_session

# Each op is tried on all of these (batch, length) pairs, and kept only if it runs on all.
SIZES = [(2, 3), (1, 1), (4, 4), (3, 6)]
TYPES = {
    np.dtype(t): helper.np_dtype_to_tensor_dtype(np.dtype(t)) for t in ("f4", "f8", "i4", "i8", "?", "u1")
}
ARGUMENT_SINCE = {
    "Squeeze": 13,
    "Unsqueeze": 13,
    "ReduceSum": 13,
    "ReduceMax": 18,
    "ReduceMean": 18,
    "Split": 13,
}


class RandomGraph:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.opset = self.random.choice([11, 13, 18, 21])
        self.nodes, self.weights, self.tensors = [], [], []
        numbers = np.random.default_rng(seed)
        dynamic = self.random.random() < 0.7
        sizes = SIZES if dynamic else SIZES[:1] * 2
        batch, length = ("B", "L") if dynamic else SIZES[0]
        ports = {"x": [batch, length, 4], "y": [batch, 1, 4], "z": [length]}
        self.inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, s) for name, s in ports.items()]
        # Multiples of 1/4 keep most arithmetic exact, so that comparisons and casts do not flip.
        self.feeds = [
            {
                name: numbers.integers(-8, 9, shape).astype("f4") / 4
                for name, shape in {"x": (b, n, 4), "y": (b, 1, 4), "z": (n,)}.items()
            }
            for b, n in sizes
        ]
        self.values = {name: [feed[name] for feed in self.feeds] for name in ports}
        self.tensors = list(ports)
        makers = [getattr(self, name) for name in dir(self) if name.startswith("make_")]
        maker = self.random.choice(makers)
        for _ in range(self.random.randint(4, 16)):
            maker = maker if self.random.random() < 0.4 else self.random.choice(makers)
            try:
                self.tensors.append(maker(self.pick()))
            except (Unfit, IndexError, ValueError):
                continue
        self.outputs = list(dict.fromkeys([self.tensors[-1], *self.random.sample(self.tensors, 2)]))

    def model(self, outputs=None):
        ports = [self.port(name) for name in outputs or self.outputs]
        return self.wrap(helper.make_graph(self.nodes, "random", self.inputs, ports, self.weights))

    def wrap(self, graph):
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)

    def port(self, name):
        return helper.make_tensor_value_info(name, TYPES[self.values[name][0].dtype], None)

    def pick(self):
        return self.tensors[-1] if self.random.random() < 0.75 else self.random.choice(self.tensors)

    def shape(self, name):
        return self.values[name][0].shape

    def axis(self, name, extra=0):
        rank = len(self.shape(name)) + extra
        return self.random.randrange(-rank, rank)

    def constant(self, elements, dtype="i8"):
        name, array = f"c{len(self.values)}", np.asarray(elements, dtype)
        self.values[name] = [array] * len(self.feeds)
        if self.random.random() < 0.5:
            self.weights.append(numpy_helper.from_array(array, name))
        else:
            self.nodes.append(helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array)))
        return name

    def operand(self, x):
        """A constant that broadcasts against x, often a neutral one."""
        shape = self.random.choice([(), (), (1,), (1, 1, 1, 1), self.shape(x)[-1:], (2, 1, 1, 1)])
        choices = self.random.choice([[0], [1], [-1], [2], [0.5], [-2, 0.5, 1, 4]])
        elements = np.reshape(self.random.choices(choices, k=int(np.prod(shape))), shape)
        return self.constant(elements.astype(self.values[x][0].dtype), None)

    def op(self, op_type, *inputs, outputs=1, reads=(), **attributes):
        for name in {"axes", "split"} & attributes.keys():
            if self.opset >= ARGUMENT_SINCE[op_type]:
                inputs = (*inputs, self.constant(attributes.pop(name)))
        names = [f"v{len(self.values) + index}" for index in range(outputs)]
        node = helper.make_node(op_type, inputs, names, **attributes)
        read = [name for name in dict.fromkeys([*inputs, *reads]) if name]
        graph = helper.make_graph(
            [node], "op", map(self.port, read), [onnx.ValueInfoProto(name=n) for n in names]
        )
        try:
            session = reference_session(self.wrap(graph).SerializeToString(), threads=1)
            runs = [session.run(None, {n: self.values[n][i] for n in read}) for i in range(len(self.feeds))]
        except Exception as error:
            raise Unfit from error
        for arrays in zip(*runs, strict=True):
            if len({a.ndim for a in arrays}) > 1 or any(not 0 < a.size < 5000 or a.ndim > 5 for a in arrays):
                raise Unfit
        self.nodes.append(node)
        self.values.update(zip(names, map(list, zip(*runs, strict=True)), strict=True))
        return names[0] if outputs == 1 else names

    def either_way(self, op_type, a, b):
        return self.op(op_type, *self.random.sample([a, b], 2))

    def size(self, x, axis):
        return self.op("Unsqueeze", self.op("Gather", self.op("Shape", x), self.constant(axis)), axes=[0])

    def make_unary(self, x):
        return self.op(
            self.random.choice(["Neg", "Neg", "Relu", "Abs", "Identity", "Not", "Dropout", "Floor"]), x
        )

    def make_with_constant(self, x):
        return self.either_way(
            self.random.choice(["Add", "Sub", "Mul", "Mul", "Max", "And"]), x, self.operand(x)
        )

    def make_division(self, x):
        return self.op("Div", x, self.constant(self.random.choice([1, 2, 4]), self.values[x][0].dtype))

    def make_binary(self, x):
        kind = self.random.choice(["Add", "Sub", "Mul", "Min", "Less", "Equal"])
        return self.either_way(kind, x, self.random.choice(self.tensors))

    def make_where(self, x):
        condition = self.op("Greater", x, self.operand(x))
        condition = self.op("Not", condition) if self.random.random() < 0.5 else condition
        return self.op("Where", condition, *self.random.choices([x, self.operand(x), self.pick()], k=2))

    def make_cast(self, x):
        # Negative floats have no defined unsigned value.
        types = [t for dtype, t in TYPES.items() if dtype != "u1" or self.values[x][0].dtype.kind != "f"]
        return self.op("Cast", x, to=self.random.choice(types))

    def make_transpose(self, x):
        rank = len(self.shape(x))
        return self.op("Transpose", x, perm=self.random.sample(range(rank), rank))

    def make_ones(self, x):
        if self.random.random() < 0.5:
            return self.op("Unsqueeze", x, axes=[self.axis(x, 1)])
        return self.op("Squeeze", x, axes=[self.shape(x).index(1)])

    def make_reshape(self, x):
        if self.random.random() < 0.2:
            return self.op("Flatten", x, axis=self.axis(x))
        targets = [[-1], [0, -1], [-1, 2], [0, 0, -1], [0, -1, 2], [1, -1], [0, 0, 2, 2], self.shape(x)]
        return self.op("Reshape", x, self.constant(self.random.choice(targets)))

    def make_computed_reshape(self, x):
        sizes = [self.size(x, axis) for axis in range(len(self.shape(x)))]
        if self.random.random() < 0.3:
            self.random.shuffle(sizes)
        if self.random.random() < 0.4:
            sizes[:2] = [self.op("Mul", sizes[0], sizes[1])]
        if self.random.random() < 0.4:
            sizes[self.random.randrange(len(sizes))] = self.constant([-1])
        if self.random.random() < 0.4:
            sizes.insert(self.random.randrange(len(sizes)), self.constant([1]))
        return self.op("Reshape", x, self.op("Concat", *sizes, axis=0))

    def make_size_arithmetic(self, x):
        a, b = self.size(x, self.axis(x)), self.random.choice([self.size("x", 1), self.constant([2])])
        result = self.either_way(self.random.choice(["Add", "Sub", "Mul", "Div", "Less", "Equal"]), a, b)
        return self.op("Add", x, self.op("Cast", result, to=TYPES[self.values[x][0].dtype]))

    def make_expand(self, x):
        shapes = [self.op("Shape", self.random.choice(self.tensors)), self.constant([2, 1, 1])]
        if self.random.random() < 0.3:
            fill = numpy_helper.from_array(np.full(1, self.random.choice([0, 1]), self.values[x][0].dtype))
            return self.either_way("Mul", x, self.op("ConstantOfShape", shapes[0], value=fill))
        return self.op("Expand", x, self.random.choice(shapes))

    def make_positions(self, x):
        axis = self.axis(x)
        size = self.op("Gather", self.op("Shape", x), self.constant(axis))
        ramp = self.op("Range", self.constant(self.random.choice([0, 0, 1])), size, self.constant(1))
        ramp = self.either_way(
            self.random.choice(["Add", "Mul"]), ramp, self.constant(self.random.choice([0, 1, -1]))
        )
        if self.random.random() < 0.5:
            return self.op("Less", ramp, self.constant(self.random.choice([0, 1])))
        return self.op("Gather", x, ramp, axis=axis)

    def make_slice(self, x):
        end = 2**63 - 1
        cuts = [
            (0, end, 1),
            (1, end, 1),
            (0, 1, 1),
            (0, -1, 1),
            (-1, -end, -1),
            (0, end, 2),
            (-2, end, 1),
            (1, 2, 1),
        ]
        start, stop, step = self.random.choice(cuts)
        return self.op("Slice", x, *(self.constant([n]) for n in (start, stop, self.axis(x), step)))

    def make_gather(self, x):
        indices = self.random.choice([0, -1, [0], [0, 1, 2, 3], [3, 2, 1, 0], [[0, 1]]])
        return self.op("Gather", x, self.constant(indices), axis=self.axis(x))

    def make_concat(self, x):
        parts = self.random.choices([x, self.pick(), self.op("Abs", x)], k=self.random.randint(1, 3))
        return self.op("Concat", *parts, axis=self.axis(x))

    def make_split(self, x):
        parts = self.op("Split", x, outputs=2, axis=-1, split=[1, self.shape(x)[-1] - 1])
        return self.op(
            "Concat", *self.random.sample(parts, 2), axis=self.random.choice([-1, len(self.shape(x)) - 1])
        )

    def make_reduction(self, x):
        kind = self.random.choice(["ReduceSum", "ReduceMax"])
        return self.op(kind, x, axes=[self.axis(x)], keepdims=self.random.randint(0, 1))

    def make_matmul(self, x):
        shape = self.shape(x)[-1], self.random.choice([1, 4])
        weight = np.reshape(self.random.choices([-1, 0, 0.5, 2], k=shape[0] * shape[1]), shape)
        return self.op("MatMul", x, self.constant(weight, "f4"))

    def make_branch(self, x):
        condition = self.random.choice([self.constant(True, "?"), self.constant(False, "?"), None])
        condition = condition or self.op("Greater", self.op("Size", self.pick()), self.constant(12))
        branches = {}
        for branch in ("then_branch", "else_branch"):
            kinds = self.random.choices(["Identity", "Neg", "Abs"], k=2)
            nodes = [
                helper.make_node(kinds[0], [x], ["inner"]),
                helper.make_node(kinds[1], ["inner"], ["result"]),
            ]
            branches[branch] = helper.make_graph(nodes, branch, [], [onnx.ValueInfoProto(name="result")])
        return self.op("If", condition, reads=[x], **branches)

    def make_loop(self, x):
        dtype = onnx.TensorProto.DataType.Name(TYPES[self.values[x][0].dtype]).lower()
        ports = f"(int64 i, bool go, {dtype}[] sum) => (bool more, {dtype}[] next, {dtype}[] seen)"
        body = onnx.parser.parse_graph(f"""body {ports} {{
            more = Identity(go)
            same = Abs({x})
            next = Add(sum, same)
            seen = Neg(sum)
        }}""")
        trips = self.random.choice([self.constant(2), self.op("Size", "z")])
        return self.random.choice(self.op("Loop", trips, "", x, outputs=2, reads=[x], body=body))


class Unfit(Exception):
    """The op does not run on these inputs."""
