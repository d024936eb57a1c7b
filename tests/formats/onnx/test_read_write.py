import shutil

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper, numpy_helper

from graphfit.engines import openvino
from graphfit.engines.contract import Settings
from graphfit.errors import InputError
from graphfit.formats import dialect_of, read_model, write_model
from graphfit.formats.onnx.write import write
from graphfit.pipeline import optimize

WEIGHT = np.arange(4096, dtype=np.float32)


def proto(nodes="y = Add(x, w)", ir_version=10):
    header = f'<ir_version: {ir_version}, opset_import: ["": 9]>'
    model = onnx.parser.parse_model(f"{header} g (float[4096] x) => (float[4096] y) {{ {nodes} }}")
    model.graph.initializer.append(numpy_helper.from_array(WEIGHT, "w"))
    return model


def save_external(folder, location="weights.bin"):
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(proto(), folder / "model.onnx", save_as_external_data=True, location=location)
    return folder / "model.onnx"


def assert_adds_weight(model):
    np.testing.assert_array_equal(dialect_of(model).runner(model)({"x": WEIGHT})[0], 2 * WEIGHT)


def test_every_kind_of_source_is_read(tmp_path):
    onnx.save(proto(), tmp_path / "inline.onnx")
    external = save_external(tmp_path)
    for source in (
        tmp_path / "inline.onnx",
        str(external),
        ir.load(external),
        proto(),
        proto().SerializeToString(),
    ):
        assert_adds_weight(read_model(source))


@pytest.mark.parametrize("convert", [lambda model: model, ir.from_proto])
def test_the_callers_model_is_never_changed(convert):
    original = proto("a = Add(x, w)  t = Identity(w)  y = Identity(t)")
    before = original.SerializeToString()
    source = convert(original)
    assert len(optimize(source).model.graph) == 0
    assert original.SerializeToString() == before
    assert len(read_model(source).graph) == 3


@pytest.mark.parametrize("dtype", [np.float16, np.bool_, np.int64, ml_dtypes.bfloat16, ml_dtypes.int4])
@pytest.mark.parametrize("max_file_bytes", [2**31 - 1, 0])
def test_weights_survive_a_round_trip(tmp_path, dtype, max_file_bytes):
    array = (np.arange(5001) % 2).astype(dtype).reshape(3, -1)
    original = proto()
    original.graph.initializer.append(numpy_helper.from_array(array, "extra"))
    onnx.save(original, tmp_path / "in.onnx")
    write(read_model(tmp_path / "in.onnx"), tmp_path / "out.onnx", max_file_bytes)
    assert (tmp_path / "out.onnx.data").exists() == (max_file_bytes == 0)
    np.testing.assert_array_equal(
        numpy_helper.to_array(onnx.load(tmp_path / "out.onnx").graph.initializer[1]), array
    )
    np.testing.assert_array_equal(
        read_model(tmp_path / "out.onnx").graph.initializers["extra"].const_value, array
    )


def test_a_model_can_be_written_over_its_own_files(tmp_path):
    path = save_external(tmp_path, "model.onnx.data")
    model = read_model(path)
    write(model, path, max_file_bytes=0)
    write_model(model, path)
    assert_adds_weight(model)
    assert_adds_weight(read_model(path))


@pytest.mark.parametrize("move", [shutil.move, shutil.copy])
def test_the_weights_of_a_renamed_or_copied_model_are_not_written_over(tmp_path, move):
    path = save_external(tmp_path, "model.onnx.data")
    move(path, original := tmp_path / "original.onnx")
    with pytest.raises(InputError, match=r"holds the weights of .*original\.onnx"):
        write(read_model(original), path, max_file_bytes=0)


def test_the_links_of_a_hugging_face_cache_are_followed(tmp_path):
    save_external(tmp_path / "blobs")
    snapshot = tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    for name, blob in [("model.onnx", "1f"), ("weights.bin", "2e")]:
        (snapshot / name).symlink_to((tmp_path / "blobs" / name).rename(tmp_path / "blobs" / blob))
    assert_adds_weight(read_model(snapshot / "model.onnx"))


def test_weights_outside_the_folder_are_refused(tmp_path):
    path = save_external(tmp_path / "inner")
    weights = path.with_name("weights.bin")
    weights.symlink_to(weights.rename(tmp_path / "weights.bin"))
    with pytest.raises(InputError, match="outside its folder"):
        read_model(path)
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../weights.bin"
    path.write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="outside its folder"):
        read_model(path)


def test_only_a_hugging_face_cache_may_link_to_another_folder(tmp_path):
    save_external(tmp_path / "private")
    (tmp_path / "download").mkdir()
    for name in ("model.onnx", "weights.bin"):
        (tmp_path / "download" / name).symlink_to(tmp_path / "private" / name)
    with pytest.raises(InputError, match="outside its folder"):
        read_model(tmp_path / "download" / "model.onnx")


@pytest.mark.parametrize("place", ["attribute", "list", "default", "subgraph"])
def test_no_tensor_anywhere_reads_outside_the_folder(tmp_path, place):
    path = save_external(tmp_path / "inner")
    model = onnx.load(path, load_external_data=False)
    (tmp_path / "secret").write_bytes(WEIGHT.tobytes())
    tensor = onnx.TensorProto()
    tensor.CopyFrom(model.graph.initializer[0])
    tensor.external_data[0].value = "../secret"
    held = {"list": [tensor], "subgraph": helper.make_graph([], "inner", [], [], [tensor])}.get(place, tensor)
    attribute = helper.make_attribute("held", held)
    if place == "default":
        model.functions.add(domain="f", name="f").attribute_proto.append(attribute)
    else:
        model.graph.node.add(domain="f", op_type="f", output=["z"]).attribute.append(attribute)
    path.write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="outside its folder"):
        read_model(path)


