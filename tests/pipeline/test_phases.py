import dataclasses

import pytest

from graphfit.errors import InputError
from graphfit.pipeline import optimize, run_hooks, run_phase
from graphfit.rewrite import rule
from graphfit.rewrite.testing import op_types, parse
from graphfit.targets.phases import Phase

TEXT = "g (float[N] x, float[N] z) => (float[N] y) { a = Identity(x)  y = Sub(a, z) }"


@dataclasses.dataclass
class Device:
    name: str
    by_phase: dict
    priority: int = 0
    device: str = "npu"

    def hooks(self):
        return self.by_phase


def witness(name, calls, priority=0):
    def hook(phase):
        return lambda rw: calls.append((phase, name, len(rw.model.graph)))

    return Device(name, {phase: [hook(phase)] for phase in Phase}, priority)


@rule(root="Sub")
def lower_sub(node, rw):
    x, y = node.inputs
    return rw.op("Add", x, rw.op("Neg", rw.op("Cast", rw.op("Cast", y, to=11), to=1)))


def test_whole_graph_phases_run_in_order_and_by_priority():
    calls = []
    optimize(parse(TEXT), targets=[witness("low", calls), witness("high", calls, priority=5)])
    assert calls == [
        (phase, name, 2 if phase is Phase.PREPARE else 1)
        for phase in list(Phase)[:5]
        for name in ("high", "low")
    ]


def test_a_target_can_be_excluded():
    calls = []
    optimize(parse(TEXT), targets=[witness("a", calls), witness("b", calls), "ORT:cpu"], exclude=["A"])
    assert {name for _, name, _ in calls} == {"b"}
    with pytest.raises(InputError, match="not among the targets"):
        optimize(parse(TEXT), exclude=["a"])


def test_conversions_are_cancelled_and_a_lowering_is_not_undone():
    result = optimize(parse(TEXT), targets=[Device("npu", {Phase.ORIGINAL: [lower_sub]})])
    assert op_types(result.model) == ["Neg", "Add"]
    assert {record.name: record.applied for record in result.report.passes}["npu/original"] == {
        "lower_sub": 1
    }


@pytest.mark.parametrize("phase", [Phase.PIECE, Phase.MERGED, Phase.BUILD])
def test_later_phases_run_on_a_copy_of_a_piece(phase):
    piece, target = parse(TEXT), Device("npu", {phase: [lower_sub]})
    assert op_types(run_phase(piece, phase, [target])) == ["Neg", "Add"]
    assert op_types(piece) == ["Identity", "Sub"]
    assert run_phase(piece, Phase.PREPARE, [target]) is piece


def test_a_hook_may_name_a_pass_and_one_that_fails_is_left_out(caplog):
    assert op_types(run_hooks(parse(TEXT), [lambda rw: 1 / 0, "dependency_optimization"])) == ["Sub"]
    assert "ZeroDivisionError" in caplog.text


def references(inputs, outputs, nodes):
    found = optimize(parse(f"g ({inputs}) => ({outputs}) {{ {nodes} }}")).report.references
    return [(each.kind, each.source, each.output) for each in found]


@pytest.mark.parametrize(
    ("state", "result"),
    [
        ("past_key_values.0.key", "present.0.key"),
        ("state", "stateN"),
        ("h0", "hn"),
        ("cache_in", "cache_out"),
    ],
)
def test_state_pairs_are_found_by_name(state, result):
    found = references(f'float[2] "{state}"', f'float[2] "{result}"', f'"{result}" = Exp("{state}")')
    assert found == [("state", state, result)]


def test_a_growing_cache_is_found_by_its_structure():
    found = references("float[P,2] a, float[1,2] x", "float[?,2] b", "k = Exp(x)  b = Concat<axis = 0>(a, k)")
    assert found == [("state", "a", "b")]


def test_plain_inputs_and_outputs_and_other_shapes_are_no_state():
    assert references("float[2] input", "float[2] output", "output = Exp(input)") == []
    assert references("float[2] h0", "float[4] hn", "hn = Concat<axis = 0>(h0, h0)") == []


def test_aliases_are_found():
    found = references(
        "float[2] x",
        "float[1,2] a, float[2] b, float[2] c",
        "a = Flatten<axis = 0>(x)  b = Exp(x)  c = Exp(x)",
    )
    assert found == [("alias", "x", "a"), ("alias", "b", "c")]
