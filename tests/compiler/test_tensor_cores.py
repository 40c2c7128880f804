"""Generated GEMMs, convolutions and attention, at sizes that leave every tile ragged."""

import math
import re
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from helpers import Function, assert_matches, kinds, planned, stitch
from stitch_compiler.passes import wide_shuffles
from stitch_runtime import StitchError

ALWAYS = {"tensor_cores": "always"}


def test_gemms_take_in_what_comes_before_and_after(check):
    def function(m, x, y):
        hidden = F.gelu(m.up(x * 2 + 1))
        return m.down(hidden) + x, m.odd(x).transpose(0, 1).contiguous(), x @ y

    parts = {"up": nn.Linear(72, 200), "down": nn.Linear(200, 72), "odd": nn.Linear(72, 7)}
    generated = check(
        function, torch.randn(3, 25, 72), torch.randn(3, 72, 18), options=ALWAYS, **parts
    )
    assert kinds(generated.plan) == ["kernel"] * 5  # one for each GEMM, and one that packs y


def test_a_long_sum_with_few_results_gets_split_k(check):
    linear = nn.Linear(4096, 24)
    generated = check(
        lambda m, x: m.fc(x).tanh(), torch.randn(3, 6, 4096), options=ALWAYS, fc=linear
    )
    assert "{8, batch * 6, 24, 512}" in generated.in_numbers


def test_gemms_of_one_input_are_joined(check):
    def function(m, x):
        return m.query(x) @ m.key(x).mT, m.value(x).softmax(-1), m.unbiased(x).softmax(-1)

    parts = {name: nn.Linear(256, 160) for name in ("query", "key", "value")}
    parts["unbiased"] = nn.Linear(256, 8, bias=False)
    generated = check(function, torch.randn(4, 64, 256), batches=(1,), **parts)
    assert "{1, batch * 64, 480, 256}" in generated.in_numbers
    assert "unbiased" in [step.id for step in generated.plan.steps]


@pytest.mark.parametrize("tensor_cores", ["where faster", "always"])
def test_convolutions_that_begin_branches_are_joined(check, tensor_cores):
    def function(m, x):
        branches = [m.alone(x), m.wide(m.a(x).relu()), m.wider(m.b(x).relu())]
        return torch.cat(branches, 1), m.last(m.strided(x).relu())

    parts = {"alone": nn.Conv2d(12, 8, 1), "a": nn.Conv2d(12, 16, 1), "b": nn.Conv2d(12, 8, 1)}
    parts |= {"wide": nn.Conv2d(16, 8, 3, padding=1), "wider": nn.Conv2d(8, 4, 5, padding=2)}
    parts |= {"strided": nn.Conv2d(12, 8, 1, 2), "last": nn.Conv2d(8, 8, 1)}
    options = {"tensor_cores": tensor_cores, "tf32_convolutions": True}
    generated = check(function, torch.randn(2, 12, 7, 6), options=options, tolerance=2e-3, **parts)
    joined = re.findall(r'"(\w+):joined", \{batch, (\d+),', generated.cuda.read_text())
    assert joined == [("a", "24")]


@pytest.mark.parametrize(("width", "kind"), [(64, "matmul"), (256, "kernel"), (1024, "matmul")])
def test_few_rows_get_a_kernel_where_the_weights_are_light(width, kind):
    module = Function(lambda m, x: m.fc(x), fc=nn.Linear(width, width))
    assert kinds(planned(module, torch.randn(20, width))) == [kind]


def test_the_far_smaller_operand_is_the_packed_one(check):
    few, many = torch.randn(2, 12, 40), torch.randn(2, 40, 100)
    generated = check(lambda _, a, b: (a @ b).relu(), few, many, options=ALWAYS)
    assert "{batch, 100, 12, 40}" in generated.in_numbers


def test_patches_are_read_in_place(check):
    conv, x = nn.Conv2d(3, 24, 8, 8), torch.randn(2, 3, 16, 24)
    generated = check(lambda m, x: m.conv(x).flatten(2).mT + 1, x, options=ALWAYS, conv=conv)
    assert kinds(generated.plan) == ["kernel"]


