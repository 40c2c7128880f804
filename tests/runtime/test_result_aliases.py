"""A caller's write to a result reaches the tensors that it reaches in eager PyTorch."""

import pytest
import torch
from torch import nn

from helpers import Function, assert_matches, stitch
from stitch_runtime.tracing import trace


def aliases(m, x):
    y, z, twice = x.sin(), x.cos(), x.exp()
    m.last = y
    of_argument = x, x[1:, ::2], x.contiguous(), x.reshape(-1), x.clone()
    of_module = m.table, m.table[1], m.weight.T
    return *of_argument, *of_module, y, y[:, 0], z[:, :3], z[:, 2:], twice, twice, twice.clone()


@pytest.fixture(scope="module")
def stitched(tmp_path_factory):
    module = Function(aliases, weight=torch.randn(2, 3))
    module.table, module.last = nn.Buffer(torch.randn(3, 4)), nn.Buffer(torch.zeros(3, 4))
    with torch.no_grad():
        return stitch(tmp_path_factory.mktemp("aliases"), module, torch.randn(3, 4))


@pytest.mark.parametrize(
    "laid_out", [lambda x: x[:3], lambda x: x[2:], lambda x: x.T.contiguous().T[1:4]]
)
def test_a_write_to_any_result_reaches_what_it_does_in_eager(stitched, strict, device, laid_out):
    modules, whole = stitched.instances(device), torch.randn(5, 4, device=device)
    for _ in range(3):  # later calls take a shorter way
        seen = []
        for module in modules:
            results = module(x := laid_out(whole.clone()))
            for number, result in enumerate(results):
                result += 2**number / 1024
            seen.append((results, x, module.state_dict()))
            assert results[0] is x and results[-2] is results[-3]
        assert_matches(*seen)


def test_views_follow_the_batch_size(tmp_path, strict, device):
    module = Function(lambda _, x: (y := x * 2, y[-1], x.T))
    drop_in = stitch(tmp_path, module, torch.randn(3, 4)).instances(device)[1]
    for batch in (3, 1, 6):
        y, last, transposed = drop_in(x := torch.randn(batch, 4, device=device))
        last.zero_(), transposed.add_(1)
        assert_matches(y, torch.cat([(x[:-1] - 1) * 2, x[-1:] * 0]))


@pytest.mark.parametrize("parts", [lambda y: y.chunk(2, 1), torch.unbind, lambda y: y.flatten()])
def test_results_that_do_not_overlap_cost_nothing(parts):
    module = Function(lambda _, x: parts(x * 2))
    assert trace(Function.forward, module, (torch.empty(3, 4),), {}).sharing is None


def test_a_conjugate_view_is_one(tmp_path, strict, device):
    module = Function(lambda _, z: (z.conj(), z.conj().imag, z.real * 2))
    modules = stitch(tmp_path, module, torch.randn(3, 4, dtype=torch.cfloat)).instances(device)
    z, seen = torch.randn(3, 4, dtype=torch.cfloat, device=device), []
    for module in modules:
        conjugate, imaginary, _ = module(given := z.clone())
        conjugate.add_(1j), imaginary.mul_(3)
        assert conjugate.is_conj()
        seen.append((torch.view_as_real(given), imaginary.resolve_neg()))
    assert_matches(*seen)
