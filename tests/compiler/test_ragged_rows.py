"""Rows of any length: a GEMM stores vectors where they are aligned, and reductions load batches."""

import pytest
import torch
from torch import nn

from helpers import Function, assert_matches, stitch
from stitch_compiler.scheduling import thread_groups


def test_rows_of_odd_and_of_run_time_length(tmp_path, device, strict):
    module = Function(lambda m, x: (m.fc(x).relu(), x @ x.T), fc=nn.Linear(16, 37))
    made = stitch(tmp_path, module, torch.randn(36, 16), options={"tensor_cores": "always"})
    assert made.cuda.read_text().count("store_some(") == 2
    original, drop_in = made.instances(device)
    for rows in (36, 7, 66):
        x = torch.randn(rows, 16).to(device)
        assert_matches(drop_in(x), original(x))


def test_long_odd_rows_are_loaded_in_batches_and_stored_by_sector(tmp_path, device, strict):
    def forward(m, x):
        padded = nn.functional.pad(x, (3, 1), value=2.0)
        return x / x.norm(dim=1, keepdim=True), padded * m.gain / padded.abs().amax(1, keepdim=True)

    module = Function(forward, gain=torch.randn(8455))
    made = stitch(tmp_path, module, torch.randn(3, 8451))
    assert made.cuda.read_text().count("threads::aligned_rank(") == 2
    original, drop_in = made.instances(device)
    for rows in (3, 5):
        x = torch.randn(rows, 8451).to(device)
        assert_matches(drop_in(x), original(x))
    same = drop_in(x[:1].repeat(5, 1))[0]
    assert (same == same[0]).all()


@pytest.mark.parametrize("group", [1, 2, 16])
def test_a_long_middle_axis_is_loaded_in_batches(tmp_path, device, strict, monkeypatch, group):
    """Threads beyond the last row reach the barriers too."""
    monkeypatch.setattr(thread_groups, "ENOUGH_THREADS", 28 * group)
    shape = (3, 33 * group + 3, 37)
    module = Function(lambda _, x: (x.sum(1), x.argmin(1), x / x.norm(dim=1, keepdim=True)))
    made = stitch(tmp_path, module, torch.randn(shape))
    assert made.cuda.read_text().count("first += UNROLL * threads::size") == 4
    original, drop_in = made.instances(device)
    for rows in (3, 8):
        x = torch.randn(rows, *shape[1:]).to(device)
        assert_matches(drop_in(x), original(x))
