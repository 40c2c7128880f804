"""Positions that come from tensors, scans, arg-reductions, padding, interpolation and losses."""

import math
import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from helpers import Function, assert_matches, kinds, stitch
from stitch_runtime import StitchError


def test_reads_at_computed_positions(check):
    def function(m, x, rows, tokens):
        batch = torch.arange(x.shape[0], device=x.device)
        return {
            "embedding": m.norm(m.table(tokens) + x[:, :1]),
            "gather": x.gather(1, rows[..., None].expand(-1, -1, 8)) * 2,
            "select": x.index_select(2, rows[0]),
            "advanced": (x[batch[:, None], rows], x[:, rows[0] - 5], x[batch, :, rows[:, 0]]),
            "chained": m.table(tokens.gather(1, rows)),
            "one hot": F.one_hot(rows, 5),
        }

    inputs = torch.randn(3, 5, 8), torch.randint(0, 5, (3, 4)), torch.randint(0, 11, (3, 6))
    pair = check(function, *inputs, table=nn.Embedding(11, 8), norm=nn.LayerNorm(8))
    assert re.search(r"load<VEC>\(\w+ \+ checked\(", pair.cuda.read_text())


def test_a_position_whose_sign_follows_from_a_size(check):
    def function(m, x):
        return x + m.table[x.shape[0] - 4]

    check(function, torch.randn(3, 8), batches=(1, 2), table=torch.randn(64, 8))


