"""Hopper's GEMM, which reads its operands where they lie. See `gemm/tma_gemm.cuh`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from stitch_compiler.ir import expr
from stitch_compiler.ir.expr import Expr, Load
from stitch_compiler.ir.graph import Compute, Node, Value
from stitch_compiler.ir.in_place import InPlace
from stitch_compiler.ir.index import ZERO, Index

MainLoop = Literal["", "FP8", "Promoting", "Decoding"]
"""For 16-bit or TF32 operands; for FP8, summed fast or exactly; for weights that are quantised."""


class Tile(NamedTuple):
    """See `gemm/tiles.cuh`."""

    m: int
    n: int
    is_ping_pong: bool = False
    most_rows: int | None = None
    loop: MainLoop = ""
    splits: int = 1
    """Of K, among the blocks of a cluster."""

    @property
    def is_small(self) -> bool:
        return self.m <= 64 and not self.is_ping_pong

    def __str__(self) -> str:
        sizes = ", ".join(str(size) for size in (self.m, self.n, self.most_rows) if size)
        plain = f"{'PingPong' if self.is_ping_pong else 'Cooperative'}<{sizes}>"
        plain = f"SplitK<{plain}, {self.splits}>" if self.splits > 1 else plain
        return f"{self.loop}<{plain}>" if self.loop else plain


@dataclass(frozen=True)
class Stage:
    """A call of a function in `gemm/epilogue.cuh` or `gemm/folded_norm.cuh`."""

    function: str
    arguments: tuple[Value | Index | float, ...]
    template: tuple[int | str, ...] = ()

    @property
    def tensors(self) -> list[Value]:
        return [argument for argument in self.arguments if isinstance(argument, Value)]


@dataclass(frozen=True, eq=False)
class TmaGemm(InPlace):
    """x times the weights, and then the stages.

    The columns of the weights follow each other, and `right` loads the first one. Or they are
    gated: the kernel then holds two of these, for the same columns of each, as SwiGLU does.
    """

    weights: tuple[Value, ...]
    """Each [N, K]."""
    stages: tuple[Stage, ...] = ()
    half: int | None = None
    """Which of two gated projections it is."""
    tiles: tuple[Tile, ...] = ()
    """For more and more rows."""
    choice: str = ""
    """The key under which its tile is chosen."""
    loop: MainLoop = ""

    @property
    def children(self) -> tuple[Expr, ...]:
        staged = (tensor for stage in self.stages for tensor in stage.tensors)
        weights = [weight[self.right.at] for weight in self.weights if self.loop != "Decoding"]
        if self.loop == "Decoding":
            weights = [part.first for w in self.weights if w.encoding for part in w.encoding.parts]
        return (self.body, *weights, *(tensor[[ZERO] * tensor.rank] for tensor in staged))

    def stage(self, function: str) -> Stage | None:
        return next((stage for stage in self.stages if stage.function == function), None)


class Window(NamedTuple):
    """A filter along one axis."""

    taps: int
    stride: int
    padding: int
    dilation: int
    end_padding: int

    def pixel(self, result: Index, tap: Index) -> Index:
        return result * self.stride + tap * self.dilation - self.padding

    def __str__(self) -> str:
        listed = self[:-1] if self.end_padding == self.padding else self
        return f"Window<{', '.join(map(str, listed))}>"


@dataclass(frozen=True, eq=False)
class TmaConv(TmaGemm):
    """A row is a pixel of the result. `body` loads under one tap, and the padding gives zeros."""

    windows: tuple[Window, ...] = ()
    """Down and across. With none it is a plain GEMM, of an x whose channels are listed last."""

    @property
    def images(self) -> list[Value]:
        return [self.left]


@dataclass(frozen=True, eq=False, kw_only=True)
class JoinedConv(TmaConv):
    """The sum of two convolutions. K runs over the windows of `body`, and then of `second`."""

    second: Load
    second_windows: tuple[Window, ...]

    @property
    def images(self) -> list[Value]:
        return [self.left, self.second.value]

    @property
    def children(self) -> tuple[Expr, ...]:
        return (*super().children, self.second)

    def rebuild(self, children: Sequence[Expr], index: Callable[[Index], Index]) -> Expr:
        rebuilt, second = super().rebuild(children, index), children[-1]
        assert isinstance(rebuilt, JoinedConv) and isinstance(second, Load)
        return replace(rebuilt, second=second)


def gemm_of(node: Node) -> TmaGemm | None:
    """Gated projections differ only in `half`."""
    parts = expr.nodes(node.body) if isinstance(node, Compute) else ()
    return next((part for part in parts if isinstance(part, TmaGemm)), None)


def with_gemm(node: Compute, **changes: object) -> Expr:
    """The kernel's body, with other fields in its GEMM."""

    def rule(part: Expr) -> Expr:
        return replace(part, **changes) if isinstance(part, TmaGemm) else part  # type: ignore[arg-type]

    return expr.rewrite(node.body, rule)
