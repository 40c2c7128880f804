"""Operands that a kernel goes through row by row: GEMV's x, and decode attention's Q, K and V."""

from collections.abc import Sequence

from stitch_compiler.ir.expr import Expr, Load
from stitch_compiler.ir.index import ZERO, Index, Var


def stride_along(offset: Index, loops: Sequence[Var]) -> Index | None:
    """How far `offset` moves for each iteration of the loops as one, if that is always the same."""
    stride = expected = offset.step(loops[-1]) if loops else ZERO
    for var in reversed(loops):
        if expected is None or offset.step(var) != expected:
            return None
        expected *= var.extent
    return stride


def row_stride(
    element: Expr, rows: Sequence[Var], columns: Sequence[Var], alignment: int = 16
) -> Index | None:
    """The distance between rows, if they are contiguous in memory, and start on aligned bytes."""
    if not isinstance(element, Load):
        return None
    value, offset = element.value, element.value.offset(element.at)
    moves = [value.start + offset.substitute(dict.fromkeys(columns, ZERO))]
    moves += (value.strides[dim] for dim in element.picked)
    is_aligned = all((move * value.dtype.itemsize).is_multiple_of(alignment) for move in moves)
    is_plain = all(pick.variables.isdisjoint([*rows, *columns]) for pick in element.picks)
    is_contiguous = stride_along(offset, columns) == 1
    return stride_along(offset, rows) if is_aligned and is_plain and is_contiguous else None
