"""Chooses the tiles of a generated tensor-core product."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from stitch_compiler.ir.expr import Dot, Stencil, loads
from stitch_compiler.ir.index import ZERO, Index, Var, product

ENOUGH_BLOCKS = 120
"""Nearly one for each multiprocessor of a large card."""
MAX_SHALLOW = 128


@dataclass(frozen=True)
class Tiles:
    kind: str
    """A type from `product.cuh`."""
    depth: int


def padded(count: int) -> int:
    return -(-count // 16) * 16


def _even(count: int, most: int) -> int:
    """The size that covers `count` with the fewest tiles of at most `most`."""
    return padded(-(-count // -(-count // most)))


def _depth(dot: Dot, terms: int) -> int:
    """So that a chunk lies within one tap of a filter, or else wastes little."""
    innermost = dot.over[-1].extent.example if dot.over else 1
    if innermost in (32, 48, 64):
        return innermost
    return next((n for n in (64, 48) if terms % n == 0), _even(terms, 64))


def tiles_for(dot: Dot) -> Tiles:
    groups, all_rows, all_columns = (size.example for size in dot.extent)
    count = product(var.extent for var in dot.over)
    terms, is_split = count.example, dot.terms == "split"
    rows, columns = 64, all_columns

    def blocks() -> int:
        return groups * -(-all_rows // rows) * -(-all_columns // columns)

    if count.constant and terms <= MAX_SHALLOW and (blocks() >= 4 * ENOUGH_BLOCKS or columns <= 64):
        sizes = f"{_even(all_columns, 64)}, {padded(terms)}"
        return Tiles(f"ShallowProduct<Terms::{dot.terms}, {sizes}>", padded(terms))

    depth, stages = _depth(dot, terms), 3
    # With a single chunk, nvcc keeps more than 64 columns' sums in local memory.
    columns = _even(all_columns, 64 if terms <= depth else 128 if is_split or terms <= 512 else 256)
    rows = 128 if columns > (64 if is_split else 128) and all_rows > 64 else 64
    if blocks() < ENOUGH_BLOCKS:
        rows = 64
    while rows == 64 and columns > 32 and blocks() < ENOUGH_BLOCKS * (2 if columns > 64 else 1):
        columns = _even(all_columns, padded(columns // 2))
    is_flat = len(dot.over) == 1 and terms % 128 == 0
    if is_flat and columns <= 32 and blocks() < 2 * ENOUGH_BLOCKS:
        depth, stages = 128, 4  # latency rules, so fewer turns are faster
    stages = min(stages, max(2, -(-terms // depth)))
    return Tiles(f"Product<Terms::{dot.terms}, {rows}, {columns}, {depth}, {stages}>", depth)


MAX_SHARED = 99 << 10
"""Bytes that a block can have on every card from sm_80 on."""
ROWS = (128, 192)
COLUMNS = 128


PLANAR = True


def is_planar(dot: Dot) -> bool:
    """Whether a stencil's image has neighbouring pixels closer in memory than its channels."""
    image = max(loads(dot.body), key=lambda load: load.value.numel.example, default=None)
    offset = image.value.offset(image.at) if image else ZERO

    def distance(var: Var) -> int:
        return abs(offset.substitute({var: Index.of(4)}).example - offset.example)

    return PLANAR and distance(dot.over[-2]) < distance(dot.over[-1])


def _halo(tile: Sequence[int], stencil: Stencil) -> int:
    axes = zip(tile, stencil.pool, stencil.taps, strict=True)
    return math.prod(size * step + taps - 1 for size, step, taps in axes)


def _count(tile: Sequence[int], stencil: Stencil) -> int:
    return math.prod(-(-size.example // n) for size, n in zip(stencil.sizes, tile, strict=True))


def _box(stencil: Stencil, rows: int, planar: bool) -> tuple[int, ...]:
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

    return min(tiles, key=cost)


def stencil_tiles(dot: Dot, stencil: Stencil) -> str:
    """A type from `stencil.cuh`."""
    groups, all_rows, all_columns = (size.example for size in dot.extent)
    images = groups * all_rows // product(stencil.sizes).example
    columns, tile = _even(all_columns, COLUMNS), _box(stencil, ROWS[0], is_planar(dot))

    def blocks() -> int:
        return images * _count(tile, stencil) * -(-all_columns // columns)

    if blocks() < ENOUGH_BLOCKS:
        tile = _box(stencil, 64, is_planar(dot))
    while columns > 32 and blocks() < ENOUGH_BLOCKS:
        columns = _even(all_columns, padded(columns // 2))
    room = MAX_SHARED - 1024 - (_halo(tile, stencil) + 128) * stencil.depth * 2
    lines = [math.prod(stencil.taps[axis:]) for axis in range(len(stencil.taps) + 1)]
    line = next(n for n in lines if n * stencil.depth * columns * 2 <= min(32 << 10, room // 2))
    stages = min(3, room // (line * stencil.depth * columns * 2))
    boxes = (
        f"Box<{', '.join(map(str, (1, 1, *sizes)[-3:]))}>"
        for sizes in (tile, stencil.taps, stencil.pool)
    )
    sizes = f"{columns}, {stencil.depth}, {line}, {stages}"
    return f"Stencil<Terms::{dot.terms}, {', '.join(boxes)}, {sizes}>"
