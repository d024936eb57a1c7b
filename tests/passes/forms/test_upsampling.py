import pytest

from graphfit.passes.forms.upsampling import activate_before_shuffle, upsample_by_conv
from graphfit.rewrite.testing import assert_declines, assert_rewrites
from tests.passes.builders import model

RULES = [upsample_by_conv, activate_before_shuffle]


def upsampling(body, **weights):
    return model(f"g (float[N,4,H,W] x) => (float[N,?,?,?] y) {{ {body} }}", **weights)


@pytest.mark.parametrize("block", [2, 3])
@pytest.mark.parametrize("operands", ["x, w", "x, w, b"])
def test_tiling_windows_become_a_conv_and_a_shuffle(block, operands):
    body = f"y = ConvTranspose<strides=[{block},{block}]>({operands})"
    assert_rewrites(RULES, upsampling(body, w=(4, 3, block, block), b=(3,)), ["Conv", "DepthToSpace"])


@pytest.mark.parametrize(
    ("channels", "after"),
    [
        (2, ["Conv", "Relu", "Conv", "Sqrt", "DepthToSpace"]),
        (64, ["Conv", "Relu", "DepthToSpace", "Conv", "Sqrt", "DepthToSpace"]),
    ],
)
def test_two_in_a_row_share_a_shuffle_if_they_are_narrow(channels, after):
    body = """a = ConvTranspose<strides=[2,2]>(x, w)
        r = Relu(a)
        c = ConvTranspose<strides=[3,3]>(r, v, b)
        y = Sqrt(c)"""
    assert_rewrites(RULES, upsampling(body, w=(4, 3, 2, 2), v=(3, channels, 3, 3), b=(channels,)), after)


@pytest.mark.parametrize(
    ("attributes", "because"),
    [
        ("strides=[1,1]", None),
        ("strides=[2,2], pads=[1,0,0,0]", "do not tile"),
        ("strides=[2,2], output_padding=[1,1]", "do not tile"),
        ("strides=[2,2], dilations=[2,2]", "do not tile"),
        ("strides=[2,2], output_shape=[7,7]", "do not tile"),
        ("strides=[2,2], group=2", "grouped"),
    ],
)
def test_other_windows_stay(attributes, because):
    assert_declines(RULES, upsampling(f"y = ConvTranspose<{attributes}>(x, w)", w=(4, 3, 2, 2)), because)


def test_a_shuffle_in_the_other_order_is_not_shared():
    body = 's = DepthToSpace<blocksize=2, mode="CRD">(x) y = ConvTranspose<strides=[2,2]>(s, w)'
    assert_rewrites(RULES, upsampling(body, w=(1, 3, 2, 2)), ["DepthToSpace", "Conv", "DepthToSpace"])
