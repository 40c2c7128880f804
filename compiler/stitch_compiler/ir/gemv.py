"""A matmul of a few rows, which streams its weights from where they lie. See `gemv/gemv.cuh`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from stitch_compiler.ir import expr
from stitch_compiler.ir.contractions import MmaPrecision
from stitch_compiler.ir.expr import Expr, Load
from stitch_compiler.ir.graph import variables
from stitch_compiler.ir.in_place import InPlace
from stitch_compiler.ir.index import ZERO, Index, digits, flatten, product, recombine, total
from stitch_compiler.ir.rows import row_stride

BLOCK_N = 16
"""The columns that a block takes at a time."""
PRECISIONS: dict[torch.dtype, MmaPrecision] = {
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.float32: "split",
}


@dataclass(frozen=True)
class Matrix:
    """Weights in one of the formats that `gemv/formats.cuh` describes."""

    format: str
    """Its C++ type, which is made from a pointer to each of `tensors`, and then `arguments`."""
    tensors: tuple[Load, ...]
    """The first element of each. It may be picked by the group, as an expert is."""
    arguments: tuple[Index, ...]
    columns: Index
    dtype: torch.dtype
    """That of x."""
    first: Index = ZERO
    """The column that counts as column 0: a multiple of `BLOCK_N`."""


@dataclass(frozen=True, eq=False)
class Gemv(InPlace):
    """The sum over K of `body`, which is x, times a column of the matrices laid side by side.

    `body` is a load, or what each block computes of whole rows first, with their reductions. A
    kernel may hold two of these, for the same x and column of two matrices, as SwiGLU does.
    """

    matrices: tuple[Matrix, ...]

    @staticmethod
    def of(
        x: Callable[[Index], Expr],
        k: Index,
        matrices: Sequence[Matrix],
        groups: Sequence[Index],
        rows: Sequence[Index],
        column: Index,
    ) -> "Gemv":
        """`x` gives the element at the loop `k`. Each of `groups` and `rows` is a loop, or 0."""
        group_sizes, row_sizes = ([v.extent for v in variables(own)] for own in (groups, rows))
        return Gemv(
            "sum",
            variables([k]),
            x(k),
            window=False,
            dtype=torch.float32,
            right=matrices[0].tensors[0],
            row=flatten([i for i in rows if i.variables], row_sizes),
            extent=(product(group_sizes), product(row_sizes), total(m.columns for m in matrices)),
            precision=PRECISIONS[matrices[0].dtype],
            group=flatten([i for i in groups if i.variables], group_sizes),
            column=column,
            matrices=tuple(matrices),
        )

    @property
    def x_stride(self) -> Index | None:
        """The distance between the rows of x, if the MMAs can read them where they lie."""
        x, rows = self.body, digits(self.row, self.extent[1])
        is_plain = isinstance(x, Load) and not x.picks and x.value.dtype == self.matrices[0].dtype
        return row_stride(x, rows, self.over) if is_plain and rows is not None else None

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.body, *(tensor for matrix in self.matrices for tensor in matrix.tensors))

    def rebuild(self, children: Sequence[Expr], index: Callable[[Index], Index]) -> Expr:
        loads = iter([child for child in children[1:] if isinstance(child, Load)])
        matrices = [
            replace(matrix, tensors=tuple(next(loads) for _ in matrix.tensors))
            for matrix in self.matrices
        ]
        group, row, column = (recombine(index(i)) for i in self.position)
        return replace(self.on(matrices), body=children[0], group=group, row=row, column=column)

    def on(self, matrices: Sequence[Matrix]) -> "Gemv":
        """With other weights."""
        extent = (*self.extent[:2], total(matrix.columns for matrix in matrices))
        return replace(self, right=matrices[0].tensors[0], extent=extent, matrices=tuple(matrices))


def gemvs(root: Expr) -> list[Gemv]:
    return [node for node in expr.nodes(root) if isinstance(node, Gemv)]
