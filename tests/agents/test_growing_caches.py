"""A cache that grows by `cat` is appended to in place, and nothing can tell."""

import copy
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F

from helpers import Function, assert_matches
from stitch_agents import stitch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass
class Cache:
    keys: torch.Tensor


@dataclass
class Window(Cache):
    size: int


def randn(*shape):
    return torch.randn(*shape, device=DEVICE)


def by_attention(x, keys):
    return F.scaled_dot_product_attention(x, keys / keys.abs(), keys)  # 0 / 0 in the spare room


def by_hand(x, keys):
    length = keys.shape[1]
    assert keys.shape == (len(x), length, 4)
    distance = torch.arange(length, device=x.device) - (length - 1)
    x = x + torch.arange(length, length + 1, device=x.device) * 0.01
    weights = (x @ keys.transpose(1, 2) + distance * 0.1).softmax(-1)
    return weights @ keys.exp() + keys[:, torch.full([1], -2, device=x.device)]


def from_latents(x, keys):
    first, second = keys.exp().split([1, 3], -1)
    joined = torch.cat([second, first * x.new_full((keys.shape[1], 1), 2.0)], 2).repeat(1, 1, 2)
    return F.scaled_dot_product_attention(x, *joined.chunk(2, -1))


def decoder(read):
    def step(_, x, cache):
        cache.keys = torch.cat([cache.keys, x], 1)
        return read(x, cache.keys)

    return Function(step)


@pytest.mark.parametrize(
    ("read", "is_in_place"),
    [
        (by_attention, True),
        (by_hand, True),
        (from_latents, True),
        (lambda x, keys: by_attention(x, keys.split(1000, 1)[0]), False),
        (lambda x, keys: x + torch.full([4], keys.shape[1], device=x.device), False),
        (lambda x, keys: x + keys.mean(1, keepdim=True), False),
        (lambda x, keys: x + keys[:, -2:-1], False),
    ],
)
def test_spare_room_changes_no_result(read, is_in_place, scripted_programs):
    eager, model = decoder(read), stitch(decoder(read))
    theirs = copy.deepcopy(ours := Cache(randn(2, 50, 4)))
    moves = 0
    for x in randn(85, 2, 1, 4):  # past the first buffer's end
        before = ours.keys.data_ptr()
        assert_matches(model(x.clone(), ours), eager(x, theirs))
        moves += ours.keys.data_ptr() != before
    assert torch.equal(ours.keys, theirs.keys)
    assert (moves, len(scripted_programs)) == (2 if is_in_place else 85, 1)


def test_a_sliding_window_stays_a_constant_when_the_lengths_reach_it(scripted_programs):
    def step(_, x, cache, seen):
        every = torch.cat([cache.keys, x], 1)
        cache.keys = every[:, 1 - cache.size :]
        return every.sum(1) + seen.sum(1)

    eager, model = Function(step), stitch(Function(step))
    for _ in range(2):
        theirs = copy.deepcopy(ours := Window(randn(2, 3, 4), 8))
        for length, x in enumerate(randn(9, 2, 1, 4), 4):
            seen = randn(2, length, 4)
            assert_matches(model(x, ours, seen), eager(x, theirs, seen))
    assert len({graph.source for graph in scripted_programs}) == 2


def keep(cache, others):
    others.append(cache.keys)


def keep_a_view(cache, others):
    others.append(cache.keys[:, -1])


def branch(cache, others):
    others.append(copy.copy(cache))


def crop(cache, others):
    others.append(cache.keys)
    cache.keys = cache.keys[:, :-2]


def reorder(cache, _):
    cache.keys = cache.keys.flip(0)


def test_kept_cropped_and_branched_caches_are_as_in_eager(scripted_programs):
    def history(model):
        torch.manual_seed(0)
        cache, others, results = Cache(randn(2, 5, 4)), [], []
        for deed in (keep, keep_a_view, branch, crop, reorder):
            results += [model(randn(2, 1, 4), cache) for _ in range(2)]
            deed(cache, others)
            results.append(model(randn(2, 1, 4), cache))
            for other in others:  # each goes its own way
                if isinstance(other, Cache):
                    results.append(model(randn(2, 1, 4), other))
                else:
                    other.add_(1)
            cache.keys.mul_(0.9)
        return results, cache.keys, [getattr(other, "keys", other) for other in others]

    got, want = history(stitch(decoder(by_attention))), history(decoder(by_attention))
    torch.testing.assert_close(got, want)
