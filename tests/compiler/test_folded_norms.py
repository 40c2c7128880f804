"""Norms and RoPE in the epilogues of Hopper's GEMMs: which are folded, and how exact they stay."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from helpers import Function, kinds, planned, randomised, stitch
from stitch_compiler.emit.cuda import cuda_text
from stitch_compiler.ir.tma_gemm import gemm_of

HOPPER = {"hopper_sms": 132}
BF16 = torch.bfloat16
C = 72


def stages(plan):
    gemms = filter(None, map(gemm_of, plan.graph.nodes))
    return [[s.function for s in g.stages if s.function != "prefetch_columns"] for g in gemms]


def pre_norm(m, x):
    x = x + m.first(F.hardtanh(x))
    return x + m.down(F.gelu(m.up(m.norm(x))))


def post_norm(m, x):
    x = m.norm(x + m.first(F.hardtanh(x)))
    return x + m.down(F.gelu(m.up(x)))


def gated(m, x):
    x = x + m.first(F.hardtanh(x))
    y = m.norm(x)
    return m.down(F.silu(m.gate(y)) * m.up(y))


def block(forward, norm, dtype):
    sizes = {"first": (C, C), "up": (C, 328), "gate": (C, 328), "down": (328, C)}
    layers = {name: nn.Linear(*size) for name, size in sizes.items()}
    return randomised(Function(forward, norm=norm(C), **layers)).to(dtype)


def rows(dtype):
    """Plain; with a large mean; with an outlier; all alike; tiny; and near float16's limit."""
    x = torch.randn(6, 8, C)
    x[1] += 200
    x[2, range(8), range(8)] = 3000
    x[3] = 77
    x[4] *= 1e-3
    x[5, :, ::9] = 60_000
    return x.to(dtype)


def errors(result, exact):
    return (result.double() - exact).flatten(1).norm(dim=1) / exact.flatten(1).norm(dim=1)


@pytest.mark.parametrize(
    ("forward", "norm", "dtype", "last"),
    [
        (pre_norm, nn.LayerNorm, BF16, "add_residual"),
        (post_norm, nn.LayerNorm, torch.half, "add_normalised"),
        (gated, nn.RMSNorm, BF16, "add_bias"),
    ],
)
@torch.no_grad()
def test_a_folded_norm_is_as_exact_as_eager(tmp_path, device, strict, forward, norm, dtype, last):
    x = rows(dtype)
    made = stitch(tmp_path, block(forward, norm, dtype), x, options=HOPPER)
    assert kinds(made.plan) == ["kernel"] * 4 and stages(made.plan)[-1][-1] == last
    prepared = [step.node.out for step in made.plan.steps if step.kind == "prepare"]
    assert all(value.rank == 1 for value in prepared)
    original, drop_in = made.instances(device)
    x = x.to(device)
    # Then with a branch of zero, which leaves eager's sum exact, and a gamma that could overflow.
    for _ in range(2):
        exact = copy.deepcopy(original).double()(x.double())
        assert (errors(drop_in(x), exact) <= 1.5 * errors(original(x), exact) + 1e-5).all()
        for module in (original, drop_in):
            module.first.weight.zero_(), module.first.bias.zero_(), module.norm.weight.mul_(30)
    x[0, 0, 0], x[0, 1, 5] = torch.nan, torch.inf
    assert torch.equal(drop_in(x).isnan(), original(x).isnan())


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: (m.up(y := m.norm(m.first(x))), y),
        lambda m, x: m.up(y := m.norm(m.first(x))).sum() + y.sum(),
        lambda m, x: m.up(m.norm(m.first(x).tanh())),
        lambda m, x: m.up(m.norm(m.first(x)) * x[..., :1]),
        lambda m, x: m.up(F.layer_norm(m.first(x), (8, C))),
        lambda m, x: m.up(m.norm(m.first(x).roll(1, -1))),
    ],
)
def test_a_norm_that_is_more_than_that_keeps_its_kernel(forward):
    plan = planned(block(forward, nn.LayerNorm, BF16), rows(BF16), options=HOPPER)
    assert stages(plan) and not any("take_statistics" in own for own in stages(plan))


def rotated(x, cos, sin):
    a, b = x.chunk(2, -1)
    return x * cos + torch.cat([-b, a], -1) * sin


def test_rope_is_left_to_the_gemm(check):
    def forward(m, x):
        q, k, v = (f(x).unflatten(-1, (-1, 64)).transpose(1, 2) for f in (m.q, m.k, m.v))
        q, k = (rotated(each, m.cos, m.sin) for each in (q, k))
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    layers = {
        name: nn.Linear(40, n, dtype=BF16) for name, n in zip("qkv", (128, 64, 64), strict=True)
    }
    tables = {name: torch.randn(99, 64).to(BF16) for name in ("cos", "sin")}
    x = torch.randn(2, 99, 40).to(BF16)
    made = check(forward, x, options=HOPPER, batches=(1,), **layers, **tables)
    assert kinds(made.plan) == ["kernel", "attention"]
    assert stages(made.plan) == [["add_bias", "rotate_heads"]]


def test_what_is_left_of_rope_for_a_cache_is_called_a_copy():
    def forward(m, x):
        q, k, v = (f(x).unflatten(-1, (-1, 64)).transpose(1, 2) for f in (m.q, m.k, m.v))
        q, k = (rotated(each, m.cos, m.sin) for each in (q, k))
        return F.scaled_dot_product_attention(q, k, v), k.contiguous()

    layers = {name: nn.Linear(40, 128, dtype=BF16) for name in "qkv"}
    tables = {name: torch.randn(99, 64).to(BF16) for name in ("cos", "sin")}
    x = torch.randn(2, 99, 40).to(BF16)
    made = planned(Function(forward, **layers, **tables), x, options=HOPPER)
    text = cuda_text(made, "case_cuda.py", ("case.py", "Case"))
    assert "void copy_kernel(" in text and "mul_neg_cat" not in text
