"""Run models on each of torch's devices that this machine has."""

import itertools

import onnx
import pytest

from graphfit.engines.contract import Settings, engine
from graphfit.engines.ort import reference_session
from graphfit.measure.error import overall_error, sample_errors

torch = pytest.importorskip("torch")
_numbers = itertools.count()
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])


def compiled(folder, model, device="cpu", precision="float32", shapes=None, **options):
    onnx.save(model, path := folder / f"{next(_numbers)}.onnx")
    settings = Settings(device, precision, 1, options, shapes or {})
    return engine("torch").compile_model(path, [output.name for output in model.graph.output], settings)


def error_of(call, model, feeds):
    original = reference_session(model.SerializeToString(), threads=1)
    return overall_error([sample_errors(original.run(None, feed), call(feed)) for feed in feeds])
