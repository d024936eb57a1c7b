import subprocess
import sys

import numpy as np
import pytest

pytest.importorskip("ai_edge_litert")
from ai_edge_litert import schema_py_generated as tfl

import graphfit
from graphfit.errors import InputError
from graphfit.formats import dialect_of, read_model, write_model
from graphfit.formats.tflite import limits, write
from graphfit.graph.facts import Facts
from tests.tflite_models import (
    REAL_MODELS,
    Net,
    assert_same_outputs,
    contents,
    ints,
    mobile_net,
    ops_of,
    quantized_net,
    run,
    weights,
)


def written(model):
    return dialect_of(model).serialize(model)


def optimized(file, **options):
    result = graphfit.optimize(file, **options)
    assert not result.report.rolled_back
    return written(result.model)


def assert_lossless(file, **how):
    copy = written(read_model(file))
    assert contents(copy) == contents(file)
    assert_same_outputs(file, copy, tolerance=0, **how)
    assert_same_outputs(file, optimized(file), **how)


def can_run(file):
    try:
        return bool(run(file))
    except RuntimeError:  # It has custom ops that only MediaPipe registers.
        return False


@pytest.mark.parametrize("path", REAL_MODELS, ids=lambda path: path.name)
def test_real_models_survive_and_their_shapes_are_inferred(path):
    file, model = path.read_bytes(), read_model(path)
    assert contents(written(model)) == contents(file)
    if can_run(file):
        assert_lossless(file)
    facts = Facts(model, dialect_of(model))
    facts.infer_model()
    for value in (value for node in model.graph for value in node.outputs):
        inferred = [size if isinstance(size, int) else None for size in facts[value].shape]
        assert all(a == b for a, b in zip(inferred, value.shape, strict=True) if isinstance(b, int))


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_quantized_models(dtype):
    assert_lossless(quantized_net(dtype))


def test_a_free_batch_stays_free():
    net = Net()
    x = net.reshape(net.reshape(net.input(-1, 2, 3), -1, 6), -1, 3, 2)
    file = net.file(net.same("RELU", net.op("TRANSPOSE", [x, ints(0, 2, 1)], (-1, 2, 3))))
    assert_lossless(file, batch=3)
    tensors = contents(optimized(file))["subgraphs"][0]["tensors"]
    assert ([1, 3, 2], [-1, 3, 2]) in [(each["shape"], each["shapeSignature"]) for each in tensors]


def test_a_custom_op_with_options():
    assert_lossless(mobile_net(custom=True))


def test_every_kind_of_options_and_an_unknown_op_pass_through():
    net = Net()
    x = net.input(2)
    tables = [
        name for name in (*vars(tfl.BuiltinOptions), *vars(tfl.BuiltinOptions2)) if name.endswith("Options")
    ]
    for name in tables:
        options = getattr(tfl, f"{name}T")()
        for field, default in vars(options).items():
            is_call = "ubgraph" in field or "omputation" in field
            other = not default if isinstance(default, bool) else 0.5 if isinstance(default, float) else 1
            if default is not None or is_call:
                setattr(options, field, None if default is None else other)
        x = net.op(9999, [x], (2,))
        op, second = net.graph.operators[-1], "2" * hasattr(tfl.BuiltinOptions2, name)
        setattr(op, f"builtinOptions{second}Type", getattr(getattr(tfl, f"BuiltinOptions{second}"), name))
        setattr(op, f"builtinOptions{second}", options)
    called = Net(net)
    called.outputs(called.same("NEG", called.input(2)))
    file = net.file(x)
    assert len(tables) > 140
    assert contents(written(read_model(file))) == contents(optimized(file)) == contents(file)


def sparse_and_float16():
    """A 4x4 matrix of which two 2x2 blocks are stored."""
    rows = tfl.DimensionMetadataT(1, 0, 1, tfl.Int32VectorT([0, 1, 2]), 1, tfl.Int32VectorT([1, 0]))
    levels = [tfl.DimensionMetadataT(0, 2), rows, tfl.DimensionMetadataT(0, 2), tfl.DimensionMetadataT(0, 2)]
    net = Net()
    stored = net.tensor(
        (4, 4),
        "float16",
        buffer=net.buffer(np.arange(1, 9, dtype=np.float16).tobytes()),
        sparsity=tfl.SparsityParametersT([0, 1, 2, 3], [0, 1], levels),
    )
    matrix = net.same("DEQUANTIZE", net.same("DENSIFY", stored, dtype="float16"))
    return net, net.op("FULLY_CONNECTED", [net.input(3, 4), matrix, -1], (3, 4), tfl.FullyConnectedOptionsT())


def test_sparse_and_float16_weights_stay_so_unless_a_rule_changes_them():
    net, y = sparse_and_float16()
    file = net.file(y)
    assert_lossless(file)
    assert ops_of(optimized(file)) == ["DENSIFY", "DEQUANTIZE", "FULLY_CONNECTED"]
    scaled = net.file(net.same("MUL", y, weights(4), options=tfl.MulOptionsT()))
    assert ops_of(optimized(scaled)) == ["FULLY_CONNECTED"]
    assert_same_outputs(scaled, optimized(scaled))