def test_split_gemms_keep_float32s_accuracy_over_its_range(tmp_path, device, strict):
    module = Function(lambda m, x: m.linear(x), linear=nn.Linear(256, 32, bias=False))
    module.linear.weight *= torch.logspace(-10, 4, 32)[:, None]
    x = torch.randn(20, 256) * torch.logspace(-20, 30, 20)[:, None] * torch.logspace(-3, 0, 256)
    original, drop_in = stitch(tmp_path, module, x, options=ALWAYS).instances(device)
    x = x.to(device)
    weight = original.linear.weight.double()
    scale = x.double().abs() @ weight.abs().T
    assert ((drop_in(x) - x.double() @ weight.T).abs() / scale).max() < 3e-7
    x[3, 5], x[4, 6] = math.nan, math.inf
    assert torch.equal(drop_in(x).isfinite(), original(x).isfinite())


@pytest.mark.parametrize("tf32", [False, True])
def test_convolutions(check, tf32):
    def function(m, x):
        a = m.first(x[:, :3]).relu()
        joined = torch.cat([m.plain(a).relu(), F.silu(m.pointwise(m.norm(x).relu()))], 1)
        return m.grouped(joined), m.line(x[..., 0]), m.deep(x[:, :, None] * 1e-12) * 1e12

    generated = check(
        function,
        torch.randn(2, 24, 9, 7),
        options={**ALWAYS, "tf32_convolutions": tf32},
        tolerance=2e-3 if tf32 else 2e-5,
        batches=(1,),
        first=nn.Conv2d(3, 96, 5, padding=2),
        plain=nn.Conv2d(96, 20, 3, padding=1),
        norm=nn.BatchNorm2d(24),
        pointwise=nn.Conv2d(24, 12, 1),
        grouped=nn.Conv2d(32, 12, (3, 2), stride=2, dilation=(1, 2), groups=2),
        line=nn.Conv1d(24, 6, 3),
        deep=nn.Conv3d(24, 8, 3, padding=1, bias=False),
    )
    assert "convolution" not in kinds(generated.plan)
    assert generated.plan.needs == ["sm_80", "tf32"][: 1 + tf32]


TF32 = {**ALWAYS, "tf32_convolutions": True}


@pytest.mark.parametrize("precision", ["match", "fast"])
def test_direct_convolutions_take_in_what_comes_before_and_after(check, precision):
    def function(m, x):
        return (
            F.silu(m.plain(m.norm(x).relu())),
            F.max_pool2d(m.wide(x).relu(), 2),
            F.max_pool2d(m.grouped(x.flip(3)), (1, 2)),
            m.line(x.flatten(2)),
            F.max_pool3d(m.deep(x.view(-1, 16, 4, 13, 11)), 2),
            m.up(x),
            F.max_pool2d(m.stem(x[:, :3]), 2),
        )

    generated = check(
        function,
        torch.randn(2, 64, 13, 11),
        options=TF32,
        precision=precision,
        tolerance=2e-3 if precision == "match" else 2e-2,
        batches=(1,),
        norm=nn.BatchNorm2d(64),
        plain=nn.Conv2d(64, 20, 3, padding=1),
        wide=nn.Conv2d(64, 40, (5, 2), padding=(3, 0)),
        grouped=nn.Conv2d(64, 6, (1, 3), groups=2),
        line=nn.Conv1d(64, 7, 4, padding=2),
        deep=nn.Conv3d(16, 8, 3, padding=1),
        up=nn.ConvTranspose2d(64, 8, 3, 2),
        stem=nn.Conv2d(3, 8, (7, 5), 2, 3),
    )
    assert kinds(generated.plan) == ["kernel"] * 7
    assert generated.cuda.read_text().count("DirectConv<") == 7


