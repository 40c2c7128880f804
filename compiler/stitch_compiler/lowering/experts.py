"""A mixture of experts: the router's top-k, the sort by expert, and the grouped matmul.

The sort counts, since its keys are the numbers of experts. So all of it takes linear time. Of equal
scores or keys the first comes first, where PyTorch promises no order.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import fx

from stitch_compiler.errors import require
from stitch_compiler.frontends.experts import (
    count_of_experts,
    counts_choices,
    is_router,
    sort_behind,
    sorts_choices,
    takes_best_scores,
)
from stitch_compiler.ir import expr
from stitch_compiler.ir.builders import Element, fold, neutral
from stitch_compiler.ir.experts import Grouped, has_fast_kernel
from stitch_compiler.ir.expr import Expr, Store, apply, compare, where
from stitch_compiler.ir.graph import Compute, Value, contiguous, loop
from stitch_compiler.ir.index import ZERO, Index
from stitch_compiler.lowering.indexing import INVERSES
from stitch_compiler.lowering.reductions import position_of, ranked
from stitch_compiler.lowering.rules import Site, lowers

MAX_COMPARED = 64
"""So few keys are each compared with all the others, which saves a launch."""
MAX_PLAIN_WORK = 1 << 26
"""Multiplications, of a grouped matmul that has no fast kernel."""


def _count(is_counted: Expr, over: Index, *, window: bool = True) -> Expr:
    return fold("sum", [over], is_counted.to(torch.int64), window=window)


def _in_memory(site: Site, value: Value) -> Value:
    site.last.whole = True
    return value


@lowers("aten.topk")
def topk(site: Site, a: Value, count: int, *_: Any) -> list[Value]:
    require(is_router(site.node) or takes_best_scores(site.node), "it is no router's")
    # Each pass must see the same bits.
    scores = _in_memory(site, site.compute(a.__getitem__, a.shape, a.dtype, "scores"))

    def chosen(at: Sequence[Index]) -> Expr:
        best: list[Expr] = []
        for _ in range(count):
            expert = loop("e", a.shape[-1])
            key = ranked("max", scores[[*at[:-1], expert]], expert)
            if best:
                key = where(compare("lt", key, best[-1]), key, neutral("max", torch.int64))
            best.append(fold("max", [expert], key))
        place = expr.number(at[-1])
        return position_of(
            reduce(
                lambda x, n: where(compare("eq", place, n), best[n], x), range(1, count), best[0]
            )
        )

    indices = _in_memory(site, site.compute(chosen, dtype=torch.int64))
    return [site.compute(lambda at: scores.pick([*at[:-1], indices[at]])), indices]


def _placing(site: Site, keys: Value, experts: int) -> Element:
    """Where each key goes in the sorted order."""
    (count,) = keys.shape

    def key(i: Index) -> Expr:
        return keys[[i]].to(torch.int64)

    def among_few(at: Sequence[Index]) -> Expr:
        other = loop("i", count)
        theirs, own = (key(i) * MAX_COMPARED + expr.number(i) for i in (other, at[0]))
        return _count(compare("lt", theirs, own), other)

    if count.constant and count.constant <= MAX_COMPARED:
        return among_few
    seen = site.compute(
        lambda at: compare("eq", key(at[1]), expr.number(at[0])),
        (experts, count),
        torch.int32,
        "seen",
    )
    site.last.scan, site.last.whole, site.last.lead = ("sum", 1), True, site.origin

    def among_many(at: Sequence[Index]) -> Expr:
        other = loop("e", experts)
        total = seen[[other, count - 1]].to(torch.int64)
        before = where(compare("lt", expr.number(other), key(at[0])), total, 0)
        own = seen.pick([key(at[0]), at[0]]).to(torch.int64)
        return fold("sum", [other], before, window=True) + own - 1

    return among_many


@lowers("aten.sort")
def sort(site: Site, keys: Value, *_: Any, **__: Any) -> list[Value]:
    experts = count_of_experts(site.node.args[0])
    require(experts and sorts_choices(site.node), "its keys are no router's choices")
    assert experts is not None
    (count,) = keys.shape

    places = _in_memory(
        site, site.compute(_placing(site, keys, experts), dtype=torch.int64, hint="places")
    )
    order, source = site.value(dtype=torch.int64), loop("i", count)
    order.order = contiguous(1)
    store = Store(expr.number(source), (0,), (places[[source]],))
    site.nodes.append(Compute(order, (ZERO,), store, (site.origin,), whole=True))
    INVERSES[order] = places
    return [site.compute(lambda at: keys.pick([order[at]]), dtype=keys.dtype), order]


@lowers("aten.histc")
def histc(site: Site, a: Value, *_: Any) -> Value:
    require(counts_choices(site.node), "it does not count a router's choices")

    def element(at: Sequence[Index]) -> Expr:
        i = loop("i", a.shape[0])
        return _count(compare("eq", a[[i]].to(torch.int64), expr.number(at[0])), i, window=False)

    return site.compute(element)


def _bounds(site: Site, ends: Value, rows: Index) -> Value:
    """Each expert's first row, and at last the number of rows. In order, whatever `ends` holds."""
    (experts,) = ends.shape

    def element(at: Sequence[Index]) -> Expr:
        other = loop("e", experts)
        earlier = where(compare("lt", expr.number(other), expr.number(at[0])), ends[[other]], 0)
        first = apply("maximum", fold("max", [other], earlier, window=True).to(torch.int64), 0)
        is_last = compare("eq", expr.number(at[0]), expr.number(experts))
        return where(is_last, expr.number(rows), apply("minimum", first, expr.number(rows)))

    return _in_memory(site, site.compute(element, (experts + 1,), torch.int32, "bounds"))