def recurrent():
    net = Net()
    x, arrays = net.input(1, 3), [weights(3, 3), weights(3, 3, seed=1), weights(3)]
    for _ in range(2):
        x = net.same("RNN", x, *arrays, net.tensor((1, 3), isVariable=True), options=tfl.RNNOptionsT(4))
    return net.file(x)


def test_variables_keep_their_states_apart():
    assert_lossless(recurrent(), calls=3)


def counter():
    """It adds its input to a resource variable, which a subgraph sets to zero first."""
    net = Net()
    x, start = net.input(2), Net(net)
    handles = [
        each.op("VAR_HANDLE", [], (), tfl.VarHandleOptionsT("", "sum"), dtype="resource")
        for each in (start, net)
    ]
    start.op("ASSIGN_VARIABLE", [handles[0], np.zeros(2, np.float32)], [])
    net.op("CALL_ONCE", [], [], tfl.CallOnceOptionsT(start.number))
    total = net.same("ADD", x, net.op("READ_VARIABLE", [handles[1]], (2,)), options=tfl.AddOptionsT())
    net.op("ASSIGN_VARIABLE", [handles[1], total], [])
    return net.file(net.op("READ_VARIABLE", [handles[1]], (2,)))


def test_resource_variables():
    assert_lossless(counter(), calls=3)
    assert ops_of(optimized(counter())) == ops_of(counter())


def loop():
    net = Net()
    condition, body = Net(net), Net(net)
    turn, _ = condition.input(dtype="int32"), condition.input(3)
    condition.outputs(condition.op("LESS", [turn, np.int32(4)], (), dtype="bool"))
    turn, x = body.input(dtype="int32"), body.input(3)
    following = body.op("ADD", [turn, np.int32(1)], (), tfl.AddOptionsT(), dtype="int32")
    body.outputs(following, body.same("TANH", body.same("NEG", body.same("NEG", x))))
    x = net.input(3)
    for _ in range(2):
        _, x = net.op("WHILE", [np.int32(0), x], [(), (3,)], tfl.WhileOptionsT(condition.number, body.number))
        net.graph.tensors[x - 1].type = tfl.TensorType.INT32
    return net.file(x)


def test_control_flow_is_kept_and_optimized_inside():
    assert_lossless(loop())
    subgraphs = contents(optimized(loop()))["subgraphs"]
    assert [len(each["operators"]) for each in subgraphs] == [2, 1, 2]


def described():
    net = Net()
    x, other = net.input(2, name="x"), Net(net)
    y = net.same("NEG", net.same("NEG", net.same("ABS", x, name="inner")), name="y")
    net.constant(weights(2), name="unused")
    other.outputs(other.same("EXP", other.input(2)))
    net.model.signatureDefs = [
        tfl.SignatureDefT(
            [tfl.TensorMapT("a", 0)], [tfl.TensorMapT("b", each.graph.outputs[0])], key, each.number
        )
        for each, key in ((net.outputs(y), "first"), (other, "second"))
    ]
    names = ("TFLITE_METADATA", "OfflineMemoryAllocation", "notes")
    net.model.metadata = [tfl.MetadataT(name, net.buffer(bytes(12))) for name in names]
    return net.file(y, appended={"labels.txt": "cat\ndog"})


def test_signatures_metadata_and_appended_files():
    assert_lossless(described())
    after = contents(optimized(described()))
    assert after["appended"] == {"labels.txt": b"cat\ndog"}
    assert [name for name, _ in after["metadata"]] == [b"TFLITE_METADATA", b"notes"]  # The plan is by tensor.
    main = after["subgraphs"][0]
    assert after["signatureDefs"][0]["outputs"] == [{"name": b"b", "tensorIndex": main["outputs"][0]}]
    assert len(after["signatureDefs"]) == len(after["subgraphs"]) == 2


def test_what_describes_the_outputs_goes_with_them():
    cut = contents(optimized(described(), outputs=["inner"]))
    assert (cut["signatureDefs"], cut.get("appended"), len(cut["subgraphs"])) == ([], None, 1)
    assert [name for name, _ in cut["metadata"]] == [b"notes"]


def test_odd_tensors():
    net = Net()
    x = net.same("ABS", net.same("NEG", net.input(2, 3, name="x"), name="twice"), name="twice")
    x = net.op("RESHAPE", [x], (6,), tfl.ReshapeOptionsT([6]), name="")
    x = net.op("CONCATENATION", [x, net.tensor((0,))], (6,), tfl.ConcatenationOptionsT())
    words = net.tensor((2,), "string", buffer=net.buffer(ints(2, 16, 17, 19).tobytes() + b"abc"))
    word = net.op("GATHER", [words, ints(1)], (1,), tfl.GatherOptionsT(), dtype="string")
    assert_lossless(net.file(x, word))


