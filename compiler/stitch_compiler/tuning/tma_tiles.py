"""Ranks the TMA kernels' tiles, by predicting a GEMM's time on `TmaGemm` and on cuBLASLt.

Times are in microseconds, for kernels in a CUDA graph on an H100 or an H200. They give the
defaults, and the order in which the Planner times candidates on the user's GPU.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise

from stitch_compiler.ir import expr
from stitch_compiler.ir.contractions import Contraction
from stitch_compiler.ir.expr import Expr, Op
from stitch_compiler.ir.tma_gemm import MainLoop, Stage, Tile
from stitch_compiler.tuning.gemv_tiles import L2_BYTES

_SLICE: dict[Tile, float] = {
    Tile(128, 256): 0.652,
    Tile(192, 192): 0.740,
    Tile(128, 192): 0.492,
    Tile(192, 128): 0.507,
    Tile(128, 128): 0.349,
    Tile(128, 192, True): 0.495,
    Tile(192, 128, True): 0.505,
    Tile(128, 128, True): 0.340,
    Tile(128, 96, True): 0.270,
    Tile(192, 64, True): 0.330,
    Tile(128, 64, True): 0.225,
    Tile(64, 128): 0.198,
    Tile(64, 96): 0.170,
    Tile(64, 64): 0.135,
    Tile(64, 32): 0.105,
    Tile(32, 64): 0.105,
    Tile(32, 32): 0.085,
    Tile(64, 32, splits=2): 0.105,
    Tile(64, 64, splits=4): 0.135,
    Tile(128, 128, loop="Promoting"): 0.42,
    Tile(64, 64, loop="Promoting"): 0.18,
    Tile(64, 32, loop="Promoting"): 0.14,
    Tile(128, 128, loop="Decoding"): 0.55,
    Tile(128, 128, True, loop="Decoding"): 0.53,
    Tile(128, 64, loop="Decoding"): 0.34,
    Tile(64, 64, loop="Decoding"): 0.22,
    Tile(64, 32, loop="Decoding"): 0.16,
}
"""What the main loop takes for 128 bytes of K."""
_IM2COL = 0.06 / 128
"""What it takes longer for each row that TMA gathers."""
_IM2COL_FROM_L2 = 128 / 77e3
"""And then the least for each row of a stage, which holds small tiles back."""
_TILE_LATENCY = 1.3
"""From one main loop of a warpgroup to its next. An SM has two such warpgroups at work."""
_INSTRUCTIONS = {
    **dict.fromkeys(("add", "sub", "mul", "neg", "abs", "relu", "maximum", "minimum", "cast"), 1),
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge", "where", "rsqrt"), 1),
    **dict.fromkeys(("as_float16", "as_bfloat16", "clamp"), 2),
    **dict.fromkeys(("gelu_16bit", "gelu_tanh_16bit", "sigmoid", "exp", "div", "sqrt"), 9),
}
_COSTLY = 32
"""Instructions of any other function, as of erf."""
MAX_LOSS = 1.4
"""How much slower than its best tile a GEMM may be at other sizes, before it gets a further one."""
MAX_TILES = 3
CUDNN_DELAY = 4.0
"""What cuDNN takes for a convolution, beyond cuBLASLt's time for a GEMM of its size."""
_UNSTEADY = 0.2
"""With 256 rows by 1 GB of weights, a tile took 410 us by itself and 425 to 520 in its program,
where cuBLASLt's time stayed as it was."""
_ROWS = [1 << power for power in range(5, 15)]


def instructions(epilogue: Expr, stages: Sequence[Stage]) -> int:
    parts = expr.nodes(epilogue, lambda part: not isinstance(part, Contraction))
    own = sum(_INSTRUCTIONS.get(part.name, _COSTLY) for part in parts if isinstance(part, Op))
    return own + sum(8 if stage.function == "take_moments" else 2 for stage in stages)


@dataclass(frozen=True)
class Problem:
    m: int
    ns: tuple[int, ...]
    """Of each projection."""
    k_bytes: int
    is_gated: bool
    instructions: int
    """Of the epilogue, for each result."""
    row_bytes: int
    """What the epilogue reads and writes for each row."""
    head: int = 1
    """A tile's columns are a multiple of this."""
    loop: MainLoop = ""
    x_bytes: int | None = None
    """For each row, if TMA gathers them from an image, in which they overlap."""
    reads_rows: bool = False
    """Whether the epilogue reads a matrix, as a residual is."""

    def __str__(self) -> str:
        columns = ("*" if self.is_gated else "+").join(map(str, self.ns))
        return (
            f"{self.m} x {columns} x {self.k_bytes} B, {self.instructions} ops, {self.row_bytes} B"
        )


