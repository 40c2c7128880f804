"""Cuts a long reduction into chunks, which separate blocks reduce."""

from collections.abc import Sequence
from dataclasses import dataclass

from stitch_compiler.ir.builders import Element, fold, moved, neutral, put
from stitch_compiler.ir.expr import Expr, Reducer, guard
from stitch_compiler.ir.graph import Shape, loop
from stitch_compiler.ir.index import ONE, ZERO, Index, product, smaller, unflatten

FEW_BLOCKS = 400
ABREAST = 32
"""The rows that a block takes, where they are neighbours in memory."""
CACHED = 1 << 15
"""The elements that a block can read twice, and the second time from cache."""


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
        """If whole rows would not fill a GPU, or would leave its caches before a second read.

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
