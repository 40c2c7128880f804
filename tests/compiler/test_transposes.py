"""Kernels that transpose a planar image in shared memory."""

import pytest
import torch
from torch import nn

from helpers import Function, kinds, planned
from stitch_compiler.emit.candidate import candidate_text
from stitch_compiler.passes import transposes

ALWAYS = {"tensor_cores": "always"}


@pytest.fixture
def always_transposed(monkeypatch):
    monkeypatch.setattr(transposes, "MIN_BYTES", 0)
    monkeypatch.setattr(transposes, "choose", lambda graph, options, key, offers, *_: [*offers][1])


def channel_softmax(m, x):
    return x.permute(0, 3, 1, 2).softmax(1).contiguous()


def test_reductions(check, always_transposed):
    def function(m, x, y, z):
        return channel_softmax(m, x), m.norm(y).mT.contiguous(), channel_softmax(m, z)

    # Blocks span images, end early, and have 64 rows, 32 rows, and columns that are no whole steps.
    x, y, z = torch.randn(2, 7, 13, 128), torch.randn(2, 9, 140), torch.randn(2, 8, 8, 68)
    made = check(function, x, y, z, norm=nn.LayerNorm(140))
    assert made.cuda.read_text().count("TransposedRows<") == 3


def test_gemms(check, always_transposed):
    def function(m, x):
        last = m.last(x).permute(0, 2, 3, 1).contiguous()
        return m.wide(x).relu(), m.odd(x) + x[:, :1], last, m.strided(x[:, :3])

    layers = {
        "wide": nn.Conv2d(40, 32, 1),
        "odd": nn.Conv2d(40, 23, 1),
        "last": nn.Conv2d(40, 16, 1),
        "strided": nn.Conv2d(3, 18, 3, stride=2, dilation=2),
    }
    text = check(function, torch.randn(2, 40, 9, 11), options=ALWAYS, **layers).cuda.read_text()
    assert [text.count(f"Planar::{parts}>") for parts in ("both", "a", "result")] == [2, 1, 1]


def test_a_gemm_reuses_its_tile_for_all_columns(check, always_transposed, monkeypatch):
    monkeypatch.setattr("stitch_compiler.tuning.gemm_tiles.ENOUGH_BLOCKS", 0)
    x, conv = torch.randn(2, 64, 5, 15), nn.Conv2d(64, 136, 1)
    x[:, 3] *= 1e-12  # which has the underflow checked
    made = check(lambda m, x: m.conv(x), x, batches=(1,), nvcc=False, options=ALWAYS, conv=conv)
    assert "Planar::both" in made.cuda.read_text()


@pytest.mark.parametrize(
    ("function", "shape", "rows", "others"),
    [
        (channel_softmax, (16, 129, 129, 128), 64, 2),
        (channel_softmax, (16, 128, 128, 128), 0, 2),
        (lambda m, x: m.conv(x), (4, 64, 256, 256), 64, 1),
    ],
)
def test_timing_may_overrule_the_default(function, shape, rows, others):
    with torch.device("meta"):
        module, x = Function(function, conv=nn.Conv2d(64, 128, 1)), torch.empty(shape)
    made = planned(module, x)
    assert kinds(made) == ["kernel"] and made.graph.nodes[-1].transposed_rows == rows
    ((key, choice),) = made.graph.choices.items()
    texts = {candidate_text(made, each.nodes, 2) for each in choice.candidates.values()}
    assert len(texts) == 1 + others
    assert all(("launch_pack" in text) == ("SmallKGemm" in text) for text in texts)
    other = next(label for label in choice.candidates if label != choice.default)
    overruled = planned(module, x, options={"winners": {key: other}})
    assert overruled.graph.nodes[-1].transposed_rows != rows


def test_an_image_that_fits_in_l2_has_no_such_choice():
    assert not planned(Function(channel_softmax), torch.randn(2, 33, 33, 128)).graph.choices