def test_a_direct_convolution_with_few_results_gets_split_k(check):
    def function(m, x):
        return (m.conv(m.norm(x).relu()) + x[:, :24]).relu()

    parts = {"norm": nn.BatchNorm2d(160), "conv": nn.Conv2d(160, 24, 3, padding=1)}
    x = torch.randn(45, 160, 9, 9)  # for three splits, of which the last is partly past the end
    generated = check(function, x, options=TF32, tolerance=2e-3, batches=(1,), **parts)
    assert "{3, batch, 24, 64, {1, 9, 9}}" in generated.in_numbers


def test_a_direct_convolution_with_taps_across_its_results_fits_in_shared_memory(
    tmp_path, device, strict
):
    module = Function(lambda m, x: m.conv(x), conv=nn.Conv3d(16, 8, (7, 7, 1)))
    generated = stitch(tmp_path, module, torch.empty(128, 16, 7, 7, 192), options=TF32)
    assert "DirectConv<" in generated.cuda.read_text()
    original, drop_in = generated.instances(device)
    x = torch.randn(2, 16, 7, 7, 192).to(device)
    assert_matches(drop_in(x), original(x), 2e-3)


def test_a_direct_convolution_reads_along_whatever_is_contiguous(check):
    net = nn.Sequential(nn.Conv2d(32, 32, 3), nn.ReLU(), nn.Conv2d(32, 16, 3))
    x = torch.randn(2, 32, 9, 40)
    generated = check(lambda m, x: m.net(x), x, options=TF32, tolerance=2e-3, batches=(), net=net)
    assert re.findall(r"Along::(\w+)", generated.cuda.read_text()) == ["pixels", "channels"]


def test_a_direct_convolution_keeps_float32s_range_and_each_infinity_in_its_place(
    tmp_path, device, strict
):
    module = Function(lambda m, x: m.conv(x), conv=nn.Conv2d(96, 16, 3, padding=1, bias=False))
    x = torch.randn(4, 96, 9, 9) * torch.logspace(-20, 30, 4)[:, None, None, None]
    x[:2] *= torch.logspace(-4, 0, 96)[:, None, None]  # the scale must grow on the way
    generated = stitch(tmp_path, module, x, axes={("inputs[0]", 3): "width"}, options=TF32)
    original, drop_in = generated.instances(device)
    x[1, 5, 4, 4], x[2, 40, 0, 8] = math.inf, math.nan
    for given in (x, x.repeat(1, 1, 1, 3)):
        wanted = F.conv2d(given.double(), original.conv.weight.double().cpu(), padding=1)
        for got, want in zip(drop_in(given.to(device)).cpu(), wanted, strict=True):
            assert torch.equal(got.isfinite(), finite := want.isfinite())
            assert (got[finite] - want[finite]).norm() < 5e-4 * want[finite].norm()


@pytest.mark.parametrize("scale", [1e-8, 1, 1e8])
def test_a_generated_fast_gemm_keeps_eleven_bits_at_any_scale(check, scale):
    x, fc = torch.randn(2, 70, 192) * scale, nn.Linear(192, 48, bias=False)
    generated = check(
        lambda m, x: m.fc(x), x, tolerance=5e-4, precision="fast", options=ALWAYS, fc=fc
    )
    assert "MmaPrecision::float16" in generated.cuda.read_text() and generated.plan.needs == [
        "sm_80"
    ]


def test_fast_convolutions_keep_their_images_in_bfloat16(check):
    def function(m, x):
        first = m.first(x).relu()
        joined = torch.cat([first, m.depthwise(first)], 1)
        return m.last(F.max_pool2d(joined, 3, 1)).relu()

    parts = {"first": nn.Conv2d(8, 16, 3), "last": nn.Conv2d(32, 8, 3)}
    parts["depthwise"] = nn.Conv2d(16, 16, 3, padding=1, groups=16)
    x = torch.randn(2, 8, 9, 10)
    generated = check(
        function, x, batches=(), tolerance=2e-2, precision="fast", options=ALWAYS, **parts
    )
    assert "p.temp<float>" not in generated.cuda.read_text()


