"""Every case of the `onnx` package's own suite is either declined with a reason, or comes out right."""

import warnings

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.backend.test.loader import load_model_tests
from packaging.version import Version

from graphfit.formats import dialect_of
from tests.engines.torch.devices import compiled, on_each_device
from tests.pipeline.test_backend_suite import KINDS, load

from graphfit.engines.torch.ops.table import TABLE, refusal  # isort: skip


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        found = [(case, *load(case)) for kind in KINDS for case in load_model_tests(kind=kind)]
    # Before 1.24 the suite expected other values here than ONNX Runtime gives, and than it expects now.
    corrected = [f"test_resize_downsample_scales_{mode}_align_corners" for mode in ("linear", "cubic")]
    return [
        each
        for each in found
        if each[0].name not in corrected or Version(onnx.__version__) >= Version("1.24")
    ]


def assert_close(got, want, case):
    # The suite's own bound is tighter than a half's rounding.
    rtol, atol = (4e-3, 4e-3) if want.dtype == np.float16 else (case.rtol, max(case.atol, 1e-6))
    np.testing.assert_allclose(got, want, rtol=rtol * (want.dtype.kind == "f"), atol=atol, strict=True)


@on_each_device
def test_each_case_passes_or_is_declined(cases, device, tmp_path):

    failures, passed, kinds = {}, 0, set()
    for case, model, feed, outputs in cases:
        typed = ir.from_proto(model)
        if not any(map(refusal, typed.graph)):
            dialect_of(typed).infer_shapes(typed)
        if any(map(refusal, typed.graph)):
            continue
        try:
            results = compiled(tmp_path, model, device).caller()(feed)
            for got, want in zip(results, outputs, strict=True):
                assert_close(got, want, case)
        except Exception as error:
            failures[case.name] = " ".join(str(error).split())[:200]
        else:
            passed += 1
            kinds.update(node.op_type for node in model.graph.node)
    print(f"{passed} passed, {len(cases) - passed - len(failures)} declined, over {len(kinds)} ops")
    assert not failures, "\n".join(map(str, failures.items()))
    assert {kind for kind in TABLE if not kind.startswith("fused")} - kinds == set()
