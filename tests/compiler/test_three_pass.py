"""Convolutions that have float32's accuracy under a batch size, and TF32's from it on."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

from helpers import Function, assert_compiles, kinds, planned, randomised, stitch

FROM_THREE = {"tensor_cores": "always", "min_tf32_batch": 3}
EXACT, ROUNDED = 2e-5, 1e-3


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.direct = nn.Conv2d(48, 40, 3, padding=1, groups=2)
        self.dilated = nn.Conv2d(48, 20, (1, 5), dilation=2)
        self.ragged = nn.Conv2d(203, 16, 1)
        self.split_k = nn.Conv2d(203, 16, 3)
        self.short = nn.Conv2d(48, 16, 1)

    def forward(self, x, y):
        pooled = nn.functional.max_pool2d(self.direct(x), 2)
        return pooled, self.dilated(x), self.ragged(y), self.split_k(y), self.short(x)


@pytest.fixture(scope="module")
def branches(tmp_path_factory):
    inputs = torch.randn(4, 48, 6, 10), torch.randn(4, 203, 3, 5)
    folder, module = tmp_path_factory.mktemp("three_pass"), randomised(Branches())
    return stitch(folder, module, *inputs, options=FROM_THREE), inputs


def errors(generated, inputs, device):
    """Of each output, against float64."""
    original, drop_in = generated.instances(device)
    got = drop_in(*(x.to(device) for x in inputs))
    truth = original.double()(*(x.to(device).double() for x in inputs))
    return [float((a - b).norm() / b.norm()) for a, b in zip(got, truth, strict=True)]


@pytest.mark.parametrize("batch", [1, 2, 3, 4])
def test_accuracy_follows_the_batch_size(branches, batch, device, strict):
    generated, inputs = branches
    *long, short = errors(generated, [x[:batch] for x in inputs], device)
    assert all(e < EXACT if batch < 3 else 1e-4 < e < ROUNDED for e in long), long
    assert short < EXACT


@pytest.mark.parametrize(("scale", "outlier"), [(1e-8, 1e4), (1e5, 1e11)])
def test_three_passes_keep_their_digits_beside_an_ignored_outlier(
    branches, scale, outlier, device, strict
):
    generated, inputs = branches
    x, y = (each[:2] * scale for each in inputs)
    x[:, -1] = y[:, -1] = outlier
    generated = replace(generated, original=copy.deepcopy(generated.original))
    for conv in generated.original.children():
        conv.weight.data[:, -1] = conv.bias.data[:] = 0
    assert max(errors(generated, [x, y], device)) < EXACT


def test_both_main_loops_take_three_passes_and_compile(branches):
    generated, _ = branches
    assert generated.cuda.read_text().count("OneOrThreePasses<") == 4
    assert "DirectConv<" in generated.cuda.read_text() and "tf32" in generated.plan.needs
    assert_compiles(generated.cuda, "sm_90a")


def test_cudnn_is_told_by_the_batch_size(tmp_path):
    module = Function(lambda m, x: m.conv(x), conv=nn.Conv2d(32, 32, 3))
    options = {"tensor_cores": "never", "min_tf32_batch": 3}
    generated = stitch(tmp_path, module, torch.randn(4, 32, 6, 6), options=options)
    assert "Conv{.tf32 = batch >= 3}" in generated.cuda.read_text()


def test_tma_kernels_which_have_only_tf32_give_way_to_cudnn():
    module = Function(lambda m, x: m.conv(x).sigmoid(), conv=nn.Conv2d(64, 64, 3, stride=2))
    x = torch.empty(4, 64, 14, 14).to(memory_format=torch.channels_last)
    for least, kind in ((1, "kernel"), (3, "convolution")):
        made = planned(module, x, options={"hopper_sms": 132, "min_tf32_batch": least})
        assert kinds(made)[0] == kind
