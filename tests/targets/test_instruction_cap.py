from graphfit.targets.openvino import OpenVinoCpu


def test_a_capped_openvino_gets_seven_bit_weights_and_no_dynamic_int8(monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    monkeypatch.setattr("graphfit.engines.cpu.architecture", lambda: "x86_64")
    target = OpenVinoCpu()
    assert target.dynamic_groups == ()
    assert target.int8_style().weight_bits == 7
    assert "bfloat16" not in target.precisions()
