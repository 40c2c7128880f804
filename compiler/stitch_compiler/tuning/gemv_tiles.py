"""Chooses how many rows a block of a GEMV takes, whether it computes them, and how it uses L2."""

from stitch_compiler.ir.gemv import Gemv, gemvs
from stitch_compiler.ir.graph import Compute, Graph
from stitch_compiler.scheduling.nest import power_of_two

MAX_STAGED_BYTES = 32 << 10
L2_BYTES = 50 << 20
HEAD_THREADS = 16
"""That share a row of a head in decode attention, as its `RowThreads`."""


def block_m(gemv: Gemv) -> int:
    """An MMA takes 8 rows for the cost of one, so a run-time count gets room for at least that."""
    rows = gemv.extent[1]
    return min(power_of_two(2 * (rows.constant or max(rows.example, 8)) - 1), 16)


def can_stage(gemv: Gemv) -> bool:
    """Every block repeats the prologue. For many rows that costs more than a kernel of its own."""
    row_bytes = gemv.k.example * gemv.matrices[0].dtype.itemsize
    return block_m(gemv) * row_bytes <= MAX_STAGED_BYTES


def exceed_l2(graph: Graph) -> bool:
    """Whether its GEMVs' weights do. See `gemv/evict_first.cuh`."""
    found = (gemv for node in graph.nodes if isinstance(node, Compute) for gemv in gemvs(node.body))
    weights = {load.value for gemv in found for matrix in gemv.matrices for load in matrix.tensors}
    return sum(value.numel.example * value.dtype.itemsize for value in weights) > L2_BYTES
