"""A kernel's loops, and the moves that reshape them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from stitch_compiler.ir import expr
from stitch_compiler.ir.expr import Expr, Guard, Load, Reduce, Reducer, Store
from stitch_compiler.ir.graph import Value
from stitch_compiler.ir.index import ZERO, Index, Var, product

BLOCK = 256
ENOUGH_THREADS = 1 << 15
"""A few warps for each multiprocessor of a large GPU. Tiles grow only while this many remain."""
WARP = 32
LONG_LOOP = 32
"""Iterations for each thread."""


@dataclass
class Schedule:
    out: Value
    offset: Index
    body: Expr
    """Each load has one index, its offset."""
    rows: list[Var]
    """Slowest first."""
    columns: list[Var] = field(default_factory=list)
    lanes: list[Var] = field(default_factory=list)
    group_size: int = 1
    group_stride: int = 1
    is_batched: bool = False
    """The loops are long, and neighbouring threads read neighbouring elements without vectors."""
    pixels: list[Var] = field(default_factory=list)
    """If the results leave through shared memory: the rows that make up one plane of them."""
    scan: Reducer | None = None
    """The stores are running results along the one column."""
    inside: tuple[Index, ...] = ()
    """As in `Compute`. One that depends on a lane is the only one, and ends a row."""
    merges: dict[Var, tuple[Var, Var]] = field(default_factory=dict)
    """For each loop that `merge` made: the outer and the inner loop that it joined."""
    splits: dict[Var, tuple[Var, Var]] = field(default_factory=dict)
    """For each loop that `split` made: the whole loop, and the inner part of it."""

    @property
    def has_groups(self) -> bool:
        """Batches have barriers, so even a thread that is alone in its row acts as a group."""
        return self.group_size > 1 or self.is_batched

    def is_long(self, loops: Iterable[Var]) -> bool:
        return product(var.extent for var in loops).example > LONG_LOOP * self.group_size

    @property
    def store(self) -> Store:
        return self.body if isinstance(self.body, Store) else Store(self.body)

    @property
    def target(self) -> Load:
        """The element that is written, as a load of it would be."""
        store = self.store
        return Load(self.out, (self.offset,), store.dtype, picked=store.picked, picks=store.picks)

    def indices(self) -> Iterator[Index]:
        yield from (self.offset, *self.inside)
        for node in expr.nodes(self.body):
            yield from node.indices

    def exchange(self, values: Mapping[Var, Index], loops: Mapping[Var, Sequence[Var]]) -> None:
        """Substitute `values`, and put the new `loops` wherever the old ones were listed."""

        def swap(old: Iterable[Var]) -> list[Var]:
            return [new for var in old for new in loops.get(var, [var])]

        def rule(node: Expr) -> Expr:
            return replace(node, over=tuple(swap(node.over))) if isinstance(node, Reduce) else node

        self.offset = self.offset.substitute(values)
        self.inside = tuple(test.substitute(values) for test in self.inside)
        self.body = expr.rewrite(self.body, rule, lambda index: index.substitute(values))
        self.rows, self.columns = swap(self.rows), swap(self.columns)

    def merge(self, loops: Sequence[Var]) -> None:
        """Join neighbouring loops that every index steps through as one."""
        outer = None
        for inner in loops:
            if outer and all(_continues(index, outer, inner) for index in self.indices()):
                both = Var(outer.name, outer.extent * inner.extent)
                self.merges[both] = (outer, inner)
                self.exchange({outer: ZERO, inner: Index.of(both)}, {outer: [], inner: [both]})
                outer = both
            else:
                outer = inner

    def split(self, var: Var, count: int) -> tuple[list[Var], Var]:
        """`var` as an outer loop, unless that would have one iteration, and an inner of `count`."""
        outer = [Var(var.name, var.extent // count)] * (var.extent != count)
        inner = Var(var.name, Index.of(count))
        self.splits |= dict.fromkeys([*outer, inner], (var, inner))
        start = Index.of(outer[0]) * count if outer else ZERO
        self.exchange({var: start + Index.of(inner)}, {var: [*outer, inner]})
        return outer, inner

    def tile(self, var: Var, count: int) -> list[Var]:
        """Give each thread `count` iterations of the loop. Returns what is left of it."""
        if count == 1:
            return [var]
        outer, lane = self.split(var, count)
        self.lanes.append(lane)
        self.rows = [row for row in self.rows if row is not lane]
        self.columns = [column for column in self.columns if column is not lane]

        def coarse(test: Index) -> Index:  # the same test, if it is the same in all lanes
            is_uniform = lane in test.variables and lane not in (test // count).variables
            return test // count if is_uniform else test

        def rule(node: Expr) -> Expr:
            if isinstance(node, Guard):
                return replace(node, tests=tuple(map(coarse, node.tests)))
            if isinstance(node, Load):
                return replace(node, mask=tuple(map(coarse, node.mask)))
            return node

        self.body = expr.rewrite(self.body, rule)
        return outer

    @property
    def row_count(self) -> Index:
        return product(row.extent for row in self.rows)


def _continues(index: Index, outer: Var, inner: Var) -> bool:
    step = index.step(inner)
    return step is not None and index.step(outer) == step * inner.extent


def power_of_two(most: int) -> int:
    return 1 << max(most, 1).bit_length() - 1
