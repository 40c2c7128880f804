"""Attention of a few queries over keys that are read where they lie. See `attention/decode.cuh`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from stitch_compiler.ir.contractions import Attention
from stitch_compiler.ir.expr import Expr, Load, Reduce
from stitch_compiler.ir.in_place import InPlace
from stitch_compiler.ir.index import Index, Var


@dataclass(frozen=True, eq=False)
class Append(Reduce):
    """A group's part of a store to a cache: `body` is a `Store` to `target`, for all of `over`."""

    target: Load

    @property
    def columns(self) -> list[Var]:
        return [var for var in self.over if var in self.target.at[-1].variables]

    @property
    def rows(self) -> list[Var]:
        return [var for var in self.over if var not in self.columns]

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.body, self.target)

    def rebuild(self, children: Sequence[Expr], index: Callable[[Index], Index]) -> Expr:
        body, target = children
        assert isinstance(target, Load)
        return replace(self, body=body, target=target)


@dataclass(frozen=True, eq=False)
class DecodeAttention(InPlace, Attention):
    """A group is a matrix of keys, and its rows are all the queries that share that.

    Its `logits` are `InPlace` too, and their `body`, a query, may hold reductions along its row.
    `visible_keys` is a constant, or loads the first of the two counts that `Tiles::run` describes.
    """

    appends: tuple[Append, ...] = ()
    """What it stores to K and V before it reads them."""

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.body, self.right, self.visible_keys, *self.appends)

    def rebuild(self, children: Sequence[Expr], index: Callable[[Index], Index]) -> Expr:
        rebuilt = super().rebuild(children, index)
        assert isinstance(rebuilt, DecodeAttention)
        appends = tuple(child for child in children if isinstance(child, Append))
        return replace(rebuilt, visible_keys=children[2], appends=appends)
