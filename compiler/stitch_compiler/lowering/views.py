"""Operators that only rearrange elements. Each is an index expression, and so costs no kernel."""

from collections.abc import Callable, Sequence
from typing import Any

from stitch_compiler.errors import require
from stitch_compiler.ir.builders import joined, put
from stitch_compiler.ir.expr import Expr, guard, within
from stitch_compiler.ir.graph import Scatter, Shape, Value, loop
from stitch_compiler.ir.index import (
    Index,
    IndexLike,
    flatten,
    larger,
    smaller,
    total,
    unflatten,
)
from stitch_compiler.lowering.rules import Operand, Site, lowers, read


@lowers(
    *("aten.clone", "aten.alias", "aten.detach", "aten.contiguous", "aten.lift_fresh_copy"),
    *("prims.clone", "prims.view_of"),
)
def identity(site: Site, a: Value, *_: Any, **__: Any) -> Value:
    return a


def reshaped(site: Site, a: Value, shape: Shape) -> Value:
    return site.compute(lambda at: a[unflatten(flatten(at, shape), a.shape)], shape, a.dtype)


@lowers(
    *("aten.view.default", "aten._unsafe_view", "aten.reshape", "aten.squeeze", "aten.unsqueeze"),
    *("aten.flatten.using_ints", "aten.unflatten.int", "aten.view_as", "aten.reshape_as"),
    *("prims.reshape", "prims.squeeze", "prims.collapse_view", "prims.split_dim"),
)
def reshape(site: Site, a: Value, *_: Any) -> Value:
    return reshaped(site, a, site.shape)


@lowers("aten.permute", "prims.transpose")
def permute(site: Site, a: Value, dims: Sequence[int]) -> Value:
    order = [dim % a.rank for dim in dims]
    return site.compute(lambda at: a[[at[order.index(d)] for d in range(a.rank)]])


@lowers("aten.transpose.int", "aten.t")
def transpose(site: Site, a: Value, first: int = 0, second: int = -1) -> Value:
    if a.rank < 2:
        return a
    return site.compute(lambda at: a[put(put(at, first, at[second]), second, at[first])])


@lowers("aten.expand")
def expand(site: Site, a: Value, *_: Any, **__: Any) -> Value:
    return site.compute(a.broadcast)


@lowers("prims.broadcast_in_dim")
def broadcast_in_dim(site: Site, a: Value, _: object, dims: Sequence[int]) -> Value:
    return site.compute(lambda at: a[[at[dim] for dim in dims]])


@lowers("aten.repeat")
def repeat(site: Site, a: Value, _: object) -> Value:
    return site.compute(
        lambda at: a[[i % n for i, n in zip(at[len(at) - a.rank :], a.shape, strict=True)]]
    )


@lowers("aten.flip", "prims.rev")
def flip(site: Site, a: Value, dims: Sequence[int]) -> Value:
    flipped = {dim % max(a.rank, 1) for dim in dims}
    return site.compute(
        lambda at: a[[a.shape[d] - 1 - i if d in flipped else i for d, i in enumerate(at)]]
    )


def _from_start(position: IndexLike, size: Index) -> Index:
    """A Python position, which counts from the end if it is negative."""
    index = Index.of(position)
    is_negative = smaller(larger(-index, 0), 1)
    return index + size * is_negative


def _slice_start(start: IndexLike | None, size: Index) -> Index:
    # A start past the end leaves the slice empty, so it needs no upper limit.
    return larger(_from_start(start or 0, size), 0)


@lowers("aten.slice.Tensor")
def take_slice(
    site: Site, a: Value, dim: int, start: IndexLike | None, _: object, step: IndexLike
) -> Value:
    first = _slice_start(start, a.shape[dim])
    return site.compute(lambda at: a[put(at, dim, first + at[dim] * step)])


@lowers("aten.select.int")
def select(site: Site, a: Value, dim: int, position: IndexLike) -> Value:
    index, dim = _from_start(position, a.shape[dim]), dim % a.rank
    return site.compute(lambda at: a[[*at[:dim], index, *at[dim:]]])


@lowers("aten.split", "aten.split_with_sizes")
def split(site: Site, a: Value, _: object, dim: int) -> list[Value]:
    def piece(start: Index, shape: Shape) -> Value:
        return site.compute(lambda at: a[put(at, dim, at[dim] + start)], shape)

    shapes = [site.shape_of(fake) for fake in site.fake_result]
    return [piece(total(s[dim] for s in shapes[:n]), shape) for n, shape in enumerate(shapes)]


@lowers("aten.cat", "prims.cat")
def cat(site: Site, tensors: Sequence[Value], dim: int) -> Value:
    parts = tuple(part for part in tensors if part.numel != 0)
    out = site.compute(lambda at: joined(parts, dim, at, site.dtype))
    site.last.parts = (dim % out.rank, parts)
    return out


