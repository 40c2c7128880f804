"""Chooses the tiles of a stencil: the box of pixels and the filters that one block makes."""

import itertools
import math
from collections.abc import Sequence

from stitch_compiler.ir.expr import Dot, Stencil, loads
from stitch_compiler.ir.index import ZERO, Index, Var, product
from stitch_compiler.tuning.gemm_tiles import ENOUGH_BLOCKS, even, padded

MAX_SHARED = 99 << 10
"""Bytes that a block can have on every card from sm_80 on."""
MAX_HALO = 1 << 14
"""Values of its image that a block may hold."""
MAX_HELD = 192 * 32
"""Those that a block of 128 filters can hold, and leave registers for a second."""


def is_planar(dot: Dot) -> bool:
    """Whether a stencil's image has neighbouring pixels closer in memory than its channels."""
    image = max(loads(dot.body), key=lambda load: load.value.numel.example, default=None)
    offset = image.value.offset(image.at) if image else ZERO

    def distance(var: Var) -> int:
        return abs(offset.substitute({var: Index.of(4)}).example - offset.example)

    return distance(dot.over[-2]) < distance(dot.over[-1])


def _halo(tile: Sequence[int], stencil: Stencil) -> int:
    axes = zip(tile, stencil.pool, stencil.taps, strict=True)
    return math.prod(size * step + taps - 1 for size, step, taps in axes)


def _count(tile: Sequence[int], stencil: Stencil) -> int:
    return math.prod(-(-size.example // n) for size, n in zip(stencil.sizes, tile, strict=True))


def _box(stencil: Stencil, rows: int, planar: bool = False) -> tuple[int, ...]:
    """The tile of at most so many rows that wastes the least, on its halo and past the edges."""
    most = rows // math.prod(stencil.pool)
    outer = itertools.product(*(range(1, min(s.example, most) + 1) for s in stencil.sizes[:-1]))
    tiles = (
        (*head, width)
        for head in outer
        for width in range(1, min(stencil.sizes[-1].example, most // math.prod(head)) + 1)
    )

    def cost(tile: Sequence[int]) -> float:
        is_ragged = tile[-1] * stencil.pool[-1] % 8 != 0  # eight threads access memory together
        fetched = _halo([*tile[:-1], tile[-1] + 16 * planar], stencil)  # whole lines of the cache
        return _count(tile, stencil) * (rows + fetched / 4) * (1 + is_ragged / 32)

    return min((t for t in tiles if _halo(t, stencil) * stencil.depth <= MAX_HALO), key=cost)


def count_blocks(stencil: Stencil, images: int, filters: int, rows: int) -> int:
    """With tiles of so many rows, and of all the filters that fit."""
    return images * _count(_box(stencil, rows), stencil) * -(-filters // 128)


def stencil_tiles(dot: Dot, stencil: Stencil) -> str:
    """A type from `conv/direct.cuh`."""
    groups, all_rows, all_columns = (size.example for size in dot.extent)
    images, planar = groups * all_rows // product(stencil.sizes).example, is_planar(dot)
    tile = _box(stencil, 192 if planar and all_columns <= 32 else 128, planar)
    is_full = all_columns > 96 and _halo(tile, stencil) * stencil.depth > MAX_HELD
    columns = even(all_columns, 96 if is_full else 128)

    def blocks() -> int:
        return images * _count(tile, stencil) * -(-all_columns // columns)

    if blocks() < ENOUGH_BLOCKS:
        tile, columns = _box(stencil, 64, planar), even(all_columns, 128)
    while columns > 32 and blocks() < ENOUGH_BLOCKS:
        columns = even(all_columns, padded(columns // 2))
    room = MAX_SHARED - 1024 - (_halo(tile, stencil) + 128) * stencil.depth * 2
    lines = [math.prod(stencil.taps[axis:]) for axis in range(len(stencil.taps) + 1)]
    line = next(n for n in lines if n * stencil.depth * columns * 2 <= min(32 << 10, room // 2))
    turns = dot.over[-1].extent.example // stencil.depth * lines[0] // line
    stages = min(3, room // (line * stencil.depth * columns * 2), max(turns, 2))
    boxes = (
        f"Box<{', '.join(map(str, (1, 1, *sizes)[-3:]))}>"
        for sizes in (tile, stencil.taps, stencil.pool)
    )
    sizes = f"{columns}, {stencil.depth}, {line}, {stages}"
    return f"DirectConv<MmaPrecision::{dot.terms}, {', '.join(boxes)}, {sizes}>"
