"""Quantised matmuls: which are recognised, that their weights stay small, and their kernels."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import quantising as layers
from helpers import Function, assert_compiles, assert_matches, planned, stitch
from quantising import FP8, Layer, integers, scales
from stitch_compiler.frontends.quantised import FORMULAS
from stitch_compiler.ir.gemv import gemvs
from stitch_compiler.ir.graph import Compute
from stitch_compiler.ir.tma_gemm import gemm_of
from stitch_compiler.passes.cleanup import tensors

BF16 = torch.bfloat16
HOPPER = {"hopper_sms": 132}
FORMATS = {
    layers.int8_rows: "Int8Codes<int8_t, Sign::twos>, 256, Scales<bfloat16>",
    layers.int8_groups: "Int8Codes<uint8_t, Sign::none>, 32, Scales<float>, ZeroPoints<uint8_t>",
    layers.int4_low_first: "Int4Codes<uint8_t, Sign::excess, First::low>, 128, Scales<bfloat16>",
    layers.int4_signed: "Int4Codes<int8_t, Sign::twos, First::high>, 64, Scales<bfloat16>",
    layers.int4_words: "Int4Codes<int32_t, Sign::none, First::low>, 32, Scales<bfloat16>, Offsets<bfloat16>",  # noqa: E501
    layers.int4_tiled: "TiledInt4Codes, 64, Scales<bfloat16>, Offsets<bfloat16>",
    layers.fp8_rows: "Float8Codes<float8_e4m3fn>, 256, Scales<float>",
    layers.fp8_e5m2: "Float8Codes<float8_e5m2>, 256, Scales<float>",
}


def computes(plan):
    return [node for node in plan.graph.nodes if isinstance(node, Compute)]


def gemv_formats(plan):
    found = (gemv for node in computes(plan) for gemv in gemvs(node.body))
    return [matrix.format for gemv in found for matrix in gemv.matrices]


def main_loops(plan):
    return [gemm.loop for node in plan.graph.nodes if (gemm := gemm_of(node))]


def largest(plan, *roles):
    """The elements of the largest tensor of its own that has one of these roles."""
    own = (value for value in tensors(plan.graph) if value.role in roles and not value.alias)
    return max((value.numel.example for value in own), default=0)


def every_format(n, k, dtype, makers=FORMATS):
    """Each on an input of its own, so that none shares a launch."""
    parts = nn.ModuleList(make(n, k, dtype) for make in makers)
    return Function(lambda m, x: [part(x[:, i]) for i, part in enumerate(m.parts)], parts=parts)


def assert_as_eager(made, x, device, tolerance=1e-2):
    original, drop_in = made.instances(device)
    assert_matches(drop_in(x.to(device)), original(x.to(device)), tolerance)


def test_a_gemv_decodes_every_format(tmp_path, strict, device):
    x = torch.randn(3, len(FORMATS), 256).to(BF16) + 0.5
    made = stitch(tmp_path, every_format(40, 256, BF16), x)
    assert gemv_formats(made.plan) == [f"Quantised<bfloat16, {f}>" for f in FORMATS.values()]
    assert largest(made.plan, "prepared", "temp") < 40 * 256
    assert_as_eager(made, x, device)
    assert_as_eager(made, torch.cat([x, -x, 2 * x, x / 3]), device)
    if device == "cpu":
        assert_compiles(made.cuda)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.half, 2e-3), (torch.float32, 2e-5)])
def test_a_gemv_decodes_to_other_types(dtype, tolerance, tmp_path, strict, device):
    makers = [layers.int8_groups, layers.int4_signed, layers.int4_words, layers.fp8_rows]
    x = torch.randn(2, len(makers), 128).to(dtype)
    made = stitch(tmp_path, every_format(24, 128, dtype, makers), x)
    assert len(gemv_formats(made.plan)) == len(makers)
    assert_as_eager(made, x, device, tolerance)


def test_a_gemm_decodes_every_format(tmp_path, strict, device):
    x = torch.randn(70, len(FORMATS), 256).to(BF16) + 0.5
    made = stitch(tmp_path, every_format(40, 256, BF16), x, options=HOPPER, axes={})
    assert main_loops(made.plan) == ["Decoding"] * len(FORMATS)
    assert largest(made.plan, "prepared", "temp") < 40 * 256
    assert_as_eager(made, x, device)


def gated_and_joined(make, width):
    def forward(m, x):
        return x + m.down(F.silu(m.gate(x)) * m.up(x)), m.q(x) * m.k(x).sum(-1, keepdim=True)

    sizes = {"gate": 128, "up": 128, "q": 32, "k": 48}
    parts = {name: make(n, width) for name, n in sizes.items()}
    return Function(forward, down=make(width, 128), **parts)


@pytest.mark.parametrize(
    ("make", "loop"),
    [
        (layers.int4_tiled, "Decoding"),
        (layers.fp8_dynamic, "FP8"),
        (partial(layers.fp8_dynamic, by_row=False, is_fast=False), "Promoting"),
    ],
)
def test_quantised_gemms_are_gated_and_joined(make, loop, tmp_path, strict, device):
    x = torch.randn(2, 70, 384).to(BF16)
    made = stitch(tmp_path, gated_and_joined(make, 384), x, options=HOPPER)
    assert main_loops(made.plan) == [loop] * 3
    tolerance = 1e-2 if loop == "Decoding" else 4e-2  # a few codes round the other way
    for given in (x, x[:1], torch.cat([x, -x, x / 3]))[: 3 if device == "cuda" else 2]:
        assert_as_eager(made, given, device, tolerance)
    if device == "cpu" and loop != "Promoting":
        assert_compiles(made.cuda)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 7, 16, 17, 300])
@pytest.mark.parametrize("dtype", [BF16, torch.half])
def test_every_format_on_a_gpu(rows, dtype, tmp_path, strict):
    makers = [make for make in FORMATS if dtype == BF16 or make is not layers.int4_tiled]
    x = torch.randn(rows, len(makers), 2304).to(dtype)
    made = stitch(tmp_path, every_format(1064, 2304, dtype, makers), x, options=HOPPER)
    assert_as_eager(made, x, "cuda", 1e-2 if dtype == BF16 else 2e-3)


def test_every_float8_value_converts_as_in_pytorch(tmp_path, strict, device):
    def convert(m, x, codes, others):
        return x.clamp(-448, 448).to(FP8), x.to(torch.float8_e5m2), codes.float(), others.float()

    every = torch.arange(256).to(torch.uint8)
    halves = torch.arange(1 << 16).to(torch.int16).view(torch.half)
    given = (halves.float() * 1.0001, every.view(FP8), every.view(torch.float8_e5m2))
    original, drop_in = stitch(tmp_path, Function(convert), *given).instances(device)
    for x in (given[0], halves.float()):  # the latter has every tie
        moved = [each.to(device) for each in (x, *given[1:])]
        for got, want in zip(drop_in(*moved), original(*moved), strict=True):
            torch.testing.assert_close(got.float(), want.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
def test_the_formula_for_tiled_int4_is_pytorchs():
    layer, x = layers.int4_tiled(64, 256).cuda(), torch.randn(3, 256, device="cuda").to(BF16)
    formula = FORMULAS[torch.ops.aten._weight_int4pack_mm.default]
    assert_matches(formula(x, layer.codes, 64, layer.terms), layer(x), 1e-2)


def decoded_by(decode, codes):
    def forward(m, x):
        return F.linear(x, decode(m, m.codes).reshape(32, 128).float() * m.scale)

    table = torch.randn(16)
    return Layer(forward, codes=codes, scale=scales(32, 1, dtype=torch.float32), table=table)


def nibbles(first, second):
    return lambda m, q: torch.stack([first(q), second(q)], -1)


@pytest.mark.parametrize(
    ("decode", "layout"),
    [
        (nibbles(lambda q: q % 16, lambda q: q // 16), "uint8_t, Sign::none, First::low"),
        (
            nibbles(lambda q: (q >> 4).float() - 8, lambda q: (q & 15).float() - 8),
            "uint8_t, Sign::excess, First::high",
        ),
        (
            nibbles(*(lambda q, s=s: ((q >> s & 15 ^ 8) - 8).to(torch.int8) for s in (0, 4))),
            "uint8_t, Sign::twos, First::low",
        ),
    ],
)
def test_codes_are_recognised_however_they_are_unpacked(decode, layout):
    plan = planned(decoded_by(decode, integers(32, 64, dtype=torch.uint8)), torch.randn(2, 128))
    assert gemv_formats(plan) == [f"Quantised<float, Int4Codes<{layout}>, 128, Scales<float>>"]


def test_what_no_kernel_decodes_is_decoded_in_each_call(tmp_path, strict, device):
    others = [
        nibbles(lambda q: (q & 15) - 8, lambda q: (q >> 4) - 8),  # which wraps around in uint8
        nibbles(lambda q: q & 7, lambda q: q >> 4),
        lambda m, q: torch.cat([q & 15, q >> 4], -1),
        lambda m, q: m.table[torch.stack([q & 15, q >> 4], -1).long()],
    ]
    parts = nn.ModuleList(decoded_by(f, integers(32, 64, dtype=torch.uint8)) for f in others)
    parts.append(decoded_by(lambda m, q: q.T, integers(128, 32)))
    x = torch.randn(2, 128)
    made = stitch(tmp_path, Function(lambda m, x: [part(x) for part in m.parts], parts=parts), x)
    assert gemv_formats(made.plan) == []
    assert largest(made.plan, "prepared") <= 32
    assert_as_eager(made, x, device, 2e-5)


def test_no_fold_grows_a_filter_or_a_table():
    def forward(m, tokens):
        image = F.embedding(tokens, m.table.float() * m.table_scale).view(-1, 8, 2, 4)
        return F.conv2d(image, m.filters.float() * m.filter_scale, padding=1)

    table = {"table": integers(5000, 64), "table_scale": torch.rand(5000, 1)}
    layer = Layer(forward, **table, filters=integers(16, 8, 3, 3), filter_scale=torch.rand(1))
    plan = planned(layer, torch.randint(5000, (3,)))
    assert largest(plan, "prepared") < 16 * 8 * 9
    assert largest(plan, "temp") < 5000  # only the rows that are looked up are decoded


def test_scales_by_blocks_are_left_to_pytorch_by_name():
    formula = FORMULAS[torch.ops.aten._scaled_mm.default]
    codes = torch.zeros(256, 256).to(FP8)
    with pytest.raises(Exception, match="scaled by blocks"):
        formula(codes, codes.T, torch.ones(256, 2), torch.ones(2, 2), out_dtype=BF16)
