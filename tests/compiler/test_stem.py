"""A 16-bit convolution of few channels and the overlapping max pool after it, as one kernel."""

import math
import re
import subprocess

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from helpers import Function, assert_matches, kinds, planned, randomised, stitch
from stitch_compiler.ir.stem import stem_of
from stitch_runtime.build import toolchain

DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}


def images(*shape, dtype=torch.float16):
    return torch.randn(shape).to(dtype).contiguous(memory_format=torch.channels_last)


def pooled(y):
    return F.max_pool2d(y, 3, 2, 1)


def count_stems(made):
    return sum(stem_of(step.node) is not None for step in made.steps)


def test_a_resnet_stem_with_ragged_tiles(check, device):
    def forward(m, x):
        return pooled(m.norm(m.conv(x)).relu())

    conv, norm = nn.Conv2d(3, 64, 7, 2, 3, bias=False).half(), nn.BatchNorm2d(64).half()
    many = 200 if device == "cuda" else 5  # so that a block makes several tiles
    made = check(forward, images(2, 3, 37, 40), batches=(1, many), conv=conv, norm=norm)
    assert kinds(made.plan) == ["kernel"] and count_stems(made.plan) == 1


def test_other_windows_layouts_and_epilogues(check):
    def forward(m, x):
        unpadded = F.max_pool2d(F.relu6(m.small(x)), 3, 2, ceil_mode=True)
        uneven = F.max_pool2d(m.wide(x[:, 1:]), (2, 5), (1, 2), (1, 2))
        return F.channel_shuffle(unpadded, 12), torch.cat([uneven, uneven.sin()], 1)

    small, wide = nn.Conv2d(3, 24, 3, 2), nn.Conv2d(2, 72, (2, 5), (3, 1), (0, 1))
    x = torch.randn(2, 3, 13, 24).bfloat16()
    made = check(forward, x, batches=(), small=small.bfloat16(), wide=wide.bfloat16())
    assert count_stems(made.plan) == 2


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
def test_what_is_not_finite_reaches_only_its_windows(tmp_path, device, strict, dtype):
    """All other results are negative, so padding of zeros would win."""
    conv, norm = nn.Conv2d(3, 8, 7, 2, 3), nn.BatchNorm2d(8)
    module = randomised(nn.Sequential(conv, norm, nn.MaxPool2d(3, 2, 1))).to(dtype)
    norm.bias -= 20
    norm.weight[0], norm.weight[1] = 0, -1
    x = images(3, 3, 30, 40, dtype=dtype)
    made = stitch(tmp_path, module, x, axes={("input", 0): "batch", ("input", 2): "height"})
    assert count_stems(made.plan) == 1
    original, drop_in = made.instances(device)
    for image, value in zip(x, (math.nan, math.inf, -math.inf), strict=True):
        image[0, 0, 0] = image[2, 14, 18] = image[0, 28, 30] = image[2, 3, 39] = value
    for given in (x, x[:, :, :21]):
        # On the CPU, since some of cuDNN's algorithms spread a NaN further.
        wanted = original.cpu().float()(given.float()).to(dtype)
        assert wanted.isnan().any() and wanted.isinf().any() and (wanted < 0).any()
        assert_matches(drop_in(given.to(device)).cpu(), wanted)


def test_the_longest_k_fits_hoppers_registers(tmp_path, optimising_nvcc):
    module = Function(lambda m, x: pooled(m.conv(x)), conv=nn.Conv2d(4, 64, 7, 2, 3).half())
    made = stitch(tmp_path, module, images(2, 4, 100, 100))
    assert count_stems(made.plan) == 1
    flags = [toolchain.arch_flag("sm_90"), "-std=c++17", "-Xptxas=-v", "-cubin"]
    command = [*toolchain.find_nvcc().command, *flags, made.cuda, "-o", tmp_path / "out"]
    report = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    assert "sm_90a" in report and "serialized" not in report
    assert {*re.findall(r"(\d+) bytes stack frame", report)} == {"0"}


UNSUITED = {
    "rows that are not whole vectors": (nn.Conv2d(3, 16, 7, 2, 3), 30, pooled),
    "windows in either half of a word": (nn.Conv2d(3, 16, 3), 32, pooled),
    "a long K": (nn.Conv2d(3, 16, 11, 4), 32, pooled),
    "a dilated pool": (nn.Conv2d(3, 16, 3, 2), 32, lambda y: F.max_pool2d(y, 3, 2, dilation=2)),
    "a second reader": (nn.Conv2d(3, 16, 3, 2), 32, lambda y: (pooled(y), y)),
}


@pytest.mark.parametrize(("conv", "width", "after"), UNSUITED.values(), ids=UNSUITED)
def test_other_shapes_keep_their_kernels(conv, width, after):
    module = Function(lambda m, x: after(m.conv(x)), conv=conv.half())
    assert count_stems(planned(module, images(2, 3, 32, width))) == 0
