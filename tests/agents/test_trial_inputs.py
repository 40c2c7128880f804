"""The trials' batch size, for inputs of every width."""

import pytest
import torch

from stitch_agents.verifier import inputs
from stitch_agents.verifier.trials import MIXED_SIGNS


def inputs_like(*tensors, seed=0):
    def draw(seed):
        torch.manual_seed(seed)
        return [{f"x{n}": (10 * torch.rand(t.shape)).to(t.dtype) for n, t in enumerate(tensors)}]

    (example,) = draw(0)
    axes = {(name, 0): "batch" for name in example}
    return inputs.Inputs(example, draw, axes, seed, torch.device("cpu"))


@pytest.mark.parametrize(
    ("tensors", "batch"),
    [
        ([torch.empty(100)], 16),
        ([torch.empty(5)], 5),
        ([torch.empty(100, 3)], 6),
        ([torch.empty(100, 8)], 2),
        ([torch.empty(100), torch.empty(100, 64)], 2),
        ([torch.empty(100, 1).long()], 2),
    ],
)
def test_narrow_samples_come_in_larger_batches(tensors, batch):
    assert len(inputs_like(*tensors).make(MIXED_SIGNS)["x0"]) == batch


@pytest.mark.parametrize("large", [0, inputs.LARGE_EXAMPLE])
def test_a_tensor_of_one_axis_meets_both_signs(large, monkeypatch):
    monkeypatch.setattr(inputs, "LARGE_EXAMPLE", large)
    for seed in range(40):
        values = inputs_like(torch.empty(100), seed=seed).make(MIXED_SIGNS)["x0"]
        assert values.min() < 0 < values.max() and len(values.unique()) == 16
