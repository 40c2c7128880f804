"""Verdicts on quantised models: codes and scales are varied, and a rounding flip sways nothing."""

import re
import shutil

import pytest
import torch

from helpers import ROOT, codes, edit, job, write
from quantising import FP8, Layer
from stitch_agents.jobs import Status
from stitch_agents.verifier.codes import before_rounding, vary_codes

WEIGHT_ONLY = """
import torch
from torch import nn


class {name}(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randint(-128, 128, (16, 64), dtype=torch.int8))
        self.register_buffer("zero", torch.zeros(16, 2, 1, dtype=torch.int8))
        self.register_buffer("scale", torch.full((16, 2, 1), 0.01))
        self.kept = self.codes.clone()

    def forward(self, x):
        return x @ (({codes}.view(16, 2, 32).float() - {zero}) * {scale}).flatten(1).T


def get_inputs():
    return [torch.randn(4, 64)]
"""
RIGHT = {"codes": "self.codes", "zero": "self.zero", "scale": "self.scale"}

DYNAMIC = """
import torch
from torch import nn

from quantising import fp8_dynamic


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(fp8_dynamic(64, 64, torch.float32) for _ in range(4))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x) * x
        return x


def get_inputs():
    return [torch.randn(4, 8, 64)]
"""


@pytest.mark.parametrize(
    "mistake",
    [{"codes": "self.kept.to(x.device)"}, {"zero": "0"}, {"scale": "self.scale[:, :1]"}],
    ids=["stale codes", "no zero points", "the first group's scale"],
)
def test_codes_scales_and_zero_points_are_all_varied(pool, tmp_path, mistake):
    """With the module's own weights each of these is right."""
    source = write(tmp_path / "model.py", WEIGHT_ONLY.format(name="Model", **RIGHT))
    new = write(tmp_path / "new.py", WEIGHT_ONLY.format(name="ModelNew", **RIGHT | mistake))
    result = job(pool, "verify", source, new)
    assert result.status == Status.WRONG and "reloaded" in result.findings[0].message


@pytest.fixture(scope="module")
def dynamic(pool, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dynamic")
    shutil.copy(ROOT / "tests/quantising.py", folder)
    result = job(pool, "run", write(folder / "model.py", DYNAMIC))
    assert result.correct, result.findings
    assert result.bound < 1e-3  # where rounding the activations moves the result by several percent
    return folder


def verdict_after(pool, dynamic, tmp_path, change):
    folder = shutil.copytree(dynamic, tmp_path / "edited")
    cuda = folder / "model_cuda.cu"
    text, count = change(cuda.read_text())
    assert count
    edit(cuda, cuda.read_text(), text)
    return job(pool, "verify", folder / "model.py", folder / "model_cuda.py")


def before_the_clamp(factor):
    return lambda text: re.subn(r"= clamp\(", f"= clamp({factor} * ", text)


def test_flipped_codes_are_right(pool, dynamic, tmp_path):
    """An error that float32's tolerance allows flips a few codes in every call."""
    assert verdict_after(pool, dynamic, tmp_path, before_the_clamp("1.00008f")).correct


def test_codes_that_are_a_little_off_are_wrong(pool, dynamic, tmp_path):
    """By far less than their own rounding error."""
    result = verdict_after(pool, dynamic, tmp_path, before_the_clamp("0.995f"))
    assert result.status == Status.WRONG and "step-diverges" in codes(result)


def test_a_code_is_judged_by_what_it_could_have_been_rounded_from():
    truth = torch.tensor([2.4, 2.49, 2.1, -7.0], dtype=torch.float64)
    given = torch.tensor([2, 3, 3, -9], dtype=torch.int8)
    assert before_rounding(given, truth).tolist() == [2.4, 2.5, 2.5, -8]


def test_a_nudge_moves_a_few_codes_by_one_step_within_their_range():
    small = torch.randint(-7, 7, (64, 64), dtype=torch.int8)
    layer = Layer(None, small=small.clone(), large=(small * 74.0).clamp(-448, 448).to(FP8))
    vary_codes(layer, set(), torch.Generator().manual_seed(0), is_gentle=True)
    steps = (layer.small - small).abs()
    assert steps.max() == 1 and 50 < steps.sum() < 200
    assert layer.small.aminmax() == small.aminmax() and layer.large.float().isfinite().all()
