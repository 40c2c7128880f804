"""The editor's links between a layer's Python and the function that states every layer."""

import pytest
import torch

from helpers import line_with, stitch, write
from stitch_runtime.importing import import_file

pytest.importorskip("pytest_lsp")

from editing import editing

MODEL = """
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.norm = nn.Linear(8, 8), nn.LayerNorm(8)

    def forward(self, x):
        y = self.fc(x)
        return self.norm(y)


class Model(nn.Sequential):
    def __init__(self):
        super().__init__(*(Block() for _ in range(4)))
"""


async def test_a_line_leads_to_its_one_statement_and_not_to_a_comment(tmp_path):
    source = write(tmp_path / "case.py", MODEL)
    cuda = stitch(tmp_path, import_file(source).Model(), torch.randn(2, 8)).cuda
    python, step = line_with(source, "self.norm(y)"), line_with(cuda, 'p.step("norm"')
    async with editing(tmp_path) as editor:
        editor.open(source)
        editor.open(cuda)
        assert await editor.definitions(source, python) == [(cuda.as_uri(), step)]
        for line in (step, line_with(cuda, "__global__")):
            assert await editor.definitions(cuda, line) == [(source.as_uri(), python)]
        editor.type(cuda, 'p.step("norm"', '// p.step("norm"')
        assert await editor.definitions(source, python) == []
