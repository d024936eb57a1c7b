import tracemalloc

import numpy as np
import pytest

from graphfit.graph import storage
from graphfit.pipeline import optimize
from tests.models import model_of, weights


@pytest.mark.parametrize("width", [200, 700])
def test_rescaled_weights_leave_memory_and_stay_right(width, monkeypatch):
    monkeypatch.setattr(storage, "IN_MEMORY_BYTES", 1 << 19)
    count = 4_000_000 // width**2
    layers = " ".join(
        f"p{n} = MatMul(x{n}, w{n})  q{n} = Mul(p{n}, s)  x{n + 1} = Sin(q{n})" for n in range(count)
    )
    arrays = {f"w{n}": weights(width, width, seed=n) for n in range(count)}
    text = f"g (float[1,{width}] x0) => (float[1,{width}] x{count}) <float s = {{0.9}}> {{ {layers} }}"
    tracemalloc.start()
    model = optimize(model_of(text, **arrays), verify=False).model
    held = tracemalloc.take_snapshot().filter_traces(
        [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]
    )
    tracemalloc.stop()
    assert sum(trace.size for trace in held.traces) < 1 << 20
    scaled = [node.inputs[1].const_value.numpy() for node in model.graph if node.op_type == "MatMul"]
    np.testing.assert_array_equal(scaled, [array * np.float32(0.9) for array in arrays.values()])
