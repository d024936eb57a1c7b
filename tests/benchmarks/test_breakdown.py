import pytest

from benchmarks.breakdown import kind_of


@pytest.mark.parametrize(
    ("op", "kind"),
    [
        ("Convolution:brgconv_avx512_amx", "Convolutions"),
        ("Convolution:jit_gemm", "Convolutions"),
        ("Convert:unknown", "Quantize, convert"),
        ("DynamicQuantizeMatMul", "Matrix products"),
        ("MatMul:brgemm_avx512", "Attention"),
        ("Einsum", "Other"),
    ],
)
def test_kernels_are_sorted_by_op_and_not_by_implementation(op, kind):
    assert kind_of(op) == kind
