"""Estimates a 1x1 and a depthwise convolution as two kernels and as one, and tiles the latter.

One kernel saves writing and reading the expanded image, and expands the halo of each tile again.
The rates are fitted to blocks of MobileNetV2 and EfficientNet on an H100, at batches of 1 to 32.
Times are in microseconds.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import product

from stitch_compiler.ir.contractions import MmaPrecision
from stitch_compiler.ir.expanded import ExpandedTile
from stitch_compiler.ir.windows import SlidingWindow
from stitch_compiler.tuning.gemm_tiles import padded

THREADS, PASS_ROWS, MAX_PASSES = 256, 128, 4
MAX_SHARED = 99 << 10
"""What every GPU from sm_80 on gives a block."""
MAX_TILE, MAX_STRIP = 32, 32
"""Pixels along an axis, and a thread's sums."""

_SM_SHARED, _L2 = 224 << 10, 25 << 20
_BYTES_PER_MICROSECOND, _L2_BYTES_PER_MICROSECOND = 2.4e6, 4e6
_INSTRUCTIONS_PER_MICROSECOND = 0.72 * 128 * 1700
"""Of one SM's threads, which wait at barriers and for MMAs for the rest of the time."""
_ALONE = 1.25
"""How much longer a block takes with no other on its SM to fill those waits."""
_MULTIPLICATIONS_PER_INSTRUCTION = 32
_LAUNCH, _LOAD_LATENCY, _TILE_LATENCY, _PASS_LATENCY = 0.75, 3.2, 0.2, 0.6
_TAP_INSTRUCTIONS, _TAP_LATENCY = 3.25, 0.5
"""Of a depthwise convolution by itself, whose threads wait for global memory tap after tap."""
_MOST_MEASURED_TAPS = 25


@dataclass(frozen=True)
class Problem:
    precision: MmaPrecision
    batch: int
    image: tuple[int, ...]
    result: tuple[int, ...]
    k: int
    channels: int
    windows: tuple[SlidingWindow, ...]
    itemsizes: tuple[int, int, int]
    """Of the image, the expanded one and the result."""
    instructions: tuple[int, int]
    """For each expanded value, and for each result."""
    is_planar: tuple[bool, bool]
    """The image and the result, if their channels are not contiguous."""

    def __str__(self) -> str:
        """With no equals sign, which would end a recorded key."""
        sizes = "x".join(map(str, (self.batch, *self.image, self.k, self.channels, *self.result)))
        rest = (*self.windows, self.itemsizes, self.instructions, self.is_planar)
        return " ".join(map(str, (self.precision, sizes, *rest)))

    @property
    def parts(self) -> int:
        return 2 if self.precision == "split" else 1

    @property
    def taps(self) -> int:
        return math.prod(window.taps for window in self.windows)

    @property
    def bytes(self) -> list[int]:
        pixels, results = (self.batch * math.prod(size) for size in (self.image, self.result))
        counts = pixels * self.k, pixels * self.channels, results * self.channels
        return [count * size for count, size in zip(counts, self.itemsizes, strict=True)]

    @property
    def expansion_cost(self) -> float:
        """Instructions for each expanded value."""
        mma = padded(self.k) * (2 * self.parts - 1) / _MULTIPLICATIONS_PER_INSTRUCTION
        return mma + self.instructions[0] + 4

    def covered(self, h: int, w: int) -> int:
        return self.windows[0].span(h) * self.windows[1].span(w)

    def passes(self, h: int, w: int) -> int:
        return math.ceil(self.covered(h, w) / PASS_ROWS)


def _memory_time(moved: int) -> float:
    return moved / (_L2_BYTES_PER_MICROSECOND if moved <= _L2 else _BYTES_PER_MICROSECOND)


def separate_time(problem: Problem, sms: int) -> float:
    image, expanded, result = problem.bytes
    work = (
        expanded / problem.itemsizes[1] * problem.expansion_cost,
        result
        / problem.itemsizes[2]
        * (_TAP_INSTRUCTIONS * problem.taps + problem.instructions[1]),
    )
    return _TAP_LATENCY * min(problem.taps, _MOST_MEASURED_TAPS) + sum(
        _LAUNCH + math.hypot(_memory_time(moved), count / sms / _INSTRUCTIONS_PER_MICROSECOND)
        for moved, count in zip((image + expanded, expanded + result), work, strict=True)
    )


