"""GEMM, convolution and attention on tensor cores, as expressions that fuse like any other.

Each multiplies a left operand, `body`, by a right one that a kernel before it has packed. What is
fused into `body` becomes the kernel's prologue, and what is fused around the node its epilogue. So
layouts, concatenations, norms and activations cost no pass over memory of their own.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, TypeVar

from stitch_compiler.ir.expr import Expr, Load, Reduce, nodes
from stitch_compiler.ir.index import Index, Size, product

MmaPrecision = Literal["float8", "bfloat16", "float16", "split", "tf32"]
"""The form in which operands reach the tensor cores. See `arch/mma.cuh`. TF32 is for TMA alone."""
Weights = Literal["scores", "softmax", "safe_softmax"]

Strides = tuple[int, int, int]
"""From one group, column and K to the next."""

C = TypeVar("C", bound="Contraction")


@dataclass(frozen=True, eq=False)
class Pack(Reduce):
    """`body` along `over`, as one column of a right operand. It is a whole kernel."""

    precision: MmaPrecision
    strides: Strides | None = None
    """As in `WeightGemm`, if it packs for one."""
    has_three_passes: bool = False
    """It packs for a convolution that has `tf32_from`."""


@dataclass(frozen=True, eq=False)
class Contraction(Reduce):
    """The sum over K, which is `over`, of `body` times the packed column that `right` points at."""

    right: Load
    row: Index
    extent: tuple[Index, Index, Index]
    """The number of groups, M and N."""
    precision: MmaPrecision

    @property
    def k(self) -> Index:
        return product(var.extent for var in self.over)

    @property
    def position(self) -> tuple[Index, Index, Index]:
        """Its group, row and column."""
        return self.right.at[0], self.row, self.right.at[2]

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.body, self.right)

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.row,)

    def rebuild(self, children: Sequence[Expr], index: Callable[[Index], Index]) -> Expr:
        body, right = children
        assert isinstance(right, Load)
        return replace(self, body=body, right=right, row=index(self.row))


@dataclass(frozen=True, eq=False)
class Gemm(Contraction):
    """A matmul, or a batch of them. See `gemm/gemm.cuh`."""

    def to_kind(self, kind: type[C], **more: Any) -> C:
        """A convolution or an attention with these operands."""
        return kind(**{each.name: getattr(self, each.name) for each in fields(self)} | more)


@dataclass(frozen=True, eq=False)
class WeightGemm(Gemm):
    """Its right operand is a weight as it stands, and it reads there what underflowed."""

    original: Load
    strides: Strides

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.body, self.right, self.original)

    def rebuild(self, children: Sequence[Expr], index: Callable[[Index], Index]) -> Expr:
        rebuilt, original = super().rebuild(children[:2], index), children[2]
        assert isinstance(rebuilt, WeightGemm) and isinstance(original, Load)
        return replace(rebuilt, original=original)


@dataclass(frozen=True, eq=False)
class Convolution(Contraction):
    """A row is a pixel of the result, and a column is a filter."""

    needs_tf32: bool
    """It is only as exact as TF32, so PyTorch's flags must allow that for convolutions."""
    tf32_from: tuple[Size, int] | None = field(default=None, kw_only=True)
    """While this size is under that number, it takes three passes. See `conv/three_pass.cuh`."""


@dataclass(frozen=True, eq=False)
class ImplicitGemm(Convolution):
    """K runs over a pixel's window and channels, which the prologue gathers for a GEMM."""


@dataclass(frozen=True)
class ConvGeometry:
    """The shape of a convolution of stride 1, along each axis of its images."""

    sizes: tuple[Index, ...]
    """Of a result, after pooling."""
    taps: tuple[int, ...]
    pool: tuple[int, ...]
    block_k: int
    """The channels that are packed together for each tap."""

    @property
    def is_narrow(self) -> bool:
        """Whether several taps share a step of K."""
        return self.block_k < 16


@dataclass(frozen=True, eq=False)
class DirectConv(Convolution):
    """`over` is a whole padded image and its channels, of which a row sums its own window.

    See `conv/direct.cuh`.
    """

    geometry: ConvGeometry


@dataclass(frozen=True, eq=False)
class Attention(Contraction):
    """`body` is a score, made from the `Gemm` of queries and keys, and `right` is the values.

    See `attention/attention.cuh`.
    """

    weights: Weights
    """What the values are weighted by."""
    visible_keys: Expr
    """From this key on, the mask hides all from this row and the others of its tile."""

    @property
    def logits(self) -> Contraction:
        (gemm,) = contractions(self.body)
        return gemm

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.body, self.right, self.visible_keys)

    def rebuild(self, children: Sequence[Expr], index: Callable[[Index], Index]) -> Expr:
        body, right, visible_keys = children
        assert isinstance(right, Load)
        return replace(self, body=body, right=right, row=index(self.row), visible_keys=visible_keys)


def contractions(root: Expr) -> list[Contraction]:
    """Innermost first, so an attention comes after its GEMM."""
    return [node for node in nodes(root) if isinstance(node, Contraction)]


def main_contraction(root: Expr) -> Contraction | None:
    """The outermost, whose main loop a kernel of this expression runs."""
    return next(reversed(contractions(root)), None)