def test_a_module_that_relies_on_tf32_refuses_once_that_is_off(tmp_path, strict, monkeypatch):
    module = Function(lambda m, x: m.conv(x), conv=nn.Conv2d(8, 8, 1))
    x = torch.randn(2, 8, 4, 4)
    _, drop_in = stitch(tmp_path, module, x, options=ALWAYS).instances()
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with pytest.raises(StitchError, match="TF32 is off"):
        drop_in(x)


@pytest.mark.parametrize("tensor_cores", ["never", "always"])
def test_transposed_convolutions(check, tensor_cores):
    parts = {
        "doubles": nn.ConvTranspose2d(8, 12, 2, 2),
        "overlaps": nn.ConvTranspose2d(8, 4, 3, 2, 1, 1),
        "odd": nn.ConvTranspose2d(8, 6, (3, 5), (2, 3), (1, 0), groups=2),
        "unit": nn.ConvTranspose2d(8, 4, 3, padding=3, dilation=2, bias=False),
        "gaps": nn.ConvTranspose2d(8, 4, (3, 2), (2, 4), (1, 2), (0, 3), dilation=(2, 6)),
        "thin": nn.ConvTranspose2d(8, 8, 4, 2, 1, groups=8),
        "late": nn.ConvTranspose2d(8, 1, 4, 2, 1),
    }

    def function(m, x):
        return [getattr(m, name)(x).tanh() for name in parts], m.solid(x[:, :, None])

    options, solid = {"tensor_cores": tensor_cores}, nn.ConvTranspose3d(8, 2, 3, 2)
    check(function, torch.randn(2, 8, 5, 6), options=options, batches=(1,), solid=solid, **parts)


@pytest.mark.parametrize("skip_first", [True, False])
def test_a_transposed_convolution_writes_any_size_in_place(check, skip_first):
    def function(m, x):
        skip = partial(F.interpolate, size=(10, 11))
        return (skip(x) + m.up(x) if skip_first else m.up(x) + skip(x)).tanh()

    up = nn.ConvTranspose2d(8, 8, (4, 3), 2, 1)
    generated = check(function, torch.randn(2, 8, 5, 6), options=ALWAYS, up=up)
    assert kinds(generated.plan) == ["kernel"]
    assert "{1, batch * 36, 32, 32}" in generated.in_numbers, "four taps, for four places"


def test_a_wide_stride_is_gathered_from_planes(check, monkeypatch):
    monkeypatch.setattr(wide_shuffles, "MIN_ELEMENTS", 0)
    parts = {
        "gaps": nn.ConvTranspose2d(16, 16, 3, 5, 1, dilation=2),
        "tiles": nn.ConvTranspose2d(16, 16, 3, 3),
    }

    def function(m, x):
        return m.gaps(x).tanh(), m.tiles(x)

    generated = check(function, torch.randn(2, 16, 3, 4), options=ALWAYS, batches=(1,), **parts)
    assert kinds(generated.plan) == ["kernel"] * 4
    assert "w_inner" not in generated.cuda.read_text(), "a row of the result is one loop"


@pytest.mark.parametrize(
    ("stride", "size", "layout", "kernels"),
    [
        (4, 96, torch.contiguous_format, 2),
        (4, 96, torch.channels_last, 1),
        (4, 8, torch.contiguous_format, 1),
        (2, 192, torch.contiguous_format, 1),
    ],
)
def test_only_scattered_stores_get_a_second_kernel(stride, size, layout, kernels):
    up, x = nn.ConvTranspose2d(16, 16, stride, stride), torch.empty(1, 16, size, size)
    made = planned(up, x.to(memory_format=layout), options=ALWAYS)
    assert kinds(made) == ["kernel"] * kernels


def heads(x, count):
    return x.unflatten(-1, (count, -1)).transpose(1, 2)


