import onnx
import pytest

import graphfit
from graphfit import InputError
from graphfit.placing.filters import Filter, filter_from_flag
from tests.placing.devices import CPU, device, layout, placed

MODEL = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18, "local": 1]>
    g (float[4] x) => (float[4] y) { [first] a = Sin(x)  [middle] b = local.Block(a)  [last] y = Exp(b) }
    <domain: "local", opset_import: ["": 18]> Block (u) => (w) { [inner] v = Cos(u)  w = Tanh(v) }""")
NPU = device("npu", '"*" = true; Exp = false', "op = 1")
DSP = device("dsp", '"*" = true; Exp = false', "op = 10")


@pytest.mark.parametrize(
    ("filters", "devices"),
    [
        ([], "npu npu npu cpu"),
        ([{"node": "irs", "pin": "CPU"}], "cpu npu npu cpu"),
        ([{"node": "^a$", "exclude": "npu"}], "dsp npu npu cpu"),
        ([{"node": "inner", "exclude": ["npu", "dsp"]}], "npu cpu npu cpu"),
        ([{"op": "tanh", "exclude": True}], "npu npu cpu cpu"),
        ([{"op": "Tanh", "invert": True, "exclude": "npu"}], "dsp dsp npu cpu"),
        ([{"function": "Blo", "pin": "dsp"}], "npu dsp dsp cpu"),
        ([{"function": "Block", "include": True}, {"function": ".*", "exclude": True}], "npu npu npu cpu"),
        ([{"op": "Cos", "pin": "npu"}, {"function": "Block", "exclude": True}], "npu npu cpu cpu"),
    ],
)
def test_filters_select_and_act(filters, devices):
    plan = placed(MODEL, NPU, DSP, CPU, filters=filters)
    assert [each.device for each in plan.assignments] == devices.split()


def test_a_file_of_filters_and_the_reason_that_it_gives(tmp_path):
    (path := tmp_path / "filters.toml").write_text('[[filter]]\nop = "Sin"\npin = "cpu"\n')
    plan = placed(MODEL, NPU, filters=path)
    assert layout(plan)[0].startswith("host: Sin")
    assert "the filter op:Sin keeps it off" in [each.reason for each in plan.summary.obstacles]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"node": "frist", "pin": "cpu"}, "node:frist matches nothing. Perhaps: first"),
        ({"op": "Tan", "pin": "cpu"}, "Perhaps: Tanh"),
        ({"function": "Blok", "pin": "cpu"}, "Perhaps: Block"),
        ({"op": "Sin", "pin": "npv"}, "not among the targets. Perhaps: npu"),
        ({"op": "Exp", "pin": "npu"}, "no target for the node 'last' .npu: Exp is not supported"),
        ({"op": "Exp", "exclude": "cpu"}, "no target for the node 'last'"),
        ({"node": "(", "pin": "cpu"}, "no regular expression"),
        ({"node": "a{99999999999999999999}", "pin": "cpu"}, "no regular expression"),
        ({"node": "a", "op": "Sin", "pin": "cpu"}, "exactly one of node"),
        ({"node": "a"}, "exactly one of pin"),
        ({"nodes": "a"}, "Unknown key `nodes`"),
    ],
)
def test_bad_filters(given, message):
    with pytest.raises(InputError, match=message):
        graphfit.place(MODEL, [NPU, CPU], filters=[given])


def test_flags():
    assert filter_from_flag("pin", "node:a=b(?=c)=GPU") == Filter(node="a=b(?=c)", pin="GPU")
    assert filter_from_flag("exclude", "op:Softmax") == Filter(op="Softmax", exclude=True)
    with pytest.raises(InputError, match="op:TYPE=TARGET"):
        filter_from_flag("pin", "op:Softmax")
