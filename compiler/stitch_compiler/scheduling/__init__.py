"""Maps a fused kernel's loops onto threads and vector lanes.

Each thread, or thread group, takes one value of the `rows` loops. It works on a small tile,
whose loops are the `lanes`: one along the stores, and perhaps another along which loads are
contiguous or shared. A group first reduces together, and then divides the `columns` loops among
its members.
"""

from stitch_compiler.ir import expr
from stitch_compiler.ir.graph import Compute
from stitch_compiler.scheduling.accesses import slowest_first, with_offsets
from stitch_compiler.scheduling.elementwise import schedule_elementwise
from stitch_compiler.scheduling.nest import Schedule
from stitch_compiler.scheduling.thread_groups import schedule_reduction, schedule_scan


def schedule(node: Compute) -> Schedule:
    offset = node.out.offset(node.at)
    plan = Schedule(node.out, offset, with_offsets(node.body), slowest_first(node.axes, offset))
    if node.scan:
        plan.scan = node.scan[0]
        schedule_scan(plan, *node.at[node.scan[1]].variables)
    elif any(not reduction.window for reduction in expr.reductions(plan.body)):
        schedule_reduction(plan, node.transposed_rows)
    else:
        schedule_elementwise(plan)
    return plan
