"""Means of convolutions, reductions that transpose, and skip connections: each saves traffic."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from helpers import Function, assert_matches, planned, stitch, write
from stitch_compiler.passes import conv_means
from stitch_runtime.importing import import_file


def averages_first(plan):
    return [n for n in plan.graph.nodes if n.writes[0].hint == "tap_means"]


def test_a_mean_needs_no_result_of_the_convolution(check, monkeypatch):
    monkeypatch.setattr(conv_means, "ENOUGH_THREADS", 200)  # both ways to add up an outer axis

    def function(m, x):
        return (
            F.adaptive_avg_pool2d(m.norm(m.up(x)) * 0.5, 1),
            (x.mean((1, 2, 3), keepdim=True) - m.sparse(x) / 3).sum((2, 3)),
            m.down(x).mean((-1, -2)),
            m.line(x.flatten(2)).mean(2),
            m.volume(x.unflatten(1, (2, 2))).mean((2, 3, 4)),
        )

    made = check(
        function,
        torch.randn(2, 4, 19, 24),
        nvcc=False,
        up=nn.ConvTranspose2d(4, 8, 3, 2, 1, 1),
        norm=nn.BatchNorm2d(8),
        sparse=nn.ConvTranspose2d(4, 16, (2, 4), (3, 2), (4, 3), (2, 0), 2, dilation=(2, 3)),
        down=nn.Conv2d(4, 16, (4, 3), (2, 3), (3, 4), (1, 2), groups=2, bias=False),
        line=nn.Conv1d(4, 8, 5, 4),
        volume=nn.ConvTranspose3d(2, 8, 3, 2, 2),
    )
    assert len(averages_first(made.plan)) == 5
    assert "conv" not in {node.writes[0].hint for node in made.plan.graph.nodes}


@pytest.mark.parametrize(
    "after",
    [
        lambda y: y.relu().mean((2, 3)),
        lambda y: (y * y).mean((2, 3)),
        lambda y: (2 / y).mean((2, 3)),
        lambda y: (y * torch.arange(16)).mean((2, 3)),
        lambda y: y.transpose(2, 3)[:, :, 1:].mean((2, 3)),
        lambda y: y.half().float().mean((2, 3)),
        lambda y: y.mean(3),
        lambda y: (y.mean((2, 3)), y),
    ],
)
def test_what_is_not_linear_or_is_needed_whole_is_convolved(after):
    module = Function(lambda m, x: after(m.conv(x)), conv=nn.Conv2d(4, 8, 3, padding=1))
    assert not averages_first(planned(module, torch.randn(2, 4, 16, 16)))


def test_a_softmax_that_transposes_stores_whole_sectors(check):
    def function(m, x, y):
        planar = (x.permute(0, 3, 1, 2).softmax(1), m.norm(y).transpose(1, 2))
        return [each.contiguous() for each in planar]

    x, y = torch.randn(2, 5, 7, 32), torch.randn(2, 9, 30)
    made = check(function, x, y, nvcc=False, norm=nn.LayerNorm(30))
    assert made.cuda.read_text().count("block_size / THREADS_PER_ROW>") == 2


SKIP = """
import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.last = nn.Conv2d(16, 16, 3, padding=1), nn.Conv2d(32, 16, 3, padding=1)
        self.up = nn.ConvTranspose2d(16, 16, 2, 2)

    def forward(self, x):
        skip = self.down(x).softmax(-1)
        return self.last(torch.cat([self.up(nn.functional.max_pool2d(skip, 2)), skip], 1))


def get_inputs():
    return [torch.randn(2, 16, 16, 16)]
"""


def test_a_skip_connection_is_written_once(tmp_path, device, strict, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    module = import_file(write(tmp_path / "model.py", SKIP)).Model()
    made = stitch(tmp_path, module, x := torch.randn(2, 16, 16, 16))
    (skip,) = (n.out for n in made.plan.graph.nodes if n.writes[0].name == "softmax")
    assert skip.alias.base.shape[1] == 32
    original, drop_in = made.instances(device)
    for given in (x.to(device), x[:1].to(device)):
        assert_matches(drop_in(given), original(given), 2e-3)
