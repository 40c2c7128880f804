"""Chooses the tiles of a generated tensor-core GEMM."""

from dataclasses import dataclass

from stitch_compiler.ir.contractions import Contraction

"""Of a large GPU."""
ENOUGH_BLOCKS = 120
"""Nearly one for each of those."""
MAX_SMALL_K = 128


@dataclass(frozen=True)
class Tiles:
    kind: str
    """A main loop's type from the headers, in terms of the names in `sizes`."""
    sizes: dict[str, int]


def padded(count: int) -> int:
    return -(-count // 16) * 16


def even(count: int, most: int) -> int:
    """The size that covers `count` with the fewest tiles of at most `most`."""
    return padded(-(-count // -(-count // most)))


def _block_k(gemm: Contraction, k: int) -> int:
    """So that a K tile lies within one tap of a filter, or else wastes little."""
    innermost = gemm.over[-1].extent.example if gemm.over else 1
    if innermost in (32, 48, 64):
        return innermost
    return next((n for n in (64, 48) if k % n == 0), even(k, 64))


def tiles_for(gemm: Contraction) -> Tiles:
    groups, all_rows, all_columns = (size.example for size in gemm.extent)
    count = gemm.k
    k, is_split = count.example, gemm.precision == "split"
    rows, columns = 64, all_columns

    def blocks() -> int:
        return groups * -(-all_rows // rows) * -(-all_columns // columns)

    if count.constant and k <= MAX_SMALL_K and (blocks() >= 4 * ENOUGH_BLOCKS or columns <= 64):
        sizes = {"BLOCK_N": even(all_columns, 64), "BLOCK_K": padded(k)}
        return Tiles(f"SmallKGemm<MmaPrecision::{gemm.precision}, {', '.join(sizes)}>", sizes)

    block_k, stages = _block_k(gemm, k), 3
    # With a single K tile, nvcc keeps more than 64 columns' accumulators in local memory.
    columns = even(all_columns, 64 if k <= block_k else 128 if is_split or k <= 512 else 256)
    rows = 128 if columns > (64 if is_split else 128) and all_rows > 64 else 64
    if blocks() < ENOUGH_BLOCKS:
        rows = 64
    while rows == 64 and columns > 32 and blocks() < ENOUGH_BLOCKS * (2 if columns > 64 else 1):
        columns = even(all_columns, padded(columns // 2))
    is_flat = len(gemm.over) == 1 and k % 128 == 0
    if is_flat and columns <= 32 and blocks() < 2 * ENOUGH_BLOCKS:
        block_k, stages = 128, 4  # latency rules, so fewer iterations are faster
    stages = min(stages, max(2, -(-k // block_k)))
    sizes = {"BLOCK_M": rows, "BLOCK_N": columns, "BLOCK_K": block_k, "STAGES": stages}
    return Tiles(f"Gemm<MmaPrecision::{gemm.precision}, {', '.join(sizes)}>", sizes)
