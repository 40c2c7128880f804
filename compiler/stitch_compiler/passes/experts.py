"""Gives the matmuls of a mixture of experts kernels that read each expert's weights where they lie.

With few rows, each is a GEMV that picks its weights by an index on the device. With more, the rows
are in the order of their experts, and are one grouped GEMM.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch

from stitch_compiler.ir import expr
from stitch_compiler.ir.builders import fold
from stitch_compiler.ir.experts import Grouped, GroupedGemm, has_fast_kernel
from stitch_compiler.ir.expr import Expr, Load, apply, compare, where
from stitch_compiler.ir.gemv import PRECISIONS, Gemv
from stitch_compiler.ir.graph import (
    Compute,
    Graph,
    Matmul,
    Node,
    Value,
    contiguous,
    loop,
    variables,
)
from stitch_compiler.ir.in_place import is_dense, suits_tma
from stitch_compiler.ir.index import ONE, ZERO, Index
from stitch_compiler.ir.tma_gemm import Tile
from stitch_compiler.options import Options
from stitch_compiler.passes.gemv import dense_matrix, stays_few
from stitch_compiler.passes.staging import behind_views, pin

Makers = Mapping[Value, Node]
MIN_WEIGHTS = 1 << 14
"""Of one expert, below which a plain sum is as fast."""
SMALL_TILE, LARGE_TILE = Tile(64, 128), Tile(128, 128, is_ping_pong=True)
MANY_ROWS = 96
"""For each expert, from which the large tile is mostly full."""


def _gemv(
    node: Compute | Matmul,
    x: Callable[[Index, Index], Load],
    weight: Callable[[Index, Index, Index], Load],
    length: Index,
    dim: int,
) -> Compute | None:
    """Each row is a group. `dim` is that of the result's columns."""
    fits = True

    def element(at: Sequence[Index]) -> Expr:
        nonlocal fits
        row, column, k = at[0], at[dim], loop("k", length)
        picked = weight(row, k, column)
        pin(picked.value)
        if not picked.value.is_constant or (matrix := dense_matrix(picked, k, column)) is None:
            fits = False
            return picked
        for load in (x(row, k), *expr.loads(picked)):
            pin(load.value)
        return Gemv.of(lambda k: x(row, k), k, [matrix], [row], (), column)

    if node.out.dtype not in PRECISIONS or (length * node.out.shape[dim]).example < MIN_WEIGHTS:
        return None
    made = Compute.define(node.out, element, node.origins)
    if fits:
        pin(node.out)
    return replace(made, whole=True) if fits else None


def _gathered(value: Value, at: Sequence[Index], makers: Makers) -> Load | None:
    """The element of the weights that a stack of matrices was picked from, each by an index."""
    load = behind_views(value[at], makers)
    if not isinstance(maker := makers.get(load.value), Compute) or maker.whole:
        return None
    element = maker.element(load.at)
    is_picked = isinstance(element, Load) and element.picks and element.value.dtype == value.dtype
    if not (isinstance(element, Load) and is_picked):
        return None
    return element if all(pick.variables <= at[0].variables for pick in element.picks) else None


def _one_row_each(call: Matmul, makers: Makers) -> Compute | None:
    """`bmm` of gathered weights and vectors, on either side."""
    if call.b.rank != 3 or call.transposed or call.bias or call.residual or call.clamp:
        return None
    a, b, (_, rows, columns) = call.a, call.b, call.out.shape

    def weight(group: Index, k: Index, n: Index) -> Load | None:
        return _gathered(*(a, [group, n, k]) if columns == 1 else (b, [group, k, n]), makers)

    length, dim = a.shape[2], 1 if columns == 1 else 2
    probe = loop("g", a.shape[0]), loop("k", length), loop("n", call.out.shape[dim])
    if 1 not in (rows, columns) or weight(*probe) is None:
        return None

    def x(group: Index, k: Index) -> Load:
        return b[[group, k, 0]] if columns == 1 else a[[group, 0, k]]

    return _gemv(call, x, weight, length, dim)  # type: ignore[arg-type]


