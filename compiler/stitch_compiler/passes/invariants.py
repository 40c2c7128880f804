"""Works out once the positions and masks that are the same for every row of a batch.

`transformers` expands its positions to the batch, looks for packed sequences in them with a scan,
and makes its causal mask from that. With one row in place of a run-time number of them, all of it
moves to prepare.
"""

from dataclasses import replace

import torch

from stitch_compiler.ir import expr
from stitch_compiler.ir.expr import Expr, IndexValue, Load
from stitch_compiler.ir.graph import Compute, Graph, Node, Value
from stitch_compiler.ir.index import ONE, ZERO
from stitch_compiler.passes.cleanup import uses_sizes
from stitch_compiler.passes.simplify import simplified


class _Invariants:
    def __init__(self) -> None:
        self._ranges: dict[Value, Compute] = {}
        self._rows: dict[Value, Value] = {}
        """The one row of a tensor that depends on weights alone."""

    def _position(self, part: Expr) -> Expr:
        if isinstance(part, Load) and part.value in self._ranges and not part.picks:
            return self._ranges[part.value].element(part.at)
        return part

    def _from_row(self, part: Expr) -> Expr:
        if not (isinstance(part, Load) and part.value in self._rows):
            return part
        row = self._rows[part.value]
        if any(row.shape[dim] != part.value.shape[dim] for dim in part.picked):
            return part  # which is checked against the run-time size
        return replace(part, value=row, at=row[part.at].at)

    def row_of(self, node: Compute) -> Compute | None:
        """Its kernel with a size of 1 for each that is set at run time, if that loses nothing."""
        out, body = node.out, simplified(expr.rewrite(node.body, self._position))
        if isinstance(body, IndexValue) and out.dtype == torch.int64 and not node.scan:
            self._ranges[out] = replace(node, body=body)
        body = expr.rewrite(body, self._from_row)
        is_open = [size.constant is None for size in out.shape]
        shape = tuple(ONE if o else size for o, size in zip(is_open, out.shape, strict=True))
        at = tuple(ZERO if o else index for o, index in zip(is_open, node.at, strict=True))
        one = Value(f"{out.name}:one_row", shape, out.dtype)
        row = replace(node, out=one, at=at, body=body, parts=None)
        known = self._rows.values()
        is_fixed = all(value.is_constant or value in known for value in row.reads)
        is_alike = body.variables <= {*row.axes} and not (node.scan and is_open[node.scan[1]])
        if not (is_fixed and is_alike) or uses_sizes(row):
            return None
        self._rows[out] = one
        return row


def hoist_invariants(graph: Graph) -> None:
    """The rows of tensors that come of no scan or reduction are unused, and get removed."""
    invariants, hoisted, new = _Invariants(), set[Value](), dict[Node, list[Node]]()
    for node in graph.nodes:
        if not isinstance(node, Compute) or node.out.role != "temp" or node.scatter:
            continue
        is_index = not (node.out.dtype.is_floating_point or node.out.dtype.is_complex)
        if is_index and not node.decodes and (row := invariants.row_of(node)):
            is_costly = node.scan or expr.reductions(node.body) or hoisted.intersection(node.reads)
            new[node] = [row, node]
            if is_costly and row.out.shape != node.out.shape:
                hoisted.add(node.out)
                new[node] = [row, Compute.define(node.out, row.out.broadcast, node.origins)]
    if hoisted:
        graph.replace(new)
