"""Chooses the tiles of a direct convolution: the pixels and the filters that a block makes."""

import itertools
import math
from collections.abc import Sequence

from stitch_compiler.ir.contractions import ConvGeometry, DirectConv
from stitch_compiler.ir.expr import loads
from stitch_compiler.ir.index import ZERO, Index, Var, product
from stitch_compiler.tuning.gemm_tiles import ENOUGH_BLOCKS, Tiles, even, padded

MAX_SHARED = 99 << 10
"""Bytes that a block can have on every GPU from sm_80 on."""
MAX_HALO = 1 << 14
"""Values of its image that a block may hold."""
MAX_HELD = 192 * 32
"""Those that a block of 128 filters can hold, and leave registers for a second."""
MAX_NARROW_WEIGHTS = 32 << 10
"""Bytes of them in a block of a narrow convolution."""


def is_planar(conv: DirectConv) -> bool:
    """Whether its image has neighbouring pixels closer in memory than its channels."""
    image = max(loads(conv.body), key=lambda load: load.value.numel.example, default=None)
    offset = image.value.offset(image.at) if image else ZERO

    def distance(var: Var) -> int:
        return abs(offset.substitute({var: Index.of(4)}).example - offset.example)

    return distance(conv.over[-2]) < distance(conv.over[-1])


def _halo(tile: Sequence[int], geometry: ConvGeometry) -> int:
    axes = zip(tile, geometry.pool, geometry.taps, strict=True)
    return math.prod(size * step + taps - 1 for size, step, taps in axes)


def _count(tile: Sequence[int], geometry: ConvGeometry) -> int:
    return math.prod(-(-size.example // n) for size, n in zip(geometry.sizes, tile, strict=True))


def _box(geometry: ConvGeometry, rows: int, planar: bool = False) -> tuple[int, ...]:
    """The tile of at most so many rows that wastes the least, on its halo and past the edges."""
    most = rows // math.prod(geometry.pool)
    outer = itertools.product(*(range(1, min(s.example, most) + 1) for s in geometry.sizes[:-1]))
    tiles = (
        (*head, width)
        for head in outer
        for width in range(1, min(geometry.sizes[-1].example, most // math.prod(head)) + 1)
    )

    def cost(tile: Sequence[int]) -> float:
        is_ragged = tile[-1] * geometry.pool[-1] % 8 != 0  # eight threads access memory together
        fetched = _halo([*tile[:-1], tile[-1] + 16 * planar], geometry)  # whole lines of the cache
        return _count(tile, geometry) * (rows + fetched / 4) * (1 + is_ragged / 32)

    return min((t for t in tiles if _halo(t, geometry) * geometry.block_k <= MAX_HALO), key=cost)


def count_blocks(geometry: ConvGeometry, images: int, filters: int, rows: int) -> int:
    """With tiles of so many rows, and of all the filters that fit."""
    return images * _count(_box(geometry, rows), geometry) * -(-filters // 128)


def _stages(conv: DirectConv, tile: Sequence[int], columns: int) -> tuple[int, int]:
    """The taps in a stage of weights, and the number of stages."""
    geometry = conv.geometry
    lines = [math.prod(geometry.taps[axis:]) for axis in range(len(geometry.taps) + 1)]
    if geometry.is_narrow:
        return lines[0], 1
    room = MAX_SHARED - 1024 - (_halo(tile, geometry) + 128) * geometry.block_k * 2
    line = next(n for n in lines if n * geometry.block_k * columns * 2 <= min(32 << 10, room // 2))
    iterations = conv.over[-1].extent.example // geometry.block_k * lines[0] // line
    return line, min(3, room // (line * geometry.block_k * columns * 2), max(iterations, 2))


def _most_narrow_columns(conv: DirectConv) -> int:
    k = padded(math.prod(conv.geometry.taps) * conv.geometry.block_k)
    column_bytes = k * (4 if conv.precision == "split" else 2)
    return min(64, MAX_NARROW_WEIGHTS // column_bytes // 16 * 16)


def direct_conv_tiles(conv: DirectConv) -> Tiles:
    """A type from `conv/direct.cuh`."""
    geometry = conv.geometry
    groups, all_rows, all_columns = (size.example for size in conv.extent)
    images, planar = groups * all_rows // product(geometry.sizes).example, is_planar(conv)
    is_tall = planar and all_columns <= 32 and not geometry.is_narrow
    tile = _box(geometry, 192 if is_tall else 128, planar)
    is_full = all_columns > 96 and _halo(tile, geometry) * geometry.block_k > MAX_HELD
    columns = even(all_columns, 96 if is_full else 128)

    def blocks() -> int:
        return images * _count(tile, geometry) * -(-all_columns // columns)

    if blocks() < ENOUGH_BLOCKS:
        tile, columns = _box(geometry, 64, planar), even(all_columns, 128)
    while columns > 32 and blocks() < ENOUGH_BLOCKS:
        columns = even(all_columns, padded(columns // 2))
    if geometry.is_narrow:
        columns = even(all_columns, min(columns, _most_narrow_columns(conv)))
    line, stages = _stages(conv, tile, columns)
    box = dict(zip(("TILE_D", "TILE_H", "TILE_W")[-len(tile) :], tile, strict=True))
    pixels, taps, pool = (
        f"Box<{', '.join(map(str, (1, 1, *sizes)[-3:]))}>"
        for sizes in (box, geometry.taps, geometry.pool)
    )
    sizes = {"BLOCK_N": columns, "BLOCK_K": geometry.block_k, "STAGE_TAPS": line, "STAGES": stages}
    arguments = [pixels, f"/*taps*/ {taps}", f"/*pool*/ {pool}", *sizes]
    return Tiles(f"DirectConv<MmaPrecision::{conv.precision}, {', '.join(arguments)}>", box | sizes)
