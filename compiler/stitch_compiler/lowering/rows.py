"""Reduces the rows of a tensor: each by one thread group, or in chunks first if rows are long."""

from collections.abc import Callable, Sequence

import torch

from stitch_compiler.ir import expr
from stitch_compiler.ir.builders import Element, fold, moved
from stitch_compiler.ir.chunks import Chunks
from stitch_compiler.ir.expr import Expr, Reducer, compare, where
from stitch_compiler.ir.graph import Shape, Value, loop
from stitch_compiler.ir.index import ONE, Index
from stitch_compiler.lowering.rules import Site


def two_per_chunk(
    site: Site,
    chunks: Chunks,
    dtype: torch.dtype,
    both: Callable[[Sequence[Index]], tuple[Expr, Expr]],
) -> tuple[Element, Element]:
    """Two results for each chunk, from one kernel that reads the chunk from memory once."""

    def element(at: Sequence[Index]) -> Expr:
        return where(compare("eq", expr.number(at[-1]), 0), *both(at[:-1]))

    stored = site.compute(element, (*chunks.shape, 2), dtype, "partial")
    site.last.whole = True
    return (lambda at: stored[[*at, 0]]), (lambda at: stored[[*at, 1]])


def reduce(
    site: Site,
    op: Reducer,
    element: Element,
    shape: Shape,
    dims: Sequence[int],
    dtype: torch.dtype,
    finish: Callable[[Expr, Sequence[Index]], Expr] = lambda total, _: total,
    first_pixel: int = 2,
) -> Value:
    """`finish` of the elements of `shape` combined over `dims`, which are kept with size 1."""

    def term(at: Sequence[Index]) -> Expr:
        return element(at).to(dtype)

    if chunks := Chunks.of(shape, dims, first_pixel=first_pixel):
        partial = site.compute(
            lambda at: chunks.fold(op, term, at), chunks.shape, expr.wide(dtype), "partial"
        )
        site.last.whole = True
        return reduce(site, op, partial.__getitem__, partial.shape, dims, dtype, finish)

    def whole(at: Sequence[Index]) -> Expr:
        inner = [loop("r", shape[d]) for d in dims]
        return finish(fold(op, inner, term(moved(at, dims, inner))), at)

    return site.compute(whole, moved(shape, dims, [ONE] * len(dims)), dtype, op)
