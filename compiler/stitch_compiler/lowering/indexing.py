"""Reading and writing at positions that a tensor holds.

A write is stated from the result's side: each element looks through the positions for its own. That
needs no atomics and gives the same result every time, but is only taken where it is cheap.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch

from stitch_compiler.errors import require
from stitch_compiler.ir import expr
from stitch_compiler.ir.builders import fold, put
from stitch_compiler.ir.expr import Expr, apply, compare, where
from stitch_compiler.ir.graph import Scatter, Shape, Value, loop
from stitch_compiler.ir.index import ONE, Index, flatten, product, smaller, unflatten
from stitch_compiler.lowering.rules import Operand, Site, lowers, read
from stitch_compiler.lowering.views import reshaped

FEW_POSITIONS = 64
MAX_SEARCH = 1 << 30
"""Comparisons in all, where there are more than a few positions."""
INVERSES = WeakKeyDictionary[Value, Value]()
"""Of the permutations for which that is known. A write at those needs no search."""


def _checked(position: Expr, size: Index, *, wraps: bool = False) -> Expr:
    return apply("wrapped" if wraps else "checked", position.to(torch.int64), expr.number(size))


def _with_rank(site: Site, a: Value) -> Value:
    return a if a.rank else reshaped(site, a, (ONE,))


def _at(at: Sequence[Index], dim: int, position: Expr) -> list[Index | Expr]:
    return [position if d == dim % len(at) else index for d, index in enumerate(at)]


@lowers("aten.embedding")
def embedding(site: Site, table: Value, rows: Value, *_: Any) -> Value:
    return site.compute(lambda at: table.pick([_checked(rows[at[:-1]], table.shape[0]), at[-1]]))


@lowers("aten.index_select")
def index_select(site: Site, a: Value, dim: int, positions: Value) -> Value:
    a, positions = _with_rank(site, a), _with_rank(site, positions)

    def element(at: Sequence[Index]) -> Expr:
        return a.pick(_at(at, dim, _checked(positions[[at[dim]]], a.shape[dim])))

    return reshaped(site, site.compute(element, site.shape or (1,)), site.shape)


@lowers("aten.gather")
def gather(site: Site, a: Value, dim: int, positions: Value, **_: Any) -> Value:
    a, positions = _with_rank(site, a), _with_rank(site, positions)

    def element(at: Sequence[Index]) -> Expr:
        return a.pick(_at(at, dim, _checked(positions[at], a.shape[dim])))

    return reshaped(site, site.compute(element, positions.shape), site.shape)


@lowers("aten.take")
def take(site: Site, a: Value, positions: Value) -> Value:
    flat = reshaped(site, a, (a.numel,))
    return site.compute(lambda at: flat.pick([_checked(positions[at], a.numel, wraps=True)]))


@dataclass(frozen=True)
class _Advanced:
    """`a[None, i, j]` and the like, with the positions broadcast together."""

    a: Value
    positions: dict[int, Value]
    shape: Shape
    """Of the positions."""
    start: int
    """Where those dimensions stand in what is read or written."""
    wraps: bool
    """Whether a negative position counts from the end, or else is an error."""

    @staticmethod
    def of(a: Value, listed: Sequence[Value | None], *, wraps: bool = True) -> "_Advanced":
        positions = {dim: value for dim, value in enumerate(listed) if value}
        masks = [p for p in positions.values() if p.dtype in (torch.bool, torch.uint8)]
        require(positions and not masks, "it indexes by a mask")
        rank = max(value.rank for value in positions.values())
        shapes = [(*[ONE] * (rank - value.rank), *value.shape) for value in positions.values()]
        shape = tuple(
            next((n for n in sizes if n != 1), ONE) for sizes in zip(*shapes, strict=True)
        )
        is_together = max(positions) - min(positions) + 1 == len(positions)
        return _Advanced(a, positions, shape, min(positions) if is_together else 0, wraps)

    def position(self, dim: int, among: Sequence[Index]) -> Expr:
        return _checked(self.positions[dim].broadcast(among), self.a.shape[dim], wraps=self.wraps)


@lowers("aten.index.Tensor", "aten._unsafe_index.Tensor")
def index(site: Site, a: Value, listed: Sequence[Value | None]) -> Value:
    by = _Advanced.of(a, listed)
    end = by.start + len(by.shape)

    def element(at: Sequence[Index]) -> Expr:
        others = iter([*at[: by.start], *at[end:]])
        return a.pick(
            [
                by.position(d, at[by.start : end]) if d in by.positions else next(others)
                for d in range(a.rank)
            ]
        )

    return site.compute(element)


Hit = Callable[[Sequence[Index], Index], Expr]
"""Whether write number j goes to this element."""


def _write(
    site: Site,
    a: Value,
    count: Index,
    searched: Shape,
    hits: Hit,
    source: Callable[[Sequence[Index], Index | Expr], Expr],
    *,
    adds: bool,
) -> Value:
    """`hits` depends only on the dimensions of `a` that `searched` does not give as 1."""
    searches = a.numel if adds else product(searched)
    require(
        count.example <= FEW_POSITIONS or (searches * count).example <= MAX_SEARCH,
        "it writes to too many positions",
    )

    def total(at: Sequence[Index]) -> Expr:
        j = loop("j", count)
        return a[at] + fold("sum", [j], where(hits(at, j), source(at, j), 0), window=True)

    def last_hit(at: Sequence[Index]) -> Expr:
        j = loop("j", count)
        return fold("max", [j], where(hits(at, j), expr.number(j), -1), window=True)

    if adds:
        return site.compute(total, a.shape)
    last = site.compute(last_hit, searched, torch.int64, "written")
    return site.compute(
        lambda at: where(
            compare("lt", last[at], 0), a[at], source(at, apply("maximum", last[at], 0))
        ),
        a.shape,
    )


def _digits(number: Index | Expr, shape: Shape) -> Sequence[Index | Expr]:
    if isinstance(number, Index):
        return unflatten(number, shape)
    if len(shape) == 1:
        return [number]
    strides = [expr.number(product(shape[d + 1 :])) for d in range(len(shape))]
    return [
        apply("truncated_remainder", apply("truncated_quotient", number, stride), expr.number(size))
        for stride, size in zip(strides, shape, strict=True)
    ]


def _broadcast(value: Value, at: Sequence[Index | Expr]) -> Expr:
    padded = [*[0] * (value.rank - len(at)), *at[max(len(at) - value.rank, 0) :]]
    return value.pick([0 if n == 1 else i for i, n in zip(padded, value.shape, strict=True)])


@lowers("aten.index_put", "aten._unsafe_index_put")
def index_put(
    site: Site, a: Value, listed: Sequence[Value | None], values: Value, adds: bool
) -> Value:
    (mask, *others) = [value for value in listed if value]
    if mask.dtype == torch.bool and not others and values.numel == 1:
        first, value = listed.index(mask), values[[0] * values.rank]
        return site.compute(
            lambda at: where(
                mask[at[first : first + mask.rank]], a[at] + value if adds else value, a[at]
            )
        )
    return _put(site, _Advanced.of(a, listed), values, adds=adds)


def _put(site: Site, by: _Advanced, values: Value, *, adds: bool) -> Value:
    a, dims = by.a, sorted(by.positions)

    def hits(at: Sequence[Index], j: Index) -> Expr:
        flat = by.position(dims[0], unflatten(j, by.shape))
        for dim in dims[1:]:
            flat = flat * expr.number(a.shape[dim]) + by.position(dim, unflatten(j, by.shape))
        own = flatten([at[dim] for dim in dims], [a.shape[dim] for dim in dims])
        return compare("eq", flat, expr.number(own))

    def source(at: Sequence[Index], j: Index | Expr) -> Expr:
        rest = [i for d, i in enumerate(at) if d not in dims]
        return _broadcast(values, [*rest[: by.start], *_digits(j, by.shape), *rest[by.start :]])

    inverse = None if adds or dims[1:] else INVERSES.get(by.positions[dims[0]])
    if inverse and inverse.shape == (a.shape[dims[0]],):
        return site.compute(lambda at: source(at, inverse[[at[dims[0]]]]), a.shape)
    searched = tuple(size if d in dims else ONE for d, size in enumerate(a.shape))
    written = _write(site, a, product(by.shape), searched, hits, source, adds=adds)
    if not adds:
        at, j = site.last.at, loop("j", product(by.shape))
        place = [
            by.position(d, unflatten(j, by.shape)) if d in dims else i for d, i in enumerate(at)
        ]
        site.last.scatter = Scatter(a.pick(place), source(at, j).to(a.dtype), j)
    return written


def _scatter(
    site: Site, a: Value, dim: int, positions: Value, values: Operand, *, adds: bool
) -> Value:
    a, positions = _with_rank(site, a), _with_rank(site, positions)
    sizes = put(positions.shape, dim, a.shape[dim])  # which may cover only part of `a`

    def covered(at: Sequence[Index]) -> list[Index]:
        return [smaller(i, size - 1) for i, size in zip(at, sizes, strict=True)]

    def hits(at: Sequence[Index], j: Index) -> Expr:
        position = _checked(positions[put(covered(at), dim, j)], a.shape[dim])
        tests = [size - 1 - i for i, size in zip(at, sizes, strict=True)]
        hit = compare("eq", position, expr.number(at[dim]))
        return expr.guard(tests, hit, expr.constant(False, torch.bool))

    def source(at: Sequence[Index], j: Index | Expr) -> Expr:
        if not (isinstance(values, Value) and values.rank):
            return read(values, (), a.dtype)
        return values.pick([j if d == dim % a.rank else i for d, i in enumerate(covered(at))])

    written = _write(site, a, positions.shape[dim], a.shape, hits, source, adds=adds)
    if not adds:
        at = [loop("i", size) for size in positions.shape]
        target = a.pick(_at(at, dim, _checked(positions[at], a.shape[dim])))
        site.last.scatter = Scatter(target, source(at, at[dim]).to(a.dtype), at[dim])
    return reshaped(site, written, site.shape)


@lowers("aten.scatter.src", "aten.scatter.value")
def scatter(site: Site, a: Value, dim: int, positions: Value, values: Operand) -> Value:
    return _scatter(site, a, dim, positions, values, adds=False)


@lowers("aten.scatter_add")
def scatter_add(site: Site, a: Value, dim: int, positions: Value, values: Value) -> Value:
    return _scatter(site, a, dim, positions, values, adds=True)


@lowers("aten.max_unpool2d", "aten.max_unpool3d")
def max_unpool(site: Site, a: Value, positions: Value, sizes: Sequence[Any], *_: Any) -> Value:
    """Its decomposition would let a position out of range reach another channel."""
    leading = a.shape[: -len(sizes)]
    flat = (*leading, product(a.shape[len(leading) :]))
    shape = (*leading, product(site.shape[len(leading) :]))
    zeros = site.compute(lambda _: expr.constant(0, a.dtype), shape)
    return scatter(site, zeros, -1, reshaped(site, positions, flat), reshaped(site, a, flat))


def _put_along(
    site: Site, a: Value, dim: int, positions: Value, values: Value, *, adds: bool
) -> Value:
    """Unlike `index_put`, to which PyTorch decomposes these, they take no negative position."""
    a, positions, values = (_with_rank(site, each) for each in (a, positions, values))
    by = _Advanced.of(a, [*[None] * (dim % a.rank), positions], wraps=False)
    return reshaped(site, _put(site, by, values, adds=adds), site.shape)


@lowers("aten.index_copy")
def index_copy(site: Site, a: Value, dim: int, positions: Value, values: Value) -> Value:
    return _put_along(site, a, dim, positions, values, adds=False)


@lowers("aten.index_add")
def index_add(
    site: Site, a: Value, dim: int, positions: Value, values: Value, *, alpha: Operand
) -> Value:
    scaled = values
    if alpha != 1:
        scaled = site.compute(lambda at: values[at] * read(alpha, (), a.dtype), values.shape)
    return _put_along(site, a, dim, positions, scaled, adds=True)


@lowers("aten.index_fill")
def index_fill(site: Site, a: Value, dim: int, positions: Value, value: Operand) -> Value:
    a, filler = _with_rank(site, a), site.compute(lambda _: read(value, (), a.dtype), ())
    by = _Advanced.of(a, [*[None] * (dim % a.rank), _with_rank(site, positions)])
    return reshaped(site, _put(site, by, filler, adds=False), site.shape)


@lowers("aten.one_hot")
def one_hot(site: Site, a: Value, _: object) -> Value:
    return site.compute(
        lambda at: compare("eq", _checked(a[at[:-1]], site.shape[-1]), expr.number(at[-1]))
    )
