"""The `onnx` package's own test models, wherever ONNX Runtime gives their expected outputs to begin with."""

import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

from graphfit.engines.ort import reference_session
from graphfit.formats import dialect_of, read_model
from graphfit.graph import dims
from graphfit.pipeline import optimize

KINDS = ["node", "simple"]


def read_value(path, info):
    data, kind = path.read_bytes(), info.type.WhichOneof("value")
    if kind == "sequence_type":
        return numpy_helper.to_list(onnx.SequenceProto.FromString(data))
    if kind == "optional_type":
        return numpy_helper.to_optional(onnx.OptionalProto.FromString(data))
    return numpy_helper.to_array(onnx.TensorProto.FromString(data))


def as_array(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return value if value is None or isinstance(value, list) else np.asarray(value)


def load(case):
    model = case.model or onnx.load(Path(case.model_dir) / "model.onnx")
    defaults = {weight.name for weight in model.graph.initializer}
    ports = [info for info in model.graph.input if info.name not in defaults]
    if case.data_sets:
        inputs, outputs = ([as_array(value) for value in values] for values in case.data_sets[0])
    else:
        folder = Path(case.model_dir) / "test_data_set_0"
        inputs = [read_value(folder / f"input_{i}.pb", info) for i, info in enumerate(ports)]
        outputs = [read_value(folder / f"output_{i}.pb", info) for i, info in enumerate(model.graph.output)]
    return model, {info.name: value for info, value in zip(ports, inputs, strict=True)}, outputs


def assert_matches(got, want, case):
    if isinstance(want, list):
        for pair in zip(got, want, strict=True):
            assert_matches(*pair, case)
    elif want is not None and want.dtype.kind == "f":
        np.testing.assert_allclose(got, want, rtol=case.rtol, atol=case.atol, strict=True)
    else:
        np.testing.assert_array_equal(got, want, strict=want is not None and want.dtype.kind in "biu")


def assert_runs(data, feed, outputs, case):
    assert_matches(reference_session(data, threads=1).run(None, feed), outputs, case)


def with_constant_inputs(model, feed):
    frozen = onnx.ModelProto.FromString(model.SerializeToString())
    arrays = {name: value for name, value in feed.items() if isinstance(value, np.ndarray)}
    for info in list(frozen.graph.input):
        if info.name in arrays and info.type.HasField("tensor_type"):
            frozen.graph.input.remove(info)
            frozen.graph.initializer.append(numpy_helper.from_array(arrays[info.name], info.name))
    frozen.ir_version = max(frozen.ir_version, 4)
    return frozen, {info.name: feed[info.name] for info in frozen.graph.input if info.name in feed}


@pytest.fixture(scope="module")
def runnable():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        cases = [case for kind in KINDS for case in load_model_tests(kind=kind)]
    found = []
    for case in cases:
        model, feed, outputs = load(case)
        try:
            assert_runs(model.SerializeToString(), feed, outputs, case)
        except Exception:
            continue
        found.append((case, model, feed, outputs))
    return found


@pytest.mark.parametrize("constant_inputs", [False, True])
def test_expected_outputs_survive(runnable, constant_inputs):
    failures, emptied = {}, 0
    for case, model, feed, outputs in runnable:
        if constant_inputs:
            model, feed = with_constant_inputs(model, feed)
        try:
            result = optimize(model, verify=False)
            assert result.report.rolled_back == []
            assert_runs(dialect_of(result.model).serialize(result.model), feed, outputs, case)
            emptied += result.report.nodes_after == 0
        except Exception as error:
            failures[case.name] = " ".join(str(error).split())[:300]
    print(f"{len(runnable)} runnable, {emptied} folded whole")
    assert not failures, "\n".join(map(str, failures.items()))
    assert len(runnable) > 1000
    assert not constant_inputs or emptied > 0.8 * len(runnable)


@pytest.mark.parametrize("constant_inputs", [False, True])
def test_inferred_facts_are_true(runnable, constant_inputs):
    wrong = []
    for case, proto, feed, outputs in runnable:
        model = read_model(with_constant_inputs(proto, feed)[0] if constant_inputs else proto)
        facts = dialect_of(model).infer_shapes(model)
        for value, want in zip(model.graph.outputs, outputs, strict=True):
            shape = facts[value].shape
            if shape is not None and isinstance(want, np.ndarray):
                fits = [isinstance(a, dims.Sym) or a == b for a, b in zip(shape, want.shape, strict=False)]
                if len(shape) != want.ndim or not all(fits):
                    wrong.append((case.name, shape, want.shape))
    assert not wrong, "\n".join(map(str, wrong))
