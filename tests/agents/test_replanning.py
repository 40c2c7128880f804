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

WHOLE_NUMBERS = """
import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32)
        self.conv.weight.data.sign_()
        self.norm.weight.data.uniform_(1, 2)

    def forward(self, x):
        return self.norm(self.conv(x))


def get_inputs():
    return [torch.randint(16, (2, 32, 16, 16)).float()]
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

SATURATING = """
import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(24, 72, 1, bias=False), nn.BatchNorm2d(72)
        self.bfloat16()

    def forward(self, x):
        y = self.norm(self.conv(x))
        return y / (1 + y.abs())  # bounded, though none of its operators is


def get_inputs():
    return [torch.randn(2, 24, 31, 33).bfloat16()]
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


@pytest.mark.parametrize("rows", [32, 1 << 18], ids=["library", "generated"])
def test_a_miss_of_the_fast_bound_is_planned_again_in_float32(pool, tmp_path, rows):
    source = write(tmp_path / "model.py", OUTSIDE_AUTOCAST.replace("(32, 64)", f"({rows}, 64)"))
    result = job(pool, "run", source, precision="fast")
    assert result.correct and result.bound == 1e-2, result.findings
    (told,) = (finding.message for finding in result.findings if finding.code == "replanned")
    assert "Output is wrong in trial" in told
    again = job(pool, "verify", source)
    assert again.correct and again.precision == "fast" and again.bound >= 1e-2, again.findings


def test_a_plan_within_the_fast_bound_keeps_bfloat16(pool, tmp_path):
    result = job(pool, "run", write(tmp_path / "model.py", SMALL_MODEL), precision="fast")
    assert result.correct and result.error > 1e-4, result.findings
    assert "replanned" not in codes(result)


def test_a_miss_with_tf32_in_a_generated_kernel_is_planned_again(pool, tmp_path):
    # TF32 holds these weights exactly, until BatchNorm is folded into them.
    result = job(pool, "run", write(tmp_path / "model.py", WHOLE_NUMBERS))
    assert result.correct and "replanned" in codes(result), result.findings
    assert "MmaPrecision::float16" not in (tmp_path / "model_cuda.cu").read_text()


def test_a_miss_with_a_scale_folded_into_16_bit_weights_is_planned_again(pool, tmp_path):
    result = job(pool, "run", write(tmp_path / "model.py", SATURATING))
    assert result.correct and codes(result).count("replanned") == 1, result.findings


@pytest.mark.gpu
def test_a_miss_of_the_bound_with_tf32_is_planned_again(pool, tmp_path):
    result = job(pool, "run", write(tmp_path / "model.py", EXACT_ALL_THE_SAME))
    assert result.correct and result.bound == 1e-4, result.findings
    assert "replanned" in codes(result)
    assert "MmaPrecision::split" in (tmp_path / "model_cuda.cu").read_text()
