"""A cache that `forward` fills at its first call is filled, and goes stale, as in eager PyTorch."""

import functools
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from helpers import Function, assert_matches, planned, stitch
from stitch_compiler.errors import CaptureError
from stitch_runtime import StitchError

X = torch.randn(2, 4)


def caching(make, use=lambda cached, x: x + cached):
    def function(m, x):
        if "w" not in m.cache:
            m.cache.update(w=make(m, x), is_filled=True)
        return use(m.cache["w"], x)

    module = Function(function, w=torch.randn(4), cache={})
    module.total = nn.Buffer(torch.zeros(4))
    return module


def folded(m, x):
    w = x.new_ones(4) * m.w.type_as(x) + torch.tensor([1.0, 2, 3, 4], device=x.device)
    w[1:].mul_(2)
    return w


@pytest.fixture(scope="module")
def stitched(tmp_path_factory):
    with torch.no_grad():
        return stitch(tmp_path_factory.mktemp("lazy"), caching(folded), X)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.w.data.add_(1),
        lambda m: setattr(m, "w", nn.Parameter(m.w + 1)),
        lambda m: m.cache["w"].zero_(),
        lambda m: m.cache.update(w=m.w * 3),
    ],
    ids=["a write", "a new weight", "a write to the cache", "another entry"],
)
def test_the_program_runs_only_while_the_cache_is_current(stitched, change, strict, device):
    (original, drop_in), x = stitched.instances(device), X.to(device)
    for _ in range(2):
        for rows in (2, 2, 2, 1, 2):
            assert_matches(drop_in(x[:rows]), original(x[:rows]))
            assert_matches(drop_in.cache, original.cache)
        drop_in.function = functools.partial(drop_in.function)  # which is traced again
        assert_matches(drop_in(x), original(x))
        change(original), change(drop_in)
        with pytest.raises(StitchError, match=r"filled a cache|cache\.w has changed"):
            drop_in(x)
        assert_matches(Function.forward(drop_in, x), original(x))
        original.cache.clear(), drop_in.cache.clear()


def test_a_cache_of_the_first_calls_size_serves_only_that_size(tmp_path, strict):
    module = caching(lambda _, x: torch.ones(x.shape[0]).sum())
    original, drop_in = stitch(tmp_path, module, X).instances()
    assert_matches(drop_in(X[:1].repeat(3, 1)), original(X[:1].repeat(3, 1)))
    with pytest.raises(StitchError, match="at other sizes"):
        drop_in(X)


def test_a_cache_that_only_grows_is_not_taken_for_one_of_each_size(tmp_path, strict):
    def function(m, x):
        if "s" not in m.cache or m.cache["s"].shape[0] < x.shape[0]:
            m.cache["s"] = torch.arange(x.shape[0])[:, None] - x.shape[0] // 2
        return x * m.cache["s"][: x.shape[0]]

    x = torch.randn(6, 4)
    original, drop_in = stitch(tmp_path, Function(function, cache={}), x).instances()
    assert_matches(drop_in(x), original(x))
    with pytest.raises(StitchError, match="at other sizes"):
        drop_in(x[:4])


@functools.lru_cache
def doubled(module):
    return module.w * 2


@pytest.mark.parametrize(
    ("module", "words"),
    [
        (caching(lambda m, x: m.w * x[0]), "fills cache.w from the first call's arguments"),
        (caching(lambda m, x: torch.randn(4)), "from a random draw"),
        (caching(lambda m, x: m.total.add_(1) * 2), "from total before it changes"),
        (caching(lambda m, x: m.w * 0, lambda w, x: x + w.add_(1)), "changes it in later calls"),
        (
            caching(lambda m, x: SimpleNamespace(w=m.w * 2), lambda held, x: x + held.w),
            "an object made from its weights",
        ),
        (
            Function(lambda m, x: x + doubled(m), w=torch.randn(4)),
            "lru_cache of doubled keeps a value made from w",
        ),
    ],
)
def test_a_cache_that_no_program_can_follow_is_refused(module, words):
    with pytest.raises(CaptureError, match=words):
        planned(module, X)


def test_constants_in_a_shared_cache_are_compiled(tmp_path, strict):
    ramp, table = functools.cache(torch.arange), {}
    module = Function(lambda _, x: x * ramp(4) + table.setdefault("shift", torch.ones(4)))
    stitched = stitch(tmp_path, module, X)
    assert not (table or ramp.cache_info().currsize)
    for _ in range(2):
        assert_matches(stitched.instances()[1](X), X * torch.arange(4) + 1)