def test_map_types_survive():
    text = """<ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 1]>
    g (map(string, float) x) => (seq(map(int64, float)) y) {
        a = ai.onnx.ml.DictVectorizer<string_vocabulary = ["p", "q"]>(x)  b = Identity(a)
        y = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 4]>(b)
    }"""
    original = onnx.parser.parse_model(text)
    result = optimize(original, samples=[{"x": {"p": 1.0, "q": 2.0}}])
    assert (result.report.nodes_after, result.report.verification.status) == (2, "verified")
    graph = result.to_proto().graph
    assert (graph.input, graph.output) == (original.graph.input, original.graph.output)


def test_a_newer_opset_shares_the_weights():
    model = read_model(proto())
    newer = dialect_of(model).modernized(model)
    assert (newer.opset_imports[""], [value.name for value in newer.graph.inputs]) == (17, ["x"])
    assert np.shares_memory(*(each.graph.initializers["w"].const_value.numpy() for each in (model, newer)))
    assert_adds_weight(newer)


def test_missing_and_cut_off_weights_are_refused(tmp_path):
    path = save_external(tmp_path)
    with pytest.raises(InputError, match="Pass the model's path"):
        read_model(onnx.load(path, load_external_data=False))
    (tmp_path / "weights.bin").write_bytes(b"1234")
    with pytest.raises(InputError, match="has 4 bytes"):
        read_model(path)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(InputError, match=r"weights\.bin"):
        read_model(path)
    hollow = proto()
    hollow.graph.initializer[0].ClearField("raw_data")
    with pytest.raises(InputError, match="holds no data"):
        read_model(hollow)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (None, "No such file"),
        (b"", "empty"),
        (proto().SerializeToString()[:9000], "cut off"),
        (b"\x89PNG\r\n\x1a\n" * 9, "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (proto("a = Add(x, y)  y = Neg(a)").SerializeToString(), "cycle"),
        (proto("y = Add(x, ghost)").SerializeToString(), "'ghost', which is undefined"),
        (proto("y = Add(x)").SerializeToString(), "has 1 inputs"),
        (proto("y = Concat(x)").SerializeToString(), "lacks the attribute 'axis'"),
        (proto("y = Concat<axis = 0.5>(x)").SerializeToString(), "wrong type"),
        (proto("a = Neg(x)").SerializeToString(), "output 'y' is undefined"),
        (proto("y = Neg(x)  y = Abs(x)").SerializeToString(), "invalid"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, contents, cause):
    path = tmp_path / "bad.onnx"
    if contents is not None:
        path.write_bytes(contents)
    with pytest.raises(InputError, match=f"bad.onnx: .*{cause}"):
        read_model(path)


def test_an_attribute_without_a_type_is_refused():
    model = proto()
    model.graph.node[0].attribute.add(name="axis")
    with pytest.raises(InputError, match="damaged attribute"):
        read_model(model)


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize(("data_type", "dims"), [(0, [4096]), (1, [-64, -64])])
def test_a_large_weight_needs_a_type_and_a_shape(tmp_path, external, data_type, dims):
    model = onnx.load(path := save_external(tmp_path), load_external_data=not external)
    model.graph.initializer[0].data_type, model.graph.initializer[0].dims[:] = data_type, dims
    path.write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="no valid type or shape"):
        read_model(path)


def test_nodes_out_of_order_are_sorted():
    assert_adds_weight(read_model(proto("y = Identity(a)  a = Add(x, w)")))


def test_before_ir_version_4_initializers_are_constants():
    old = proto(ir_version=3)
    old.graph.input.append(helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [4096]))
    assert [value.name for value in read_model(old).graph.inputs] == ["x"]


def test_sparse_weights_are_read():
    model = proto("y = Add(x, sparse)")
    parts = numpy_helper.from_array(WEIGHT[1:], "sparse"), numpy_helper.from_array(np.arange(1, 4096))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [4096]))
    assert_adds_weight(read_model(model))


def test_only_shapes_that_no_runtime_can_infer_are_written():
    model = read_model(
        onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18, "mine": 1]>
        g (float[2] x) => (float[2] y) <float[2] a, float[2] b> {
            a = Exp(x)  b = mine.Magic(a)  y = Neg(b)
        }""")
    )
    written = onnx.load_from_string(dialect_of(model).serialize(model))
    assert [info.name for info in written.graph.value_info] == ["b"]


def test_openvino_reads_a_file_with_two_opsets_and_no_producer(tmp_path):
    text = """<ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 2]>
        g (float[2] x) => (float[2] y) { y = Neg(x) }"""
    write_model(read_model(onnx.parser.parse_model(text)), tmp_path / "model.onnx")
    call = openvino.compile_model(tmp_path / "model.onnx", ["y"], Settings("cpu", "float32", 1, {})).caller()
    assert call({"x": np.array([1, 2], np.float32)})[0].tolist() == [-1, -2]