def test_blockwise_scales_follow_their_tensor():
    net = Net()
    x = net.same("NEG", net.same("NEG", net.input(1, 32)))
    scales = net.constant(np.full((2, 1), 0.5, np.float16), name="scales")
    packed = net.tensor((2, 32), "int4", buffer=net.buffer(bytes(range(32))), name="packed")
    details = tfl.BlockwiseQuantizationT(scales, -1, 32)
    net.graph.tensors[packed].quantization = tfl.QuantizationParametersT(detailsType=2, details=details)
    file = net.file(net.op("FULLY_CONNECTED", [x, packed, -1], (1, 2), tfl.FullyConnectedOptionsT()))
    assert_lossless(file)
    tensors = contents(optimized(file))["subgraphs"][0]["tensors"]
    (packed,) = (each for each in tensors if each["name"] == b"packed")
    assert tensors[packed["quantization"]["details"]["scales"]]["name"] == b"scales" and scales == 3


def test_large_weights_go_behind_the_flatbuffer(monkeypatch):
    monkeypatch.setattr(write, "MAX_INLINE_BYTES", 0)
    large = written(read_model(mobile_net()))
    assert all(each.data is None for each in tfl.ModelT.InitFromPackedBuf(large, 0).buffers)
    assert_lossless(large)
    assert_same_outputs(mobile_net(), large, tolerance=0)


def test_weights_are_aligned():
    file = written(read_model(mobile_net()))
    start = np.frombuffer(file, np.uint8).ctypes.data
    buffers = tfl.ModelT.InitFromPackedBuf(file, 0).buffers[1:]
    assert {(each.data.ctypes.data - start) % 16 for each in buffers} == {0}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"<html>Not found</html>", "not a TFLite model"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (mobile_net()[:9], "cut off"),
        (mobile_net()[:5000], "cut off"),
        (described()[:-40], "appended to it are cut off"),
    ],
    ids=["empty", "foreign", "pointer", "header", "half", "labels"],
)
def test_a_bad_file_is_refused(tmp_path, content, cause):
    (tmp_path / "bad.tflite").write_bytes(content)
    with pytest.raises(InputError, match=f"bad.tflite.*{cause}"):
        read_model(tmp_path / "bad.tflite")


def test_a_bad_graph_is_refused():
    def refusal(edit):
        net = Net()
        y = net.same("ADD", net.same("NEG", net.input(2)), weights(2))
        edit(net, *net.graph.operators)
        with pytest.raises(InputError) as caught:
            read_model(net.file(y))
        return str(caught.value)

    assert "lacks an input" in refusal(lambda net, first, second: second.inputs.pop())
    assert "written twice" in refusal(lambda net, first, second: first.outputs.append(3))
    assert "cycle" in refusal(lambda net, first, second: setattr(first, "inputs", [3]))
    assert "damaged" in refusal(lambda net, first, second: setattr(first, "inputs", [99]))
    assert "its shape needs" in refusal(lambda net, *_: setattr(net.graph.tensors[2], "shape", [3]))
    assert "call each other" in refusal(lambda net, *_: net.op("CALL_ONCE", [], [], tfl.CallOnceOptionsT(0)))


@pytest.mark.parametrize(("limit", "cause"), [("MAX_NODES", "5 ops"), ("MAX_TENSORS", "5 tensors")])
def test_a_file_past_the_limits_is_refused(monkeypatch, limit, cause):
    monkeypatch.setattr(limits, limit, 5)
    with pytest.raises(InputError, match=cause):
        read_model(loop())


def test_a_small_file_may_not_unpack_to_a_huge_one():
    net, y = sparse_and_float16()
    net.graph.tensors[0].shape = [1 << 15, 1 << 15]
    with pytest.raises(InputError, match="unpack to over 1 GiB"):
        read_model(net.file(y))


def test_a_name_ends_where_litert_ends_it():
    net = Net()
    model = read_model(net.file(net.same("NEG", net.input(2, name="x\0a"), name="x\0b")))
    assert dialect_of(model).runner(model)({"x": np.ones(2, np.float32)})[0].tolist() == [-1, -1]


def test_damage_anywhere_gives_a_model_or_a_clear_error():
    file, rng, refused = described(), np.random.default_rng(0), 0
    for _ in range(400):
        damaged = bytearray(file)
        damaged[rng.integers(8, len(file))] = rng.integers(256)
        try:
            written(read_model(bytes(damaged)))
        except InputError:
            refused += 1
    assert 0 < refused < 400


def test_a_model_is_not_written_under_the_other_format_s_name(tmp_path):
    with pytest.raises(InputError, match=r"ends in \.tflite"):
        write_model(read_model(mobile_net()), tmp_path / "model.onnx")
    with pytest.raises(InputError, match="no ONNX"):
        graphfit.optimize(mobile_net()).to_proto()


def test_without_the_extra_the_error_says_what_to_install(tmp_path):
    (tmp_path / "m.tflite").write_bytes(mobile_net())
    hidden = "import sys; sys.modules['ai_edge_litert'] = None; from graphfit.cli import main; main()"
    command = [sys.executable, "-c", hidden, "optimize", "m.tflite", "-o", "out.tflite"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2
    assert "pip install ai-edge-litert" in done.stderr
