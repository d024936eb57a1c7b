from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from graphfit import EngineError
from tests.engines.torch.devices import compiled, error_of, needs_cuda, on_each_device, torch
from tests.models import convnet, model_of, samples, weights


def encoder():
    """Tokens of any length, a mask, sizes that are worked out, and attention and Gelu spelled out."""
    return model_of(
        """g (int64[N,S] ids, int64[N,S] mask) => (float[N,S,32] y)
        <int64[2] axes = {1, 2}, int64[2] heads = {2, 16}, int64[3] flat = {0, 0, 32}, int64 zero = {0},
         int64 first = {1}, float one = {1}, float half = {0.5}, float four = {4}, float root = {1.4142135},
         float least = {-3.4028234e38}> {
            sizes = Shape(ids)  length = Gather(sizes, first)  places = Range(zero, length, first)
            words = Gather(table, ids)  positions = Gather(table, places)  x = Add(words, positions)
            wide = Unsqueeze(mask, axes)  kept = Cast<to = 1>(wide)  gone = Sub(one, kept)
            bias = Mul(gone, least)
            p = MatMul(x, w)  b = Add(shift, p)
            split = Concat<axis = 0>(sizes, heads)  h = Reshape(b, split)
            q = Transpose<perm = [0, 2, 1, 3]>(h)  k = Transpose<perm = [0, 2, 3, 1]>(h)
            s = MatMul(q, k)  scaled = Div(s, four)  masked = Add(scaled, bias)  a = Softmax<axis = 3>(masked)
            mixed = MatMul(a, q)  back = Transpose<perm = [0, 2, 1, 3]>(mixed)  z = Reshape(back, flat)
            d = Div(z, root)  e = Erf(d)  f = Add(e, one)  i = Mul(z, f)  j = Mul(i, half)
            l = MatMul(j, w)  y = LayerNormalization(l, shift)
        }""",
        table=weights(50, 32, fan_in=1),
        w=weights(32, 32),
        shift=weights(32),
    )


def sentences(*shapes):
    rng = np.random.default_rng(0)
    masks = [np.arange(length) < rng.integers(1, length + 1, (rows, 1)) for rows, length in shapes]
    return [{"ids": rng.integers(-50, 50, mask.shape), "mask": mask.astype(np.int64)} for mask in masks]


def kinds_of(stage):
    return [node.meta["step"][1] for node in stage.program.module.graph.nodes if "step" in node.meta]


TEXTS = sentences((1, 7), (3, 16), (1, 7), (1, 1))
IMAGES = [*samples(2, 1, 3, 16, 16), *samples(1, 2, 3, 12, 20)]


@on_each_device
@pytest.mark.parametrize(("precision", "bound"), [("float32", 1e-5), ("float16", 4e-3), ("bfloat16", 3e-2)])
@pytest.mark.parametrize(("model", "feeds"), [(encoder(), TEXTS), (convnet(), IMAGES)], ids=["text", "image"])
def test_any_size_comes_out_as_exact_as_its_precision(tmp_path, device, precision, bound, model, feeds):
    error = error_of(compiled(tmp_path, model, device, precision).caller(), model, feeds)
    assert error < bound and (precision == "float32" or error > 1e-5)


@on_each_device
@pytest.mark.parametrize("setting", ["channels_last", "fused_attention", "fused_convolution"])
@pytest.mark.parametrize("value", ["on", "off"])
def test_no_setting_changes_results(tmp_path, device, setting, value):
    for model, feeds in ((encoder(), TEXTS), (convnet(), IMAGES)):
        assert error_of(compiled(tmp_path, model, device, **{setting: value}).caller(), model, feeds) < 1e-5


def test_an_unknown_setting_is_refused(tmp_path):
    with pytest.raises(EngineError, match="no setting warp=on"):
        compiled(tmp_path, convnet(), warp="on")


def test_spelled_out_patterns_become_one_step_each(tmp_path):
    kinds = kinds_of(compiled(tmp_path, encoder()))
    assert {"fused Linear", "fused Attention", "fused Activation"} <= set(kinds)
    assert not {"Erf", "Softmax"} & set(kinds)


