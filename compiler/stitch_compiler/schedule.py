"""Maps a fused kernel's loops onto threads and vector lanes.

Each thread, or team of threads, takes one value of the `rows` loops. It works on a small tile,
whose loops are the `lanes`: one along the stores, and perhaps another along which loads are
contiguous or shared. A team first reduces together, and then divides the `columns` loops among
its members.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

from stitch_compiler.ir import expr
from stitch_compiler.ir.expr import Const, Expr, Guard, Load, Reduce, Reducer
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
    scan: Reducer | None = None
    """The stores are running results along the one column."""
    inside: tuple[Index, ...] = ()
    """As in `Compute`. None of these depends on a lane."""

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


def with_offsets(root: Expr) -> Expr:
    """Loads by offset, each masked by the guards around it if it could leave its tensor."""
    done: dict[tuple[Expr, tuple[Index, ...]], Expr] = {}

    def visit(node: Expr, mask: tuple[Index, ...]) -> Expr:
        if isinstance(node, Reduce) and not node.window:  # a team works it out once, for all uses
            mask = ()
        if (node, mask) in done:
            return done[node, mask]
        if isinstance(node, Load):
            safe = all(i.is_below(size) for i, size in zip(node.at, node.value.shape, strict=True))
            new: Expr = replace(node, at=(node.value.offset(node.at),), mask=() if safe else mask)
            if node.picks:
                strides = (node.value.strides[dim] for dim in node.picked)
                moves = (
                    visit(pick, mask) * (1 if stride == 1 else expr.number(stride))
                    for pick, stride in zip(node.picks, strides, strict=True)
                )
                new = replace(new, picks=(reduce(Expr.__add__, moves),))  # type: ignore[type-var]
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


def vector_width(var: Var, value: Value, offset: Index) -> int:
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


def _across(plan: Schedule, along: Var, others: list[Var]) -> Var | None:
    """The loop that the largest load runs along, if that is not the one that the stores do."""
    source = _largest_load(plan.body)
    if source is None or 0 < _distance(source.at[0], along) <= 4:
        return None
    near = (var for var in others if 0 < _distance(source.at[0], var) <= 4)
    return min(near, key=lambda var: _distance(source.at[0], var), default=None)


def _hasten(plan: Schedule, var: Var, counts: Sequence[int]) -> None:
    """Give neighbouring threads a few turns of this loop, before any other loop moves."""
    count = next((n for n in counts if var.extent.is_multiple_of(n)), 1)
    if count > 1:
        _, fastest = plan.split(var, count, (f"{var.name}_outer", f"{var.name}_inner"))
        plan.rows = [*(row for row in plan.rows if row is not fastest), fastest]


def _tile_transpose(plan: Schedule, along: list[Var], across: Var) -> None:
    """Where loads run across the stores, a warp takes a patch that is wide in both directions."""
    source = _largest_load(plan.body)
    assert source is not None
    width = min(4, vector_width(across, source.value, source.at[0]))
    rest = plan.tile(across, width)
    for var in along:
        _hasten(plan, var, (8, 4, 2) if width > 1 else (2,))
    for var in rest:
        _hasten(plan, var, (4, 2) if width > 1 else (16, 8, 4, 2))


def _schedule_elementwise(plan: Schedule) -> None:
    plan.merge(plan.rows)
    if not plan.rows:
        return
    *others, last = plan.rows
    windows = expr.reductions(plan.body)
    width, across = vector_width(last, plan.out, plan.offset), _across(plan, last, others)
    source = _largest_load(plan.body)
    # Threads that share a load, as a convolution's filters do, have nothing to transpose.
    is_shared = bool(windows) and (source is None or last not in source.variables)
    along = plan.tile(last, min(width, 4) if windows else width)
    if across and not is_shared:
        _tile_transpose(plan, along, across)
    elif windows:
        _tile_windows(plan, plan.lanes[0] if plan.lanes else last, others)
        _tile_pooling(plan)


def power_of_two(most: int) -> int:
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
        plan.tile(plan.rows[-1], min(4, vector_width(plan.rows[-1], source.value, source.at[0])))
        length, rows = product(var.extent for var in first.over).example, plan.row_count.example
        most = BLOCK // min(8, power_of_two(2 * rows - 1))
        # What is read twice must still be in cache, so a block then takes few rows.
        rereads = len(expr.reductions(plan.body)) > 1 or bool(plan.columns)
        wanted = max(4 * ENOUGH_THREADS // rows, length // 8 * rereads)
        plan.team_size = power_of_two(min(most, length // 2, wanted))
        plan.team_stride = BLOCK // plan.team_size if plan.team_size > 1 else 1
        return

    for loops in {reduction.over: 0 for reduction in expr.reductions(plan.body)}:
        reduction = next(r for r in expr.reductions(plan.body) if r.over == loops)
        own = [load for load in expr.loads(reduction) if loops[-1] in load.variables]
        widths = (vector_width(loops[-1], load.value, load.at[0]) for load in own)
        plan.tile(loops[-1], max(widths, default=1))
    if plan.columns:
        plan.tile(plan.columns[-1], vector_width(plan.columns[-1], plan.out, plan.offset))
    over = expr.reductions(plan.body)[0].over
    turns = product(var.extent for var in over if var not in plan.lanes).example
    plan.team_size = power_of_two(min(BLOCK, turns // 2))


def _schedule_scan(plan: Schedule, along: Var) -> None:
    """A team walks a row that is contiguous. Otherwise each thread walks one alone."""
    plan.rows, plan.columns = [row for row in plan.rows if row is not along], [along]
    plan.merge(plan.rows)
    if plan.offset.step(along) == 1:
        plan.tile(along, vector_width(along, plan.out, plan.offset))
        plan.team_size = power_of_two(min(BLOCK, product(c.extent for c in plan.columns).example))


def _with_open_sizes(node: Compute) -> tuple[Compute, dict[Value, Value]] | None:
    """The kernel for tensors of any size, if each of its indices is just a loop.

    Prepare is not worth specialising, and this way all layers share one kernel for each job.
    """
    parts = list(expr.nodes(node.body))
    accesses = [(node.out, node.at), *((p.value, p.at) for p in parts if isinstance(p, Load))]
    if node.scan or any(
        p.picks if isinstance(p, Load) else p.indices or isinstance(p, Reduce) for p in parts
    ):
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


def generalised(node: Compute) -> tuple[Compute, dict[Value, Value]]:
    """The kernel to write, and for each tensor in it the one of the graph that it stands for."""
    if node.out.is_constant and (general := _with_open_sizes(node)):
        return general[0], {stand_in: value for value, stand_in in general[1].items()}
    return node, {value: value for value in (*node.reads, node.out)}


def schedule(node: Compute) -> Schedule:
    offset = node.out.offset(node.at)
    plan = Schedule(node.out, offset, with_offsets(node.body), _slowest_first(node.axes, offset))
    if node.scan:
        plan.scan = node.scan[0]
        _schedule_scan(plan, *node.at[node.scan[1]].variables)
    elif any(not reduction.window for reduction in expr.reductions(plan.body)):
        _schedule_teams(plan)
    else:
        _schedule_elementwise(plan)
    return plan
