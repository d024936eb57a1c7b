from graphfit.pipeline import resolve_toggles

BFLOAT16 = "auto_mixed_precision_onednn_bfloat16"


def test_bfloat16_is_on_unless_disabled():
    assert resolve_toggles().is_on(BFLOAT16)
    assert not resolve_toggles(disable=[BFLOAT16]).is_on(BFLOAT16)


def test_the_old_name_of_bfloat16_works_and_warns():
    toggles = resolve_toggles(disable=["auto_mixed_precision_mkl"])
    assert not toggles.is_on(BFLOAT16)
    assert "deprecated" in toggles.notes[0]


def test_pinning_and_replicas_are_on_unless_disabled():
    for name in ("pin_to_host_optimization", "auto_parallel"):
        assert resolve_toggles().is_on(name)
        assert not resolve_toggles(disable=[name]).is_on(name)
