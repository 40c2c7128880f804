"""Chooses how many rows a block of a GEMV takes, and whether it computes them itself."""

from stitch_compiler.ir.gemv import Gemv
from stitch_compiler.scheduling.nest import power_of_two

MAX_STAGED_BYTES = 32 << 10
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
