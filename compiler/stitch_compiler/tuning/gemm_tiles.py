"""Chooses the tiles of a generated tensor-core GEMM."""

from dataclasses import dataclass

from stitch_compiler.ir.contractions import Contraction
from stitch_compiler.ir.expr import loads
from stitch_compiler.ir.graph import Compute
from stitch_compiler.ir.index import digits

ENOUGH_BLOCKS = 120
"""Nearly one for each SM of a large GPU."""
MAX_SMALL_K, SMALL_K_ROWS = 128, 64
MAX_PLANAR_K = 64
"""With more, a `PlanarTile` beside the tiles of B would leave room for fewer blocks on an SM."""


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


def _is_small_k(gemm: Contraction) -> bool:
    groups, rows, columns = (size.example for size in gemm.extent)
    fills_gpu = groups * -(-rows // SMALL_K_ROWS) >= 4 * ENOUGH_BLOCKS
    return 0 < (gemm.k.constant or 0) <= MAX_SMALL_K and (fills_gpu or columns <= 64)


def planar_parts(node: Compute, gemm: Contraction) -> str:
    """The `Planar` of `gemm/planar.cuh` that this kernel can have, if any."""
    rows = digits(gemm.row, gemm.extent[1])
    if not (rows and _is_small_k(gemm) and gemm.k.example <= MAX_PLANAR_K):
        return ""
    source = max(loads(gemm.body), key=lambda load: load.value.numel.example, default=None)
    has_taps = sum(var.extent != 1 for var in gemm.over) > 1  # which find their lines in L1
    a = source and not has_taps and source.value.offset(source.at).step(rows[-1]) == 1
    result = node.out.offset(node.at).step(rows[-1]) == 1 and gemm.extent[2] != 1
    return "both" if a and result else "a" if a else "result" if result else ""


def tiles_for(gemm: Contraction, planar: str = "") -> Tiles:
    groups, all_rows, all_columns = (size.example for size in gemm.extent)
    k, is_split = gemm.k.example, gemm.precision == "split"
    rows, columns = 64, all_columns

    def blocks() -> int:
        return groups * -(-all_rows // rows) * -(-all_columns // columns)

    if _is_small_k(gemm):
        sizes = {"BLOCK_N": even(all_columns, 64), "BLOCK_K": padded(k)}
        arguments = ", ".join([*sizes, *[f"Planar::{planar}"] * bool(planar)])
        return Tiles(f"SmallKGemm<MmaPrecision::{gemm.precision}, {arguments}>", sizes)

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
