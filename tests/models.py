"""Small seeded models and samples that several test files share."""

import numpy as np
import onnx

from graphfit.engines.ort import reference_session
from graphfit.measure.error import overall_error, sample_errors


def model_of(text, opset=17, **weights):
    """ONNX text, with arrays as further initializers."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> {text}')
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, name) for name, array in weights.items()
    )
    return model


def weights(*shape, fan_in=None, seed=0):
    rng = np.random.default_rng([seed, *shape])
    return (rng.normal(size=shape) / np.sqrt(fan_in or shape[0])).astype(np.float32)


def perceptron(width=64):
    """x [N, width] -> y [N, 10]"""
    return model_of(
        f"""g (float[N,{width}] x) => (float[N,10] y) {{
            a = MatMul(x, w1)  b = Add(a, b1)  c = Relu(b)
            d = Gemm<transB = 1>(c, w2, b2)  e = Tanh(d)
            y = MatMul(e, w3)
        }}""",
        w1=weights(width, 2 * width),
        b1=weights(2 * width),
        w2=weights(width, 2 * width, fan_in=2 * width),
        b2=weights(width),
        w3=weights(width, 10),
    )


def convnet(channels=16):
    """x [N, 3, H, W] -> y [N, 10], with a residual, a depthwise and a strided convolution."""
    return model_of(
        f"""g (float[N,3,H,W] x) => (float[N,10] y) {{
            a = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)  b = Relu(a)
            c = Conv<pads = [1, 1, 1, 1]>(b, w2, b1)  d = Relu(c)
            e = Conv<pads = [1, 1, 1, 1], group = {channels}>(d, w3)
            f = Conv(e, w4, b1)  h = Add(f, b)  i = Relu(h)
            j = Conv<strides = [2, 2]>(i, w5)
            k = GlobalAveragePool(j)  l = Flatten(k)
            y = Gemm(l, w6)
        }}""",
        w1=weights(channels, 3, 3, 3, fan_in=27),
        b1=weights(channels),
        w2=weights(channels, channels, 3, 3, fan_in=9 * channels),
        w3=weights(channels, 1, 3, 3, fan_in=9),
        w4=weights(channels, channels, 1, 1),
        w5=weights(channels, channels, 2, 2, fan_in=4 * channels),
        w6=weights(channels, 10),
    )


def samples(count, *shape, seed=0):
    rng = np.random.default_rng(seed)
    return [{"x": rng.normal(size=shape).astype(np.float32)} for _ in range(count)]


def error_against(model, session, feeds):
    """Of anything with ONNX Runtime's `run`, against `model` run unoptimized."""
    original = reference_session(model.SerializeToString())
    return overall_error([sample_errors(original.run(None, feed), session.run(None, feed)) for feed in feeds])
