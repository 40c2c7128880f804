"""Sees through the search for packed sequences among positions that simply count up.

`transformers` makes its causal mask from a running count of the jumps in its positions. Where those
come from `arange`, the count is 0, and the mask is a comparison of loops that attention can inline.
"""

from dataclasses import replace

import torch

from stitch_compiler.ir import expr
from stitch_compiler.ir.expr import Const, Expr, Guard, Load, Op
from stitch_compiler.ir.graph import Compute, Graph, Value
from stitch_compiler.ir.index import ZERO, Index
from stitch_compiler.passes.simplify import index_of, simplified

MAX_NODES = 16
"""Of an expression that is inlined."""


def _without_guard(guard: Guard, inside: Index, outside: Index) -> Expr:
    """One that is prepended, and continues what follows it, needs none."""
    first = (-guard.tests[0]).atom if len(guard.tests) == 1 else None
    for var in guard.tests[0].variables & {first}:
        if inside.substitute({var: ZERO}) == outside.substitute({var: ZERO}):
            return guard.outside
    return guard


def _folded(node: Expr) -> Expr:
    match node, [*map(index_of, node.children)]:
        case Op("add"), [Index() as a, Index() as b]:
            return expr.number(a + b)
        case Op("sub"), [Index() as a, Index() as b]:
            return expr.number(a - b)
        case Op("eq" | "ne" as name), [Index() as a, Index() as b] if (a - b).constant is not None:
            return expr.constant((a == b) == (name == "eq"), torch.bool)
        case Op("cast", (Const(value, torch.bool),), torch.int64), _:
            return expr.constant(int(value), torch.int64)
        case Guard() as guard, [Index() as a, Index() as b]:
            return _without_guard(guard, a, b)
    return node


def fold_positions(graph: Graph) -> None:
    """Only such a count changes, and what follows from it."""
    known: dict[Value, Compute] = {}  # those that read nothing
    changed: set[Value] = set()

    def inlined(part: Expr) -> Expr:
        part = _folded(simplified(part))
        is_known = isinstance(part, Load) and part.value in known and not part.picks
        return known[part.value].element(part.at) if is_known and isinstance(part, Load) else part

    for node in graph.nodes:
        if not isinstance(node, Compute) or node.out.role != "temp" or node.scatter:
            continue
        if node.out.dtype not in (torch.int64, torch.bool) or not known.keys() >= {*node.reads}:
            continue
        body = expr.rewrite(node.body, inlined)
        is_no_count = node.scan and node.scan[0] == "sum" and index_of(body) == ZERO
        is_light = sum(1 for _ in expr.nodes(body)) <= MAX_NODES and not expr.reductions(body)
        if expr.loads(body) or not is_light or (node.scan and not is_no_count):
            continue
        known[node.out] = replace(node, body=body)
        if is_no_count or changed.intersection(node.reads):
            changed.add(node.out)
            node.body, node.scan, node.whole, node.parts, node.lead = body, None, False, None, None
