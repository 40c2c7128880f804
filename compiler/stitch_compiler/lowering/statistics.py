"""What norms and softmax need to know of each row. A long row is read once for all of it."""

from collections.abc import Callable, Sequence

import torch

from stitch_compiler.ir import expr
from stitch_compiler.ir.builders import Element, moved
from stitch_compiler.ir.chunks import Chunks
from stitch_compiler.ir.expr import Expr, apply
from stitch_compiler.ir.graph import Value
from stitch_compiler.ir.index import Index, larger, product
from stitch_compiler.lowering.rows import reduce, two_per_chunk
from stitch_compiler.lowering.rules import Site, read

Position = Sequence[Index]


def _squared(value: Expr) -> Expr:
    return value * value


def _chunk_moments(site: Site, a: Value, chunks: Chunks) -> tuple[Element, Element]:
    """Each chunk's mean, and its sum of squared distances from that."""
    dtype = expr.wide(site.dtype)

    def both(at: Position) -> tuple[Expr, Expr]:
        first = a[chunks.position(at)]
        rise = chunks.fold("sum", lambda each: a[each] - first, at)
        mean = first + rise / read(chunks.count(at), (), dtype)
        return mean, chunks.fold("sum", lambda each: _squared(a[each] - mean), at)

    return two_per_chunk(site, chunks, dtype, both)


def moments(
    site: Site, a: Value, dims: Sequence[int], correction: int, image: Value | None = None
) -> tuple[Value, Value]:
    """The variance and the mean.

    Distances are squared and not values, so that a large offset does not cancel. The mean is taken
    from the row's first value, so that a row of equal values has just that for its mean.
    For GroupNorm, `a` is the `image` with its channels in groups.
    """
    first_pixel = 3 if image else 2
    dtype, length = expr.wide(site.dtype), product(a.shape[d] for d in dims)
    count, freedom = (read(n, (), dtype) for n in (length, larger(length - correction, 0)))
    chunks = Chunks.of(a.shape, dims, rereads=True, first_pixel=first_pixel)
    value, within = _chunk_moments(site, a, chunks) if chunks else (a.__getitem__, None)
    if image and chunks and chunks.dims[0] == first_pixel:
        site.last.moments_of = image, chunks.size

    def total(term: Element, finish: Callable[[Expr, Position], Expr]) -> Value:
        shape = chunks.shape if chunks else a.shape
        return reduce(site, "sum", term, shape, dims, dtype, finish, first_pixel)

    def weighted(term: Expr, at: Position) -> Expr:
        return term * read(chunks.count(at), (), dtype) if chunks else term

    def spread(at: Position) -> Expr:
        between = weighted(_squared(value(at) - centre[at]), at)
        return between + within(at) if within else between

    centre = total(
        lambda at: weighted(value(at) - value(moved(at, dims)), at),
        lambda rise, at: value(moved(at, dims)) + rise / count,
    )
    return total(spread, lambda squares, _: squares / freedom), centre


def peak_and_total(
    site: Site, a: Value, dims: Sequence[int], chunks: Chunks, dtype: torch.dtype
) -> tuple[Value, Value]:
    """Each row's largest value, which is never minus infinity, and its sum of exp(a - that)."""

    def both(at: Position) -> tuple[Expr, Expr]:
        largest = chunks.fold("max", lambda each: a[each].to(dtype), at)
        peak = apply("maximum", largest, torch.finfo(dtype).min)
        return peak, chunks.fold("sum", lambda each: apply("exp", a[each].to(dtype) - peak), at)

    peaks, totals = two_per_chunk(site, chunks, dtype, both)
    peak = reduce(site, "max", peaks, chunks.shape, dims, dtype)

    def term(at: Position) -> Expr:
        return totals(at) * apply("exp", peaks(at) - peak[at])

    return peak, reduce(site, "sum", term, chunks.shape, dims, dtype)
