"""Builds the two halves of a tensor-core GEMM: the packing of its right operand, and the `Gemm`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from stitch_compiler.ir.contractions import Gemm, MmaPrecision, Pack, Strides, WeightGemm
from stitch_compiler.ir.expr import Expr, Load
from stitch_compiler.ir.graph import Compute, Conv, Origin, Value, contiguous, loop, variables
from stitch_compiler.ir.index import ONE, ZERO, Index, flatten, product

Position = Sequence[Index]
Axes = Sequence[tuple[str, Index]]
"""Loops to make, as names and lengths."""
Element = Callable[[Position, Index, Position], Expr]
"""Of a right operand, at a group, a column and a position along K."""

_CONVERTED_BYTES = {"bfloat16": 2, "float16": 2, "split": 4}


def mma_precision(dtype: torch.dtype, *, is_fast: bool, allows_tf32: bool) -> MmaPrecision:
    if dtype == torch.bfloat16 or (is_fast and dtype == torch.float32):
        return "bfloat16"
    return "float16" if dtype == torch.float16 or allows_tf32 else "split"


def needs_tf32(call: Conv, precision: MmaPrecision) -> bool:
    """Scaled float16 has TF32's accuracy, so it stands in for float32 only where TF32 may."""
    return precision == "float16" and call.a.dtype == torch.float32


def _padded(count: Index) -> Index:
    return (count + 15) // 16 * 16


def count_lines(
    k: Index, precision: MmaPrecision, *, has_copy: bool = True, passes: int = 1
) -> Index:
    """Of a packed matrix."""
    return _padded(k) // 16 * passes * (_CONVERTED_BYTES[precision] + 4 * has_copy) + 1


def _strides(element: Expr, loops: Position) -> Strides | None:
    """Along a group, a column and K, if this is an element of a float32 matrix of weights."""
    if not (isinstance(element, Load) and element.value.role == "weight" and len(loops) == 3):
        return None
    offset = element.value.offset(element.at)
    group, column, k = (offset.substitute(dict.fromkeys(i.variables, ONE)).example for i in loops)
    return (group, column, k) if k and element.value.dtype == torch.float32 else None


@dataclass(frozen=True)
class Packed:
    node: Compute
    groups: Position
    columns: Index
    k_axes: Axes
    precision: MmaPrecision
    element: Element

    @staticmethod
    def of(
        origin: Origin,
        hint: str,
        precision: MmaPrecision,
        groups: Position,
        columns: Index,
        k_axes: Axes,
        element: Element,
        *,
        is_for_matmul: bool = False,
    ) -> "Packed":
        """`gemm/packed.cuh` has the layout."""
        group, column = [loop("g", size) for size in groups], loop("n", columns)
        k = [loop(*axis) for axis in k_axes]
        body = element(group, column, k).to(torch.float32)
        strides = _strides(body, [*(group or [ZERO]), column, *k]) if is_for_matmul else None
        has_copy = precision != "bfloat16" and not strides
        lines = count_lines(product(size for _, size in k_axes), precision, has_copy=has_copy)
        shape = (product(groups), lines, _padded(columns), Index.of(8))
        out = Value(f"{origin.name}:{hint}", shape, torch.float16, order=contiguous(4))
        pack = Pack("max", variables(k), body, True, torch.float32, precision, strides)
        at = (flatten(group, groups), ZERO, column, ZERO)
        node = Compute(out, at, pack, (origin,), whole=True)
        return Packed(node, groups, columns, k_axes, precision, element)

    def gemm(
        self,
        group: Position,
        row: Position,
        rows: Position,
        column: Index,
        left: Callable[[Position], Expr],
    ) -> Gemm:
        """`left` takes a position along K. `row` is a position among `rows`."""
        k = [loop(*axis) for axis in self.k_axes]
        right = self.node.out[[flatten(group, self.groups), 0, column, 0]]
        extent = (product(self.groups), product(rows), self.columns)
        body = left(k).to(torch.float32)
        gemm = Gemm(
            "sum",
            variables(k),
            body,
            True,
            torch.float32,
            right,
            flatten(row, rows),
            extent,
            self.precision,
        )
        if not (isinstance(pack := self.node.body, Pack) and pack.strides):
            return gemm
        return gemm.to_kind(
            WeightGemm, original=self.element(group, column, k), strides=pack.strides
        )
