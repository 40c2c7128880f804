"""Where PyTorch's convolutions turn out more exact than its flags demand, Stitch's must be too."""

import pytest

from helpers import codes, job, write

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


@pytest.mark.gpu
def test_a_miss_of_the_bound_with_tf32_is_planned_again(pool, tmp_path):
    result = job(pool, "run", write(tmp_path / "model.py", EXACT_ALL_THE_SAME))
    assert result.correct and result.bound == 1e-4, result.findings
    assert "replanned" in codes(result)
    assert "Terms::split" in (tmp_path / "model_cuda.cu").read_text()