def test_writes_at_computed_positions(check):
    def function(_, x, order):
        rows = order[0, :2]
        put, paired, masked = x.clone(), x.clone(), x.clone()
        put[:, rows] = x[:, :2] * 2
        paired[:, rows, rows - 3] = x[:, 0, :2]
        masked[x > 0] = -1
        spread = order[:, :3, None].expand(-1, -1, 8)
        return {
            "put": (put, paired, masked, x.index_copy(2, rows, x[..., :2] + 1)),
            "scatter": (x.scatter(1, spread, x[:, :3] * 3), x.scatter(1, spread, 7.0)),
            "added": (x.scatter_add(1, spread // 2, x), x.index_add(1, rows // 9, x[:, :2])),
            "filled": x.index_fill(1, rows, 3),
        }

    check(function, torch.randn(3, 5, 8), torch.rand(3, 5).argsort())


def test_a_position_out_of_range_is_an_error(tmp_path, strict):
    module = Function(lambda m, rows: m.table(rows), table=nn.Embedding(4, 8))
    _, drop_in = stitch(tmp_path, module, torch.tensor([[0, 3]])).instances()
    for bad in (4, -1):
        with pytest.raises(StitchError, match="out of range"):
            drop_in(torch.tensor([[0, bad]]))


def test_scans(check):
    def function(_, x, long):
        return {
            "sums": [x.cumsum(dim) for dim in range(3)],
            "others": ((1 + x / 9).cumprod(2), x.logcumsumexp(1), (x > 0).cumsum(2)),
            "extremes": (*x.round().cummax(2), *x.round().cummin(1)),
            "long": (
                long.flip(1).cumsum(1).flip(1),
                long[:, 1:].cumsum(1),
                long[:, :200].cumsum(1),
            ),
        }

    check(function, torch.randn(3, 7, 20), torch.randn(3, 2500), tolerance=1e-4)


def test_arg_reductions_take_the_first_of_equals_and_nan(check):
    def function(_, x, long):
        ties, poisoned = x.round(), x.masked_fill(x > 2, math.nan)
        return {
            "plain": (x.argmax(), x.argmin(1), *x.max(2), *x.min(0, keepdim=True)),
            "ties": (ties.argmax(2), ties.argmin(1), ties.long().argmax(1), ties.int().argmin(2)),
            "nan": (poisoned.argmax(2), poisoned.argmin(1), poisoned.double().argmax(1)),
            "long": long.argmax(1),
            "pooled": (
                *F.max_pool2d(ties, 3, 2, 1, return_indices=True),
                *F.adaptive_max_pool1d(x, 3, return_indices=True),
            ),
            "logical": ((x > 2).any(1), (x > -2).all(2), (x > 9).any()),
        }

    check(function, torch.randn(3, 7, 20), torch.randn(3, 40_000))


def test_padding_and_interpolation(check):
    def function(_, x):
        results = {m: F.pad(x, (2, 1, 0, 3), m) for m in ("reflect", "replicate", "circular")}
        for mode in ("nearest", "nearest-exact", "bilinear", "bicubic", "area"):
            results[mode] = [F.interpolate(x, size, mode=mode) for size in ((10, 12), (7, 4))]
        for mode, size in (("bilinear", (2, 11)), ("bicubic", (3, 4))):
            results[f"smooth {mode}"] = F.interpolate(x, size, mode=mode, antialias=True)
        return results | {
            "by a factor": F.interpolate(x, scale_factor=0.7, mode="bilinear", antialias=True),
            "corners": F.interpolate(x, scale_factor=1.5, mode="bilinear", align_corners=True),
            "line": F.interpolate(x[:, 0], scale_factor=2, mode="linear"),
            "volume": F.interpolate(x[:, None], scale_factor=2, mode="trilinear"),
            "patches": (x.unfold(2, 3, 2) + 1, F.unfold(x, 2, padding=1), x.diagonal(1, 2, 3) * 2),
            "pools": (F.lp_pool2d(x.abs(), 2, 2), F.local_response_norm(x, 2), x.roll(2, 3)),
        }

    check(function, torch.randn(3, 4, 5, 6))


def test_losses(check):
    def function(m, x, y, labels):
        p = x.sigmoid()
        return {
            "classes": (
                F.cross_entropy(x, labels),
                F.cross_entropy(x, labels, m.w.abs(), ignore_index=2, label_smoothing=0.1),
                F.nll_loss(x, labels, reduction="none"),
            ),
            "distances": [f(x, y) for f in (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss)],
            "binary": (F.binary_cross_entropy(p, y), F.binary_cross_entropy_with_logits(x, y)),
            "others": (
                F.kl_div(p.log(), y, reduction="batchmean"),
                F.triplet_margin_loss(x, y, p),
                F.cosine_similarity(x, y),
            ),
        }

    check(function, torch.randn(3, 6), torch.rand(3, 6), torch.tensor([0, 2, 5]), w=torch.rand(6))


def test_a_result_that_grows_by_concatenation_is_written_once(check):
    def function(m, x):
        parts = [x]
        for layer in m.layers:
            parts.append(layer(torch.cat(parts, 1).relu()))
        return torch.cat(parts, 1)

    layers = nn.ModuleList(nn.Conv2d(8 * n, 8, 3, padding=1) for n in (1, 2, 3))
    pair = check(function, torch.randn(2, 8, 5, 5), layers=layers)
    assert kinds(pair.plan).count("convolution") == 3
    assert not any(getattr(step.node, "parts", None) for step in pair.plan.steps)


def test_each_operator_takes_the_positions_that_eager_takes(tmp_path, strict):
    operators = [
        lambda x, at: x[:, at],
        lambda x, at: x.take(at * 2),
        lambda x, at: x.index_select(1, at),
        lambda x, at: x.index_add(1, at, x[:, :2], alpha=2),
        lambda x, at: x.index_copy(1, at, x[:, :2]),
        lambda x, at: x.index_fill(1, at, 7),
        lambda x, at: x.t().index_put((at,), x[:, 0]),
        lambda x, at: x.gather(1, at[None]),
        lambda x, at: x.take_along_dim(at[None], 1),
        lambda x, at: x.scatter(1, at[None], 7),
        lambda x, at: x.scatter_add(1, at[None], x),
        lambda x, at: F.one_hot(at, 4),
        lambda x, at: F.embedding_bag(at[None], x.t()),
        lambda x, at: F.cross_entropy(x, at),
        lambda x, at: F.max_unpool1d(x[:1, :2], at[None], 2),
    ]
    module = Function(lambda _, x, *ats: [f(x, at) for f, at in zip(operators, ats, strict=True)])
    x, good = torch.randn(2, 4), [torch.tensor([0, 2]) for _ in operators]
    original, drop_in = stitch(tmp_path, module, x, *good).instances()
    for number in range(len(operators)):
        for position in (-1, -5, 4):
            ats = [*good[:number], torch.tensor([0, position]), *good[number + 1 :]]
            try:
                wanted = original(x, *ats)
            except (IndexError, RuntimeError):
                with pytest.raises((StitchError, IndexError, RuntimeError)):
                    drop_in(x, *ats)
            else:
                assert_matches(drop_in(x, *ats), wanted)
