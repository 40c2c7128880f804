"""A convolution of few channels together with the max pool after it. See `conv/stem.cuh`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from stitch_compiler.ir.contractions import Convolution, main_contraction
from stitch_compiler.ir.expr import Expr, Load
from stitch_compiler.ir.graph import Compute, Node
from stitch_compiler.ir.index import ZERO, Index
from stitch_compiler.ir.windows import SlidingWindow


@dataclass(frozen=True)
class StemGeometry:
    """Each tuple is down and then across."""

    conv: tuple[SlidingWindow, ...]
    pool: tuple[SlidingWindow, ...]
    convolved: tuple[Index, ...]
    pooled: tuple[Index, ...]
    tile: tuple[int, int]
    """In pooled pixels."""
    block_n: int


@dataclass(frozen=True, eq=False)
class StemConv(Convolution):
    """The largest in a pool of the convolution times `scale` plus `shift`. A row is a pooled pixel.

    `over` is a whole image, which `body` only loads. It must be channels-last and aligned.
    """

    scale: Load
    shift: Load
    geometry: StemGeometry

    @property
    def image(self) -> Load:
        assert isinstance(self.body, Load)
        return self.body

    @property
    def position(self) -> tuple[Index, Index, Index]:
        return ZERO, self.row, self.scale.at[0]

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.body, self.right, self.scale, self.shift)

    def rebuild(self, children: Sequence[Expr], index: Callable[[Index], Index]) -> Expr:
        rebuilt, (scale, shift) = super().rebuild(children[:2], index), children[2:]
        assert isinstance(rebuilt, StemConv) and isinstance(scale, Load) and isinstance(shift, Load)
        return replace(rebuilt, scale=scale, shift=shift)


def stem_of(node: Node) -> StemConv | None:
    main = main_contraction(node.body) if isinstance(node, Compute) else None
    return main if isinstance(main, StemConv) else None
