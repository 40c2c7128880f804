"""float32 models whose matmuls may use TF32: in TF32 as they lie, or in float16 where bounded."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from helpers import Function, kinds, planned, randomised, stitch
from stitch_compiler.ir.tma_gemm import gemm_of
from stitch_compiler.passes import narrow_tf32
from stitch_runtime.errors import NotCompiledError

TF32 = {"hopper_sms": 132, "tf32_matmuls": True}
C, T = 32, 128


@pytest.fixture(autouse=True)
def small_and_allowed(monkeypatch):
    monkeypatch.setattr(narrow_tf32, "MIN_WORK", 0)
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    yield
    torch.backends.cuda.matmul.fp32_precision = before


def precisions(plan):
    return [gemm.precision for gemm in map(gemm_of, plan.graph.nodes) if gemm]


def layer(m, x):
    x = m.first(x)
    q, k, v = (f(x).unflatten(-1, (2, -1)).transpose(1, 2) for f in (m.q, m.k, m.v))
    x = m.second(x + m.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)))
    return x + m.down(F.gelu(m.up(x)))


def model(forward):
    parts = {name: nn.Linear(C, C) for name in ("q", "k", "v", "out", "up", "down")}
    parts |= {"first": nn.LayerNorm(C), "second": nn.LayerNorm(C), "table": torch.randn(T, C)}
    return randomised(Function(forward, **parts))


@torch.no_grad()
def test_bounded_operands_keep_tf32s_digits_at_any_scale_of_the_weights(tmp_path, device, strict):
    x = torch.randn(2, T, C)
    x[0, :9] += 100
    x[0, 9:20, 3] = 1e15
    made = stitch(tmp_path, model(lambda m, x: layer(m, x + m.table)), x, options=TF32)
    assert precisions(made.plan) == ["float16"] * 4 and "attention" in kinds(made.plan)
    assert "Pack" not in made.cuda.read_text() and "tf32_matmul" in made.plan.needs
    original, drop_in = made.instances(device)
    x = x.to(device)
    for _ in range(2):
        exact = copy.deepcopy(original).double()(x.double())
        assert ((drop_in(x) - exact).norm(dim=-1) / exact.norm(dim=-1)).max() < 2**-10
        for m in (original, drop_in):
            for small, large in ((m.q, m.k), (m.v, m.out), (m.down, m.up)):
                for name in ("weight", "bias")[: 1 + (large is m.k)]:
                    getattr(small, name).mul_(1e-9), getattr(large, name).mul_(1e9)
            m.v.bias.mul_(1e-9)


@torch.no_grad()
def test_rows_that_shrink_with_the_input_stay_in_tf32(tmp_path, device, strict):
    def forward(m, x):
        return m.down(F.relu(m.up(m.first(x)))) + x

    module, x = model(forward), torch.randn(70, C) * 1e-20
    for part in (module.first, module.up, module.down):
        part.bias.zero_()
    made = stitch(tmp_path, module, x, options=TF32)
    assert precisions(made.plan) == ["tf32"] * 2
    original, drop_in = made.instances(device)
    exact = original.double()(x.to(device).double())
    assert (drop_in(x.to(device)) - exact).norm() < 2**-10 * exact.norm()
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    with pytest.raises(NotCompiledError, match="TF32 is off for matmuls"):
        drop_in(x.to(device))


@pytest.mark.parametrize(
    "between", [torch.exp, lambda y: y * y, lambda y: 1 / y, lambda y: y.cumsum(-1)]
)
def test_what_has_no_close_bound_stays_in_tf32(between):
    module = model(lambda m, x: m.down(between(m.up(m.first(x + m.table)))))
    assert precisions(planned(module, torch.empty(1, T, C), options=TF32)) == ["float16", "tf32"]
