"""Behind a saturating activation, a scale must not be rounded into 16-bit weights."""

import copy

import pytest
import torch
from torch import nn

from helpers import Function, kinds, planned, randomised, stitch

HOPPER = {"hopper_sms": 132}


def normed(conv, *after):
    return nn.Sequential(conv, nn.BatchNorm2d(conv.out_channels), *after)


def depthwise(channels, stride=1):
    return nn.Conv2d(channels, channels, 3, stride, 1, groups=channels, bias=False)


def side_by_side(module, x):
    pixels = x.permute(0, 2, 3, 1).flatten(0, 2)
    return [*(conv(x) for conv in module.convs), module.linear(pixels)]


@pytest.mark.usefixtures("strict")
@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.bfloat16, {}), (torch.float16, HOPPER)],
    ids=["bfloat16", "float16"],
)
def test_saturated_results_are_as_exact_as_pytorchs(tmp_path, device, dtype, options):
    if options and device != "cpu" and torch.cuda.get_device_capability() != (9, 0):
        options = {}
    convs = [
        normed(nn.Conv2d(32, 64, 1, bias=False), nn.ReLU6()),  # an implicit GEMM
        normed(nn.Conv2d(32, 16, 3), nn.Hardsigmoid()),  # direct
        normed(depthwise(32), nn.Hardtanh()),  # a plain window
        normed(nn.Conv2d(32, 16, 1, 2), nn.Sigmoid()),  # the library's, or on Hopper a TMA GEMM
    ]
    linear = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Tanh())
    module = randomised(Function(side_by_side, convs=nn.ModuleList(convs), linear=linear))
    x = (torch.randn(2, 32, 16, 16) * 100).to(dtype)
    original, drop_in = stitch(tmp_path, module.to(dtype), x, options=options).instances(device)
    x = x.to(device)
    truths = copy.deepcopy(original).double()(x.double())
    for given, eager, truth in zip(drop_in(x), original(x), truths, strict=True):
        assert (given - truth).norm() < 1.5 * (eager - truth).norm()


@pytest.mark.parametrize(
    ("activation", "is_folded"),
    [(nn.ReLU, True), (nn.SiLU, True), (nn.Hardswish, True), (nn.GELU, True), (nn.Tanh, False)],
)
def test_scales_stay_folded_behind_an_unbounded_activation(activation, is_folded):
    module = normed(nn.Conv2d(16, 16, 1), activation()).half().eval()
    assert planned(module, torch.randn(2, 16, 8, 8).half()).graph.has_folded_scales == is_folded


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("tensor_cores", ["never", "where faster"])
def test_the_scale_before_a_depthwise_convolution_takes_no_kernel(tensor_cores, stride):
    first, second = nn.Conv2d(32, 96, 1), depthwise(96, stride)
    module = nn.Sequential(normed(first, nn.ReLU6()), normed(second, nn.ReLU6())).half().eval()
    x = torch.randn(2, 32, 16, 16).half().contiguous(memory_format=torch.channels_last)
    made = planned(module, x, options={"tensor_cores": tensor_cores})
    assert len(kinds(made)) <= 2
    assert not made.graph.has_folded_scales
