"""Convolutions of few channels as direct ones, with several taps in each step of K."""

import math
import re
import subprocess

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from helpers import assert_matches, kinds, planned, stitch
from stitch_agents.planner import autotuner
from stitch_compiler.emit.candidate import candidate_text
from stitch_compiler.ir.contractions import DirectConv, contractions
from stitch_compiler.passes.narrow_choice import DIRECT, GEMM, WINDOW
from stitch_runtime.build import toolchain


def pooled(conv, pool=None):
    return nn.Sequential(conv, nn.ReLU(), pool or nn.MaxPool2d(2))


def precisions(made):
    return re.findall(r"DirectConv<MmaPrecision::(\w+)", made.cuda.read_text())


def test_windows_pools_and_layouts_keep_float32s_accuracy(check, always_direct):
    def forward(m, x):
        last = x[:, :2].contiguous(memory_format=torch.channels_last)
        return (
            F.max_pool2d(m.six(x).relu(), 2).flatten(1),
            F.avg_pool2d(m.strided(last * 2).tanh(), 2),
            F.max_pool3d(m.deep(x.view(-1, 3, 2, 15, 23)), 2),
        )

    made = check(
        forward,
        torch.randn(2, 6, 15, 23),
        tolerance=5e-6,
        batches=(1,),
        nvcc=False,
        six=nn.Conv2d(6, 40, 5),
        strided=nn.Conv2d(2, 18, (5, 4), 2, 2),
        deep=nn.Conv3d(3, 16, 3, padding=1),
    )
    assert precisions(made) == ["split"] * 3 and "tf32" not in made.plan.needs


def test_16_bits_take_one_mma(check, always_direct):
    def forward(m, x):
        return m.five(x.half()), m.line(x[:, :4].flatten(2).bfloat16())

    five = pooled(nn.Conv2d(5, 24, 3, padding=1)).half()
    line = pooled(nn.Conv1d(4, 13, 7, padding=3), nn.MaxPool1d(2)).bfloat16()
    made = check(forward, torch.randn(2, 5, 13, 9), batches=(), five=five, line=line)
    assert precisions(made) == ["float16", "bfloat16"]


def test_what_is_not_finite_reaches_only_its_windows(tmp_path, device, strict, always_direct):
    """The last step of K has room for three more taps, which lie on other pixels."""
    module, x = nn.Sequential(nn.Conv2d(3, 16, 3), nn.MaxPool2d(2)), torch.randn(3, 3, 12, 14)
    made = stitch(tmp_path, module, x, axes={("input", 0): "batch", ("input", 2): "height"})
    assert precisions(made) == ["split"]
    for image, value in zip(x, (math.nan, math.inf, -math.inf), strict=True):
        image[0, 0, 0] = image[2, 7, 5] = value
    _, drop_in = made.instances(device)
    for given in (x, x.repeat(1, 1, 3, 1)[:, :, :31]):
        assert_matches(drop_in(given.to(device)).cpu(), module(given))


def test_hopper_keeps_the_accumulator_in_registers(tmp_path, optimising_nvcc):
    made = stitch(tmp_path, pooled(nn.Conv2d(6, 16, 5)), torch.empty(1024, 6, 14, 14))
    assert precisions(made) == ["split"]
    flags = [toolchain.arch_flag("sm_90"), "-std=c++17", "-Xptxas=-v", "-cubin"]
    command = [*toolchain.find_nvcc().command, *flags, made.cuda, "-o", tmp_path / "out"]
    report = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    assert "sm_90a" in report and "serialized" not in report


CASES = {
    "dense and pooled": (pooled(nn.Conv2d(6, 16, 5)), 4096, DIRECT, WINDOW),
    "a larger batch": (pooled(nn.Conv2d(6, 16, 5)), 16384, DIRECT, GEMM),
    "three colours": (pooled(nn.Conv2d(3, 16, 3)), 4096, DIRECT, WINDOW),
    "a short K": (pooled(nn.Conv2d(4, 16, 2)), 4096, WINDOW, WINDOW),
    "another pool": (pooled(nn.Conv2d(6, 16, 5), nn.AvgPool2d(2)), 4096, WINDOW, WINDOW),
    "no pool": (nn.Sequential(nn.Conv2d(6, 16, 5)), 4096, GEMM, GEMM),
}


@pytest.mark.parametrize(("module", "batch", "default", "rival"), CASES.values(), ids=CASES)
def test_the_default_and_its_rival(module, batch, default, rival):
    made = planned(module, torch.empty(batch, module[0].in_channels, 14, 14))
    (choice,) = made.graph.choices.values()
    assert (choice.default, [*choice.candidates]) == (default, [DIRECT, rival])


@pytest.mark.parametrize("case", ["dense and pooled", "no pool"])
def test_a_timed_winner_overrules_the_default(case):
    module, batch, default, rival = CASES[case]
    x = torch.empty(batch, module[0].in_channels, 14, 14)
    first, winner = planned(module, x), rival if default == DIRECT else DIRECT
    second = planned(module, x, options={"winners": dict.fromkeys(first.graph.choices, winner)})
    gemms = {
        label: [gemm for step in made.steps for gemm in contractions(step.node.body)]
        for label, made in ((default, first), (winner, second))
    }
    (own,), (other,) = gemms[DIRECT], gemms[rival] or [None]
    assert isinstance(own, DirectConv) and not isinstance(other, DirectConv)
    assert own.precision == (other.precision if other else "split")


@pytest.mark.parametrize(
    ("conv", "batch", "options"),
    [
        (nn.Conv2d(1, 6, 5), 8192, {}),
        (nn.Conv2d(6, 16, 5), 8, {}),
        (nn.Conv2d(6, 16, 3, dilation=2), 4096, {}),
        (nn.Conv2d(6, 16, 5), 4096, {"splits_float32": False}),
    ],
    ids=["mostly padding", "small", "dilated", "slow tensor cores"],
)
def test_others_have_no_choice(conv, batch, options):
    made = planned(pooled(conv), torch.empty(batch, conv.in_channels, 14, 14), options=options)
    assert not made.graph.choices and kinds(made) == ["kernel"]


def test_each_candidate_is_a_program_that_prepares_its_weights():
    """Random bits for packed weights would time the repair of underflow."""
    module = pooled(nn.Conv2d(6, 16, 5), nn.AvgPool2d(2))
    made = planned(module, torch.empty(1024, 6, 14, 14))
    (key,) = autotuner.hottest(made)
    for label, steps in ((DIRECT, 2), (WINDOW, 1)):
        text = candidate_text(made, made.graph.choices[key].candidates[label].nodes, 1)
        assert (text.count("p.prepare("), text.count("p.step(")) == (1, steps)


@pytest.mark.gpu
def test_timing_finds_a_winner():
    made = planned(pooled(nn.Conv2d(6, 16, 5)), torch.empty(1024, 6, 14, 14))
    (key,) = autotuner.hottest(made)
    assert autotuner.time_choices(made, [key], torch.device("cuda", 0))[key] in (DIRECT, WINDOW)
