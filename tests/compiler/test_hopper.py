"""16-bit GEMMs and attention by TMA: when the compiler chooses them, and that they are right."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from helpers import Function, assert_matches, kinds, planned, stitch
from stitch_agents.coder.edits import screen
from stitch_agents.verifier import symbols
from stitch_compiler.ir.contractions import contractions
from stitch_compiler.ir.graph import Compute
from stitch_compiler.ir.in_place import ShortAttention, TmaAttention
from stitch_compiler.ir.tma_gemm import TmaGemm
from stitch_runtime import build

HOPPER = {"hopper_sms": 132}
FEW_SMS = {"hopper_sms": 1}
"""With which no attention counts as short."""
BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def plain_reference():
    """PyTorch's fused kernels differ among themselves on masked rows and huge scores."""
    with sdpa_kernel(SDPBackend.MATH):
        yield


def found(plan, kind):
    kernels = (node for node in plan.graph.nodes if isinstance(node, Compute))
    return [[part for part in contractions(k.body) if isinstance(part, kind)] for k in kernels]


def gemms(plan):
    """For each TMA kernel, the number of its projections."""
    return [len(own[0].weights) for own in found(plan, TmaGemm) if own]


def attentions(plan, kind=TmaAttention):
    return [attention for own in found(plan, kind) for attention in own]


def linear(k, n, dtype=BF16, **more):
    return nn.Linear(k, n, dtype=dtype, **more)


def heads(x, count):
    return x.unflatten(-1, (count, -1)).transpose(1, 2)


def test_epilogues(check):
    def forward(m, x):
        gate, up = m.both(x).chunk(2, -1)
        return (
            F.gelu(m.a(x)),
            F.silu(m.gate(x)) * m.up(x),
            F.gelu(gate, approximate="tanh") * up,
            (m.square(x) + x).clamp(-1, 1) @ m.last,
            heads(torch.sigmoid(x @ m.turned.T), 3).float().contiguous(),
        )

    layers = {name: linear(72, 136, bias=name != "up") for name in ("a", "gate", "up")}
    layers |= {"both": linear(72, 80), "square": linear(72, 72)}
    weights = {"last": torch.randn(72, 24).to(BF16), "turned": torch.randn(48, 72).to(BF16) / 8}
    x = torch.randn(3, 35, 72).to(BF16)
    made = check(forward, x, options=HOPPER, tolerance=1e-2, **layers, **weights)
    assert sorted(gemms(made.plan)) == [1, 1, 1, 2, 2]
    assert kinds(made.plan).count("matmul") == 1
    text = made.cuda.read_text()
    assert "gelu_16bit(" in text and "gelu_tanh_16bit(" in text and "erf(" not in text


def test_stems_with_many_filters_are_matmuls_of_their_patches(check):
    def forward(m, audio, image):
        return m.second(F.gelu(m.first(audio))).relu(), m.patches(image).flatten(2).mT + 1

    layers = {"first": nn.Conv1d(4, 48, 1), "second": nn.Conv1d(48, 384, 3, 2, 2, dilation=2)}
    layers |= {"patches": nn.Conv2d(3, 384, 8, 8)}
    audio, image = torch.randn(2, 4, 41).half(), torch.randn(2, 3, 24, 35).half()
    layers = {name: layer.half() for name, layer in layers.items()}
    made = check(forward, audio, image, options=HOPPER, batches=(1,), **layers)
    assert gemms(made.plan) == [1, 1]


def rotated(x, angle):
    a, b = x.chunk(2, -1)
    return x * angle.cos() + torch.cat([-b, a], -1) * angle.sin()


def test_causal_grouped_attention_with_rope_on_joined_projections(check):
    def forward(m, x):
        q, k, v = heads(m.q(x), 2), heads(m.k(x), 1), heads(m.v(x), 1)
        q, k = rotated(q, m.angle), rotated(k, m.angle)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    half = torch.half
    layers = {"q": linear(40, 160, half), "k": linear(40, 80, half, bias=False)}
    layers |= {"v": linear(40, 80, half), "angle": torch.randn(391, 80).half()}
    made = check(forward, torch.randn(2, 391, 40).half(), options=HOPPER, batches=(1,), **layers)
    assert gemms(made.plan) == [3] and len(attentions(made.plan)) == 1
    assert kinds(made.plan) == ["kernel", "kernel", "kernel", "attention"]
    assert "Mask::skips_tiles" in made.cuda.read_text()
    for target in (build.HOST, "sm_90"):
        compiled = build.compile_unit(made.cuda, target)
        needed = symbols._symbols(compiled, "--undefined-only")
        assert needed and screen.foreign_symbols(needed, on_host=target == build.HOST) == []


