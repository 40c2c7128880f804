"""A depthwise convolution together with the 1x1 one before it. See `conv/expanded.cuh`."""

from dataclasses import dataclass
from typing import NamedTuple

from stitch_compiler.ir.contractions import Contraction, Convolution, contractions, main_contraction
from stitch_compiler.ir.graph import Compute, Node
from stitch_compiler.ir.index import ZERO, Index
from stitch_compiler.ir.windows import SlidingWindow


class ExpandedTile(NamedTuple):
    """A block's pixels and channels, and then a thread's."""

    h: int
    w: int
    block_n: int
    strip_h: int
    strip_w: int
    width: int
    blocks_per_sm: int

    def __str__(self) -> str:
        return "{}x{}x{} in {}x{}x{}".format(*self)


@dataclass(frozen=True, eq=False)
class ExpandedDepthwise(Convolution):
    """A row sums its window of `body`, which is padded with zeros, times the taps at `right`.

    `over` is a whole image, and `body` an element of the expanded one, around the GEMM for that.
    """

    windows: tuple[SlidingWindow, ...]
    sizes: tuple[Index, ...]
    """Of a result."""
    tile: ExpandedTile

    @property
    def expansion(self) -> Contraction:
        (gemm,) = contractions(self.body)
        return gemm

    @property
    def position(self) -> tuple[Index, Index, Index]:
        return ZERO, self.row, self.right.at[-1]


def expanded_of(node: Node) -> ExpandedDepthwise | None:
    main = main_contraction(node.body) if isinstance(node, Compute) else None
    return main if isinstance(main, ExpandedDepthwise) else None
