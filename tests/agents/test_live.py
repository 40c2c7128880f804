"""`stitch()` on modules in memory."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

from helpers import assert_matches, write
from stitch_agents import stitch
from stitch_runtime import StitchError
from stitch_runtime.importing import import_file

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def warm(pool, monkeypatch):
    monkeypatch.setattr("stitch_agents.live.Pool", lambda: nullcontext(pool))


def test_two_modules_of_one_class_share_a_folder_and_one_is_stitched_again(tmp_path, strict):
    x = torch.randn(4, 8, device=DEVICE)
    first, second = nn.Sequential(nn.ReLU()).eval(), nn.Sequential(nn.Tanh()).eval()
    for module in (first, second, first):
        stitch(module, (x,), out=tmp_path)
    assert_matches((first(x), second(x)), (x.relu(), x.tanh()))
    assert len([*tmp_path.glob("*.cu")]) == 2


def test_a_setting_that_the_worker_lacks_is_refused(tmp_path):
    text = """
        import torch

        TEMPERATURE = 1.5

        class Model(torch.nn.Module):
            def forward(self, x):
                return x / TEMPERATURE
        """
    source = import_file(write(tmp_path / "tempered.py", text))
    source.TEMPERATURE, module = 0.1, source.Model().eval()
    with pytest.raises(StitchError, match=r"differs from its copy .* tempered\.py:7"):
        stitch(module, (torch.randn(3, 4),), out=tmp_path)
    assert type(module) is source.Model
