"""A mixture of experts: the router's top-k, the sort by expert, and the grouped matmul.

The sort counts, since its keys are the numbers of experts. So all of it takes linear time. Of equal
scores or keys the first comes first, where PyTorch promises no order.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch

from stitch_compiler.errors import require
from stitch_compiler.frontends.experts import (
    count_of_experts,
    is_router,
    sorts_choices,
    takes_best_scores,
)
from stitch_compiler.ir import expr
from stitch_compiler.ir.builders import fold, neutral
from stitch_compiler.ir.experts import Grouped, has_fast_kernel
from stitch_compiler.ir.expr import Expr, Store, apply, compare, where
from stitch_compiler.ir.graph import Compute, Value, contiguous, loop
from stitch_compiler.ir.index import ZERO, Index
from stitch_compiler.lowering.indexing import INVERSES
from stitch_compiler.lowering.reductions import position_of, ranked
from stitch_compiler.lowering.rules import Site, lowers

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


@lowers("aten.sort")
def sort(site: Site, keys: Value, *_: Any, **__: Any) -> list[Value]:
    experts = count_of_experts(site.node.args[0])
    require(experts and sorts_choices(site.node), "its keys are no router's choices")
    assert experts is not None
    (count,) = keys.shape

    def key(i: Index) -> Expr:
        return keys[[i]].to(torch.int64)

    seen = site.compute(
        lambda at: compare("eq", key(at[1]), expr.number(at[0])),
        (experts, count),
        torch.int32,
        "seen",
    )
    if count != 1:
        site.last.scan, site.last.whole, site.last.lead = ("sum", 1), True, site.origin

    def place(at: Sequence[Index]) -> Expr:
        other = loop("e", experts)
        total = seen[[other, count - 1]].to(torch.int64)
        before = where(compare("lt", expr.number(other), key(at[0])), total, 0)
        own = seen.pick([key(at[0]), at[0]]).to(torch.int64)
        return fold("sum", [other], before, window=True) + own - 1

    places = _in_memory(site, site.compute(place, dtype=torch.int64, hint="places"))
    order, source = site.value(dtype=torch.int64), loop("i", count)
    order.order = contiguous(1)
    store = Store(expr.number(source), (0,), (places[[source]],))
    site.nodes.append(Compute(order, (ZERO,), store, (site.origin,), whole=True))
    INVERSES[order] = places
    return [site.compute(lambda at: keys.pick([order[at]]), dtype=keys.dtype), order]


@lowers("aten.histc")
def histc(site: Site, a: Value, bins: int, low: float, high: float) -> Value:
    experts = count_of_experts(site.node.args[0])
    has_one_each = experts == bins and low == 0 and high in (bins - 1, bins) and high > 0
    require(has_one_each and a.rank == 1, "it does not count a router's choices")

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

    def expert(at: Sequence[Index]) -> Expr:
        other = loop("e", experts)
        end = bounds[[other + 1]].to(torch.int64)
        return _count(compare("le", end, expr.number(at[0])), other)

    owners = _in_memory(site, site.compute(expert, (rows,), torch.int64, "experts"))
    out = site.value(hint="grouped")
    operands = {"x": x, "weights": weights, "experts": owners, "bounds": bounds}
    site.nodes.append(Grouped.of(out, site.origin, **operands))
    end = ends[[experts - 1]].to(torch.int64)
    return site.compute(lambda at: where(compare("lt", expr.number(at[0]), end), out[at], 0))
