"""Chooses the tiles of a generated tensor-core product."""

from dataclasses import dataclass

from stitch_compiler.ir.expr import Dot
from stitch_compiler.ir.index import product

MULTIPROCESSORS = 132
"""Of a large card."""
ENOUGH_BLOCKS = 120
"""Nearly one for each of those."""
MAX_SHALLOW = 128


@dataclass(frozen=True)
class Tiles:
    kind: str
    """A type from `gemm/gemm.cuh`."""
    depth: int


def padded(count: int) -> int:
    return -(-count // 16) * 16


def even(count: int, most: int) -> int:
    """The size that covers `count` with the fewest tiles of at most `most`."""
    return padded(-(-count // -(-count // most)))


def _depth(dot: Dot, terms: int) -> int:
    """So that a chunk lies within one tap of a filter, or else wastes little."""
    innermost = dot.over[-1].extent.example if dot.over else 1
    if innermost in (32, 48, 64):
        return innermost
    return next((n for n in (64, 48) if terms % n == 0), even(terms, 64))


def tiles_for(dot: Dot) -> Tiles:
    groups, all_rows, all_columns = (size.example for size in dot.extent)
    count = product(var.extent for var in dot.over)
    terms, is_split = count.example, dot.terms == "split"
    rows, columns = 64, all_columns

    def blocks() -> int:
        return groups * -(-all_rows // rows) * -(-all_columns // columns)

    if count.constant and terms <= MAX_SHALLOW and (blocks() >= 4 * ENOUGH_BLOCKS or columns <= 64):
        sizes = f"{even(all_columns, 64)}, {padded(terms)}"
        return Tiles(f"SmallKGemm<MmaPrecision::{dot.terms}, {sizes}>", padded(terms))

    depth, stages = _depth(dot, terms), 3
    # With a single chunk, nvcc keeps more than 64 columns' sums in local memory.
    columns = even(all_columns, 64 if terms <= depth else 128 if is_split or terms <= 512 else 256)
    rows = 128 if columns > (64 if is_split else 128) and all_rows > 64 else 64
    if blocks() < ENOUGH_BLOCKS:
        rows = 64
    while rows == 64 and columns > 32 and blocks() < ENOUGH_BLOCKS * (2 if columns > 64 else 1):
        columns = even(all_columns, padded(columns // 2))
    is_flat = len(dot.over) == 1 and terms % 128 == 0
    if is_flat and columns <= 32 and blocks() < 2 * ENOUGH_BLOCKS:
        depth, stages = 128, 4  # latency rules, so fewer turns are faster
    stages = min(stages, max(2, -(-terms // depth)))
    return Tiles(f"Gemm<MmaPrecision::{dot.terms}, {rows}, {columns}, {depth}, {stages}>", depth)