def test_masks_are_tabulated_once_for_all_layers(check):
    def forward(m, x, keep, bias):
        x = heads(x, 2)
        for _ in range(2):
            x = F.scaled_dot_product_attention(x, x * 0.5, x, keep[:, None])
        # A row that a finite mask covers whole weighs all keys alike.
        return x, (x @ x.mT / 4 + bias[:, None, None]).softmax(-1) @ x

    position = torch.arange(300)
    keep = (position < torch.tensor([290, 140])[:, None, None]) & (
        position <= position[:, None] + 99
    )
    keep[0, 7] = keep[0, 200, 3] = False
    bias = torch.finfo(BF16).min * (position >= torch.tensor([[0], [200]])).to(BF16)
    x = torch.randn(2, 300, 32).to(BF16)
    made = check(forward, x, keep, bias, options=HOPPER, batches=(1,))
    first, second, third = attentions(made.plan)
    assert first.visible_keys.value is second.visible_keys.value
    assert first.plain_keys.value is second.plain_keys.value is not third.plain_keys.value
    assert (first.scale.value, third.scale.value) == (0.125, 0.25)


def test_a_padding_mask_is_read_before_it_is_repeated(check):
    def forward(m, x, keep):
        x = heads(x, 2)
        keep = (keep[:, None, None] > 0) & (torch.arange(100, device=x.device)[:, None] >= 0)
        for _ in range(3):
            x = F.scaled_dot_product_attention(x, x, x, keep)
        return x

    keep = (torch.arange(100) < torch.tensor([[90], [33]])).long()
    made = check(forward, torch.randn(2, 100, 32).to(BF16), keep, options=FEW_SMS, batches=())
    assert len(attentions(made.plan)) == 3
    assert all(step.node.out.shape[-2:] != (100, 100) for step in made.plan.steps)


def test_scores_that_rise_and_fall_from_tile_to_tile(check):
    """The second tile's are from 12 below to 36 above the first's, and the third's are between."""
    q, k, v = (torch.randn(1, 2, count, 16) for count in (256, 384, 384))
    q[..., 0] = torch.linspace(-12, 36, 256)
    k[..., 0] = torch.tensor([0, 4.0, 2.0]).repeat_interleave(128)
    attend = F.scaled_dot_product_attention
    made = check(lambda m, *x: attend(*x), q.half(), k.half(), v.half(), options=HOPPER, batches=())
    assert len(attentions(made.plan)) == 1


@pytest.mark.parametrize(("before", "is_causal"), [(-1, True), (-2, False)])
def test_positions_that_count_up_hold_no_packed_sequences(before, is_causal):
    def forward(m, x):
        positions = torch.arange(300).expand(x.shape[0], -1)
        jumps = positions.diff(prepend=positions[:, :1] + before) != 1
        own = jumps.cumsum(-1)[torch.arange(x.shape[0])]
        keep = (own[:, :, None] == own[:, None]) & (positions[:, None] <= positions[..., None])
        return F.scaled_dot_product_attention(x, x, x, keep[:, None])

    plan = planned(Function(forward), torch.randn(2, 2, 300, 16).to(BF16), options=HOPPER)
    assert (kinds(plan) == ["attention"]) == is_causal


def test_heads_of_up_to_256(check):
    """TMA cannot read the last V, so that attention has the kernel of other GPUs."""

    def forward(m, x, turned):
        attend = F.scaled_dot_product_attention
        narrower = attend(x[..., :192], x[..., 64:], x[..., :136])
        return attend(x, x, x, is_causal=True), narrower, attend(x, x, turned.mT)

    x, turned = torch.randn(1, 1, 184, 256).to(BF16) / 2, torch.randn(1, 1, 256, 184).to(BF16)
    made = check(forward, x, turned, options=HOPPER, batches=(), tolerance=1e-2)
    assert len(attentions(made.plan)) == 2 and kinds(made.plan).count("attention") == 3


def test_huge_scores_and_a_cap(check):
    def forward(m, q, k):
        capped = (torch.tanh(q @ k.mT / 30) * 3).softmax(-1) @ k
        return capped, F.scaled_dot_product_attention(q, k, k)

    q, k = (torch.randn(2, 2, count, 24).to(BF16) for count in (70, 256))
    q[:, :, :9] *= 1e12
    made = check(forward, q, k, options=FEW_SMS, batches=(1,))
    assert len(attentions(made.plan)) == 2


