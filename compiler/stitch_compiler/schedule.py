"""Maps a fused kernel's loops onto threads and vector lanes.

Each thread, or team of threads, takes one value of the `rows` loops. It works on a small tile,
whose loops are the `lanes`: one along the stores, and perhaps another along which loads are
contiguous or shared. A team first reduces together, and then divides the `columns` loops among
its members.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from stitch_compiler.ir import expr
from stitch_compiler.ir.expr import Const, Expr, Guard, Load, Reduce
from stitch_compiler.ir.graph import Compute, Value
from stitch_compiler.ir.index import ONE, ZERO, Index, Size, Var, product

BLOCK = 256
MAX_TILE = 64
ENOUGH_THREADS = 1 << 15
"""A few warps for each multiprocessor of a large card. Tiles grow only while this many remain."""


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
    team_size: int = 1
    team_stride: int = 1

    def indices(self) -> Iterator[Index]:
        yield self.offset
        for node in expr.nodes(self.body):
            yield from node.indices

    def exchange(self, values: Mapping[Var, Index], loops: Mapping[Var, Sequence[Var]]) -> None:
        """Substitute `values`, and put the new `loops` wherever the old ones were listed."""

        def swap(old: Iterable[Var]) -> list[Var]:
            return [new for var in old for new in loops.get(var, [var])]

        def rule(node: Expr) -> Expr:
            return replace(node, over=tuple(swap(node.over))) if isinstance(node, Reduce) else node

        self.offset = self.offset.substitute(values)
        self.body = expr.rewrite(self.body, rule, lambda index: index.substitute(values))
        self.rows, self.columns = swap(self.rows), swap(self.columns)

    def merge(self, loops: Sequence[Var]) -> None:
        """Join neighbouring loops that every index steps through as one."""
        outer = None
        for inner in loops:
            if outer and all(_continues(index, outer, inner) for index in self.indices()):
                both = Var((outer.name + inner.name)[:4], outer.extent * inner.extent)
                self.exchange({outer: ZERO, inner: Index.of(both)}, {outer: [], inner: [both]})
                outer = both
            else:
                outer = inner

    def split(self, var: Var, count: int, names: tuple[str, str]) -> tuple[list[Var], Var]:
        """`var` as an outer loop, unless that would have one turn, and an inner one of `count`."""
        outer = [Var(names[0], var.extent // count)] * (var.extent != count)
        inner = Var(names[1], Index.of(count))
        start = Index.of(outer[0]) * count if outer else ZERO
        self.exchange({var: start + Index.of(inner)}, {var: [*outer, inner]})
        return outer, inner

    def tile(self, var: Var, count: int) -> list[Var]:
        """Give each thread `count` turns of the loop. Returns what is left of it."""
        if count == 1:
            return [var]
        outer, lane = self.split(var, count, (f"{var.name}{count}", f"d{var.name}"))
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


def _distance(index: Index, var: Var) -> int:
    """How far one turn of the loop moves an offset, for ordering loops."""
    return abs(index.substitute({var: ONE}).example - index.example)


def _slowest_first(loops: Iterable[Var], offset: Index) -> list[Var]:
    return sorted(loops, key=lambda var: (-(_distance(offset, var) or 1 << 62), var.serial))


def _with_offsets(root: Expr) -> Expr:
    """Loads by offset, each masked by the guards around it if it could leave its tensor."""
    done: dict[tuple[Expr, tuple[Index, ...]], Expr] = {}

    def visit(node: Expr, mask: tuple[Index, ...]) -> Expr:
        if (node, mask) in done:
            return done[node, mask]
        if isinstance(node, Load):
            safe = all(i.is_below(size) for i, size in zip(node.at, node.value.shape, strict=True))
            new: Expr = replace(node, at=(node.value.offset(node.at),), mask=() if safe else mask)
        elif (
            isinstance(node, Guard)
            and isinstance(node.inside, Load)
            and isinstance(node.outside, Const)
        ):
            offset = node.inside.value.offset(node.inside.at)
            new = replace(
                node.inside, at=(offset,), mask=mask + node.tests, fill=node.outside.value
            )
        elif isinstance(node, Guard):
            opposite = (-1 - node.tests[0],) if len(node.tests) == 1 else ()
            inside, outside = (
                visit(node.inside, mask + node.tests),
                visit(node.outside, mask + opposite),
            )
            new = replace(node, inside=inside, outside=outside)
        else:
            new = node.rebuild([visit(child, mask) for child in node.children], lambda index: index)
        done[node, mask] = new
        return new

    return visit(root, ())


def _vector_width(var: Var, value: Value, offset: Index) -> int:
    """The widest aligned access along `var`, up to 16 bytes."""
    rest = value.start + offset.substitute({var: ZERO})
    widths = (n for n in (8, 4, 2) if n * value.dtype.itemsize <= 16 and offset.step(var) == 1)
    return next((n for n in widths if var.extent.is_multiple_of(n) and rest.is_multiple_of(n)), 1)


def _largest_load(body: Expr) -> Load | None:
    def size(load: Load) -> int:
        return product(var.extent for var in load.variables).example

    return max(expr.loads(body), key=size, default=None)


def _tile_windows(plan: Schedule, along: Var | None, others: list[Var]) -> None:
    """Add a second tile where it shares loads: pixels share weights, and filters share pixels."""
    inside = [load for window in expr.reductions(plan.body) for load in expr.loads(window)]
    varying = [load for load in inside if along is None or along in load.variables]
    for var in reversed(others):
        if any(var not in load.variables for load in varying):
            # A product of two such loads is an outer product, which repays a large tile.
            is_outer = any(along not in load.variables for load in inside)
            most = (
                (16 if any(var in load.variables for load in inside[-1:]) else 8) if is_outer else 4
            )
            most = min(most, plan.row_count.example // ENOUGH_THREADS)
            plan.tile(var, next((n for n in range(most, 1, -1) if var.extent.is_multiple_of(n)), 1))
            return


def _tile_pooling(plan: Schedule) -> None:
    """The pixels that one pooling window takes from a fused convolution share its weights too."""
    for window in expr.reductions(plan.body):
        tile = product(var.extent for var in (*plan.lanes, *window.over))
        if expr.reductions(window.body) and tile.example <= MAX_TILE:
            plan.lanes += (var for var in window.over if var not in plan.lanes)


def _tile_transpose(plan: Schedule, others: list[Var]) -> None:
    """Where loads run across the stores, a warp takes a patch that is wide in both directions."""
    source = _largest_load(plan.body)
    across = next((var for var in others if source and source.at[0].step(var) == 1), None)
    if source is None or across is None:
        return
    for rest in plan.tile(across, min(4, _vector_width(across, source.value, source.at[0]))):
        if (count := next((n for n in (4, 2) if rest.extent.is_multiple_of(n)), 1)) > 1:
            _, fastest = plan.split(rest, count, (f"{across.name}_outer", f"{across.name}_inner"))
            plan.rows = [*(row for row in plan.rows if row is not fastest), fastest]


def _schedule_elementwise(plan: Schedule) -> None:
    plan.merge(plan.rows)
    if not plan.rows:
        return
    *others, last = plan.rows
    has_windows = bool(expr.reductions(plan.body))
    width = _vector_width(last, plan.out, plan.offset)
    plan.tile(last, min(width, 4) if has_windows else width)
    if has_windows:
        _tile_windows(plan, plan.lanes[0] if plan.lanes else last, others)
        _tile_pooling(plan)
    else:
        _tile_transpose(plan, others)


def _power_of_two(most: int) -> int:
    return 1 << max(most, 1).bit_length() - 1


def _schedule_teams(plan: Schedule) -> None:
    first = expr.reductions(plan.body)[0]
    source = _largest_load(first)
    lead = source.at[0] if source else plan.offset
    plan.columns = [axis for axis in plan.rows if axis not in first.variables]
    plan.rows = _slowest_first(first.variables, lead)

    def by_stride(node: Expr) -> Expr:
        if isinstance(node, Reduce) and (load := _largest_load(node)):
            return replace(node, over=tuple(_slowest_first(node.over, load.at[0])))
        return node

    plan.body = expr.rewrite(plan.body, by_stride)
    for loops in (plan.rows, plan.columns, *{r.over: 0 for r in expr.reductions(plan.body)}):
        plan.merge(loops)

    first = expr.reductions(plan.body)[0]
    source = _largest_load(first)
    if source and plan.rows and source.at[0].step(plan.rows[-1]) == 1:
        # Rows are neighbours in memory, so neighbouring threads take neighbouring rows.
        plan.tile(plan.rows[-1], min(4, _vector_width(plan.rows[-1], source.value, source.at[0])))
        length, rows = product(var.extent for var in first.over).example, plan.row_count.example
        most = BLOCK // min(8, _power_of_two(2 * rows - 1))
        plan.team_size = _power_of_two(min(most, length // 2, 4 * ENOUGH_THREADS // rows))
        plan.team_stride = BLOCK // plan.team_size if plan.team_size > 1 else 1
        return

    for loops in {reduction.over: 0 for reduction in expr.reductions(plan.body)}:
        reduction = next(r for r in expr.reductions(plan.body) if r.over == loops)
        own = [load for load in expr.loads(reduction) if loops[-1] in load.variables]
        widths = (_vector_width(loops[-1], load.value, load.at[0]) for load in own)
        plan.tile(loops[-1], max(widths, default=1))
    if plan.columns:
        plan.tile(plan.columns[-1], _vector_width(plan.columns[-1], plan.out, plan.offset))
    over = expr.reductions(plan.body)[0].over
    turns = product(var.extent for var in over if var not in plan.lanes).example
    plan.team_size = _power_of_two(min(BLOCK, turns // 2))


def _with_open_sizes(node: Compute) -> tuple[Compute, dict[Value, Value]] | None:
    """The kernel for tensors of any size, if each of its indices is just a loop.

    Prepare is not worth specialising, and this way all layers share one kernel for each job.
    """
    parts = list(expr.nodes(node.body))
    accesses = [(node.out, node.at), *((p.value, p.at) for p in parts if isinstance(p, Load))]
    if any((p.indices and not isinstance(p, Load)) or isinstance(p, Reduce) for p in parts):
        return None
    sizes = {var: Index.of(Size(f"size{n}", var.extent.example)) for n, var in enumerate(node.axes)}
    loops = {var: Index.of(Var(var.name, size)) for var, size in sizes.items()}
    stand_ins: dict[Value, Value] = {}
    for value, at in accesses:
        shape = []
        for index, size in zip(at, value.shape, strict=True):
            var = index.atom
            if size != 1 and not (isinstance(var, Var) and var.extent == size):
                return None
            shape.append(sizes[var] if isinstance(var, Var) else ONE)
        stand_in = stand_ins.setdefault(value, replace(value, shape=tuple(shape)))
        if value.alias or stand_in.shape != tuple(shape):
            return None

    def rule(part: Expr) -> Expr:
        return replace(part, value=stand_ins[part.value]) if isinstance(part, Load) else part

    body = expr.rewrite(node.body, rule, lambda index: index.substitute(loops))
    at = tuple(index.substitute(loops) for index in node.at)
    return replace(node, out=stand_ins[node.out], at=at, body=body), stand_ins


def schedule(node: Compute) -> tuple[Schedule, dict[Value, Value]]:
    """The schedule, and for each tensor in it the one of the graph that it stands for."""
    actual = {value: value for value in (*node.reads, node.out)}
    if node.out.is_constant and (general := _with_open_sizes(node)):
        node, actual = general[0], {general[1][value]: value for value in actual}
    offset = node.out.offset(node.at)
    plan = Schedule(node.out, offset, _with_offsets(node.body), _slowest_first(node.axes, offset))
    if any(not reduction.window for reduction in expr.reductions(plan.body)):
        _schedule_teams(plan)
    else:
        _schedule_elementwise(plan)
    return plan, actual