@lowers("aten.constant_pad_nd")
def pad(site: Site, a: Value, widths: Sequence[IndexLike], value: Operand) -> Value:
    before = [*[0] * (a.rank - len(widths) // 2), *widths[-2::-2]]

    def element(at: Sequence[Index]) -> Expr:
        inner = [i - width for i, width in zip(at, before, strict=True)]
        tests = [test for i, n in zip(inner, a.shape, strict=True) for test in within(i, n)]
        return guard(tests, a[inner], read(value, (), site.dtype))

    return site.compute(element)


def _register_padding(kind: str, source: Callable[[Index, Index], Index]) -> None:
    @lowers(*(f"aten.{kind}_pad{axes}d" for axes in (1, 2, 3)))
    def rule(site: Site, a: Value, widths: Sequence[IndexLike]) -> Value:
        def element(at: Sequence[Index]) -> Expr:
            padded = zip(at[::-1], a.shape[::-1], widths[::2], strict=False)
            inner = [source(i - before, size - 1) for i, size, before in padded]
            return a[[*at[: -len(inner)], *inner[::-1]]]

        return site.compute(element)


_register_padding("replication", lambda i, last: smaller(larger(i, 0), last))
_register_padding("reflection", lambda i, last: smaller(larger(i, -i), 2 * last - i))


@lowers("aten._pad_circular")
def wrap(site: Site, a: Value, widths: Sequence[IndexLike]) -> Value:
    padded = [*[0] * (2 * a.rank - len(widths)), *widths[::-1]]

    def source(i: Index, size: Index, after: IndexLike, before: IndexLike) -> Index:
        """A negative width crops, and what is left then wraps around."""
        kept = size + smaller(before, 0) + smaller(after, 0)
        return (i - larger(before, 0)) % kept - smaller(before, 0)

    return site.compute(lambda at: a[map(source, at, a.shape, padded[::2], padded[1::2])])


@lowers("aten.pad")
def pad_by_mode(
    site: Site, a: Value, widths: Sequence[IndexLike], mode: str, value: Operand | None
) -> Value:
    require(mode == "circular", "another operator does it")
    return wrap(site, a, widths)


@lowers("aten.unfold")
def unfold(site: Site, a: Value, dim: int, _: IndexLike, step: IndexLike) -> Value:
    if a.rank == 0:
        return reshaped(site, a, site.shape)
    return site.compute(lambda at: a[put(at[:-1], dim, at[dim % a.rank] * step + at[-1])])


@lowers("aten.diagonal")
def diagonal(site: Site, a: Value, offset: int, first: int, second: int) -> Value:
    def element(at: Sequence[Index]) -> Expr:
        along = {first % a.rank: at[-1] + max(-offset, 0), second % a.rank: at[-1] + max(offset, 0)}
        others = iter(at)
        return a[[along[d] if d in along else next(others) for d in range(a.rank)]]

    return site.compute(element)


def _as_scatter(
    site: Site, a: Value, source: Value, place: Callable[[Sequence[Index]], Sequence[Index]]
) -> Value:
    """Notes that the last node is `a`, with each element of `source` at its `place`."""
    if source.numel != 0:
        at = [loop("i", size) for size in source.shape]
        site.last.scatter = Scatter(a[place(at)], source[at].to(a.dtype))
    return site.last.out


@lowers("aten.slice_scatter")
def slice_scatter(
    site: Site, a: Value, source: Value, dim: int, start: IndexLike | None, _: object, step: int
) -> Value:
    first = smaller(_slice_start(start, a.shape[dim]), a.shape[dim])

    def element(at: Sequence[Index]) -> Expr:
        distance = at[dim] - first
        tests = [*within(distance // step, source.shape[dim]), -(distance % step)]
        return guard(tests, source[put(at, dim, distance // step)].to(site.dtype), a[at])

    site.compute(element)
    return _as_scatter(site, a, source, lambda at: put(at, dim, first + at[dim] * step))


@lowers("aten.diagonal_scatter")
def diagonal_scatter(
    site: Site, a: Value, source: Value, offset: int, first: int, second: int
) -> Value:
    def element(at: Sequence[Index]) -> Expr:
        others = [i for d, i in enumerate(at) if d not in (first % a.rank, second % a.rank)]
        new = source[[*others, at[first if offset >= 0 else second]]].to(site.dtype)
        distance = at[second] - at[first] - offset
        return guard([distance, -distance], new, a[at])

    return site.compute(element) if source.numel != 0 else a


@lowers("aten.select_scatter")
def select_scatter(site: Site, a: Value, source: Value, dim: int, position: IndexLike) -> Value:
    index, dim = _from_start(position, a.shape[dim]), dim % a.rank

    def element(at: Sequence[Index]) -> Expr:
        new = source[[*at[:dim], *at[dim + 1 :]]].to(site.dtype)
        return guard([at[dim] - index, index - at[dim]], new, a[at])

    site.compute(element)
    return _as_scatter(site, a, source, lambda at: [*at[:dim], index, *at[dim:]])
