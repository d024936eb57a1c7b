import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from graphfit.errors import InputError
from graphfit.formats import read_model
from graphfit.formats.onnx import limits, wire
from graphfit.pipeline import optimize
from graphfit.rewrite.testing import op_types, parse


def nested_ifs(depth):
    """Built in place, since protobuf copies no message that deep."""
    model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 17]> g (bool c) => (bool y0) {}')
    graph = model.graph
    for level in range(depth):
        node = graph.node.add(op_type="If", input=["c"], output=[f"y{level}"])
        other, graph = (
            node.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
            for name in ("else_branch", "then_branch")
        )
        other.node.add(op_type="Not", input=["c"], output=[f"n{level}"])
        other.name, other.output.add().name = "other", f"n{level}"
        graph.name, graph.output.add().name = "inner", f"y{level + 1}"
    graph.node.add(op_type="Identity", input=["c"], output=[f"y{depth}"])
    return model


def calls(depth, fan):
    """Functions that each call the next `fan` times."""
    text = '<ir_version: 10, opset_import: ["": 18, "f": 1]> g (float x) => (float y) { y = f.f0(x) }'
    for level in range(depth):
        op = f"f.f{level + 1}" if level + 1 < depth else "Sin"
        body = " ".join(f"a{index + 1} = {op}(a{index})" for index in range(fan))
        text += f'<domain: "f", opset_import: ["": 18, "f": 1]> f{level} (a0) => (a{fan}) {{ {body} }}'
    return onnx.parser.parse_model(text)


def test_nesting_works_up_to_its_limit():
    for model in (nested_ifs(limits.MAX_NESTING), calls(limits.MAX_NESTING, 1)):
        assert optimize(model.SerializeToString()).report.verification.status == "verified"


@pytest.mark.parametrize("depth", [limits.MAX_NESTING + 1, 500])
def test_deeper_nesting_is_refused(depth, tmp_path):
    for model in (nested_ifs(depth), calls(depth, 1)):
        (tmp_path / "deep.onnx").write_bytes(model.SerializeToString())
        for source in (model, tmp_path / "deep.onnx"):
            with pytest.raises(InputError, match="nested more than 30 deep"):
                read_model(source)


def test_functions_count_as_what_they_expand_to():
    with pytest.raises(InputError, match="more than 1,000,000 nodes"):
        read_model(calls(25, 2))


def test_too_many_nodes_are_refused_before_they_are_built():
    graph = (wire.header(1, 0)) * (limits.MAX_NODES + 1)
    model = nested_ifs(0).SerializeToString() + wire.header(wire.MODEL_GRAPH, len(graph)) + graph
    with pytest.raises(InputError, match="more than 1,000,000 nodes"):
        read_model(model)


def test_a_sparse_weight_may_be_neither_huge_nor_in_another_file():
    model = nested_ifs(0)
    parts = numpy_helper.from_array(np.ones(1, np.float32), "w"), numpy_helper.from_array(np.array([0]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [1 << 20, 1 << 20]))
    with pytest.raises(InputError, match="as dense ones"):
        read_model(model)
    model.graph.sparse_initializer[0].values.data_location = onnx.TensorProto.EXTERNAL
    with pytest.raises(InputError, match="in another file"):
        read_model(model)


def test_a_huge_constant_is_neither_folded_nor_run():
    text = """g (float x) => (float y) <int64[2] s = {1000000, 1000000}> {
        c = ConstantOfShape(s)  a = Add(c, x)  y = ReduceSum<keepdims = 0>(a)
    }"""
    result = optimize(parse(text))
    assert result.report.verification.status == "not verified"
    assert "over 16 GiB" in result.report.verification.detail


def test_all_folds_together_have_a_limit():
    text = """g () => (float[900] a, float[901] b) <float x = {1}, int64[1] s = {900}, int64[1] t = {901}> {
        a = Expand(x, s)  b = Expand(x, t)
    }"""
    options = {"constant_folding": {"max_total_growth_bytes": 6000}}
    assert op_types(optimize(parse(text), options=options).model) == ["Expand"]
    assert op_types(optimize(parse(text)).model) == []
