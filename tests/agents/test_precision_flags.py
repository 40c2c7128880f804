"""PyTorch's float32 precision may be set in either style, and anywhere in the user's file."""

import pytest
import torch

from helpers import codes, job, write
from stitch_profiles.counting import FlopCounter

SOURCE = """
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv1d(4, 4, 3)
        {constructor}

    def forward(self, x):
        return self.conv(x)

class Changing(Model):
    def forward(self, x):
        torch.backends.cudnn.rnn.fp32_precision = "ieee"
        return self.conv(x)

def get_inputs():
    {inputs}
    return [torch.randn(2, 4, 8)]
"""


@pytest.mark.parametrize(
    ("place", "line"),
    [
        ("constructor", 'torch.backends.fp32_precision = "ieee"'),
        ("constructor", 'torch.set_float32_matmul_precision("high")'),
        ("inputs", 'torch.backends.cudnn.conv.fp32_precision = "ieee"'),
    ],
)
def test_the_originals_own_flags_are_not_blamed_on_the_candidate(pool, tmp_path, place, line):
    lines = {"constructor": "", "inputs": "", place: line}
    source = write(tmp_path / "model.py", SOURCE.format(**lines))
    result = job(pool, "verify", source, source)
    assert result.correct, result.findings


def test_a_candidate_may_not_change_a_flag_of_the_new_style(pool, tmp_path):
    source = write(tmp_path / "model.py", SOURCE.format(constructor="", inputs=""))
    assert codes(job(pool, "verify", source, f"{source}:Changing"))[0] == "changes-flags"


def test_grouped_query_attention_is_counted_by_its_query_heads(device):
    query = torch.randn(1, 8, 4, 16, device=device).bfloat16()
    keys = torch.randn(1, 2, 32, 16, device=device).bfloat16()
    with FlopCounter() as counter:
        torch.nn.functional.scaled_dot_product_attention(query, keys, keys, enable_gqa=True)
    assert counter.flops.total() == 2 * 2 * 8 * 4 * 32 * 16