def test_attention_by_hand(check):
    def function(m, x):
        q, k, v = (heads(part, 2) for part in m.qkv(x).chunk(3, -1))
        hidden = m.mask[:70, :70] == 0
        causal = (q @ k.transpose(-2, -1) * 0.2).masked_fill(hidden, -math.inf).softmax(-1) @ v
        rectified = (k @ q.transpose(-2, -1)).masked_fill(hidden, -math.inf).relu() @ v
        capped = (5 * (q @ v.transpose(-2, -1) / 5).tanh() + m.bias).softmax(-1) @ k[..., :10]
        return causal.transpose(1, 2).flatten(2), rectified, capped

    parts = {"qkv": nn.Linear(16, 144), "mask": torch.ones(80, 80).tril(), "bias": torch.randn(70)}
    generated = check(function, torch.randn(2, 70, 16) * 3, options=ALWAYS, batches=(1,), **parts)
    assert kinds(generated.plan).count("attention") == 3
    assert sum(step.id.endswith(":visible_keys") for step in generated.plan.steps) == 2


@pytest.mark.parametrize("tensor_cores", ["never", "always"])
def test_scaled_dot_product_attention(check, tensor_cores):
    def function(_, q, k, mask):
        attend, v = F.scaled_dot_product_attention, k.flip(2) + 1
        return (
            attend(q, k, v, enable_gqa=True, is_causal=True),
            attend(q[:, :2], k, v, mask[:, None], scale=0.5),
            attend(q[:, 0], k[:, 0], v[:, 0], mask.float()),
        )

    mask = torch.rand(2, 66, 132) > 0.5
    mask[:, 3] = False
    inputs = torch.randn(2, 4, 66, 128), torch.randn(2, 2, 132, 128), mask
    generated = check(function, *inputs, options={"tensor_cores": tensor_cores}, batches=(1,))
    assert kinds(generated.plan).count("attention") == 3 * (tensor_cores == "always")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_transformers_take_any_length(tmp_path, device, strict, dtype):
    def function(m, x):
        causal = F.scaled_dot_product_attention(*[heads(x, 2)] * 3, is_causal=True)
        return m.encoder(x), m.attention(x, x, x)[0], causal

    module = Function(
        function,
        encoder=nn.TransformerEncoderLayer(32, 2, 48, batch_first=True),
        attention=nn.MultiheadAttention(32, 4, batch_first=True),
    ).to(dtype)
    x = torch.randn(2, 20, 32).to(dtype)
    generated = stitch(tmp_path, module, x, axes={("inputs[0]", 1): "length"}, options=ALWAYS)
    assert kinds(generated.plan).count("attention") == 3
    original, drop_in = generated.instances(device)
    for shape in ((2, 20, 32), (3, 67, 32)):
        x = torch.randn(shape).to(device, dtype)
        assert_matches(drop_in(x), original(x))


def test_scores_that_are_also_returned_stay_in_memory():
    def function(_, x):
        weights = (x @ x.transpose(1, 2)).softmax(-1)
        return weights @ x, weights

    assert "attention" not in kinds(planned(Function(function), torch.randn(4, 128, 16)))


def test_only_large_float32_gemms_leave_the_library():
    def library_calls(rows, dtype=torch.float32, **options):
        linear = nn.Linear(1024, 1024).to(dtype)
        return kinds(planned(linear, torch.empty(rows, 1024, dtype=dtype), options=options))

    assert {*library_calls(512)} == {"kernel"}
    assert library_calls(20) == library_calls(512, torch.float16) == ["matmul"]
    assert library_calls(512, tf32_matmuls=True) == ["matmul"]


@pytest.mark.parametrize(
    ("channels", "size", "precision", "kind"),
    [
        (128, 56, "match", "kernel"),
        (128, 56, "fast", "convolution"),
        (32, 56, "fast", "kernel"),
        (512, 14, "match", "convolution"),  # its tiles would be a quarter empty
    ],
)
def test_who_runs_a_convolution_between_others(channels, size, precision, kind):
    net = nn.Sequential(*(nn.Conv2d(channels, channels, 3, padding=1) for _ in range(3)))
    made = planned(net, torch.empty(10, channels, size, size), precision=precision)
    assert next(step.kind for step in made.steps if step.id == "1") == kind
