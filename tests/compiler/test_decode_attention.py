"""Attention for a few queries: what it takes in, which keys it reads, and that it is right."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from helpers import Function, assert_compiles, assert_matches, kinds, planned, randomised, stitch
from stitch_compiler.ir.decode_attention import DecodeAttention

BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def plain_reference():
    with sdpa_kernel(SDPBackend.MATH):
        yield


def attentions(plan):
    bodies = (getattr(node, "body", None) for node in plan.graph.nodes)
    return [body for body in bodies if isinstance(body, DecodeAttention)]


def repeated(x, times):
    """As transformers' repeat_kv."""
    return x[:, :, None].expand(-1, -1, times, -1, -1).flatten(1, 2)


class Layer(nn.Module):
    """As Qwen3's: a norm of each head, RoPE, and a cache that the caller holds."""

    def __init__(self, heads, kv_heads, head, width=256):
        super().__init__()
        self.head, self.norm = head, nn.RMSNorm(width)
        self.q, self.k, self.v = (nn.Linear(width, n * head) for n in (heads, kv_heads, kv_heads))
        self.q_norm, self.k_norm = nn.RMSNorm(head), nn.RMSNorm(head)
        self.out = nn.Linear(heads * head, width)

    def forward(self, x, keys, values, position, angle, mask):
        def rotated(x):
            a, b = x.chunk(2, -1)
            return x * angle.cos().to(x.dtype) + torch.cat([-b, a], -1) * angle.sin().to(x.dtype)

        h = self.norm(x)
        q, k, v = (
            f(h).unflatten(-1, (-1, self.head)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        keys.index_copy_(2, position, rotated(self.k_norm(k)))
        values.index_copy_(2, position, v)
        k, v = (repeated(cache, q.shape[1] // k.shape[1]) for cache in (keys, values))
        y = F.scaled_dot_product_attention(rotated(self.q_norm(q)), k, v, mask)
        return x + self.out(y.transpose(1, 2).flatten(2))


class Decoder(nn.Module):
    def __init__(self, layers, *sizes):
        super().__init__()
        self.layers = nn.ModuleList(Layer(*sizes) for _ in range(layers))

    def forward(self, x, start, first, *caches):
        position = torch.arange(x.shape[1], device=x.device) + start
        angle = position[:, None] * 0.9 ** torch.arange(self.layers[0].head, device=x.device)
        key = torch.arange(caches[0].shape[2], device=x.device)
        mask = (key <= position[:, None]) & (key >= first[:, None, None, None])
        for n, layer in enumerate(self.layers):
            x = layer(x, *caches[2 * n : 2 * n + 2], position, angle, mask)
        return x


def decoder(layers, dtype, heads, kv_heads, head, tokens=1):
    """The model, and a function that makes a call with each sequence's first visible key."""

    def call(firsts, start, length):
        caches = [torch.randn(len(firsts), kv_heads, length, head) for _ in range(2 * layers)]
        x = torch.randn(len(firsts), tokens, 256)
        return [
            x.to(dtype),
            torch.tensor(start),
            torch.tensor(firsts),
            *(c.to(dtype) for c in caches),
        ]

    torch.manual_seed(0)
    return randomised(Decoder(layers, heads, kv_heads, head)).to(dtype), call


def open_axes(layers):
    axes = {("x", 0): "batch", ("first", 0): "batch"}
    for n in range(2 * layers):
        axes |= {(f"caches[{n}]", 0): "batch", (f"caches[{n}]", 2): "length"}
    return axes


def compare(made, device, call, tolerance):
    """Results and caches. The program's caches hold NaN wherever no query looks."""
    original, drop_in = made.instances(device)
    wanted, given = ([x.to(device, copy=True) for x in call] for _ in range(2))
    key, end = torch.arange(call[3].shape[2], device=device), given[1] + call[0].shape[1]
    is_seen = given[2] <= given[1]
    unread = ((key >= end) | (key < given[2][:, None])) & is_seen[:, None]
    for cache in given[3:]:
        cache.masked_fill_(unread[:, None, :, None], torch.nan)
    assert_matches(drop_in(*given), original(*wanted), tolerance)
    for got, want in zip(given[3:], wanted[3:], strict=True):
        assert_matches(got, want.masked_fill(unread[:, None, :, None], torch.nan), tolerance)


def test_a_layer_is_three_launches_and_reads_only_live_keys(tmp_path, device, strict, monkeypatch):
    monkeypatch.setattr("stitch_compiler.passes.gemv.MIN_WEIGHTS", 1)
    model, call = decoder(2, BF16, 6, 2, 64)
    made = stitch(tmp_path, model, *call([0, 3, 1], 7, 20), axes=open_axes(2))
    assert kinds(made.plan)[-6:] == ["kernel", "attention", "kernel"] * 2
    assert [(a.extent[1], len(a.appends)) for a in attentions(made.plan)] == [(3, 2)] * 2
    assert made.cuda.read_text().count("launch_attention,") == 1  # rolled into a loop
    compare(made, device, call([0, 290, 131], 290, 333), 2e-2)
    monkeypatch.setenv("STITCH_HOST_ORDER", "reverse")
    compare(made, device, call([0, 9], 4, 21), 2e-2)  # the second sequence sees no key
    assert_compiles(made.cuda, "sm_80" if device == "cpu" else "sm_90")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "head", "tokens"),
    [
        (BF16, 32, 8, 128, 1),
        (BF16, 4, 1, 256, 1),
        (BF16, 14, 2, 96, 3),
        (torch.half, 3, 3, 80, 1),
        (torch.float32, 9, 3, 64, 1),
        (torch.float32, 16, 1, 128, 2),
    ],
)
def test_long_caches_on_a_gpu(dtype, heads, kv_heads, head, tokens, tmp_path, strict):
    model, call = decoder(2, dtype, heads, kv_heads, head, tokens)
    made = stitch(tmp_path, model, *call([0, 3], 7, 20), axes=open_axes(2))
    assert len(attentions(made.plan)) == 2
    for firsts, start, length in [
        ([0], 5000, 8192),
        ([0, 700, 4, 999], 701, 1001),
        ([1] * 40, 30, 300),
    ]:
        compare(made, "cuda", call(firsts, start, length), 3e-2 if dtype.itemsize == 2 else 2e-5)


def test_written_by_hand_with_an_additive_mask_and_several_queries(check):
    def forward(m, q, k, v, keep):
        mask = torch.zeros_like(keep, dtype=q.dtype).masked_fill(
            keep < 0.5, torch.finfo(q.dtype).min
        )
        scores = torch.tanh(q @ repeated(k, 4).mT / 9) * 9 + m.bias + mask[:, None]
        return scores.softmax(-1) @ repeated(v.transpose(1, 2), 4)

    keep = torch.rand(2, 3, 150)
    keep[0, :, 100:], keep[0, 1, :40], keep[1, 2] = 0, 0, 0  # the last weights all keys alike
    inputs = torch.randn(2, 4, 3, 40), torch.randn(2, 1, 150, 40), torch.randn(2, 150, 1, 72), keep
    made = check(forward, *inputs, batches=(), bias=torch.randn(4, 1, 150))
    assert [attention.extent[1] for attention in attentions(made.plan)] == [12]
    assert "live_keys" in made.cuda.read_text()


@pytest.mark.parametrize(
    ("queries", "keys", "head", "is_chosen"),
    [(1, 64, 256, True), (16, 64, 64, False), (8, 8, 64, False), (1, 64, 36, False)],
)
def test_only_few_queries_over_many_keys(queries, keys, head, is_chosen):
    module = Function(lambda _, *qkv: F.scaled_dot_product_attention(*qkv, enable_gqa=True))
    q, k = torch.randn(3, 4, queries, head).half(), torch.randn(3, 2, keys, head).half()
    assert bool(attentions(planned(module, q, k, k.clone()))) == is_chosen


def test_the_one_position_of_a_step_is_not_taken_for_a_batch():
    def forward(m, q, position):
        m.cache[:, :, position] = q[:, None]
        return F.scaled_dot_product_attention(q[:, None], m.cache, m.cache)

    module = Function(forward)
    module.register_buffer("cache", torch.randn(3, 2, 64, 32))
    assert attentions(planned(module, torch.randn(3, 1, 32), torch.tensor([5])))
