"""Reductions over whole dimensions, to values or to positions."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from stitch_compiler.errors import require
from stitch_compiler.ir import expr
from stitch_compiler.ir.expr import (
    Expr,
    Op,
    Reducer,
    apply,
    compare,
    where,
)
from stitch_compiler.ir.graph import PixelSum, Value
from stitch_compiler.ir.index import Index, flatten, product
from stitch_compiler.lowering.rows import reduce
from stitch_compiler.lowering.rules import Site, lowers, read
from stitch_compiler.lowering.statistics import moments
from stitch_compiler.lowering.views import reshaped

Dims = Sequence[int] | int | None

LAST = 2**31 - 1


def listed_dims(dims: Dims, rank: int) -> list[int]:
    listed = [dims] if isinstance(dims, int) else dims or range(rank)
    return sorted({dim % rank for dim in listed}) if rank else []


def _note_pixel_sum(site: Site, a: Value, dims: Sequence[int], *, is_mean: bool) -> None:
    if dims and [*dims] == [*range(2, a.rank)]:
        site.last.result_of = PixelSum(a, is_mean)


def mean_of(site: Site, a: Value, dims: Sequence[int], dtype: torch.dtype) -> Value:
    count = read(product(a.shape[d] for d in dims), (), dtype)
    out = reduce(site, "sum", a.__getitem__, a.shape, dims, dtype, lambda total, _: total / count)
    _note_pixel_sum(site, a, dims, is_mean=True)
    return out


def _register(op: Reducer, *names: str) -> None:
    @lowers(*names)
    def rule(site: Site, a: Value, dims: Dims = None, *_: Any, **__: Any) -> Value:
        kept = reduce(site, op, a.__getitem__, a.shape, listed_dims(dims, a.rank), site.dtype)
        if op == "sum":
            _note_pixel_sum(site, a, listed_dims(dims, a.rank), is_mean=False)
        return reshaped(site, kept, site.shape)


_register("sum", "aten.sum", "prims.sum")
_register("prod", "aten.prod", "prims.prod")
_register("max", "aten.amax", "prims.amax", "aten.max.default")
_register("min", "aten.amin", "prims.amin", "aten.min.default")


def ranked(op: Reducer, value: Expr, position: Index) -> Expr:
    """An integer whose maximum finds the first extreme of values of up to 32 bits."""
    wide = value if value.dtype.is_floating_point else value.to(torch.int32)
    return Op(f"rank_{op}", (wide, expr.number(position)), torch.int64)


def position_of(rank: Expr) -> Expr:
    return apply("position_of", rank)


def first_extreme(site: Site, op: Reducer, a: Value, dims: Sequence[int]) -> Value:
    lengths = [a.shape[d] for d in dims]
    require(product(lengths).example <= LAST, "its positions need more than 32 bits")

    def place(at: Sequence[Index]) -> Index:
        return flatten([at[d] for d in dims], lengths)

    if a.dtype.itemsize <= 4:
        return reduce(
            site,
            "max",
            lambda at: ranked(op, a[at], place(at)),
            a.shape,
            dims,
            torch.int64,
            lambda rank, _: position_of(rank),
        )
    stored = site.compute(a.__getitem__, a.shape, a.dtype)  # so that both passes see the same bits
    site.last.whole = True
    best = reduce(site, op, stored.__getitem__, a.shape, dims, a.dtype)

    def candidate(at: Sequence[Index]) -> Expr:
        value = stored[at]
        wins = apply("logical_or", compare("eq", value, best[at]), compare("ne", value, value))
        return where(wins, expr.number(place(at)), LAST)

    return reduce(site, "min", candidate, a.shape, dims, torch.int64)


def _register_with_positions(op: Reducer) -> None:
    @lowers(f"aten.{op}.dim")
    def rule(site: Site, a: Value, dim: int, _: bool) -> list[Value | None]:
        kept = reduce(site, op, a.__getitem__, a.shape, listed_dims(dim, a.rank), site.dtype)
        return [reshaped(site, kept, site.shape), positions(site, a, dim, _)]

    @lowers(f"aten.arg{op}")
    def positions(site: Site, a: Value, dim: int | None, _: bool) -> Value:
        return reshaped(site, first_extreme(site, op, a, listed_dims(dim, a.rank)), site.shape)


_register_with_positions("max")
_register_with_positions("min")


def _register_logical(name: str, op: Reducer) -> None:
    @lowers(f"aten.{name}")
    def rule(site: Site, a: Value, dims: Dims = None, *_: Any) -> Value:
        chosen = [] if dims == [] else listed_dims(dims, a.rank)
        kept = reduce(site, op, a.__getitem__, a.shape, chosen, torch.bool)
        return site.compute(reshaped(site, kept, site.shape).__getitem__)


_register_logical("any", "max")
_register_logical("all", "min")


@lowers("aten.mean")
def mean(site: Site, a: Value, dims: Dims = None, *_: Any, **__: Any) -> Value:
    return reshaped(site, mean_of(site, a, listed_dims(dims, a.rank), site.dtype), site.shape)


@lowers("aten._cdist_forward")
def distances(site: Site, a: Value, b: Value, p: float, _: int | None) -> Value:
    require(p in (1, 2, math.inf), "its norm is unusual")

    def term(at: Sequence[Index]) -> Expr:
        *stack, i, j, k = at
        gap = apply("abs", a.broadcast([*stack, i, k]) - b.broadcast([*stack, j, k]))
        return gap * gap if p == 2 else gap

    def finish(total: Expr, _: object) -> Expr:
        return apply("sqrt", total) if p == 2 else total

    op: Reducer = "max" if p == math.inf else "sum"
    shape = (*site.shape, a.shape[-1])
    return reshaped(
        site, reduce(site, op, term, shape, [len(site.shape)], site.dtype, finish), site.shape
    )


@lowers("aten.var_mean.correction")
def var_mean(site: Site, a: Value, dims: Dims, correction: float | None, **_: Any) -> list[Value]:
    correction = 1 if correction is None else correction
    require(correction == int(correction), "its correction is a fraction")
    both = moments(site, a, listed_dims(dims, a.rank), int(correction))
    return [site.compute(reshaped(site, value, site.shape).__getitem__) for value in both]


@lowers("aten.var.correction", "prims.var")
def var(site: Site, a: Value, dims: Dims, correction: float | None, **_: Any) -> Value:
    return var_mean(site, a, dims, correction)[0]