def tma_time(problem: Problem, tile: Tile, sms: int) -> float:
    m, ns = problem.m, problem.ns[: 1 if problem.is_gated else None]
    columns = tile.n // (1 + problem.is_gated)
    blocks = math.ceil(m / tile.m) * sum(math.ceil(n / columns) for n in ns) * tile.splits
    waves, adding_up = math.ceil(blocks / sms), 0.65 * tile.splits * (tile.splits > 1)
    each_slice = _SLICE[tile]
    if problem.x_bytes is not None:
        each_slice = max(each_slice + _IM2COL * tile.m, (tile.m + tile.n) * _IM2COL_FROM_L2)
    main_loop = math.ceil(problem.k_bytes / 128 / tile.splits) * each_slice + adding_up
    issued = max(tile.m, 64) * columns * (2 + problem.instructions) * 5e-6
    epilogue = max(issued, min(tile.m, m) * columns * problem.row_bytes / sum(ns) / 5e4)
    compute = waves * (main_loop + epilogue)
    if tile.is_ping_pong or tile.is_small:
        each = max(main_loop, epilogue, (main_loop + _TILE_LATENCY) / 2)
        compute = (waves - 1) * each + main_loop + 1.3 * epilogue
    row_bytes = (problem.x_bytes or problem.k_bytes) + problem.row_bytes
    memory = (sum(problem.ns) * problem.k_bytes + m * row_bytes) / 3.5e6
    # Smaller tiles read their operands more often, and L2 serves the epilogue too.
    loaded = blocks * (min(tile.m, m) + tile.n) * problem.k_bytes / tile.splits
    from_l2 = (loaded / 12e6 + m * problem.row_bytes / 4.5e6) * (problem.x_bytes is None)
    return 1.7 + max(math.pow(compute**6 + memory**6, 1 / 6), from_l2)


def unseen_time(problem: Problem, tile: Tile, sms: int) -> float:
    """What timing it alone misses, where memory sets the pace and tiles share each weight."""
    is_streamed = sum(problem.ns) * problem.k_bytes > L2_BYTES
    is_unsteady = is_streamed and max(tile.m, 128) < problem.m <= 256 and not problem.loop
    return _UNSTEADY * tma_time(problem, tile, sms) * is_unsteady


def _fits(problem: Problem, tile: Tile) -> bool:
    multiple = math.lcm(64 if problem.is_gated else 32, problem.head)
    holds_more = problem.head > 1 or problem.reads_rows or problem.is_gated
    is_heavy = holds_more or problem.instructions > 24
    would_spill = tile.is_ping_pong and tile.m * tile.n > 160 * 128 and is_heavy
    is_meant = tile.loop == ("" if problem.loop == "FP8" else problem.loop)
    return is_meant and tile.n % multiple == 0 and not would_spill


@cache
def ranked(problem: Problem, sms: int) -> list[Tile]:
    tiles = (tile for tile in _SLICE if _fits(problem, tile))
    return sorted(tiles, key=lambda tile: tma_time(problem, tile, sms))


@cache
def for_any_rows(problem: Problem, tile: Tile, least: int, sms: int) -> tuple[Tile, ...]:
    """`tile` for the example's rows, and others where that would be slow for more or for fewer."""
    sizes = [least, *(rows for rows in _ROWS if rows > least)]
    times = {
        each: [tma_time(replace(problem, m=rows), each, sms) for rows in sizes]
        for each in ranked(problem, sms)
    }

    def losses(tiles: Sequence[Tile]) -> list[float]:
        own, best = (map(min, zip(*(times[t] for t in ts), strict=True)) for ts in (tiles, times))
        return [a / b for a, b in zip(own, best, strict=True)]

    chosen = [tile]
    while max(losses(chosen)) > MAX_LOSS and len(chosen) < MAX_TILES:
        allowed = (each for each in times if each.is_small or all(c.is_small for c in chosen))
        added = min(allowed, key=lambda each: sum(losses([*chosen, each])))
        if sum(losses([*chosen, added])) > sum(losses(chosen)) - (MAX_LOSS - 1):
            break
        chosen.append(added)
    chosen.sort(key=lambda each: each.m * each.n)
    limited = []
    for position, (each, larger) in enumerate(pairwise(chosen)):
        wins = (n for n, a, b in zip(sizes, times[each], times[larger], strict=True) if a <= b)
        most = max(wins, default=least) * 3 // 2
        most = min(most, problem.m - 1) if position < chosen.index(tile) else max(most, problem.m)
        limited += [each._replace(most_rows=most)] * (most >= least)
    return (*limited, chosen[-1])


def library_time(m: int, n: int, k_bytes: int, adds_residual: bool) -> float:
    moved = (m + n) * k_bytes + 2 * m * n * (1 + adds_residual)
    return 3.5 + math.hypot(m * n * (k_bytes + 140 + 200 * adds_residual) / 768e6, moved / 3e6)


def elementwise_time(moved_bytes: int) -> float:
    return 1.2 + moved_bytes / 3.7e6


def is_short_attention(groups: int, rows: int, keys: int, head: int, sms: int) -> bool:
    """Whether `ShortAttention` holds it, and its blocks, which each read all keys, are few."""
    elements = math.ceil(keys / 32) * 32 * max(head, 64)
    is_held = head <= 128 and elements <= 256 * 64
    return is_held and groups * math.ceil(rows / 16) * elements <= 2 * sms * 128 * 64


def attention_tile(
    groups: int, rows: int, keys: int, head: int, sms: int, *, skips_tiles: bool
) -> tuple[int, int]:
    """More warpgroups hide each other's softmax better than two, if their registers fit."""

    def time(block_m: int) -> float:
        waves = math.ceil(groups * math.ceil(rows / block_m) / sms)
        return waves * block_m * (0.85 if block_m == 192 else 1)

    has_room = head <= 64 and not skips_tiles
    if has_room and 192 < rows <= 256 and keys <= 256 and groups >= sms:
        return 256, 64  # one tile for each head: 20% faster with 197 tokens, and 4% slower with 256
    block_m = min((128, 192), key=time) if has_room else 128
    if has_room and groups * math.ceil(rows / 64) <= sms:
        block_m = 64
    return block_m, 64 if keys <= 64 or head > 128 else 128