def _strip_cost(problem: Problem, tile: ExpandedTile) -> float:
    """A block's instructions for the depthwise convolution of `block_n` channels."""
    pixels, lanes = tile.strip_h * tile.strip_w, tile.block_n // tile.width
    busy = tile.h * tile.w // pixels * lanes
    loads = problem.covered(tile.strip_h, tile.strip_w) * (1 + tile.width)
    store = 32 * tile.width if problem.is_planar[1] else 3
    strip = 20 + loads + pixels * (tile.width * (problem.taps + problem.instructions[1]) + store)
    # The other blocks of the SM make up for half of what idle warps lose.
    return strip * (busy + math.ceil(busy / THREADS) * THREADS) / 2 + 3 * problem.taps * THREADS


def _splits(tiles: int, n_tiles: int, resident: int) -> int:
    """The blocks that share a tile's channels, as `ExpandedDepthwise::blocks` decides at launch."""
    return min(
        range(1, n_tiles + 1),
        key=lambda n: math.ceil(tiles * n / resident) * (math.ceil(n_tiles / n) + 2),
    )


def fused_time(problem: Problem, tile: ExpandedTile, sms: int) -> float:
    passes, k = problem.passes(tile.h, tile.w), padded(problem.k)
    down, across = (math.ceil(n / size) for n, size in zip(problem.result, tile, strict=False))
    tiles, n_tiles = problem.batch * down * across, math.ceil(problem.channels / tile.block_n)
    loading = passes * PASS_ROWS * (k * (10 if problem.is_planar[0] else 6) + 200)
    expanding = passes * PASS_ROWS * (tile.block_n * problem.expansion_cost + k / 2 + 60)
    each = (expanding + _strip_cost(problem, tile)) * (_ALONE if tile.blocks_per_sm == 1 else 1)

    splits = _splits(tiles, n_tiles, sms * tile.blocks_per_sm)
    per_sm, count = math.ceil(tiles * splits / sms), math.ceil(n_tiles / splits)
    latency = _LOAD_LATENCY + count * (_TILE_LATENCY + passes * _PASS_LATENCY)
    waiting = math.ceil(per_sm / tile.blocks_per_sm) * latency
    working = per_sm * (loading + count * each) / _INSTRUCTIONS_PER_MICROSECOND
    image, _, result = problem.bytes
    return _LAUNCH + math.hypot(waiting, working, _memory_time(image + result))


def _fitted(problem: Problem, tile: ExpandedTile) -> ExpandedTile | None:
    """With as many blocks on an SM as their registers and shared memory allow."""
    pixels, k = problem.covered(tile.h, tile.w), padded(problem.k)
    passes, words = problem.passes(tile.h, tile.w), k // 4 * problem.parts
    convolving = (problem.taps + tile.strip_h * tile.strip_w) * tile.width + 30
    held = passes * (words + 1)  # A, and the place of its rows
    registers = held + max(tile.block_n // 2 + 52, convolving, k // 2 - words + 40)
    shared = (16 * words + 4 * (pixels + 1)) * tile.block_n + 16 * passes * PASS_ROWS + 128
    blocks = min(65536 // THREADS // registers, _SM_SHARED // shared, 3)
    return tile._replace(blocks_per_sm=blocks) if blocks and shared <= MAX_SHARED else None


def _tiles(problem: Problem) -> Iterator[ExpandedTile]:
    """The cheapest strips for each tile that a pass could not hold if it were larger."""
    most_h, most_w = (min(size + size % 2, MAX_TILE) for size in problem.result)
    for h, w, block_n in product(range(1, most_h + 1), range(1, most_w + 1), (32, 64)):
        passes = problem.passes(h, w)
        can_grow = w + 2 <= most_w and problem.covered(h, w + 2) <= passes * PASS_ROWS
        divides = problem.result[1] % w == 0
        if passes > MAX_PASSES or (can_grow and not divides):
            continue
        heights, widths = ([n for n in range(1, 9) if size % n == 0] for size in (h, w))
        strips = product(heights, widths, (n for n in (1, 2, 4) if problem.channels % n == 0))
        tiles = (ExpandedTile(h, w, block_n, *s, 0) for s in strips if math.prod(s) <= MAX_STRIP)
        fitting = [fitted for tile in tiles if (fitted := _fitted(problem, tile))]
        if fitting:
            yield min(fitting, key=lambda t: (-min(t.blocks_per_sm, 2), _strip_cost(problem, t)))


@cache
def ranked(problem: Problem, sms: int) -> tuple[ExpandedTile, ...]:
    """The best tile for each number of passes and each `block_n`, fastest first."""
    best: dict[tuple[int, int], ExpandedTile] = {}
    for tile in sorted(_tiles(problem), key=lambda tile: fused_time(problem, tile, sms)):
        best.setdefault((problem.passes(tile.h, tile.w), tile.block_n), tile)
    return tuple(best.values())
