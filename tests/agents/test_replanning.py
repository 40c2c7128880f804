"""Where PyTorch turns out more exact than its flags or autocast demand, Stitch must be too."""

import pytest

from helpers import SMALL_MODEL, codes, job, write

EXACT_ALL_THE_SAME = """
import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 64, 7)

    def forward(self, x):
        # PyTorch's own kernel, which is not cuDNN's, runs in true float32.
        with torch.backends.cudnn.flags(enabled=False, allow_tf32=True):
            return self.conv(x).relu()


def get_inputs():
    return [torch.rand(8, 3, 80, 80)]
"""

OUTSIDE_AUTOCAST = """
import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.frequencies = nn.Parameter(torch.randn(64, 64) * 20)

    def forward(self, x):
        with torch.autocast(x.device.type, enabled=False):
            return (x @ self.frequencies).sin()


def get_inputs():
    return [torch.rand(32, 64)]
"""

BARELY_MOVING = """
import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(64, 64)

    def forward(self, x):
        return 300 + self.fc(x).tanh()


def get_inputs():
    return [torch.rand(32, 64)]
"""


def test_what_the_fast_bound_cannot_judge_becomes_a_match_pair(pool, tmp_path):
    source = write(tmp_path / "model.py", BARELY_MOVING)
    result = job(pool, "run", source, precision="fast")
    assert (result.correct, result.precision, result.bound) == (True, "match", 1e-4)
    assert codes(result).count("replanned") == 1
    again = job(pool, "verify", source)
    assert (again.correct, again.precision) == (True, "match")
    assert codes(job(pool, "verify", source, precision="fast"))[0] == "cannot-judge"


def test_what_neither_bound_can_judge_stays_undecided(pool, tmp_path):
    source = write(tmp_path / "model.py", BARELY_MOVING.replace("300", "3e5"))
    result = job(pool, "run", source, precision="fast")
    assert result.correct is None and codes(result)[0] == "cannot-judge"


def test_a_miss_of_the_fast_bound_is_planned_again_without_bfloat16(pool, tmp_path):
    source = write(tmp_path / "model.py", OUTSIDE_AUTOCAST)
    result = job(pool, "run", source, precision="fast")
    assert result.correct and result.bound == 1e-2, result.findings
    (told,) = (finding.message for finding in result.findings if finding.code == "replanned")
    assert "Output is wrong in trial" in told
    again = job(pool, "verify", source)
    assert again.correct and again.bound == 1e-2, again.findings


def test_a_plan_within_the_fast_bound_keeps_bfloat16(pool, tmp_path):
    result = job(pool, "run", write(tmp_path / "model.py", SMALL_MODEL), precision="fast")
    assert result.correct and result.error > 1e-4, result.findings
    assert "replanned" not in codes(result)


@pytest.mark.gpu
def test_a_miss_of_the_bound_with_tf32_is_planned_again(pool, tmp_path):
    result = job(pool, "run", write(tmp_path / "model.py", EXACT_ALL_THE_SAME))
    assert result.correct and result.bound == 1e-4, result.findings
    assert "replanned" in codes(result)
    assert "Terms::split" in (tmp_path / "model_cuda.cu").read_text()
