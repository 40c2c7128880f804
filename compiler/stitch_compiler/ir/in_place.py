"""Hopper's 16-bit GEMM and attention, which read their operands where they lie, by TMA.

They have no prologue and no packed operand: `right`, and a GEMM's `body`, are plain loads.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from stitch_compiler.ir.contractions import Attention, Contraction
from stitch_compiler.ir.expr import Expr, Load
from stitch_compiler.ir.graph import Alias, Value
from stitch_compiler.ir.index import Index

VECTOR = 8
"""Elements in 16 bytes: what an epilogue gets at a time, and what TMA aligns rows to."""

Axis = tuple[Index, Index]
"""A size and a stride."""


def merged(axes: Sequence[Axis]) -> list[Axis]:
    """The fewest axes that reach the same elements in the same order."""
    result: list[Axis] = []
    for size, stride in axes:
        if result and size != 1 and result[-1][1] == size * stride:
            result[-1] = (result[-1][0] * size, stride)
        elif size != 1:
            result.append((size, stride))
    return result


def strided_view(name: str, of: Value, axes: Sequence[Axis], offset: Index) -> Value:
    shape, strides = zip(*axes, strict=True)
    return Value(name, shape, of.dtype, of.role, alias=Alias(of, strides, offset))


def suits_tma(value: Value) -> bool:
    """Whether its rows are contiguous, and each starts and ends on a multiple of 16 bytes."""
    *outer, (length, step) = zip(value.shape, value.strides, strict=True)
    distances = [value.start, length, *(stride for size, stride in outer if size != 1)]
    return step == 1 and all(x.is_nonnegative and x.is_multiple_of(VECTOR) for x in distances)


@dataclass(frozen=True, eq=False)
class InPlace(Contraction):
    group: Index
    column: Index

    @property
    def left(self) -> Value:
        assert isinstance(self.body, Load)
        return self.body.value

    @property
    def position(self) -> tuple[Index, Index, Index]:
        return self.group, self.row, self.column

    @property
    def indices(self) -> tuple[Index, ...]:
        return self.position

    def rebuild(self, children: Sequence[Expr], index: Callable[[Index], Index]) -> Expr:
        (body, right, *_), (group, row, column) = children, map(index, self.position)
        assert isinstance(right, Load)
        return replace(self, body=body, right=right, group=group, row=row, column=column)


class Projection(NamedTuple):
    weight: Value
    """[N, K]."""
    bias: Value | None

    @property
    def tensors(self) -> list[Value]:
        return [self.weight, self.bias] if self.bias else [self.weight]


@dataclass(frozen=True, eq=False)
class TmaGemm(InPlace):
    """What `nn.Linear` returns, with its bias and rounded. See `gemm/tma_gemm.cuh`.

    The columns of the projections follow each other, and `right` loads the first one's weight. A
    kernel may hold two of these, for the same columns of two projections of one x, as SwiGLU does.
    """

    projections: tuple[Projection, ...]
    tile: tuple[int, int]
    """BLOCK_M and BLOCK_N."""

    @property
    def children(self) -> tuple[Expr, ...]:
        tensors = (tensor for projection in self.projections for tensor in projection.tensors)
        return (self.body, *(tensor[self.right.at[: tensor.rank]] for tensor in tensors))


@dataclass(frozen=True, eq=False)
class TmaAttention(InPlace, Attention):
    """Its `logits` are `InPlace` too. See `attention/tma_attention.cuh`."""

    plain_keys: Expr
    """Up to this key, scores are `scale` times logits, for this row and the others of its tile."""
    scale: float
    tile: tuple[int, int]

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.body, self.right, self.visible_keys, self.plain_keys)

    def rebuild(self, children: Sequence[Expr], index: Callable[[Index], Index]) -> Expr:
        rebuilt = super().rebuild(children, index)
        assert isinstance(rebuilt, TmaAttention)
        return replace(rebuilt, visible_keys=children[2], plain_keys=children[3])
