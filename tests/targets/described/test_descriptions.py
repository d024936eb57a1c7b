import pytest

from graphfit import InputError
from graphfit.placing.study import Study
from graphfit.rewrite.testing import parse
from graphfit.targets.registry import default_registry, shipped
from tests.models import weights

EXAMPLE = """
name = "example-npu"
static_shapes = true
memory_mib = 8

[cost]
source = "datasheet"
peak_gops = { int8 = 2000 }
launch_us = 40
host_link_gb_per_s = 4.0

[ops]
Conv = { dtypes = ["int8"], max_kernel = 7, max_stride = 2, fuses = ["Relu", "Clip"] }
MatMul = { dtypes = ["int8"], constant_inputs = [1] }
Add = { dtypes = ["int8"], max_rank = 4 }
"""


def target(tmp_path, text, name="npu.toml", encoding="utf-8"):
    (tmp_path / name).write_text(text, encoding)
    return default_registry().find(tmp_path / name)


def op(body, x="[1,4,16,16]", precision="float32"):
    arrays = {"w": weights(8, 4, 3, 3), "b": weights(8), "d": weights(8, 1, 3, 3), "m": weights(16, 2)}
    [unit] = Study(parse(f"g (float{x} x) => (float[] y) {{ y = {body} }}", **arrays), {}).units
    return unit.op._replace(precision=precision)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_datasheet_gives_microseconds(tmp_path, encoding):
    npu, conv = target(tmp_path, EXAMPLE, encoding=encoding), op("Conv(x, w)", precision="int8")
    assert (npu.unit, npu.launch, npu.transfer_cost(8000), npu.precisions()) == ("us", 40, 2, ("int8",))
    assert npu.op_refusal(conv) is None
    assert npu.op_cost(conv) == pytest.approx(2 * 8 * 14 * 14 * 36 / 2e6)


@pytest.mark.parametrize(
    ("entry", "body", "reason"),
    [
        ("Conv = true", "Sin(x)", "Sin is not supported"),
        ("SIN = true", "Sin(x)", "Sin is not supported (the entry SIN does not name it)"),
        ('Sin.dtypes = ["int8"]', "Sin(x)", "Sin in float32 is not supported, only in int8"),
        ("Sin.max_rank = 3", "Sin(x)", "Sin rank 4 exceeds 3"),
        ("Sin.min_rank = 5", "Sin(x)", "Sin rank 4 is below 5"),
        ("Sin.max_dim = 8", "Sin(x)", "Sin size 16 exceeds 8"),
        ("Conv.max_channels = 4", "Conv(x, w)", "Conv channels 8 exceeds 4"),
        ("Concat.max_batch = 1", "Concat<axis = 0>(x, x)", "Concat batch 2 exceeds 1"),
        ("Conv.max_stride = 2", "Conv<strides = [1, 4]>(x, w)", "Conv stride 4 exceeds 2"),
        ("Conv.max_kernel = 3", "Conv<dilations = [2, 1]>(x, w)", "Conv kernel 5 exceeds 3"),
        ("Conv.max_dilation = 1", "Conv<dilations = [2, 1]>(x, w)", "Conv dilation 2 exceeds 1"),
        (
            "MaxPool.max_kernel_area = 5",
            "MaxPool<kernel_shape = [2, 3]>(x)",
            "MaxPool kernel area 6 exceeds 5",
        ),
        ("Conv.max_depth_multiplier = 1", "Conv<group = 4>(x, d)", "Conv depth multiplier 2 exceeds 1"),
        ("Conv = true\nDepthwiseConv = false", "Conv<group = 4>(x, d)", "DepthwiseConv is not supported"),
        ("Conv.needs_bias = true", "Conv(x, w)", "Conv has no bias"),
        ("MatMul.constant_inputs = [1]", "MatMul(x, x)", "MatMul input 1 is not a constant"),
        ("Softmax.attributes.axis = [-1]", "Softmax<axis = 1>(x)", "Softmax axis 1 is not supported"),
        ("Sin.max_rank = 4\n[limits]\nmax_rank = 1", "Sin(x)", None),
    ],
)
def test_each_limit_gives_its_reason(tmp_path, entry, body, reason):
    assert target(tmp_path, f'name = "n"\n[cost]\nop = 1\n[ops]\n{entry}').op_refusal(op(body)) == reason


