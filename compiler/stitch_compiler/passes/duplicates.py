"""Runs once a small kernel that several layers each run on the same tensors, such as RoPE's cos."""

from dataclasses import replace

from stitch_compiler.ir import expr
from stitch_compiler.ir.expr import Expr, Load
from stitch_compiler.ir.graph import Compute, Graph, Node, Value, loop
from stitch_compiler.ir.index import Index

MAX_ELEMENTS = 1 << 16
"""A larger result would take up the workspace for too long."""


def share_duplicates(graph: Graph) -> None:
    """After fusion, so that nothing is stored that was not before."""
    users = graph.users()
    loops: dict[tuple[int, Index], Index] = {}
    firsts: dict[object, Value] = {}
    same: dict[Value, Value] = {}
    kept: list[Node] = []

    def rule(part: Expr) -> Expr:
        is_shared = isinstance(part, Load) and part.value in same
        return (
            replace(part, value=same[part.value]) if is_shared and isinstance(part, Load) else part
        )

    for node in graph.nodes:
        if isinstance(node, Compute):
            if same.keys() & node.reads:
                node.body = expr.rewrite(node.body, rule)
            out, is_plain = node.out, not (node.whole or node.scan or expr.reductions(node.body))
            is_free = out.role == "temp" and out.order is None and not node.is_view
            is_small = out.numel.example <= MAX_ELEMENTS
            if (
                is_plain
                and is_free
                and is_small
                and all(isinstance(u, Compute) for u in users[out])
            ):
                own = [*enumerate(var.extent for var in node.axes)]
                renamed = {
                    v: loops.setdefault(n, loop("i", n[1]))
                    for v, n in zip(node.axes, own, strict=True)
                }
                at = tuple(index.substitute(renamed) for index in node.at)
                key = (out.shape, out.dtype, at, expr.substitute(node.body, renamed))
                if firsts.setdefault(key, out) is not out:
                    same[out] = firsts[key]
                    continue
        kept.append(node)
    graph.nodes = kept
