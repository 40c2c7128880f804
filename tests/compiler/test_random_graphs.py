"""Random graphs over random shapes and strides, against eager PyTorch, on the host."""

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from helpers import Function, assert_matches, stitch

MAX_ELEMENTS = 6000


def inner(x, n):
    """A dimension other than the batch."""
    return 1 + n % (x.ndim - 1)


def sliced(x, a, b):
    dim = inner(x, a)
    return x[(slice(None),) * dim + (slice(b % x.shape[dim], None, 1 + b % 3),)]


def regrouped(x, a, _):
    count = x[0].numel()
    factors = [f for f in range(1, count + 1) if count % f == 0]
    return x.reshape(x.shape[0], factors[a % len(factors)], -1)


def assigned(x, a, b):
    x = x.clone()
    sliced(x, a, b).mul_(-2)
    return x


def convolved(x, a, b):
    image = x.flatten(2) if x.ndim > 4 else x
    taps = (1 + a % 3,) * (image.ndim - 2)
    weight = torch.arange(8 * x.shape[1] * taps[0] ** len(taps), device=x.device).cos() / 4
    convolve = F.conv1d if image.ndim == 3 else F.conv2d
    return convolve(image, weight.view(8, -1, *taps), stride=1 + b % 2, padding=1)


STEPS = [
    lambda x, a, b: (x * 0.5 + a).tanh(),
    lambda x, a, b: torch.where(x > 0, x, F.silu(x)),
    lambda x, a, b: x.transpose(inner(x, a), inner(x, b)),
    lambda x, a, b: x.flip(inner(x, a)) - x.roll(b, inner(x, b)),
    lambda x, a, b: x.unsqueeze(inner(x, a)).repeat_interleave(2, inner(x, a)),
    lambda x, a, b: torch.cat([x, sliced(x, a, b).sin()], inner(x, a)),
    lambda x, a, b: F.pad(x, (a % 3, b % 4), value=0.5),
    lambda x, a, b: x - x.mean(inner(x, a), keepdim=True) / 2,
    lambda x, a, b: x.amax(inner(x, a), keepdim=True) + x.sum(0, keepdim=True) / 4,
    lambda x, a, b: x.softmax(inner(x, a)),
    lambda x, a, b: x.cumsum(inner(x, a)) / 4,
    lambda x, a, b: x @ x.transpose(-1, -2).sigmoid() / x.shape[-1],
    lambda x, a, b: (x @ x.transpose(-1, -2) / 8).softmax(-1) @ x.cos(),
    lambda x, a, b: F.max_pool1d(x.flatten(2), 2 + a % 2, 1 + b % 2, 1),
    lambda x, a, b: x.index_select(-1, torch.arange(a + 1, device=x.device) ** 2 % x.shape[-1]),
    sliced,
    regrouped,
    assigned,
    convolved,
]
numbers = st.integers(0, 11)
steps = st.lists(
    st.tuples(st.sampled_from(range(len(STEPS))), numbers, numbers), min_size=2, max_size=7
)
sizes = st.sampled_from([1, 2, 3, 4, 5, 8, 12, 16, 33])


@pytest.mark.usefixtures("strict")
@pytest.mark.parametrize("tensor_cores", ["never", "always"])
@settings(max_examples=4, phases=[Phase.generate])
@given(
    chains=st.lists(steps, min_size=6, max_size=6),
    shape=st.lists(sizes, min_size=2, max_size=3),
    data=st.data(),
)
def test_against_eager(tmp_path_factory, tensor_cores, chains, shape, data):
    """Each program has several chains, since building is most of the time."""

    def function(_, x):
        results = []
        for chain in chains:
            y = x
            for step, a, b in chain:
                fits = y[0].numel() <= MAX_ELEMENTS and y.ndim < 6
                y = STEPS[step](y, a, b) if fits else y
            results.append(y)
        return results

    def draw(batch):
        order = data.draw(st.permutations(range(len(shape) + 1)))
        return torch.empty_permuted((batch, *shape), order).normal_()

    torch.manual_seed(0)
    options = {"tensor_cores": tensor_cores, "tf32_convolutions": False}
    pair = stitch(tmp_path_factory.mktemp("graph"), Function(function), draw(3), options=options)
    assert "fallback" not in [step.kind for step in pair.plan.steps]
    original, drop_in = pair.instances()
    for batch in (3, 2, 6):
        x = draw(batch)
        assert_matches(drop_in(x), original(x), 1e-4)
