"""Kernels in which each thread works alone: maps, transposes and windows."""

from collections.abc import Sequence

from stitch_compiler.ir import expr
from stitch_compiler.ir.index import Var, product
from stitch_compiler.scheduling.accesses import distance, largest_load, load_size, vector_width
from stitch_compiler.scheduling.nest import ENOUGH_THREADS, Schedule

MAX_TILE = 64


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


def _widest_window(plan: Schedule, along: Var) -> int:
    """A window with weights needs its registers for a second tile. One whose results lie far
    apart in its input would touch a cache line for each lane, in every load."""
    inside = [load for window in expr.reductions(plan.body) for load in expr.loads(window)]
    if len(inside) != 1:
        return 4
    step = distance(inside[0].at[0], along)
    return 8 if step == 1 else 1 if 4 < step <= 32 else 4


def _tile_parameters(plan: Schedule, others: list[Var]) -> None:
    """Pixels share their channels' parameters, which in 16 bits cost more than the image."""
    loads = expr.loads(plan.body)
    for var in reversed(others):
        has_lines = distance(plan.offset, var) * plan.out.dtype.itemsize >= 128
        if has_lines and sum(var not in load.variables for load in loads) >= 2:
            most = min(4, plan.row_count.example // (4 * ENOUGH_THREADS))
            plan.tile(
                var, next((n for n in (4, 2) if n <= most and var.extent.is_multiple_of(n)), 1)
            )
            return


def _across(plan: Schedule, along: Var, others: list[Var]) -> Var | None:
    """The loop that the largest load runs along, if that is not the one that the stores do."""
    source = largest_load(plan.body)
    if source is None or 0 < distance(source.at[0], along) <= 4:
        return None
    if along not in source.variables and not expr.reductions(plan.body):
        # A broadcast. Patches gain nothing in prepare, or beside as large a load along the stores.
        others_along = (x for x in expr.loads(plan.body) if along in x.variables)
        if plan.out.is_constant or any(load_size(x) == load_size(source) for x in others_along):
            return None
    near = (var for var in others if 0 < distance(source.at[0], var) <= 4)
    return min(near, key=lambda var: distance(source.at[0], var), default=None)


def _hasten(plan: Schedule, var: Var, counts: Sequence[int]) -> None:
    """Give neighbouring threads a few iterations of this loop, before any other loop moves."""
    count = next((n for n in counts if var.extent.is_multiple_of(n)), 1)
    if count > 1:
        fastest = var if var.extent == count else plan.split(var, count)[1]
        plan.rows = [*(row for row in plan.rows if row is not fastest), fastest]


def _tile_transpose(plan: Schedule, along: list[Var], across: Var) -> None:
    """Where loads run across the stores, a warp takes a patch that is wide in both directions."""
    source = largest_load(plan.body)
    assert source is not None
    width = min(4, vector_width(across, source.value, source.at[0]))
    rest = plan.tile(across, width)
    for var in along:
        _hasten(plan, var, (8, 4, 2) if width > 1 else (2,))
    for var in rest:
        _hasten(plan, var, (4, 2) if width > 1 else (16, 8, 4, 2))


def schedule_elementwise(plan: Schedule) -> None:
    plan.merge(plan.rows)
    if not plan.rows:
        return
    *others, last = plan.rows
    windows = expr.reductions(plan.body)
    width, across = vector_width(last, plan.out, plan.offset), _across(plan, last, others)
    source = largest_load(plan.body)
    # Threads that share a load, as a convolution's filters do, have nothing to transpose.
    is_shared = bool(windows) and (source is None or last not in source.variables)
    along = plan.tile(last, min(width, _widest_window(plan, last)) if windows else width)
    if across and not is_shared:
        _tile_transpose(plan, along, across)
    elif windows:
        _tile_windows(plan, plan.lanes[0] if plan.lanes else last, others)
        _tile_pooling(plan)
    elif plan.out.dtype.itemsize == 2:
        _tile_parameters(plan, others)
