import dataclasses

import pytest

from graphfit.errors import InputError
from graphfit.passes import Pass, Plugin, register, registry
from graphfit.pipeline import optimize, resolve_toggles
from graphfit.rewrite import rule
from graphfit.rewrite.testing import op_types, parse

GRAPPLER_DEFAULTS = {
    "model_pruning": True,
    "function_optimization": True,
    "common_subgraph_elimination": True,
    "debug_stripper": False,
    "constant_folding": True,
    "shape_optimization": True,
    "arithmetic_optimization": True,
    "loop_optimization": True,
    "dependency_optimization": True,
}
TEXT = "g (float x) => (float y) { a = Identity(x)  y = Sin(a) }"


def test_each_toggle_has_its_default_and_can_be_set():
    for name, default in GRAPPLER_DEFAULTS.items():
        assert resolve_toggles().is_on(name) == default
        assert resolve_toggles(enable=name).is_on(name)
        assert not resolve_toggles(disable=[name.upper()]).is_on(name)
    assert op_types(optimize(parse(TEXT), disable="dependency").model) == ["Identity", "Sin"]


def test_a_list_replaces_the_passes_and_their_order():
    assert [each.name for each in resolve_toggles(passes="loop,constfold").on] == [
        "loop_optimization",
        "constant_folding",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"enable": "constant_foldng"}, "Did you mean 'constant_folding'"),
        ({"enable": "loop", "disable": "loop_optimization"}, "both"),
        ({"options": {"loop": {"trips": 1}}}, "max_trips"),
        ({"options": {"loop": {"max_trips": "many"}}}, "Expected `int`"),
    ],
)
def test_mistakes_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        resolve_toggles(**arguments)


def test_a_custom_pass_is_found_by_name_and_gets_its_options(monkeypatch):
    monkeypatch.setattr(registry, "_registered", [])
    seen = []

    @dataclasses.dataclass(frozen=True)
    class Options:
        depth: int = 1

    register(
        Pass("mine", "", [rule("Sin")(lambda _, rw: seen.append(rw.options))], default=False, options=Options)
    )
    optimize(parse(TEXT))
    assert not seen
    optimize(parse(TEXT), enable="mine", options={"mine": {"depth": "3"}})
    assert set(seen) == {Options(3)}
    with pytest.raises(InputError, match="already"):
        register(Pass("mine", ""))


def test_a_deprecated_name_works_and_warns(monkeypatch, caplog):
    monkeypatch.setattr(registry, "_registered", [Pass("new", "", default=False, deprecated=["old"])])
    assert resolve_toggles(enable="old").is_on("new")
    assert "deprecated" in caplog.text


NPU = Plugin("npu", "NPU", [Pass("npu_pass", "")], {"loop_optimization": False, "debug_stripper": True})
GPU = Plugin("gpu", "gpu", toggles={"loop_optimization": True})


def test_a_plugin_counts_only_when_its_device_is_in_use(caplog):
    idle = resolve_toggles(plugins=[NPU])
    assert idle.is_on("loop")
    assert not idle.is_on("npu_pass")
    active = resolve_toggles(plugins=[NPU], devices=["npu"])
    assert not active.is_on("loop")
    assert active.on[-1].name == "npu_pass"
    assert not active.is_on("debug_stripper")
    assert not caplog.records
    with pytest.raises(InputError, match="not in use"):
        resolve_toggles(plugins=[NPU], enable="npu_pass")


def test_off_wins_and_one_table_shows_who_wanted_what(caplog):
    toggles = resolve_toggles(
        enable="loop", disable="debug_stripper", plugins=[NPU, GPU], devices=["npu", "gpu"]
    )
    assert not toggles.is_on("loop")
    (record,) = caplog.records
    assert [line.split() for line in record.getMessage().splitlines()[1:]] == [
        ["pass", "user", "npu", "gpu", "result"],
        ["loop_optimization", "on", "off", "on", "off"],
        ["debug_stripper", "off", "on", "-", "off"],
    ]