def test_a_near_miss_of_an_activation_stays_as_it_is(tmp_path):
    model = model_of(
        "g (float[9] x) => (float[9] y) { a = Mul(x, k)  b = Sigmoid(a)  y = Mul(x, b) }", k=np.float32(1.01)
    )
    assert kinds_of(compiled(tmp_path, model)) == ["Mul", "Sigmoid", "Mul"]


@on_each_device
def test_a_row_that_is_all_padding_is_as_in_the_original(tmp_path, device):
    feed = {"ids": np.arange(16).reshape(2, 8), "mask": np.array([[1] * 8, [0] * 8])}
    assert error_of(compiled(tmp_path, encoder(), device).caller(), encoder(), [feed]) < 1e-5
    assert np.isfinite(compiled(tmp_path, encoder(), device, "float16").caller()(feed)[0]).all()


def test_for_given_sizes_no_shape_arithmetic_is_left(tmp_path):
    stage = compiled(tmp_path, encoder())
    inputs = stage.tensors(stage.values(TEXTS[0]))
    module = stage.program.specialized(inputs)
    assert not {"Shape", "Range", "Concat"} & {node.meta.get("step", "  ")[1] for node in module.graph.nodes}
    other = stage.tensors(stage.values(TEXTS[2]))
    assert torch.equal(module(*other)[0], stage.program.module(*other)[0])


@on_each_device
@pytest.mark.parametrize("source", ["Identity(wanted)", "Cast<to = 7>(rough)"])
def test_sizes_may_come_from_inputs_and_from_data(tmp_path, device, source):
    model = model_of(
        f"g (float[12] x, int64[2] wanted, float[2] rough) => (float[A,B] y) "
        f"{{ s = {source}  y = Reshape(x, s) }}"
    )
    call = compiled(tmp_path, model, device).caller()
    for sizes in ([3, 4], [2, 6], [3, 4]):
        feed = {"x": weights(12), "wanted": np.array(sizes), "rough": np.float32(sizes)}
        np.testing.assert_array_equal(call(feed)[0], feed["x"].reshape(sizes))


@on_each_device
def test_a_bad_index_is_an_error_that_the_next_call_survives(tmp_path, device):
    call = compiled(tmp_path, encoder(), device).caller()
    for bad in (50, -51):
        with pytest.raises(IndexError, match="out of bounds"):
            call(TEXTS[0] | {"ids": np.full((1, 7), bad)})
    assert error_of(call, encoder(), TEXTS) < 1e-5


@on_each_device
def test_outputs_belong_to_the_caller_and_inputs_may_be_any_view(tmp_path, device):
    model = model_of(
        "g (float[4] x) => (float[4] y, float[4] z) { y = Identity(x)  z = Identity(w) }", w=weights(4)
    )
    call, x = compiled(tmp_path, model, device).caller(), np.arange(4, dtype=np.float32)
    first = call({"x": x})
    first[1][:] = 0
    second = call({"x": np.broadcast_to(x[::-1], 4)})
    assert not np.shares_memory(first[0], x)
    np.testing.assert_array_equal([first[0], *second], [x, x[::-1], weights(4)])


@on_each_device
def test_an_axis_of_one_element_may_be_reversed(tmp_path, device):
    feed = {"x": IMAGES[0]["x"][::-1]}
    assert error_of(compiled(tmp_path, convnet(), device).caller(), convnet(), [feed]) < 1e-5


@on_each_device
def test_the_programs_default_device_changes_nothing(tmp_path, device):
    with torch.device("meta"):
        assert error_of(compiled(tmp_path, encoder(), device).caller(), encoder(), TEXTS) < 1e-5


@on_each_device
def test_a_first_call_in_inference_mode_does_not_spoil_later_ones(tmp_path, device):
    model = model_of("g (float[N,64] x) => (float[N,64] y) { y = MatMul(x, w) }", w=weights(64, 64))
    call, feeds = compiled(tmp_path, model, device).caller(), samples(2, 4096, 64)
    with torch.inference_mode():
        call(feeds[0])
    assert error_of(call, model, feeds) < 1e-5


@pytest.mark.parametrize("level", ["highest", "high", "medium"])
@pytest.mark.parametrize("tf32", [False, True])
def test_the_programs_matmul_precision_is_put_back(level, tf32):
    from graphfit.engines.torch.modes import on_cuda

    torch.set_float32_matmul_precision(level)
    try:
        with on_cuda(tf32, has_fixed_sizes=True):
            assert torch.get_float32_matmul_precision() == ("high" if tf32 else "highest")
        assert torch.get_float32_matmul_precision() == level and torch.backends.cudnn.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")