def _sorted_choices(site: Site, experts: Index, rows: Index) -> Value | None:
    """Each row's expert, if a sort has left that. Few rows then need no counts and no bounds."""
    ends = site.node.kwargs.get("offs") or site.node.args[2]
    assert isinstance(ends, fx.Node)
    if (sort := sort_behind(ends)) is None or experts != count_of_experts(sort.args[0]):
        return None
    choices = site.lowered[sort][0]
    return choices if choices and (choices.shape, choices.dtype) == ((rows,), torch.int64) else None


def _grouped(site: Site, **operands: Value) -> Value:
    out = site.value(hint="grouped")
    site.nodes.append(Grouped.of(out, site.origin, **operands))
    return out


@lowers("aten._grouped_mm", "transformers.grouped_mm_fallback")
def grouped_mm(site: Site, x: Value, weights: Value, ends: Value | None, *more: Any) -> Value:
    """Rows after the last group are zero."""
    require(x.rank == 2 and weights.rank == 3 and ends and not any(more), "its groups are not rows")
    require(x.dtype == weights.dtype and x.dtype.is_floating_point, "its operands' types differ")
    assert ends is not None
    (rows, _), (experts, k, columns) = x.shape, weights.shape
    is_small = (rows * k * columns).example <= MAX_PLAIN_WORK
    is_by_column = site.fake_args[1].stride(1) == 1
    is_fast = is_by_column and has_fast_kernel(x.dtype, k, columns)
    require(is_small or is_fast, "it is large, and not on 16-bit weights with K innermost")
    bounds = _bounds(site, ends, rows)
    if (choices := _sorted_choices(site, experts, rows)) is not None:
        return _grouped(site, x=x, weights=weights, experts=choices, bounds=bounds)

    def expert(at: Sequence[Index]) -> Expr:
        other = loop("e", experts)
        end = bounds[[other + 1]].to(torch.int64)
        return _count(compare("le", end, expr.number(at[0])), other)

    owners = _in_memory(site, site.compute(expert, (rows,), torch.int64, "experts"))
    out = _grouped(site, x=x, weights=weights, experts=owners, bounds=bounds)
    end = ends[[experts - 1]].to(torch.int64)
    return site.compute(lambda at: where(compare("lt", expr.number(at[0]), end), out[at], 0))
