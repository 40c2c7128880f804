"""Buffers and arguments are updated in place, and only where they change."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from helpers import Function, assert_compiles, assert_matches, planned, stitch
from stitch_compiler.ir.expr import Store
from stitch_runtime import StitchError


def with_buffers(function, parts=None, **buffers):
    module = Function(function, **parts or {})
    for name, tensor in buffers.items():
        module.register_buffer(name, tensor)
    return module


def stores(made):
    """How many steps write part of a state, all of one, and copy one that is overwritten."""
    nodes = [step.node for step in made.steps]
    written = [node for node in nodes if node.writes[0].role == "state"]
    parts = sum(isinstance(node.body, Store) for node in written)
    return parts, len(written) - parts, sum(n.writes[0].hint == "before" for n in nodes)


def every_kind(m, x, position, rows, given):
    m.put[:, position] = x * 2
    m.copied.index_copy_(1, m.length + torch.arange(3, device=x.device), x)
    m.length.add_(3).remainder_(5)
    m.sliced[:, 2:8:2, 4:] = x[..., :4]
    m.scattered.scatter_(1, position[None, :, None].expand(2, 3, 8), x)
    m.paired[rows, position] = x[0]
    m.paged.view(-1, 8)[position + 7] = x[1]
    m.shared[1][:, position] = x
    early = m.shared[1].sum(1)
    m.shared[0, :, 1:][:, position] = x + early[:, None]
    m.added[:, position[:1]] += x[:, :1]
    given.index_fill_(1, position, 0.5)
    return m.put.sum(1) + m.copied.sum(1) + m.shared.sum((0, 2)) + given.amax(1)


def overwritten(m, x, position):
    before = m.a.clone()
    m.a[:, position] = x
    between = m.a.clone()
    m.a[:, 0] = 7
    m.rolled[:, :-1] = m.rolled[:, 1:].clone()
    old = m.b.clone()
    m.b.copy_(m.c)
    m.c.copy_(old.flip(1))
    m.total += m.fc(x).sum(1)
    return (before - between).sum(1) + m.a.sum(1)


def cache():
    return torch.randn(2, 9, 8)


def compare(pair, device, calls):
    original, drop_in = pair.instances(device)
    addresses = [buffer.data_ptr() for buffer in drop_in.buffers()]
    for call in calls:
        ours, theirs = ([x.to(device, copy=True) for x in call] for _ in range(2))
        # Where positions repeat, only the CPU says which write counts.
        wanted = original.cpu()(*(theirs := [x.cpu() for x in theirs]))
        given = drop_in(*ours), ours, drop_in.state_dict()
        moved = torch.utils._pytree.tree_map(torch.Tensor.cpu, given)
        assert_matches(moved, (wanted, theirs, original.state_dict()), 1e-4)
    assert addresses == [buffer.data_ptr() for buffer in drop_in.buffers()]
    return drop_in


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    names = ("put", "copied", "sliced", "scattered", "paired", "paged", "added")
    buffers = {name: cache() for name in names}
    module = with_buffers(
        every_kind, length=torch.tensor(0), shared=torch.randn(2, 2, 9, 8), **buffers
    )
    return stitch(tmp_path_factory.mktemp("stores"), module, *arguments([0, 1, 2]))


def arguments(position, given=None):
    given = cache() if given is None else given
    return torch.randn(2, 3, 8), torch.tensor(position), torch.tensor([0, 1, 1]), given


def test_each_kind_of_write_is_a_store(kinds, strict, device, monkeypatch):
    assert stores(kinds.plan) == (10, 1, 0)
    assert "updates" not in kinds.wrapper.read_text()
    positions = ([0, 1, 2], [7, 3, 5], [4, 4, 1], [2, 6, 6], [5, 5, 5])
    for order in ("forward", "reverse"):
        monkeypatch.setenv("STITCH_HOST_ORDER", order)
        compare(kinds, device, map(arguments, positions))
        monkeypatch.delenv("STITCH_POISON", raising=False)  # which takes the shortcut
    assert_compiles(kinds.cuda, "sm_90")


def test_an_argument_in_another_layout_is_written_too(kinds, strict, device):
    compare(kinds, device, [arguments([3, 1, 7], torch.randn(8, 9, 2).permute(2, 1, 0))])


def test_a_position_out_of_range_is_refused(kinds, strict):
    with pytest.raises(StitchError, match="out of range"):
        kinds.instances()[1](*arguments([0, 1, 9]))


def test_state_that_overlaps_another_tensor_is_refused(kinds, strict, device, monkeypatch):
    monkeypatch.delenv("STITCH_POISON")
    module, memory = kinds.instances(device)[1], torch.randn(400, device=device)
    _, position, rows, _ = (x.to(device) for x in arguments([0, 1, 2]))
    x, given = memory[:48].view(2, 3, 8), memory[48:192].view(2, 9, 8)
    for _ in range(3):
        version = given._version
        module(x, position, rows, given)
        assert given._version > version
    for shared in (memory[44:188].view(2, 9, 8), module.put):
        with pytest.raises(StitchError, match="shares memory"):
            module(x, position, rows, shared)


def test_what_is_read_after_it_is_overwritten_is_copied(tmp_path, strict, device):
    buffers = {name: cache() for name in ("a", "rolled", "b", "c")}
    module = with_buffers(overwritten, {"fc": nn.Linear(8, 8)}, total=torch.ones(2, 8), **buffers)
    pair = stitch(tmp_path, module, *arguments([0, 1, 2])[:2])
    assert stores(pair.plan) == (3, 3, 4)
    compare(pair, device, (arguments(position)[:2] for position in ([0, 1, 2], [-1, 8, 3])))


def test_a_decoder_appends_one_row_to_its_cache():
    def decode(m, x, position, keys, values):
        q, k, v = m.qkv(x).view(-1, 1, 3, 2, 16).permute(2, 0, 3, 1, 4)
        keys.index_copy_(2, position, k.flip(-1))
        values[:, :, position] = v
        return F.scaled_dot_product_attention(q, keys, values)

    caches = (torch.randn(3, 2, 40, 16) for _ in range(2))
    module = Function(decode, qkv=nn.Linear(32, 96))
    made = planned(module, torch.randn(3, 1, 32), torch.tensor([5]), *caches)
    assert stores(made) == (2, 0, 0)
    assert not any(step.id.endswith("is_last") for step in made.steps)
    assert len(made.graph.outputs) == 1