@on_each_device
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_large_inputs_and_outputs_arrive_whole(tmp_path, device, precision):
    model = model_of("g (float[N,64] x) => (float[N,64] y) { y = MatMul(x, w) }", w=weights(64, 64))
    call, feeds = compiled(tmp_path, model, device, precision).caller(), samples(2, 4096, 64)
    results = iter([call(feed) for feed in feeds])
    assert error_of(lambda _: next(results), model, feeds) < (1e-5 if precision == "float32" else 1e-2)


@on_each_device
def test_threads_may_call_at_once(tmp_path, device):
    stage, feeds = compiled(tmp_path, encoder(), device), sentences(*[(1, n) for n in (3, 5, 8, 9)] * 3)
    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(lambda _: error_of(stage.caller(), encoder(), feeds), range(4))) < 1e-5


@pytest.mark.parametrize(
    ("call", "sizes"),
    [
        ('Resize<mode = "nearest">(x, , scales)', [1, 1, 2, 3]),
        ('Resize<mode = "nearest", nearest_mode = "ceil">(x, , scales)', [1, 1, 2, 3]),
        (
            'Resize<nearest_mode = "floor", coordinate_transformation_mode = "asymmetric">(x, , scales)',
            [1, 1, 3, 7],
        ),
        ('Resize<mode = "linear">(x, , scales)', [1, 1, 0.5, 1.7]),
        (
            'Resize<mode = "linear", coordinate_transformation_mode = "align_corners">(x, , scales)',
            [1, 1, 2, 2],
        ),
        ('Resize<mode = "linear">(x, , scales)', [1, 1, 1.1, 1.05]),
        ('Resize<mode = "cubic">(x, , scales)', [1, 1, 1.5, 2]),
        ("ConvTranspose<strides = [2, 3], pads = [1, 0, 0, 2], output_padding = [1, 1]>(x, w, b)", []),
        ('ConvTranspose<strides = [2, 2], auto_pad = "SAME_LOWER">(x, w, b)', []),
        ('Conv<strides = [2, 3], auto_pad = "SAME_UPPER">(x, w, b)', []),
        ("Conv<strides = [3, 3]>(x, w, b)", []),
        ("MaxPool<kernel_shape = [3, 2], strides = [2, 2], pads = [0, 0, 1, 1], ceil_mode = 1>(x)", []),
        ("AveragePool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1>(x)", []),
    ],
)
@on_each_device
def test_windows_and_resizing_agree_with_the_reference(tmp_path, device, call, sizes):
    constants = {"scales": np.float32(sizes), "w": weights(2, 2, 3, 3), "b": weights(2)}
    model = model_of(f"g (float[1,2,H,W] x) => (float[1,2,A,B] y) {{ y = {call} }}", **constants)
    feeds = [*samples(1, 1, 2, 6, 8), *samples(1, 1, 2, 7, 11)]
    assert error_of(compiled(tmp_path, model, device).caller(), model, feeds) < 1e-5


@needs_cuda
def test_cuda_is_exact_whatever_the_program_has_set_and_leaves_that_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    model, feeds = convnet(64), samples(2, 8, 3, 32, 32)
    assert error_of(compiled(tmp_path, model, "cuda").caller(), model, feeds) < 2e-6
    assert torch.backends.cuda.matmul.allow_tf32 and torch.backends.cudnn.allow_tf32
    assert 2e-6 < error_of(compiled(tmp_path, model, "cuda", "tfloat32").caller(), model, feeds) < 2e-3


@needs_cuda
@pytest.mark.parametrize("options", [{"compile": "on"}, {"cuda_graph": "off"}], ids=str)
def test_cuda_gives_the_same_compiled_and_op_by_op(tmp_path, options):
    stage = compiled(tmp_path, encoder(), "cuda", shapes={"ids": [1, 7], "mask": [1, 7]}, **options)
    assert error_of(stage.caller(), encoder(), TEXTS[::2]) < 1e-5
    with pytest.raises(IndexError):
        stage.caller()(TEXTS[0] | {"ids": np.full((1, 7), 50)})
