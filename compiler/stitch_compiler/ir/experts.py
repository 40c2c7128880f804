"""Matmuls whose rows each take the weights of an expert."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from stitch_compiler.ir.builders import fold
from stitch_compiler.ir.expr import Expr
from stitch_compiler.ir.graph import Compute, Origin, Value, loop
from stitch_compiler.ir.in_place import VECTOR, InPlace
from stitch_compiler.ir.index import Index
from stitch_compiler.ir.tma_gemm import Tile


def has_fast_kernel(dtype: torch.dtype, k: Index, columns: Index) -> bool:
    """For weights that have K innermost."""
    has_vectors = all(size.constant and size.is_multiple_of(VECTOR) for size in (k, columns))
    return dtype.itemsize == 2 and has_vectors


@dataclass(frozen=True, eq=False)
class GroupedGemm(InPlace):
    """`right` is in the first expert's weights. See `gemm/grouped_gemm.cuh`."""

    tables: tuple[Value, Value]
    """Each expert's first row, and its first row of tiles."""
    tile: Tile

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.body, self.right, *(table[[0]] for table in self.tables))


@dataclass(eq=False, kw_only=True)
class Grouped(Compute):
    """As a plain sum, until `passes/experts.py` finds it a better kernel."""

    x: Value
    weights: Value
    """[experts, K, N]."""
    experts: Value
    """That of each row. They are in order."""
    bounds: Value
    """Each expert's first row, and at last the number of rows."""

    @staticmethod
    def of(out: Value, origin: Origin, **operands: Value) -> "Grouped":
        x, weights, experts = (operands[name] for name in ("x", "weights", "experts"))

        def element(at: Sequence[Index]) -> Expr:
            (row, column), k = at, loop("k", x.shape[1])
            return fold("sum", [k], x[[row, k]] * weights.pick([experts[[row]], k, column]))

        plain = Compute.define(out, element, [origin])
        return Grouped(out, plain.at, plain.body, plain.origins, lead=origin, **operands)  # type: ignore[arg-type]
