"""Chooses the TMA kernels' tiles, and predicts a GEMM's time on `TmaGemm` and on cuBLASLt.

Times are in microseconds, for kernels in a CUDA graph. The constants were fitted to 400 timings on
an H100 and an H200, with M from 32 to 16,384, K from 128 to 14,336, and each tile. Going by them
was 1% slower than the best choice on average, and 19% at worst. A bare GEMM takes about as long
either way, and cuBLASLt is up to 1.5 times as fast where it can split K. So the gain is in the
kernels that are saved.
"""

import math
from dataclasses import dataclass

from stitch_compiler.ir import expr
from stitch_compiler.ir.contractions import Contraction
from stitch_compiler.ir.expr import Expr, Op

Tile = tuple[int, int]
"""BLOCK_M and BLOCK_N."""

_K_TILE: dict[Tile, float] = {
    (128, 256): 0.652,
    (192, 192): 0.740,
    (128, 192): 0.492,
    (192, 128): 0.507,
    (128, 128): 0.349,
    (64, 256): 0.364,
    (64, 128): 0.198,
    (64, 64): 0.164,
}
"""One iteration of the main loop, over 64 values of K."""
_INSTRUCTIONS = {
    **dict.fromkeys(("add", "sub", "mul", "neg", "abs", "relu", "maximum", "minimum", "cast"), 1),
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge", "where", "rsqrt"), 1),
    **dict.fromkeys(("as_float16", "as_bfloat16", "clamp"), 2),
    **dict.fromkeys(("gelu_16bit", "gelu_tanh_16bit", "sigmoid", "exp", "div", "sqrt"), 9),
}
_COSTLY = 32
"""Instructions of any other function, as of erf."""


def instructions(epilogue: Expr) -> int:
    parts = expr.nodes(epilogue, lambda part: not isinstance(part, Contraction))
    return sum(_INSTRUCTIONS.get(part.name, _COSTLY) for part in parts if isinstance(part, Op))


@dataclass(frozen=True)
class Problem:
    m: int
    ns: tuple[int, ...]
    """Of each projection."""
    k: int
    is_gated: bool = False
    instructions: int = 0
    """Of the epilogue, for each result."""
    epilogue_bytes: int = 0
    """What the epilogue reads from memory."""

    @property
    def results(self) -> int:
        return self.m * sum(self.ns[:1] if self.is_gated else self.ns)


def tma_time(problem: Problem, tile: Tile, sms: int) -> float:
    m, ns, k = problem.m, problem.ns, problem.k
    rows, columns = tile[0], tile[1] // (1 + problem.is_gated)
    across = sum(math.ceil(n / columns) for n in (ns[:1] if problem.is_gated else ns))
    waves = math.ceil(math.ceil(m / rows) * across / sms)
    main_loop = math.ceil(k / 64) * _K_TILE[tile] + tile[0] * tile[1] * 5.6e-5
    per_result = 3 + 1.3 * problem.instructions + 2 * problem.epilogue_bytes / problem.results
    epilogue = min(rows, m) * columns * per_result * 1e-5
    memory = (2 * ((m + sum(ns)) * k + problem.results) + problem.epilogue_bytes) / 2.8e6
    compute = main_loop + (waves - 1) * max(main_loop, epilogue)
    return 2.3 + math.pow(compute**4 + memory**4, 1 / 4) + 0.23 * epilogue


def best_tile(problem: Problem, sms: int) -> Tile:
    return min(_K_TILE, key=lambda tile: tma_time(problem, tile, sms))


def library_time(m: int, n: int, k: int) -> float:
    return 2.7 + math.hypot(2 * m * n * (k + 70) / 768e6, 2 * (m * k + n * k + m * n) / 3e6)


def elementwise_time(moved_bytes: int) -> float:
    return 1.2 + moved_bytes / 3.7e6


def attention_tile(
    groups: int, rows: int, keys: int, head: int, sms: int, *, skips_tiles: bool
) -> Tile:
    """More warpgroups hide each other's softmax better than two, if their registers fit."""

    def time(block_m: int) -> float:
        waves = math.ceil(groups * math.ceil(rows / block_m) / sms)
        return waves * block_m * (0.85 if block_m == 192 else 1)

    has_room = head <= 64 and not skips_tiles
    if has_room and 192 < rows <= 256 and keys <= 256 and groups >= sms:
        return 256, 64  # one tile for each head: 20% faster with 197 tokens, and 4% slower with 256
    block_m = min((128, 192), key=time) if has_room else 128
    return block_m, 64 if keys <= 64 else 128
