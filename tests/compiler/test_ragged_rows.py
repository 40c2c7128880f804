"""A GEMM stores rows of any length in vectors where they happen to be aligned."""

import torch
from torch import nn

from helpers import Function, assert_matches, stitch


def test_rows_of_odd_and_of_run_time_length(tmp_path, device, strict):
    module = Function(lambda m, x: (m.fc(x).relu(), x @ x.T), fc=nn.Linear(16, 37))
    made = stitch(tmp_path, module, torch.randn(36, 16), options={"tensor_cores": "always"})
    assert made.cuda.read_text().count("store_some(") == 2
    original, drop_in = made.instances(device)
    for rows in (36, 7, 66):
        x = torch.randn(rows, 16).to(device)
        assert_matches(drop_in(x), original(x))
