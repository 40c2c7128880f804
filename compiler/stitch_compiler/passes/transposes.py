"""Chooses whether a kernel that streams a planar image transposes it in shared memory.

Two kinds of kernel work on a pixel's channels together, and so take a sector or less from each line
that they touch: a reduction that reads channels last and writes them first (`transpose.cuh`), and a
GEMM with a short K (`gemm/planar.cuh`). That counts only where memory is the limit.
"""

from dataclasses import replace

from stitch_compiler.ir import expr
from stitch_compiler.ir.choices import Candidate
from stitch_compiler.ir.contractions import Gemm, ImplicitGemm, WeightGemm, contractions
from stitch_compiler.ir.graph import Compute, Graph, Node, Value
from stitch_compiler.ir.index import product
from stitch_compiler.options import Options
from stitch_compiler.passes.tile_choice import bytes_of
from stitch_compiler.scheduling import schedule
from stitch_compiler.scheduling.thread_groups import MIN_ABREAST
from stitch_compiler.tuning.choices import choose
from stitch_compiler.tuning.gemm_tiles import SMALL_K_ROWS, planar_parts
from stitch_compiler.tuning.tma_tiles import elementwise_time

MIN_BYTES = 100 << 20
"""That the kernel moves: twice an H100's L2."""
ROWS = (64, 32)
"""That a reduction's block may take. More have fewer ends, and fewer leave more blocks on an SM."""


def _label(rows: int) -> str:
    return f"{rows} rows in shared memory" if rows else "registers"


def _offers(node: Compute) -> tuple[list[int], bool]:
    """The numbers of rows that it can transpose, and whether the first is better than none."""
    is_plain = not node.scan and all(type(r) is expr.Reduce for r in expr.reductions(node.body))
    match contractions(node.body):
        case [gemm] if type(gemm) in (Gemm, WeightGemm, ImplicitGemm):
            parts = planar_parts(node, gemm)
            return [SMALL_K_ROWS] * bool(parts), parts == "both" and isinstance(gemm, ImplicitGemm)
        case [] if is_plain:
            plans = {rows: schedule(replace(node, transposed_rows=rows)) for rows in ROWS}
            pixels = {rows: plan.pixels for rows, plan in plans.items() if plan.pixels}
            planes = (product(var.extent for var in loops) for loops in pixels.values())
            return [*pixels], any(plane.example % MIN_ABREAST for plane in planes)
    return [], False


def _key(node: Compute) -> str:
    def described(value: Value) -> str:
        sizes, strides = ([n.example for n in each] for each in (value.shape, value.strides))
        return f"{value.dtype} {sizes} by {strides}"

    operators = " then ".join(origin.operator for origin in node.origins)
    operands = " and ".join(map(described, node.reads))
    return f"transposing {operators} of {operands} to {described(node.out)}"


def choose_transposes(graph: Graph, options: Options) -> None:
    makers = graph.producers()
    for node in graph.nodes:
        if not isinstance(node, Compute) or node.out.is_constant or node.is_store or node.also:
            continue
        moved = bytes_of([*node.reads, node.out])
        offers, is_better = _offers(node) if moved >= MIN_BYTES else ([], False)
        if not offers:
            continue
        # Random bits in place of a packed operand would time the repair of underflow.
        packed = (gemm.right.value for gemm in contractions(node.body))
        packs: list[Node] = [makers[value] for value in packed if value in makers]
        counts = {_label(rows): rows for rows in (0, *offers)}
        candidates = {
            label: Candidate([*packs, replace(node, transposed_rows=rows)])
            for label, rows in counts.items()
        }
        default, time = _label(offers[0] * is_better), elementwise_time(moved)
        node.transposed_rows = counts[choose(graph, options, _key(node), candidates, default, time)]
