"""Graphs that are deeper than Python's stack."""

import inspect
import sys

import pytest
import torch

from helpers import Function, stitch

LENGTH = 200


def pointwise(_, x):
    for _ in range(LENGTH):
        x = torch.sin(x) + x
    return x


def on_weights(m, x):
    pattern = torch.arange(4.0)
    for _ in range(3 * LENGTH):
        pattern = pattern.cos()
    weight = m.weight
    for _ in range(3 * LENGTH):
        weight = weight.cumsum(0)
    return x + weight * pattern


def shuffles(_, x):
    x = x[:, :3].repeat(1, 5)
    for _ in range(12):
        x = x.reshape(-1, 3, 5).transpose(1, 2).reshape(-1, 15)
    return x


def views_of_views(_, x):
    wide = x.repeat(1, 6)
    for _ in range(20):
        wide = wide[:, 1:]
        x = x + wide[:, :4].cumsum(1)
    return x


def test_long_chains_give_eagers_results(check):
    def function(m, x):
        return pointwise(m, x), shuffles(m, x), views_of_views(m, x)

    check(function, torch.randn(3, 4), batches=())


@pytest.fixture
def short_stack():
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + 550)
    yield
    sys.setrecursionlimit(limit)


def test_a_chain_that_depends_on_no_argument_is_prepared(tmp_path, short_stack):
    made = stitch(tmp_path, Function(on_weights, weight=torch.ones(4)), torch.randn(3, 4))
    assert [step.kind for step in made.plan.steps].count("kernel") == 1
