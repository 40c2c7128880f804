"""Matmuls of a few rows: when they become GEMVs, what those take in, and that they are right."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from helpers import Function, assert_compiles, assert_matches, kinds, planned, stitch
from stitch_compiler.ir import expr
from stitch_compiler.ir.gemv import gemvs
from stitch_compiler.ir.graph import Compute

BF16 = torch.bfloat16


@pytest.fixture
def small_weights(monkeypatch):
    monkeypatch.setattr("stitch_compiler.passes.gemv.MIN_WEIGHTS", 1)


def launches(plan):
    """For each GEMV kernel: the matrices of each of its results, and whether it holds a norm."""
    found = (gemvs(node.body) for node in plan.graph.nodes if isinstance(node, Compute))
    return sorted(
        ([len(gemv.matrices) for gemv in own], bool(expr.reductions(own[0].body)))
        for own in found
        if own
    )


def every_fusion(m, x):
    h = m.rms(x)
    q, k, v = m.q(h), m.k(h), m.v(h)
    x = x + m.out(q * torch.cat([k, v], -1).softmax(-1))
    h = m.layer_norm(x)
    gate, up = m.both(x).chunk(2, -1)
    return (
        m.down(F.silu(m.gate(h)) * m.up(h)),
        F.gelu(gate) * up,
        torch.addmm(m.shift, x, m.by_columns).relu(),
        (x @ m.by_rows[3:].T).float(),
    )


def layers(dtype, width=192, hidden=2112):
    sizes = {"q": 128, "k": 40, "v": 88, "both": 96, "gate": hidden, "up": hidden}
    made = {name: nn.Linear(width, n, bias=name not in ("k", "up")) for name, n in sizes.items()}
    made |= {"out": nn.Linear(128, width), "down": nn.Linear(hidden, 21)}
    made |= {"rms": nn.RMSNorm(width), "layer_norm": nn.LayerNorm(width), "shift": torch.randn(38)}
    made |= {"by_columns": torch.randn(width, 38), "by_rows": torch.randn(20, width)}
    return {name: part.to(dtype) for name, part in made.items()}


def test_every_fusion_for_any_count_of_rows(check, small_weights):
    x = torch.randn(3, 192).to(BF16) + 1
    made = check(every_fusion, x, batches=(11,), tolerance=2e-2, **layers(BF16))
    with_norms = [([1], True), ([1, 1], True), ([3], True)]
    assert launches(made.plan) == sorted([*[([1], False)] * 3, ([1, 1], False), *with_norms])
    assert kinds(made.plan) == ["kernel"] * 7 and "evict_first" not in made.cuda.read_text()


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 2, 5, 16])
@pytest.mark.parametrize("dtype", [BF16, torch.half, torch.float32])
def test_every_fusion_on_a_gpu(rows, dtype, tmp_path, strict, small_weights):
    module = Function(lambda m, x: every_fusion(m, x.view(rows, -1)), **layers(dtype, 1088, 9280))
    x = torch.randn(1, rows * 1088).to(dtype)
    original, drop_in = stitch(tmp_path, module, x).instances("cuda")
    assert_matches(drop_in(x.cuda()), original(x.cuda()), 2e-2 if dtype.itemsize == 2 else 1e-5)


def test_float32_keeps_its_accuracy_and_its_infinities(
    tmp_path, device, strict, small_weights, monkeypatch
):
    monkeypatch.setattr("stitch_compiler.tuning.gemv_tiles.L2_BYTES", 1 << 16)
    monkeypatch.setattr("stitch_compiler.passes.gemv.MAX_FLOAT32_ROWS", 16)
    parts = {"fc": nn.Linear(2080, 24), "by_columns": torch.randn(1024, 18)}
    module = Function(
        lambda m, x: (m.fc(x.view(12, -1)), x.view(12, -1)[:, 1:2049:2] @ m.by_columns), **parts
    )
    x = torch.randn(12, 2080) * torch.logspace(-20, 20, 12)[:, None]
    x[3, 7], x[4, 9] = torch.inf, torch.nan
    made = stitch(tmp_path, module, x := x.view(1, -1))
    assert len(launches(made.plan)) == 2 and "evict_first" in made.cuda.read_text()
    original, drop_in = made.instances(device)
    truths = original.double()(x.to(device).double())
    for got, truth in zip(drop_in(x.to(device)), truths, strict=True):
        for row, true_row in zip(got, truth.float(), strict=True):
            assert_matches(row, true_row, 1e-6)
    assert_compiles(made.cuda, "sm_90")


@pytest.mark.parametrize(
    ("shape", "dtype", "axes", "options", "is_gemv"),
    [
        ((16, 256), torch.half, None, {}, True),
        ((17, 256), torch.half, None, {}, False),
        ((8, 256), torch.float, None, {}, True),
        ((1, 4, 256), torch.float, {("inputs[0]", 1): "length"}, {}, False),  # a prompt may be long
        ((2, 256), torch.float, None, {"tensor_cores": "never"}, False),
    ],
)
def test_only_rows_that_stay_few(shape, dtype, axes, options, is_gemv):
    module = Function(lambda m, x: m.fc(x), fc=nn.Linear(256, 256, dtype=dtype))
    made = planned(module, torch.randn(shape, dtype=dtype), axes=axes, options=options)
    assert bool(launches(made)) == is_gemv
    assert not is_gemv or [step.kind for step in made.steps] == ["kernel"]  # no copy of the weights


def test_fast_streams_weights_of_half_the_size():
    module = Function(lambda m, x: m.fc(x).tanh(), fc=nn.Linear(256, 256))
    made = planned(module, torch.randn(2, 256), precision="fast")
    (gemv,) = gemvs(made.steps[-1].node.body)
    assert gemv.matrices[0].dtype == BF16 and kinds(made) == ["kernel"]
