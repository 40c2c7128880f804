"""A 1x1 convolution and the depthwise one after it, as one kernel."""

import math
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from helpers import Function, assert_compiles, assert_matches, kinds, planned, randomised, stitch
from stitch_agents.planner import autotuner
from stitch_compiler.emit.candidate import candidate_text
from stitch_compiler.ir.expanded import expanded_of
from stitch_compiler.passes import expanded, routing
from stitch_runtime.build import compilers, toolchain

TF32 = {"tf32_convolutions": True}
HOPPER = {"hopper_sms": 132, "gpu": "a GPU"}


def block(k, channels, taps, stride, activation=nn.ReLU6):
    return nn.Sequential(
        nn.Conv2d(k, channels, 1, bias=False),
        nn.BatchNorm2d(channels),
        activation(),
        nn.Conv2d(channels, channels, taps, stride, taps // 2, groups=channels, bias=False),
        nn.BatchNorm2d(channels),
        activation(),
    )


def images(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).contiguous(memory_format=torch.channels_last)


def count_fused(made):
    return sum(expanded_of(step.node) is not None for step in made.steps)


@pytest.fixture
def always_faster(monkeypatch):
    monkeypatch.setattr(expanded, "MARGIN", math.inf)
    monkeypatch.setattr(expanded, "MIN_SMALL", 1)
    monkeypatch.setattr(routing, "MIN_SMALL", 1)
    monkeypatch.setattr(routing, "MIN_CONVOLUTION", 1)


def test_ragged_blocks_in_float32(check, device, always_faster):
    """The second has an odd number of channels, and pads unevenly, as TensorFlow's models do."""

    def forward(m, x):
        uneven = F.pad(F.silu(m.expand(x)), (0, 1, 0, 1))
        return m.first(x), m.depthwise(uneven)

    parts = {"expand": nn.Conv2d(10, 35, 1), "depthwise": nn.Conv2d(35, 35, 3, 2, groups=35)}
    x, many = torch.randn(2, 10, 13, 18), 300 if device == "cuda" else 3
    parts["first"] = block(10, 72, 5, 2)
    made = check(forward, x, batches=(many,), nvcc=False, options={"sms": 1}, **parts)
    assert kinds(made.plan) == ["kernel"] * 2 and count_fused(made.plan) == 2
    tiles = [conv.tile for step in made.plan.steps if (conv := expanded_of(step.node))]
    assert max(tile.h * tile.w for tile in tiles) > 32  # whose patch takes several passes


def test_it_takes_the_place_of_tma_and_of_cudnn(tmp_path, always_faster, monkeypatch):
    monkeypatch.setattr(routing, "MAX_SHORT_16_BIT", 0)
    layers, x = block(24, 48, 3, 1).bfloat16(), images(2, 24, 9, 20, dtype=torch.bfloat16)
    made = stitch(tmp_path, layers, x, options=HOPPER)
    choices = made.plan.graph.choices
    assert count_fused(made.plan) == 1 and any("convolution of" in key for key in choices)
    assert count_fused(planned(layers, x)) == 1
    assert_compiles(made.cuda)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bfloat16(check, always_faster):
    layers, x = block(24, 48, 3, 1).bfloat16(), images(2, 24, 9, 20, dtype=torch.bfloat16)
    assert count_fused(check(lambda m, x: m.block(x), x, batches=(), block=layers).plan) == 1


@pytest.mark.parametrize("options", [{}, HOPPER], ids=["cuDNN", "TMA"])
@pytest.mark.parametrize("most", [0, math.inf], ids=["library", "generated"])
def test_16_bit_weights_are_packed_as_they_stand(always_faster, monkeypatch, options, most):
    """Even behind a ReLU, where `weight_scales.py` leaves the scale in them."""
    monkeypatch.setattr(routing, "MAX_SHORT_16_BIT", most)
    x = images(2, 24, 9, 20, dtype=torch.float16)
    made = planned(block(24, 48, 3, 1, nn.ReLU).half(), x, options=options)
    readers = [s for s in made.steps if "0.weight" in (value.name for value in s.node.reads)]
    assert [(step.id, len(step.node.reads)) for step in readers] == [("0:packed", 1)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["TF32", "float16"])
@pytest.mark.usefixtures("always_faster")
def test_huge_values_and_nan_are_as_in_two_kernels(tmp_path, device, strict, monkeypatch, dtype):
    """A huge channel without weights makes the others underflow, and in float16 sums overflow."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    monkeypatch.setattr(routing, "MAX_SHORT_16_BIT", 0)  # so float16 starts as a TMA convolution
    options = TF32 | (HOPPER if dtype == torch.float16 else {})
    module = randomised(block(16, 40, 3, 2, nn.ReLU)).to(dtype)
    module[0].weight[:, 0] = 0
    module[0].weight[3, 1], module[3].weight[3] = 50, 1e-3
    module[1].weight[3] = module[4].weight[3] = 1
    x = images(3, 16, 20, 22, dtype=dtype)
    made = stitch(tmp_path, module, x, options=options, axes={("input", 2): "height"})
    assert count_fused(made.plan) == 1 and ("tf32" in made.plan.needs) == (dtype == torch.float32)
    original, drop_in = made.instances(device)
    x[0, 0] = min(1.7e12, torch.finfo(dtype).max)
    x[1, 2, 0, 0], x[1, 5, 19, 21], x[1, 7, 8, 9] = math.nan, math.inf, -math.inf
    x[2, 1, 4, 4], x[2, 1, 9, 9] = 6e4, -6e4
    for given in (x, x[:, :, :11]):
        wanted, got = given, drop_in(given.to(device)).cpu()
        for half in (original[:3], original[3:]):
            wanted = half.cpu().float()(wanted.float()).to(dtype)
        assert wanted[1].isnan().any() and wanted[2].isinf().any() == (dtype == torch.float16)
        for one, other in zip(got, wanted, strict=True):
            assert_matches(one, other, 2e-3)
    if device == "cpu" and dtype == torch.float32:
        assert_compiles(made.cuda, "sm_90")


def test_no_access_leaves_its_buffer_or_shared_memory(tmp_path, monkeypatch):
    ask = [toolchain.find_host_compiler().path, "-print-file-name=libasan.so"]
    if not Path(asan := subprocess.check_output(ask, text=True).strip()).is_absolute():
        pytest.skip("needs AddressSanitizer")
    include = compilers.SHIM.parents[1] / "include"
    monkeypatch.setenv(
        "STITCH_HOST_FLAGS", shlex.join(["-O0", "-fsanitize=address", f"-I{include}"])
    )
    host, unit, library = compilers.Host(), tmp_path / "unit.o", tmp_path / "library.so"
    host.compile(Path(__file__).with_name("expanded_bounds.cu"), unit)
    host.link([unit], library)

    def run(missing_bytes):
        call = (
            f"import ctypes; print(ctypes.CDLL({str(library)!r}).count_all_wrong({missing_bytes}))"
        )
        variables = os.environ | {"LD_PRELOAD": asan, "ASAN_OPTIONS": "detect_leaks=0:symbolize=0"}
        command = [sys.executable, "-S", "-c", call]
        return subprocess.run(command, env=variables, capture_output=True, text=True, check=False)

    whole, short = run(0), run(4)
    assert whole.stdout == "0\n", whole.stderr
    assert "ERROR: AddressSanitizer" in short.stderr


def test_the_estimate_decides_until_timing_overrules_it():
    module, large = block(16, 96, 3, 2).append(nn.Conv2d(96, 24, 1)), torch.empty(16, 16, 112, 112)
    first = planned(module, large, options=HOPPER)
    (key,) = (key for key in autotuner.hottest(first) if key.startswith("expanded"))
    assert count_fused(first) == 1 and "=" not in key
    _, second, *_ = candidates = first.graph.choices[key].candidates
    for candidate in candidates.values():
        assert "launch_pack_weight" in candidate_text(first, candidate.nodes, 2)
    for winner, tiles in ((expanded.SEPARATE, []), (second, [second])):
        made = planned(module, large, options=HOPPER | {"winners": {key: winner}})
        assert [str(c.tile) for step in made.steps if (c := expanded_of(step.node))] == tiles


@pytest.mark.parametrize(
    ("sizes", "shape", "dtype", "fused"),
    [
        ((24, 144, 3, 1), (10, 24, 56, 56), torch.float16, 0),
        ((64, 384, 3, 1), (1, 64, 14, 14), torch.float32, 1),
    ],
    ids=["16 bits within L2", "small"],
)
def test_the_default_is_what_was_faster_on_an_h100(sizes, shape, dtype, fused):
    module = block(*sizes).append(nn.Conv2d(sizes[1], sizes[0], 1)).to(dtype)
    assert count_fused(planned(module, images(*shape, dtype=dtype), options=HOPPER | TF32)) == fused


@pytest.mark.gpu
def test_timing_chooses_between_one_kernel_and_two(monkeypatch):
    monkeypatch.setattr(expanded, "MAX_TIMED_TILES", 1)
    plan = planned(block(16, 96, 3, 2), images(2, 16, 56, 56), options=TF32)
    ((key, choice),) = plan.graph.choices.items()
    assert autotuner.time_choices(plan, [key], torch.device("cuda", 0))[key] in choice.candidates


def depthwise(**changes):
    return nn.Conv2d(**{"in_channels": 32, "out_channels": 32, "groups": 32} | changes)


UNSUITED = {
    "a long K": (208, depthwise(kernel_size=3), lambda m, y: m.second(y)),
    "dilation": (16, depthwise(kernel_size=3, dilation=2), lambda m, y: m.second(y)),
    "two filters each": (16, depthwise(kernel_size=3, out_channels=64), lambda m, y: m.second(y)),
    "two channels each": (16, depthwise(kernel_size=3, groups=16), lambda m, y: m.second(y)),
    "a second reader": (16, depthwise(kernel_size=3), lambda m, y: (m.second(y), y)),
    "a residual": (16, depthwise(kernel_size=3, padding=1), lambda m, y: m.second(y) + y),
    "padding of ones": (
        16,
        depthwise(kernel_size=3),
        lambda m, y: m.second(F.pad(y, (1, 1, 1, 1), value=1.0)),
    ),
    "reflection": (
        16,
        depthwise(kernel_size=3, padding=1, padding_mode="reflect"),
        lambda m, y: m.second(y),
    ),
}


@pytest.mark.parametrize(("k", "second", "after"), UNSUITED.values(), ids=UNSUITED)
def test_other_shapes_keep_their_kernels(always_faster, k, second, after):
    first = nn.Conv2d(k, 32, 1)
    module = Function(lambda m, x: after(m, m.first(x).relu()), first=first, second=second)
    assert count_fused(planned(module, images(2, k, 12, 12), options=TF32)) == 0