def test_short_attentions(check):
    """Of whole and ragged tiles. Masks hide a warp's keys, or a row's, and some scores are huge."""

    def forward(m, x, keep, bias):
        attend, wide = F.scaled_dot_product_attention, x[..., :77, :]
        q, k = x[..., :64], x[..., :1, :, 64:]
        narrow = (x[..., :35, :24] @ x[..., :24].mT + bias).softmax(-1) @ x[..., 8:48]
        grouped = attend(q, k, k, keep, enable_gqa=True)
        return grouped, narrow, attend(wide, wide, wide, is_causal=True)

    x, position = torch.randn(2, 2, 128, 128).to(BF16) / 2, torch.arange(128)
    x[:, :, 3, :8] *= 1e12
    keep = (position < torch.tensor([40, 0])[:, None, None, None]).contiguous()
    bias = torch.finfo(BF16).min * (~keep).to(BF16)
    made = check(forward, x, keep, bias, options=HOPPER, batches=(1,))
    assert len(attentions(made.plan, ShortAttention)) == 3


@pytest.mark.parametrize(("rows", "tile"), [(197, (256, 64)), (370, (192, 128))])
def test_tiles_of_several_warpgroups(tmp_path, device, strict, rows, tile):
    def forward(m, x):
        return F.scaled_dot_product_attention(*x.unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4))

    x = torch.randn(2, rows, 96).to(BF16)
    made = stitch(tmp_path, Function(forward), x, options={"hopper_sms": 4})
    assert [attention.tile for attention in attentions(made.plan)] == [tile]
    original, drop_in = made.instances(device)
    assert_matches(drop_in(x.to(device)), original(x.to(device)))


def test_a_length_that_is_set_at_run_time(tmp_path, device, strict):
    def forward(m, x):
        q, k, v = (heads(layer(x), 2) for layer in (m.q, m.k, m.v))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    module, x = (
        Function(forward, **{name: linear(32, 32) for name in "qkv"}),
        torch.randn(2, 270, 32),
    )
    made = stitch(tmp_path, module, x.to(BF16), axes={("inputs[0]", 1): "length"}, options=HOPPER)
    assert len(attentions(made.plan)) == 1
    original, drop_in = made.instances(device)
    for shape in [(1, 131, 32), (3, 3, 32), *[(9, 1100, 32)] * (device == "cuda")]:
        x = torch.randn(shape, dtype=BF16, device=device)
        assert_matches(drop_in(x), original(x))


def mlp(m, x):
    return m.down(F.gelu(m.up(x))) + x


@pytest.mark.parametrize(
    ("options", "dtype", "width", "wanted"),
    [
        (HOPPER, BF16, 768, [1, 1]),
        ({}, BF16, 768, []),
        (HOPPER | {"tf32_matmuls": True}, torch.float32, 768, [1, 1]),
        (HOPPER, BF16, 764, []),
    ],
)
def test_only_what_tma_can_read_on_hopper_leaves_the_library(options, dtype, width, wanted):
    layers = {"up": linear(width, 3072, dtype), "down": linear(3072, width, dtype)}
    plan = planned(Function(mlp, **layers), torch.empty(4096, width, dtype=dtype), options=options)
    assert gemms(plan) == wanted and kinds(plan).count("matmul") == 2 - len(wanted)


def test_a_matmul_that_the_library_splits_stays_there():
    module = Function(lambda m, x: F.gelu(m.fc(x)), fc=linear(1 << 15, 64))
    assert gemms(planned(module, torch.empty(64, 1 << 15, dtype=BF16), options=HOPPER)) == []


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: F.gelu(m.fc(x)).T.contiguous(),
        lambda m, x: (F.gelu(y := m.fc(x)), y.sum(0)),
        lambda m, x: F.gelu(m.fc(x))[:, :32] * 2,
        lambda m, x: F.gelu(m.fc(x)).flip(1),
        lambda m, x: F.pad(m.fc(x)[1:], (0, 0, 1, 0)),
    ],
)
def test_what_does_not_follow_the_tiles_is_no_epilogue(function):
    module = Function(function, fc=linear(64, 64))
    plan = planned(module, torch.empty(64, 64, dtype=BF16), options=HOPPER)
    assert isinstance(plan.steps[0].node.body, TmaGemm) and len(plan.steps) > 1


@pytest.mark.parametrize("rows", [128, 8192])
def test_other_batch_sizes_get_tiles_of_their_own(rows):
    module = Function(lambda m, x: F.gelu(m.fc(x)), fc=linear(768, 768))
    plan = planned(module, torch.empty(rows // 128, 128, 768, dtype=BF16), options=HOPPER)
    ((gemm,),) = found(plan, TmaGemm)
    areas = [tile.m * tile.n for tile in gemm.tiles]
    assert areas[0] <= 64 * 64 < areas[-1] and gemm.tiles[-1].most_rows is None
