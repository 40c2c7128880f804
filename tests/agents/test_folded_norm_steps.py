"""A deep 16-bit model whose residual stream exists only as folded norms."""

import torch

from helpers import codes, edit, job, stitch, write
from stitch_runtime.importing import import_file

SOURCE = """
import torch
from torch import nn


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.norm = nn.Linear(32, 32), nn.LayerNorm(32)

    def forward(self, x):
        return self.norm(x + self.fc(x))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(Layer() for _ in range(14))).bfloat16()

    def forward(self, x):
        return self.layers(x)


def get_inputs():
    return [torch.randn(2, 12, 32).bfloat16()]
"""


def test_each_folded_norm_is_checked(tmp_path, pool):
    problem = import_file(source := write(tmp_path / "deep.py", SOURCE))
    with torch.no_grad():
        made = stitch(tmp_path, problem.Model(), *problem.get_inputs(), options={"hopper_sms": 132})
    right = job(pool, "verify", source, made.wrapper)
    assert right.correct and right.bound > 1e-2, right.findings
    assert made.cuda.read_text().count("take_statistics<") < 4

    edit(made.cuda, "(out_statistics, 1e-05f)", "(out_statistics, 0.05f)")
    wrong = job(pool, "verify", source, made.wrapper)
    assert wrong.correct is False and "step-diverges" in codes(wrong)
    assert any("norm" in f.message for f in wrong.findings if f.code == "step-diverges")
