"""Frees the kernels that prepare weights from their sizes."""

from dataclasses import replace

from stitch_compiler.ir import expr
from stitch_compiler.ir.expr import Expr, Load, Reduce
from stitch_compiler.ir.graph import Compute, Value
from stitch_compiler.ir.index import ONE, Index, Size, Var


def _with_open_sizes(node: Compute) -> tuple[Compute, dict[Value, Value]] | None:
    """The kernel for tensors of any size, if each of its indices is just a loop.

    Prepare is not worth specialising, and this way all layers share one kernel for each job.
    """
    parts = list(expr.nodes(node.body))
    accesses = [(node.out, node.at), *((p.value, p.at) for p in parts if isinstance(p, Load))]
    if node.scan or any(
        p.picks if isinstance(p, Load) else p.indices or isinstance(p, Reduce) for p in parts
    ):
        return None
    sizes = {var: Index.of(Size(f"size{n}", var.extent.example)) for n, var in enumerate(node.axes)}
    loops = {var: Index.of(Var(var.name, size)) for var, size in sizes.items()}
    stand_ins: dict[Value, Value] = {}
    for value, at in accesses:
        shape = []
        for index, size in zip(at, value.shape, strict=True):
            var = index.atom
            if size != 1 and not (isinstance(var, Var) and var.extent == size):
                return None
            shape.append(sizes[var] if isinstance(var, Var) else ONE)
        stand_in = stand_ins.setdefault(value, replace(value, shape=tuple(shape)))
        if value.alias or stand_in.shape != tuple(shape):
            return None

    def rule(part: Expr) -> Expr:
        return replace(part, value=stand_ins[part.value]) if isinstance(part, Load) else part

    body = expr.rewrite(node.body, rule, lambda index: index.substitute(loops))
    at = tuple(index.substitute(loops) for index in node.at)
    return replace(node, out=stand_ins[node.out], at=at, body=body), stand_ins


def generalised(node: Compute) -> tuple[Compute, dict[Value, Value]]:
    """The kernel to write, and for each tensor in it the one of the graph that it stands for."""
    if node.out.is_constant and (general := _with_open_sizes(node)):
        return general[0], {stand_in: value for value, stand_in in general[1].items()}
    return node, {value: value for value in (*node.reads, *node.writes)}