def _stored_weight(node: Grouped, makers: Makers) -> tuple[Value, bool] | None:
    """The tensor behind the weights, if it is them or their transpose, and whether it is that."""
    at = expert, k, column = tuple(map(loop, "ekn", node.weights.shape))
    load = behind_views(node.weights[at], makers)
    if load.at not in (at, (expert, column, k)) or load.value.shape[0] != node.weights.shape[0]:
        return None
    is_whole = load.value.numel == node.weights.numel
    return (load.value, load.at != at) if is_whole and load.value.is_constant else None


def _first_tiles(node: Grouped, tile: Tile) -> Compute:
    """For each expert, and after the last, how many rows of tiles come before."""

    def element(at: Sequence[Index]) -> Expr:
        other = loop("e", node.weights.shape[0])
        rows = node.bounds[[other + 1]] - node.bounds[[other]]
        tiles = apply("truncated_quotient", rows + (tile.m - 1), tile.m)
        is_before = compare("lt", expr.number(other), expr.number(at[0]))
        return fold("sum", [other], where(is_before, tiles, 0), window=True)

    name = f"{node.origins[0].name}:first_tiles"
    out = Value(name, node.bounds.shape, torch.int32, order=contiguous(1))
    return replace(Compute.define(out, element, node.origins), whole=True)


def _grouped_gemm(node: Grouped, weights: Value) -> list[Node]:
    (rows, columns), (experts, _, length) = node.out.shape, weights.shape
    tile = LARGE_TILE if rows.example >= MANY_ROWS * experts.example else SMALL_TILE
    first_tiles = _first_tiles(node, tile)

    def element(at: Sequence[Index]) -> Expr:
        (row, column), k = at, loop("k", length)
        return GroupedGemm(
            "sum",
            variables([k]),
            node.x[[row, k]],
            window=False,
            dtype=torch.float32,
            right=weights[[0, column, k]],
            row=row,
            extent=(ONE, rows, columns),
            precision=PRECISIONS[weights.dtype],
            group=ZERO,
            column=column,
            tables=(node.bounds, first_tiles.out),
            tile=tile,
        )

    for value in (node.bounds, node.out):
        pin(value)
    return [first_tiles, replace(Compute.define(node.out, element, node.origins), whole=True)]


def _sorted_rows(node: Grouped, graph: Graph, makers: Makers) -> list[Node] | None:
    if (found := _stored_weight(node, makers)) is None:
        return None
    (weights, is_by_column), (experts, length, columns) = found, node.weights.shape
    rows = node.x.shape[0]

    def weight(row: Index, k: Index, n: Index) -> Load:
        return weights.pick([node.experts[[row]], *((n, k) if is_by_column else (k, n))])

    pin(weights)
    pin(node.x)
    is_large = (length * columns).example >= MIN_WEIGHTS and rows != 1
    can_group = is_by_column and is_large and has_fast_kernel(weights.dtype, length, columns)
    can_group = can_group and is_dense(weights) and suits_tma(node.x)
    # A GEMV reads an expert's weights again for each row that takes it.
    is_few = 2 * rows.example <= experts.example and stays_few(rows, graph)
    if (is_few or not can_group) and (
        made := _gemv(node, lambda row, k: node.x[[row, k]], weight, length, 1)
    ):
        return [made]
    return _grouped_gemm(node, weights) if can_group else None


def route_experts(graph: Graph, options: Options) -> None:
    if options.tensor_cores == "never":
        return
    makers, new = graph.producers(), dict[Node, list[Node]]()
    for node in graph.nodes:
        if isinstance(node, Grouped) and (nodes := _sorted_rows(node, graph, makers)):
            new[node] = nodes
        elif isinstance(node, Matmul) and (made := _one_row_each(node, makers)):
            new[node] = [made]
    graph.replace(new)
