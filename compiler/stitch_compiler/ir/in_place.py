"""Hopper's 16-bit GEMM and attention, which read their operands where they lie, by TMA.

They have no prologue and no packed operand: `right`, and a GEMM's `body`, are plain loads.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from stitch_compiler.ir.contractions import Attention, Contraction
from stitch_compiler.ir.expr import Expr, Load
from stitch_compiler.ir.graph import Alias, Value
from stitch_compiler.ir.index import ONE, Index

VECTOR = 8
"""Elements in 16 bytes: what an epilogue gets at a time, and what TMA aligns rows to."""

Axis = tuple[Index, Index]
"""A size and a stride."""


def axes_of(value: Value) -> list[Axis]:
    return [*zip(value.shape, value.strides, strict=True)]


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
    *outer, (length, step) = axes_of(value)
    distances = [value.start, length, *(stride for size, stride in outer if size != 1)]
    return step == 1 and all(x.is_nonnegative and x.is_multiple_of(VECTOR) for x in distances)


def is_dense(value: Value) -> bool:
    """Whether it is contiguous, with rows that suit TMA."""
    return suits_tma(value) and merged(axes_of(value)) == [(value.numel, ONE)]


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


@dataclass(frozen=True, eq=False)
class TmaAttention(InPlace, Attention):
    """Its `logits` are `InPlace` too. See `attention/tma_attention.cuh`."""

    plain_keys: Expr
    """Up to this key, scores are `scale` times logits, for this row and the others of its tile."""
    scale: Expr
    """It is the same everywhere, and positive."""
    tile: tuple[int, int]

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.body, self.right, self.visible_keys, self.plain_keys)

    def rebuild(self, children: Sequence[Expr], index: Callable[[Index], Index]) -> Expr:
        rebuilt = super().rebuild(children, index)
        assert isinstance(rebuilt, TmaAttention)
        return replace(rebuilt, visible_keys=children[2], plain_keys=children[3])


@dataclass(frozen=True, eq=False)
class ShortAttention(InPlace, Attention):
    """Its `logits` are `InPlace` too. See `attention/short.cuh`."""
