"""A result has eager's memory order, whatever the order was at stitching."""

import pytest
import torch
from torch import nn

from helpers import Function, assert_matches, stitch

LAST = torch.channels_last


@pytest.fixture(scope="module")
def stitched(tmp_path_factory):
    module = Function(lambda m, x: (m.conv(x).relu(), x.flatten(1) * 2), conv=nn.Conv2d(4, 8, 3))
    with torch.no_grad():
        return stitch(tmp_path_factory.mktemp("layouts"), module, torch.randn(2, 4, 6, 6))


def test_results_follow_the_arguments_and_the_weights(stitched, strict, device):
    original, drop_in = stitched.instances(device)
    x = torch.randn(3, 4, 6, 6, device=device)

    def is_channels_last(x):
        for _ in range(3):  # later calls take a shorter way
            given, wanted = drop_in(x), original(x)
            assert_matches(given, wanted, 2e-3)
            assert [each.stride() for each in given] == [each.stride() for each in wanted]
        return given[0].is_contiguous(memory_format=LAST)

    assert not is_channels_last(x)
    assert is_channels_last(x.contiguous(memory_format=LAST))
    assert not is_channels_last(x)
    original.to(memory_format=LAST), drop_in.to(memory_format=LAST)
    assert is_channels_last(x)
