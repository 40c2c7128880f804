"""Fuses a decode attention with its neighbours, and finds which keys it need not read.

The kernel takes in the stores that append to its K and V, and whatever computes those and its
queries row by row, such as RoPE and a norm of each head.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce

import torch

from stitch_compiler.ir import expr
from stitch_compiler.ir.builders import fold
from stitch_compiler.ir.contractions import contractions
from stitch_compiler.ir.decode_attention import Append, DecodeAttention
from stitch_compiler.ir.expr import Const, Expr, Load, Op, Store, apply, compare, where
from stitch_compiler.ir.graph import Compute, Graph, Value, contiguous, loop
from stitch_compiler.ir.index import Index, Var, digits, product, unflatten
from stitch_compiler.ir.rows import row_stride
from stitch_compiler.passes.cleanup import insert_early
from stitch_compiler.passes.staging import Neighbours, is_row_wise, stored_by_rows

MAX_APPENDED = 16
"""Rows for each group."""
NEGLIGIBLE = -1e30
"""A mask that adds less hides a key, as the least float32 or bfloat16 does."""
MIN_TABULATED = 128
"""Keys. A block reads fewer at once, so finding the live ones would only cost a launch."""


def _hidden(score: Expr) -> Iterator[Expr]:
    """Conditions under which a key has no weight, unless one holds for every key."""
    match score:
        case Op("add", (inner, term)) if not contractions(term):
            match term:
                case Op("where", (keep, Const(0), Const(fill))) if fill <= NEGLIGIBLE:
                    yield apply("logical_not", keep)
                case _:
                    yield compare("le", term, NEGLIGIBLE)
            yield from _hidden(inner)
        case Op("add", (term, inner)) if not contractions(term):
            yield from _hidden(inner + term)
        case Op("where", (test, Const(fill), inner)) if fill <= NEGLIGIBLE and not contractions(
            test
        ):
            yield from (test, *_hidden(inner))
        case Op("where", (test, inner, Const(fill))) if fill <= NEGLIGIBLE and not contractions(
            test
        ):
            yield from (apply("logical_not", test), *_hidden(inner))


def _groups(attention: DecodeAttention) -> list[Var]:
    return digits(attention.group, attention.extent[0]) or []


def _append(store: Compute, read: Load, groups: Sequence[Var]) -> Append | None:
    """The part of the store that a group needs, if the groups together do all of it."""
    body, moved, used = store.body, dict[Var, Index](), set[Var]()
    if not isinstance(body, Store) or body.when or contractions(body):
        return None
    for own, index, size in zip(store.at[:-1], read.at, read.value.shape, strict=False):
        written, loops = digits(own, size), digits(index, size)
        if written and loops and {*loops} <= {*groups} - used and moved.keys().isdisjoint(written):
            moved |= zip(written, unflatten(index, [var.extent for var in written]), strict=True)
            used.update(loops)
    over = tuple(var for var in store.axes if var not in moved)
    target = store.out[[index.substitute(moved) for index in store.at]]
    append = Append("sum", over, expr.substitute(body, moved), False, body.dtype, target)
    is_few = (product(var.extent for var in append.rows).constant or 1 << 30) <= MAX_APPENDED
    return (
        append if is_few and append.columns and is_row_wise(append.body, append.columns) else None
    )


class _Fusion(Neighbours):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._latest = {versions[-1] for versions in graph.versions.values() if versions}
        self._loops: dict[tuple[int, Index], Index] = {}
        self.tables: dict[Expr, Compute] = {}

    def _with_rows_in_order(self, kernel: Compute, old: DecodeAttention) -> DecodeAttention:
        """Fusion seldom leaves K or V lying otherwise than it was pinned. It is then copied."""
        columns = digits(old.column, old.extent[2]) or []
        for load, own in ((old.logits.right, old.logits.over), (old.right, columns)):
            if row_stride(load, old.over, own) is None:
                copy = stored_by_rows(load, [*_groups(old), *old.over, *own], kernel)
                self.new[kernel] = [copy, *self.new.get(kernel, [kernel])]
                old = _swapped(old, load, copy.out[copy.at])
        return old

    def _with_appends(self, kernel: Compute, old: DecodeAttention) -> DecodeAttention:
        for read in (old.logits.right, old.right):
            store, cache = self.makers.get(read.value), read.value
            is_first = self.users.get(cache, [None])[0] is kernel and cache not in self.viewed
            is_read_once = sum(load.value is cache for load in expr.loads(old)) == 1
            if not (
                isinstance(store, Compute) and cache in self._latest and is_first and is_read_once
            ):
                continue
            append = _append(store, read, _groups(old))
            if append and all(_count(a.rows) == _count(append.rows) for a in old.appends):
                old = replace(old, appends=(*old.appends, append))
                kernel.also += (cache,)
                self.merge(kernel, [store])
        return old

    def _with_maker(self, old: DecodeAttention, maker: Compute) -> DecodeAttention | None:
        new = old
        for part in (old.logits, *old.appends):
            body = self.staged(
                part.body, part.columns if isinstance(part, Append) else part.over, maker
            )
            new = _swapped(new, part, replace(part, body=body or part.body))
        return None if any(load.value is maker.out for load in expr.loads(new)) else new

    def _with_makers(self, kernel: Compute, old: DecodeAttention) -> DecodeAttention:
        for load in expr.loads(old):
            maker = self.only_for(load.value, kernel)
            if maker and (new := self._with_maker(old, maker)):
                self.merge(kernel, [maker])
                return self._with_makers(kernel, new)
        return old

    def _with_live_keys(self, kernel: Compute, old: DecodeAttention) -> DecodeAttention:
        tests = [test for test in _hidden(old.body) if not test.variables.isdisjoint(old.over)]
        if not tests or (old.k.constant or MIN_TABULATED + 1) <= MIN_TABULATED:
            return old
        test = reduce(partial(apply, "logical_or"), tests)
        rows = [var for var in kernel.axes if var in test.variables]
        # With the same loops for every layer, equal masks are one expression.
        sizes = [*(var.extent for var in rows), Index.of(2), old.k]
        *at, side, key = (
            self._loops.setdefault(own, loop("i", own[1])) for own in enumerate(sizes)
        )
        keys = unflatten(key, [var.extent for var in old.over])
        test = expr.substitute(test, dict(zip([*rows, *old.over], [*at, *keys], strict=True)))
        from_end, from_start = (expr.number(n).to(torch.int32) for n in (old.k - key, key + 1))
        count = where(compare("eq", expr.number(side), 0), from_end, from_start)
        body = fold("max", [key], where(test, 0, count))
        if body not in self.tables:
            origin, order = kernel.lead or kernel.origins[0], contiguous(len(at) + 1)
            out = Value(f"{origin.name}:live_keys", tuple(sizes[:-1]), torch.int32, order=order)
            self.tables[body] = Compute(out, (*at, side), body, (origin,), whole=True)
        return replace(old, visible_keys=self.tables[body].out[[*map(Index.of, rows), 0]])

    def fuse(self, kernel: Compute, attention: DecodeAttention) -> None:
        steps = (
            self._with_rows_in_order,
            self._with_appends,
            self._with_makers,
            self._with_live_keys,
        )
        for step in steps:
            attention = step(kernel, attention)
        kernel.body = attention


def _count(loops: Sequence[Var]) -> Index:
    return product(var.extent for var in loops)


def _swapped(attention: DecodeAttention, old: Expr, new: Expr) -> DecodeAttention:
    swapped = expr.swap(attention, old, new)
    assert isinstance(swapped, DecodeAttention)
    return swapped


def fuse_decode_attention(graph: Graph) -> None:
    fusion = _Fusion(graph)
    for node in graph.nodes:
        if isinstance(node, Compute) and isinstance(node.body, DecodeAttention):
            fusion.fuse(node, node.body)
    graph.replace(fusion.new)
    for table in fusion.tables.values():
        insert_early(graph.nodes, table)
