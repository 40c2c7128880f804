"""A program that is launched before its checks must not trap on an index that is valid now."""

import pytest
import torch
from torch import nn

from helpers import Function, assert_matches, stitch
from stitch_runtime import StitchError
from stitch_runtime.shortcut import Shortcut


@pytest.fixture(scope="module")
def stitched(tmp_path_factory):
    def look_up(m, tokens):
        return m.embed(tokens - m.offset + m.shift.amax() * 2)

    inner = Function(look_up, embed=nn.Embedding(10, 4), offset=0)
    inner.register_buffer("shift", torch.zeros(3, dtype=torch.long))
    module = Function(lambda m, tokens: m.fc(m.inner(tokens)), inner=inner, fc=nn.Linear(4, 4))
    return stitch(tmp_path_factory.mktemp("index"), module, torch.zeros(3, 4, dtype=torch.long))


@pytest.fixture
def module(stitched, strict, device, monkeypatch):
    monkeypatch.delenv("STITCH_POISON")
    module = stitched.instances(device)[1]
    for _ in range(3):
        module(torch.zeros(3, 4, dtype=torch.long, device=device))
    assert module._stitch.generated.may_trap and module._stitch._prepared.known[0].may_launch_early
    return module


@pytest.mark.parametrize("name", ["embed", "offset"])
def test_after_a_change_of_python(module, device, name):
    setattr(module.inner, name, nn.Embedding(12, 4).to(device) if name == "embed" else 2)
    tokens = torch.full((3, 4), 11, device=device)
    with pytest.raises(StitchError, match="does not compute"):
        module(tokens)
    assert Function.forward(module, tokens).isfinite().all()  # on a GPU, a trap would show here


@pytest.mark.parametrize("name", ["embed.weight", "shift"])
def test_after_new_data(module, device, name):
    """As `resize_token_embeddings` gives a table."""
    tokens = torch.full((3, 4), 11, device=device)
    if name == "shift":
        module.inner.shift.data = module.inner.shift - 1
        assert_matches(module(tokens), Function.forward(module, tokens), 1e-4)
    else:
        module.inner.embed.weight.data = torch.ones(12, 4, device=device)
        with pytest.raises(StitchError, match=r"embed\.weight is torch\.float32 \[12, 4\]"):
            module(tokens)


def test_after_a_write_to_a_prepared_index(module, device):
    module.inner.shift.data.sub_(1)
    tokens = torch.full((3, 4), 11, device=device)
    assert_matches(module(tokens), Function.forward(module, tokens), 1e-4)


def test_another_context_drops_the_result_and_wastes_one_launch(
    tmp_path, strict, device, monkeypatch
):
    monkeypatch.delenv("STITCH_POISON")
    plain = Function(lambda m, x: m.fc(x) * (1 + torch.is_grad_enabled()), fc=nn.Linear(4, 4))
    original, module = stitch(tmp_path, plain, torch.randn(3, 4)).instances(device)
    module.requires_grad_(False)
    x, launches, launch = torch.randn(3, 4, device=device), [], Shortcut.launch
    monkeypatch.setattr(Shortcut, "launch", lambda *given: launches.append(1) or launch(*given))
    for _ in range(3):
        module(x)
    for expected in (2, 1):
        launches.clear()
        with torch.enable_grad(), pytest.raises(StitchError, match="does not compute"):
            module(x)
        assert_matches(module(x), original(x), 1e-4)
        assert len(launches) == expected
