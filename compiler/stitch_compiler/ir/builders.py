"""Builds the expressions and nodes that lowering, the passes and emission all need."""

import math
from collections.abc import Callable, Sequence

import torch

from stitch_compiler.ir.expr import Const, Expr, Reduce, Reducer, constant, guard
from stitch_compiler.ir.graph import Compute, Matmul, Origin, Value, loop, variables
from stitch_compiler.ir.index import ZERO, Index, IndexLike, total

MAX_THIN = 7
"""Channels per group that are too few to fill a tensor core."""

Element = Callable[[Sequence[Index]], Expr]
"""A tensor, as its element at each position."""


def put(at: Sequence[Index], dim: int, index: IndexLike) -> list[Index]:
    """`at` with one coordinate replaced."""
    return [Index.of(index) if d == dim % len(at) else old for d, old in enumerate(at)]


def neutral(op: Reducer, dtype: torch.dtype) -> Const:
    if op in ("sum", "prod"):
        return constant(op == "prod", dtype)
    if dtype.is_floating_point:
        return constant(math.inf if op == "min" else -math.inf, dtype)
    if dtype == torch.bool:
        return constant(op == "min", dtype)
    return constant(torch.iinfo(dtype).min if op == "max" else torch.iinfo(dtype).max, dtype)


def fold(op: Reducer, over: Sequence[Index], body: Expr, *, window: bool = False) -> Expr:
    """`body` combined over the loops that `over` holds."""
    loops = variables(over)
    return Reduce(op, loops, body, window, body.dtype) if loops else body


def moved(at: Sequence[Index], dims: Sequence[int], to: Sequence[Index] = ()) -> list[Index]:
    """`at` with other coordinates along `dims`, or with zeros there."""
    chosen = dict(zip(dims, to or [ZERO] * len(dims), strict=True))
    return [chosen.get(d, index) for d, index in enumerate(at)]


def joined(
    parts: Sequence[Value | Index],
    dim: int,
    at: Sequence[Index],
    dtype: torch.dtype,
    start: Index = ZERO,
) -> Expr:
    """An element of the parts' concatenation. A length stands for that many zeros."""
    if len(parts) == 1:
        if isinstance(parts[0], Index):
            return constant(0, dtype)
        return parts[0][put(at, dim, at[dim] - start)].to(dtype)
    left, right = parts[: len(parts) // 2], parts[len(parts) // 2 :]
    middle = start + total(part if isinstance(part, Index) else part.shape[dim] for part in left)
    halves = joined(left, dim, at, dtype, start), joined(right, dim, at, dtype, middle)
    return guard([middle - 1 - at[dim]], *halves)


def per_column(
    name: str, length: Index, dtype: torch.dtype, element: Element, origins: Sequence[Origin]
) -> Compute:
    """Prepares a vector, for a pass that runs once layouts are chosen."""
    return Compute.define(Value(name, (length,), dtype, "prepared", (0,)), element, origins)


def matmul_as_reduction(call: Matmul) -> Compute:
    """As an ordinary reduction, for what no library takes or is worth taking."""

    def element(at: Sequence[Index]) -> Expr:
        k = loop("k", length := call.a.shape[-1])
        term = call.a[[*at[:-1], k]] * call.right(at[:-2], k, at[-1])
        is_window = length.example < 32 or call.out.numel.example > 1 << 16
        return fold("sum", [k], term, window=is_window)

    return Compute.define(call.out, element, call.origins)
