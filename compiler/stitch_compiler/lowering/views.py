"""Operators that only rearrange elements. Each is an index expression, and so costs no kernel."""

from collections.abc import Sequence
from typing import Any

from stitch_compiler.ir.expr import Expr, guard, within
from stitch_compiler.ir.graph import Shape, Value, contiguous, dense_strides
from stitch_compiler.ir.index import ZERO, Index, IndexLike, larger, smaller, total
from stitch_compiler.lowering.rules import Operand, Site, lowers, put, read, require


@lowers(
    *("aten.clone", "aten.alias", "aten.detach", "aten.contiguous", "aten.lift_fresh_copy"),
    *("prims.clone", "prims.view_of"),
)
def identity(site: Site, a: Value, *_: Any, **__: Any) -> Value:
    return a


def unflatten(flat: Index, shape: Shape) -> list[Index]:
    """The position of element number `flat`."""
    strides = dense_strides(shape, contiguous(len(shape)))
    outer = [flat // stride for stride in strides]
    return [i % size if d else i for d, (i, size) in enumerate(zip(outer, shape, strict=True))]


def reshaped(site: Site, a: Value, shape: Shape) -> Value:
    strides = dense_strides(shape, contiguous(len(shape)))
    return site.compute(
        lambda at: a[unflatten(total(i * s for i, s in zip(at, strides, strict=True)), a.shape)],
        shape,
        a.dtype,
    )


@lowers(
    *("aten.view.default", "aten._unsafe_view", "aten.reshape", "aten.squeeze", "aten.unsqueeze"),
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
    require(index.is_nonnegative or (-1 - index).is_nonnegative, "a position's sign is unknown")
    return index if index.is_nonnegative else index + size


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

    def element(at: Sequence[Index], parts: Sequence[Value] = parts, start: Index = ZERO) -> Expr:
        if len(parts) == 1:
            return parts[0][put(at, dim, at[dim] - start)].to(site.dtype)
        left, right = parts[: len(parts) // 2], parts[len(parts) // 2 :]
        middle = start + total(part.shape[dim] for part in left)
        return guard([middle - 1 - at[dim]], element(at, left, start), element(at, right, middle))

    out = site.compute(element)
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


@lowers("aten.slice_scatter")
def slice_scatter(
    site: Site, a: Value, source: Value, dim: int, start: IndexLike | None, _: object, step: int
) -> Value:
    first = smaller(_slice_start(start, a.shape[dim]), a.shape[dim])

    def element(at: Sequence[Index]) -> Expr:
        distance = at[dim] - first
        tests = [*within(distance // step, source.shape[dim]), -(distance % step)]
        return guard(tests, source[put(at, dim, distance // step)].to(site.dtype), a[at])

    return site.compute(element)


@lowers("aten.select_scatter")
def select_scatter(site: Site, a: Value, source: Value, dim: int, position: IndexLike) -> Value:
    index, dim = _from_start(position, a.shape[dim]), dim % a.rank

    def element(at: Sequence[Index]) -> Expr:
        new = source[[*at[:dim], *at[dim + 1 :]]].to(site.dtype)
        return guard([at[dim] - index, index - at[dim]], new, a[at])

    return site.compute(element)