def test_a_malformed_window_is_judged_by_what_it_has(tmp_path):
    conv = op("Conv(x, w, b)")._replace(precision="int8", kernel=(9,), dilations=(1, 1))
    assert "kernel 9 exceeds 7" in target(tmp_path, EXAMPLE).op_refusal(conv)


def test_fixed_sizes_and_memory(tmp_path):
    npu = target(tmp_path, EXAMPLE)
    assert "not fixed" in npu.op_refusal(op("Add(x, x)", "[N,4]", "int8"))
    assert "8 MiB" in npu.op_refusal(op("Add(x, x)", "[4096,1024]", "int8"))


def test_tacs_own_costs():
    cpu, gpu, nnapi = map(shipped, ("cpu", "gpu", "nnapi"))
    conv, count = op("Conv(x, w, b)"), 2 * 288 * 14 * 14 + 8 * 14 * 14
    assert [each.op_cost(conv) for each in (cpu, gpu, nnapi)] == pytest.approx([count, count / 5, count / 5])
    assert cpu.op_cost(conv._replace(precision="int8")) == pytest.approx(0.3 * count)
    assert [cpu.op_cost(op(body)) for body in ("Add(x, x)", "Concat<axis = 1>(x, x)")] == [1024, 1024]
    assert [each.op_cost(op("Softmax(x)")) for each in (cpu, gpu, nnapi)] == [1e6, 0, 2e5]
    assert [cpu.op_cost(op(body)) for body in ("MatMul(x, m)", "MatMul(x, x)")] == [2 * 1024 * 2, 1e6]
    assert gpu.op_refusal(op("Sub(x, x)")) and gpu.op_refusal(conv._replace(precision="int8"))
    assert (gpu.transfer_cost(100), gpu.conversion_cost(100)) == (510, 200)


def test_a_target_extends_a_file_or_a_shipped_one(tmp_path):
    target(tmp_path, EXAMPLE, "base.toml")
    npu = target(tmp_path, 'name = "v2"\nextends = "base.toml"\n[ops]\nConv.max_stride = 4\nAdd = false')
    conv = npu.description.ops["Conv"]
    assert (npu.launch, conv.max_stride, conv.max_kernel, npu.description.ops["Add"]) == (40, 4, 7, False)
    assert (
        target(tmp_path, 'name = "g2"\nextends = "gpu"\nops.Sub = true').op_refusal(op("Sub(x, x)")) is None
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        pytest.param("= 8", "= " + "[" * 5000, "too deeply", id="brackets"),
        ("Add =", "Conv =", "`Conv = .* Give each key once"),
        ("max_rank", "max_rnak", "ops.Add: Unknown key `max_rnak`"),
        ("max_rank = 4", "max_rank = -1", "ops.Add.max_rank: Expected `int` >= 0"),
        ("memory_mib", "memory", "Unknown key `memory`"),
        ("launch_us = 40", "launch_us = inf", "cost.launch_us"),
        ("launch_us = 40", "launch_us = nan", "cost.launch_us"),
        ("int8 = 2000", "int8 = 0", "cost.peak_gops"),
        ("int8 = 2000", "i8 = 1", "cost.peak_gops: There is no type 'i8'"),
        ("Add =", "add =", "ops: There is no op 'add'. Perhaps: Add"),
        ("MatMul =", "MATMUL =", "ops: There is no op 'MATMUL'. Perhaps: MatMul"),
        ('"Relu"', '"Rleu"', "ops.Conv.fuses"),
        ('["int8"], max_rank', '["float"], max_rank', "ops.Add.dtypes: .* float32"),
        ("peak_gops = { int8 = 2000 }", "", "ops.Conv has no cost"),
        ('source = "datasheet"', 'unit = "cycles"', "cost.peak_gops gives a time"),
        ('name = "example-npu"', "", "Missing key `name`"),
        ("memory_mib = 8", 'extends = "npu.toml"', "extends: .* leads back"),
        ("memory_mib = 8", 'extends = "gpux"', "extends: .* Perhaps: gpu"),
    ],
)
def test_an_error_names_the_file_and_the_key(tmp_path, old, new, message):
    with pytest.raises(InputError, match=f"npu.toml.*{message}"):
        target(tmp_path, EXAMPLE.replace(old, new))
