"""Small TFLite files, made with the schema alone, and ways to look into one without graphfit."""

import io
import zipfile
from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as tfl
from ai_edge_litert.interpreter import Interpreter

ROOT = Path(__file__).parents[1]
# The reference models of MLPerf Tiny, and those of the wheels that the corpus unpacks.
REAL_MODELS = sorted([*ROOT.glob("../shared/cases/tflite/*.tflite"), *ROOT.glob("build/sources/**/*.tflite")])
NONE, RELU, RELU6 = 0, 1, 3
SAME, VALID = 0, 1

_OP_NAMES = {number: name for name, number in vars(tfl.BuiltinOperator).items() if name.isupper()}


def weights(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(0, 0.5, shape).astype(np.float32)


def ints(*elements):
    return np.array(elements, np.int32)


class Net:
    """One subgraph. Tensors are their numbers, and an array among an op's inputs becomes a constant."""

    def __init__(self, parent=None):
        self.model = (
            parent.model if parent else tfl.ModelT(3, [], [], "a test", [tfl.BufferT()], None, [], [])
        )
        self.graph, self.number = tfl.SubGraphT([], [], [], [], "graph"), len(self.model.subgraphs)
        self.model.subgraphs.append(self.graph)

    def buffer(self, data):
        self.model.buffers.append(tfl.BufferT(np.frombuffer(data, np.uint8)))
        return len(self.model.buffers) - 1

    def tensor(self, shape, dtype="float32", scale=None, zero=0, axis=0, name=None, **fields):
        """A size of -1 is free, and 1 by default."""
        tensors = self.graph.tensors
        fields["type"] = getattr(tfl.TensorType, str(dtype).upper())
        if scale is not None:
            scales = np.atleast_1d(scale).tolist()
            fields["quantization"] = tfl.QuantizationParametersT(
                scale=scales, zeroPoint=[zero] * len(scales), quantizedDimension=axis
            )
        fields["shapeSignature"] = list(shape) if -1 in shape else None
        name = f"t{len(tensors)}" if name is None else name
        tensors.append(tfl.TensorT([abs(size) for size in shape], name=name, **fields))
        return len(tensors) - 1

    def input(self, *shape, **fields):
        self.graph.inputs.append(self.tensor(shape, **fields))
        return self.graph.inputs[-1]

    def constant(self, array, **fields):
        array = np.asarray(array)
        return self.tensor(array.shape, array.dtype, buffer=self.buffer(array.tobytes()), **fields)

    def op(self, name, inputs, shape, /, options=None, custom=None, **fields):
        """`shape` is that of the output, or a list of those of several."""
        number = getattr(tfl.BuiltinOperator, name) if isinstance(name, str) else name
        self.model.operatorCodes.append(tfl.OperatorCodeT(min(number, 127), custom, 1, number))
        inputs = [each if isinstance(each, int) else self.constant(each) for each in inputs]
        outputs = [self.tensor(each, **fields) for each in (shape if isinstance(shape, list) else [shape])]
        op = tfl.OperatorT(len(self.model.operatorCodes) - 1, inputs, outputs)
        if options is not None:
            op.builtinOptionsType = getattr(tfl.BuiltinOptions, type(options).__name__.removesuffix("T"))
            op.builtinOptions = options
        self.graph.operators.append(op)
        return outputs if isinstance(shape, list) else outputs[0]

    def shape(self, tensor):
        stated = self.graph.tensors[tensor]
        return tuple(stated.shapeSignature or stated.shape)

    def same(self, name, x, /, *others, options=None, **fields):
        """An op whose output has the shape of `x`."""
        return self.op(name, [x, *others], self.shape(x), options, **fields)

    def conv(self, x, outputs, kernel=1, stride=1, padding=SAME, activation=NONE):
        """A depthwise one if `outputs` is None."""
        batch, *sides, channels = self.shape(x)
        sides = [-(-(size - (kernel - 1) * (padding == VALID)) // stride) for size in sides]
        seed, shape = len(self.graph.tensors), (batch, *sides, outputs or channels)
        if outputs is None:
            name, stored = "DEPTHWISE_CONV_2D", weights(1, kernel, kernel, channels, seed=seed)
            options = tfl.DepthwiseConv2DOptionsT(padding, stride, stride, 1, activation)
        else:
            name, stored = "CONV_2D", weights(outputs, kernel, kernel, channels, seed=seed)
            options = tfl.Conv2DOptionsT(padding, stride, stride, activation)
        stored *= 2 / np.sqrt(stored.size / shape[-1])
        return self.op(name, [x, stored, weights(shape[-1], seed=seed)], shape, options)

    def reshape(self, x, *shape, **fields):
        return self.op("RESHAPE", [x, ints(*shape)], shape, **fields)

    def outputs(self, *tensors):
        self.graph.outputs = list(tensors)
        return self

    def file(self, *outputs, appended=None):
        self.outputs(*outputs)
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        file = io.BytesIO(builder.Output())
        if appended:
            with zipfile.ZipFile(file, "a") as archive:
                for name, content in appended.items():
                    archive.writestr(name, content)
        return file.getvalue()


def mobile_net(batch=1, side=16, custom=False):
    """`custom` puts an op in the middle that only LiteRT has."""
    net = Net()
    x = net.conv(net.input(batch, side, side, 3, name="image"), 16, 3, activation=RELU6)
    for block in range(2):
        wide = net.conv(net.conv(x, 32, activation=RELU6), None, 3, activation=RELU)
        x = net.same("ADD", x, net.conv(wide, 16), options=tfl.AddOptionsT())
        if custom and not block:
            operands, shape = [x, weights(16, 2, 2, 16) / 4, weights(16)], (batch, 2 * side, 2 * side, 16)
            x = net.op("CUSTOM", operands, shape, custom="Convolution2DTransposeBias")
            net.graph.operators[-1].customOptions = ints(1, 2, 2).view(np.uint8)
    x = net.op("MEAN", [x, ints(1, 2)], (batch, 16), tfl.ReducerOptionsT())
    inputs = [x, weights(10, 16), weights(10)]
    return net.file(
        net.op("FULLY_CONNECTED", inputs, (batch, 10), tfl.FullyConnectedOptionsT(), name="logits")
    )


def quantized_net(dtype="int8"):
    """A convolution, a pool and a softmax, with integers in and out."""
    net, zero = Net(), 128 * (dtype == "uint8")
    x = net.input(1, 8, 8, 4, dtype=dtype, scale=0.05, zero=zero, name="x")
    stored = net.constant((weights(6, 3, 3, 4) * 40 + zero).astype(dtype), scale=0.01, zero=zero)
    bias = net.constant((weights(6) * 100).astype(np.int32), scale=0.0005)
    form = {"dtype": dtype, "scale": 0.1, "zero": zero}
    x = net.op("CONV_2D", [x, stored, bias], (1, 8, 8, 6), tfl.Conv2DOptionsT(SAME, 1, 1), **form)
    x = net.same("RELU", x, **form)
    x = net.op("AVERAGE_POOL_2D", [x], (1, 1, 1, 6), tfl.Pool2DOptionsT(VALID, 1, 1, 8, 8), **form)
    x = net.reshape(net.reshape(x, 1, 1, 6, **form), 1, 6, **form)
    form |= {"scale": 1 / 256, "zero": zero - 128}
    return net.file(net.same("SOFTMAX", x, options=tfl.SoftmaxOptionsT(1.0), name="y", **form))


def _plain(item):
    if isinstance(item, np.ndarray):
        return item.tobytes() if item.dtype == np.uint8 else item.tolist()
    if isinstance(item, list):
        return [_plain(each) for each in item]
    return {key: _plain(value) for key, value in vars(item).items()} if hasattr(item, "__dict__") else item


def contents(file):
    """All that a file says, with buffers and op codes in the places that name them."""
    model = _plain(tfl.ModelT.InitFromPackedBuf(file, 0))
    buffers = [
        file[each["offset"] :][: each["size"]] if each["offset"] else each["data"] or None
        for each in model.pop("buffers")
    ]
    codes = model.pop("operatorCodes")
    for graph in model["subgraphs"]:
        for tensor in graph["tensors"]:
            tensor["buffer"] = buffers[tensor["buffer"]]
        for op in graph["operators"]:
            code = codes[op.pop("opcodeIndex")]
            number = max(code["builtinCode"], code["deprecatedBuiltinCode"])
            op["code"] = _OP_NAMES.get(number, number), code["customCode"], code["version"]
    model["metadata"] = [(each["name"], buffers[each["buffer"]]) for each in model["metadata"] or ()]
    model["metadataBuffer"] = [buffers[index] for index in model["metadataBuffer"] or ()]
    model["signatureDefs"] = model["signatureDefs"] or []
    if zipfile.is_zipfile(io.BytesIO(file)):
        with zipfile.ZipFile(io.BytesIO(file)) as archive:
            model["appended"] = {name: archive.read(name) for name in archive.namelist()}
    return model


def ops_of(file):
    return [op["code"][0] for op in contents(file)["subgraphs"][0]["operators"]]


def run(file, batch=None, calls=1):
    """The outputs of stock LiteRT on seeded inputs, after the last of some calls."""
    interpreter, rng = Interpreter(model_content=file), np.random.default_rng(0)
    for port in interpreter.get_input_details() if batch else ():
        interpreter.resize_tensor_input(port["index"], [batch, *port["shape"][1:]], strict=True)
    interpreter.allocate_tensors()
    for _ in range(calls):
        for port in interpreter.get_input_details():
            scale = 1 if np.dtype(port["dtype"]).kind == "f" else 100
            elements = rng.uniform(-1 if scale == 1 else 0, 1, port["shape"]) * scale
            interpreter.set_tensor(port["index"], elements.astype(port["dtype"]))
        interpreter.invoke()
    return [interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()]


def assert_same_outputs(before, after, tolerance=1e-4, **how):
    for want, got in zip(run(before, **how), run(after, **how), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if want.dtype.kind == "f" and tolerance:
            assert np.linalg.norm(got - want) <= tolerance * np.linalg.norm(want)
        else:
            np.testing.assert_array_equal(got, want)
