"""Combines the rows of a tensor: each by one team, or in chunks first where rows are long."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from stitch_compiler.ir import expr
from stitch_compiler.ir.expr import Expr, Reduce, Reducer, compare, constant, guard, where
from stitch_compiler.ir.graph import Shape, Value, loop, variables
from stitch_compiler.ir.index import ONE, ZERO, Index, product, smaller, unflatten
from stitch_compiler.lowering.rules import Element, Site, put

FEW_BLOCKS = 400
ABREAST = 32
"""The rows that a block takes, where they are neighbours in memory."""
CACHED = 1 << 15
"""The elements that a block can read twice, and the second time from cache."""


def neutral(op: Reducer, dtype: torch.dtype) -> Expr:
    if op in ("sum", "prod"):
        return constant(op == "prod", dtype)
    if dtype.is_floating_point:
        return constant(math.inf if op == "min" else -math.inf, dtype)
    if dtype == torch.bool:
        return constant(op == "min", dtype)
    return constant(torch.iinfo(dtype).min if op == "max" else torch.iinfo(dtype).max, dtype)


def fold(op: Reducer, over: Sequence[Index], body: Expr, *, window: bool = False) -> Expr:
    """`body` combined over the loops that `over` holds."""
    loops = variables(over)
    return Reduce(op, loops, body, window, body.dtype) if loops else body


def moved(at: Sequence[Index], dims: Sequence[int], to: Sequence[Index] = ()) -> list[Index]:
    """`at` with other coordinates along `dims`, or with zeros there."""
    chosen = dict(zip(dims, to or [ZERO] * len(dims), strict=True))
    return [chosen.get(d, index) for d, index in enumerate(at)]


@dataclass(frozen=True)
class Chunks:
    """Some dimensions of a tensor, taken as one and cut into pieces of `size`."""

    source: Shape
    dims: Sequence[int]
    size: int

    @staticmethod
    def of(
        shape: Shape, dims: Sequence[int], *, rereads: bool = False, first_pixel: int = 2
    ) -> "Chunks | None":
        """If whole rows would not fill a card, or would leave its caches before a second read.

        Layouts are not known yet. An image's channels may be neighbours in memory, so only its
        pixels are cut up, which suits either order.
        """
        pixels = list(range(first_pixel, len(shape)))
        is_image = len(shape) > 3 and set(pixels) <= set(dims)
        is_image = is_image and product(shape[d] for d in pixels).example >= 2048
        is_strided = is_image or any(size != 1 for size in shape[max(dims, default=0) + 1 :])
        abreast = ABREAST if is_strided else 1
        length = product(shape[d] for d in dims).example
        blocks = product(shape).example // max(length, 1) // abreast
        size = 512 if is_strided else 2048 if rereads else 8192
        if length < 4 * size or (blocks >= FEW_BLOCKS and rereads * length * abreast <= CACHED):
            return None
        return Chunks(shape, pixels if is_image else dims, size)

    @property
    def _length(self) -> Index:
        return product(self.source[d] for d in self.dims)

    @property
    def shape(self) -> Shape:
        """With one element for each chunk, along the first of the dimensions."""
        count = (self._length + self.size - 1) // self.size
        ones = moved(self.source, self.dims, [ONE] * len(self.dims))
        return tuple(put(ones, self.dims[0], count))

    def count(self, at: Sequence[Index]) -> Index:
        """The elements in a chunk, which only in the last can be fewer."""
        return smaller(self.size, self._length - at[self.dims[0]] * self.size)

    def position(self, at: Sequence[Index], within: Index = ZERO) -> list[Index]:
        flat = at[self.dims[0]] * self.size + within
        return moved(at, self.dims, unflatten(flat, [self.source[d] for d in self.dims]))

    def fold(self, op: Reducer, element: Element, at: Sequence[Index]) -> Expr:
        within = loop("r", self.size)
        value = element(self.position(at, within))
        inside = self._length - 1 - at[self.dims[0]] * self.size - within
        return fold(op, [within], guard([inside], value, neutral(op, value.dtype)))

    def pairs(
        self,
        site: Site,
        dtype: torch.dtype,
        both: Callable[[Sequence[Index]], tuple[Expr, Expr]],
    ) -> tuple[Element, Element]:
        """Two results for each chunk, from one kernel that reads the chunk from memory once."""

        def element(at: Sequence[Index]) -> Expr:
            return where(compare("eq", expr.number(at[-1]), 0), *both(at[:-1]))

        stored = site.compute(element, (*self.shape, 2), dtype, "partial")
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
