"""Nearest-neighbour upsampling is folded into the convolution after it."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from helpers import Function, assert_matches, planned, stitch
from stitch_compiler.ir.graph import Conv

LIBRARY = {"tensor_cores": "never"}


def filters(plan):
    return [[n.example for n in c.b.shape] for c in plan.graph.nodes if isinstance(c, Conv)]


def enlarged(conv, factor):
    return nn.Sequential(nn.Upsample(scale_factor=factor), conv)


def test_folded_filters_give_the_same_results(tmp_path, device, strict, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    module = Function(
        lambda m, x: (m.usual(x).relu(), m.wide(x), m.bare(x), m.line(x[:, :, 0])),
        usual=enlarged(nn.Conv2d(8, 4, 3, padding=1), 2),
        wide=enlarged(nn.Conv2d(8, 4, (5, 3), padding=(3, 1)), (3, 1)),
        bare=enlarged(nn.Conv2d(8, 4, 4, bias=False), 4),
        line=enlarged(nn.Conv1d(8, 4, 7, padding=3), 2),
    )
    x = torch.randn(2, 8, 9, 11)
    made = stitch(tmp_path, module, x, options=LIBRARY)
    assert filters(made.plan) == [[16, 8, 2, 2], [12, 8, 3, 3], [64, 8, 2, 2], [8, 8, 4]]
    original, drop_in = made.instances(device)
    assert_matches(drop_in(x.to(device)), original(x.to(device)))


@pytest.mark.parametrize(
    ("conv", "resize"),
    [
        (nn.Conv2d(8, 4, 1), {"scale_factor": 2}),
        (nn.Conv2d(8, 4, 3, stride=2), {"scale_factor": 2}),
        (nn.Conv2d(8, 4, 3), {"scale_factor": 1.5}),
        (nn.Conv2d(8, 4, 3), {"scale_factor": 2, "mode": "bilinear"}),
    ],
)
def test_what_would_gain_nothing_or_differ_is_left(conv, resize):
    module = Function(lambda m, x: m.conv(F.interpolate(x, **resize)), conv=conv)
    made = planned(module, torch.randn(2, 8, 12, 12), options=LIBRARY)
    assert filters(made) == [[*conv.weight.shape]]
