"""Kernels in which a thread group shares each row: reductions and scans."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch

from stitch_compiler.ir import expr
from stitch_compiler.ir.expr import Expr, Reduce, Store
from stitch_compiler.ir.index import Index, Var, flatten, product
from stitch_compiler.ir.quantised import WithScale
from stitch_compiler.scheduling.accesses import largest_load, slowest_first, vector_width
from stitch_compiler.scheduling.nest import BLOCK, ENOUGH_THREADS, WARP, Schedule, power_of_two

MIN_ABREAST = 8
"""Rows whose float32 results fill a sector of memory."""
MAX_TRANSPOSED = 512
"""Vectors in a row, of which a block can hold `MIN_ABREAST` in its registers."""
MIN_SHARED, MAX_SHARED = 1 << 12, 1 << 13
"""Results that a block transposes in shared memory. Fewer would leave too few loads in flight."""


def schedule_reduction(plan: Schedule, transposed_rows: int) -> None:
    first = expr.reductions(plan.body)[0]
    source = largest_load(first)
    lead = source.at[0] if source else plan.offset
    plan.columns = [axis for axis in plan.rows if axis not in first.variables]
    plan.rows = slowest_first(first.variables, lead)

    def by_stride(node: Expr) -> Expr:
        if isinstance(node, Reduce) and (load := largest_load(node)):
            return replace(node, over=tuple(slowest_first(node.over, load.at[0])))
        return node

    plan.body = expr.rewrite(plan.body, by_stride)
    for loops in (plan.rows, plan.columns, *{r.over: 0 for r in expr.reductions(plan.body)}):
        plan.merge(loops)

    first = expr.reductions(plan.body)[0]
    source = largest_load(first)
    if source and plan.rows and source.at[0].step(plan.rows[-1]) == 1:
        # Rows are neighbours in memory, so neighbouring threads take neighbouring rows.
        width = min(4, vector_width(plan.rows[-1], source.value, source.at[0]))
        plan.tile(plan.rows[-1], width)
        length, rows = product(var.extent for var in first.over).example, plan.row_count.example
        most = BLOCK // min(8, power_of_two(2 * rows - 1))
        # What is read twice must stay in registers or in cache, so a block then takes few rows.
        rereads = len(expr.reductions(plan.body)) > 1 or bool(plan.columns)
        wanted = max(4 * ENOUGH_THREADS // rows, length * width // 32 * rereads)
        plan.group_size = power_of_two(min(most, length // 2, wanted))
        if width == 1 and plan.rows[-1].extent.example > WARP:
            plan.is_batched = plan.is_long(first.over)
        plan.group_stride = BLOCK // plan.group_size if plan.group_size > 1 else 1
        return

    for loops in {reduction.over: 0 for reduction in expr.reductions(plan.body)}:
        reduction = next(r for r in expr.reductions(plan.body) if r.over == loops)
        own = [load for load in expr.loads(reduction) if loops[-1] in load.variables]
        widths = (vector_width(loops[-1], load.value, load.at[0]) for load in own)
        plan.tile(loops[-1], max(widths, default=1))
    over = expr.reductions(plan.body)[0].over
    iterations = product(var.extent for var in over if var not in plan.lanes).example
    if _stores_across_rows(plan) and iterations <= MAX_TRANSPOSED:
        _schedule_transposing(plan, iterations, transposed_rows)
        return
    if plan.columns:
        plan.tile(plan.columns[-1], vector_width(plan.columns[-1], plan.out, plan.offset))
    plan.group_size = power_of_two(min(BLOCK, iterations // 2))
    if source and not plan.lanes and source.at[0].step(over[-1]) == 1:
        plan.is_batched = plan.is_long(over)


def _stores_across_rows(plan: Schedule) -> bool:
    """As a softmax over channels does, that reads them last and must write them first."""
    if not (plan.rows and plan.columns):
        return False
    return plan.offset.step(plan.rows[-1]) == 1 and plan.rows[-1].extent.example >= MIN_ABREAST


def _plane(plan: Schedule) -> list[Var]:
    """The last rows, if the result is a contiguous float32 [other rows, columns, those rows]."""
    if plan.out.dtype != torch.float32 or isinstance(plan.body, Store | WithScale):
        return []
    for start in range(len(plan.rows)):
        loops = [*plan.rows[:start], *plan.columns, *plan.rows[start:]]
        if plan.offset == flatten([*map(Index.of, loops)], [var.extent for var in loops]):
            return plan.rows[start:]
    return []


def _schedule_transposing(plan: Schedule, iterations: int, transposed_rows: int) -> None:
    """Neighbouring threads take neighbouring rows, so that their stores fill whole sectors. Or they
    share a row, and the block passes `transposed_rows` through shared memory.

    Each stores the results of the vectors that it loaded, which then stay in its registers.
    """
    along, source = plan.columns[-1], largest_load(plan.body)
    loads = (x for x in expr.loads(plan.body) if source and x.value is source.value)
    width = max((vector_width(along, x.value, x.at[0]) for x in loads), default=1)
    shared = (product(var.extent for var in plan.columns).constant or 0) * transposed_rows
    if width >= 4 and MIN_SHARED <= shared <= MAX_SHARED:
        plan.pixels = _plane(plan)
    plan.tile(along, width)
    if plan.pixels:
        plan.group_size = BLOCK // transposed_rows
        return
    wanted = max(iterations // 4, ENOUGH_THREADS // max(plan.row_count.example, 1))
    plan.group_size = power_of_two(min(BLOCK // MIN_ABREAST, iterations // 2, wanted))
    plan.group_stride = BLOCK // plan.group_size if plan.group_size > 1 else 1


def schedule_scan(plan: Schedule, along: Var) -> None:
    """A thread group walks a row that is contiguous. Otherwise each thread walks one alone."""
    plan.rows, plan.columns = [row for row in plan.rows if row is not along], [along]
    plan.merge(plan.rows)
    if plan.offset.step(along) == 1:
        plan.tile(along, vector_width(along, plan.out, plan.offset))
        plan.group_size = power_of_two(min(BLOCK, product(c.extent for c in plan.columns).example))


def schedule_row(plan: Schedule) -> None:
    """For a thread group whose size and row are given. Narrow vectors keep all its members busy."""

    def tile(loops: Sequence[Var], widths: Iterable[int]) -> None:
        each = product(var.extent for var in loops).example // plan.group_size
        plan.tile(loops[-1], min(max(widths, default=1), power_of_two(each)))

    for loops in (plan.columns, *{r.over: 0 for r in expr.reductions(plan.body)}):
        plan.merge(loops)
    for loops in {reduction.over: 0 for reduction in expr.reductions(plan.body)}:
        own = [load for load in expr.loads(plan.body) if loops[-1] in load.variables]
        tile(loops, (vector_width(loops[-1], load.value, load.at[0]) for load in own))
    tile(plan.columns, [vector_width(plan.columns[-1], plan.out, plan.offset)])
