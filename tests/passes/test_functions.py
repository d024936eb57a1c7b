from types import SimpleNamespace

from graphfit.graph.origin import origin
from graphfit.passes.functions import FUNCTIONS, FunctionOptions
from graphfit.pipeline import optimize
from graphfit.rewrite.testing import assert_declines, assert_rewrites, op_types, parse

MODEL = """<ir_version: 10, opset_import: ["": 18, "f": 1]>
g (float[N] x) => (float[N] y) { [first] a = f.outer<slope = 0.5>(x)  [second] y = f.outer(a) }
<domain: "f", opset_import: ["": 18, "f": 1]>
outer <slope: float = 0.25> (a) => (b) { t = f.inner<k: float = @slope>(a)  b = Neg(t) }
<domain: "f", opset_import: ["": 18]>
inner <k> (a) => (b) { i = Identity(a)  [leak] b = LeakyRelu<alpha: float = @k>(i) }"""


def test_each_call_gets_its_own_attributes():
    result = assert_rewrites(FUNCTIONS, MODEL, ["Identity", "LeakyRelu", "Neg"] * 2)
    leaks = [node for node in result.graph if node.op_type == "LeakyRelu"]
    assert [node.attributes["alpha"].value for node in leaks] == [0.5, 0.25]
    assert {"leak", "second"} <= set(origin(leaks[1]))
    assert not result.functions
    assert result.opset_imports == {"": 18}


def test_a_function_can_be_kept_by_name():
    assert_declines(FUNCTIONS, MODEL, "keep", options=FunctionOptions(keep="outer,inner"))


def test_a_function_that_a_target_has_stays_a_call_and_is_optimized_inside():
    target = SimpleNamespace(name="npu", device="npu", priority=0, hooks=dict, kernels={"inner"})
    result = optimize(parse(MODEL), targets=[target])
    assert op_types(result.model) == ["inner", "Neg"] * 2
    assert [node.op_type for function in result.model.functions.values() for node in function] == [
        "LeakyRelu"
    ]
    assert result.report.verification.status == "verified"


def test_a_recursive_function_is_left_alone():
    text = """<ir_version: 10, opset_import: ["": 18, "f": 1]> g (float x) => (float y) { y = f.again(x) }
    <domain: "f", opset_import: ["f": 1]> again (a) => (b) { b = f.again(a) }"""
    report = optimize(parse(text), verify=False).report
    assert "calls itself" in report.passes[0].declined[0].reason


def test_a_function_on_another_opset_is_left_alone():
    text = """<ir_version: 10, opset_import: ["": 18, "f": 1]> g (float x) => (float y) { y = f.old(x) }
    <domain: "f", opset_import: ["": 17]> old (a) => (b) { n = Neg(a)  b = Neg(n) }"""
    assert_declines(FUNCTIONS, text, "another opset")
    assert optimize(parse(text)).report.rolled_back == []
