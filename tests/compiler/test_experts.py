"""A mixture of experts: top-k, the sort by expert, and the grouped matmul."""

import re

import pytest
import torch

from helpers import Function, kinds, planned


def sorted_by_expert(m, x):
    weights, chosen = (x @ m.router).float().softmax(-1).topk(3)
    experts, order = chosen.flatten().sort()
    ends = experts.float().histc(5, 0, 4).cumsum(0, dtype=torch.int32)
    y = torch._grouped_mm(x[order // 3], m.experts.mT, ends)
    y = torch.empty_like(y).index_copy_(0, order, y).unflatten(0, (-1, 3))
    return (y * weights[..., None]).sum(1)


def gathered(m, x):
    weights, chosen = (x @ m.router).float().softmax(-1).topk(3)
    y = torch.bmm(m.experts[chosen.flatten()], x.repeat_interleave(3, 0)[..., None])
    return (y.view(len(x), 3, -1) * weights[..., None]).sum(1)


def parts(width, columns, dtype=torch.bfloat16):
    """The scores are five of a token's own values, so that rounding cannot change the routing."""
    experts = torch.randn(5, columns, width) / width**0.5
    return {"router": torch.eye(width, 5, dtype=dtype), "experts": experts.to(dtype)}


@pytest.mark.parametrize(
    ("block", "tokens", "width", "columns", "kernel"),
    [
        (sorted_by_expert, 7, 16, 24, "experts[topk"),
        (sorted_by_expert, 7, 136, 136, "GroupedGemm<"),
        (gathered, 2, 128, 136, "Gemv<"),
        pytest.param(sorted_by_expert, 300, 512, 1000, "PingPong<", marks=pytest.mark.gpu),
    ],
)
def test_a_block_runs_wholly_in_cuda(check, block, tokens, width, columns, kernel):
    """One batch leaves some experts no rows, and one gives some more than a tile has."""
    x = torch.randn(tokens, width)
    x[:, :5] = torch.rand(tokens, 5).argsort()  # no ties
    batches = (1, 3) if block is gathered else (1, 90)
    pair = check(block, x.bfloat16(), batches=batches, tolerance=2e-2, **parts(width, columns))
    assert kernel in pair.cuda.read_text()
    assert "prepare" not in (step.kind for step in pair.plan.steps)


def test_a_decoding_step_counts_nothing(check):
    def step(m, x):
        weights, chosen = x.view(1, 128)[:, :8].float().topk(4)
        experts, order = chosen.flatten().sort()
        ends = experts.float().histc(8, 0, 7).cumsum(0, dtype=torch.int32)
        y = torch._grouped_mm(x[order // 4], m.experts.mT, ends)
        return torch.empty_like(y).index_copy_(0, order, y) * weights.T

    x, experts = torch.randn(1, 128).bfloat16(), torch.randn(8, 136, 128).bfloat16()
    pair = check(step, x, batches=(), tolerance=2e-2, experts=experts)
    assert not re.search("histc|cumsum|bounds|seen", " ".join(step.id for step in pair.plan.steps))


def test_of_equal_scores_the_first_is_chosen_and_nan_is_the_greatest(check, device):
    pair = check(lambda _, x: x.topk(3).indices + 1, torch.randn(4, 70), batches=())
    x = torch.zeros(4, 70, device=device)
    x[1, 69], x[2, 40], x[3] = 1, torch.nan, -torch.inf
    expected = [[1, 2, 3], [70, 1, 2], [41, 1, 2], [1, 2, 3]]
    assert pair.instances(device)[1](x).tolist() == expected


def test_the_best_scores_alone(check):
    check(lambda _, x: x.view(len(x), 2, 6).topk(2).values.sum(-1), torch.randn(4, 12).round())


def test_keys_that_may_not_be_experts_are_sorted_by_pytorch():
    def with_sentinels(_, x):
        chosen = x.topk(2).indices.flatten()
        return chosen.masked_fill_(chosen > 1, 9).sort().values + 1

    assert "fallback" in kinds(planned(Function(with_sentinels), torch.randn(3, 4)))
