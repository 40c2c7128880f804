"""Removes arithmetic that does nothing, such as `true & x` or the range check of a loop variable.

Each rule gives the same bits for every input. So `x + 0.0` stays, which changes a negative zero.
"""

from dataclasses import replace

import torch

from stitch_compiler.ir import expr
from stitch_compiler.ir.expr import Const, Expr, IndexValue, Load, Number, Op, Store
from stitch_compiler.ir.graph import Compute, Graph
from stitch_compiler.ir.index import Index, Var
from stitch_compiler.ir.quantised import WithScale

_IDENTITIES = {"logical_and": True, "bitwise_and": True, "logical_or": False, "bitwise_or": False}


def index_of(node: Expr) -> Index | None:
    if isinstance(node, Const) and node.dtype == torch.int64:
        return Index.of(int(node.value))
    return node.index if isinstance(node, IndexValue) else None


def _of_indices(name: str, a: Index, b: Index) -> Expr | None:
    if name in ("add", "sub") and b == 0:
        return expr.number(a)
    if name in ("checked", "wrapped") and a.is_below(b):
        return expr.number(a)
    margin = {"ge": a - b, "gt": a - b - 1, "le": b - a, "lt": b - a - 1}.get(name)
    if margin is not None and (margin.is_nonnegative or (-1 - margin).is_nonnegative):
        return expr.constant(margin.is_nonnegative, torch.bool)
    return None


def _with_known_positions(load: Load) -> Load:
    """A position that is only arithmetic on loops becomes part of the load's own index."""
    at, unknown = list(load.at), {}
    for dim, pick in zip(load.picked, load.picks, strict=True):
        if (index := index_of(pick)) is not None and index.is_below(load.value.shape[dim]):
            at[dim] = index
        else:
            unknown[dim] = pick
    return load.value.pick([unknown.get(dim, index) for dim, index in enumerate(at)])


def _is_identity(name: str, operand: Expr, value: Number) -> bool:
    if operand.dtype == torch.bool:
        return _IDENTITIES.get(name) == value
    return name == "mul" and value == 1 and not operand.dtype.is_complex


def _simplified(node: Expr) -> Expr:
    match node:
        case Load(picks=picks) if picks:
            return _with_known_positions(node)
        case Op(name, (kept, Const(value))) | Op(name, (Const(value), kept)) if (
            _is_identity(name, kept, value) and kept.dtype == node.dtype
        ):
            return kept
        case Op(name, (first, second)):
            a, b = index_of(first), index_of(second)
            return (a is not None and b is not None and _of_indices(name, a, b)) or node
    return node


def simplified(body: Expr) -> Expr:
    return expr.rewrite(body, _simplified)


def _rows(body: Expr) -> list[frozenset[Var]]:
    return [reduction.variables for reduction in expr.reductions(body)]


def left_to_store(body: Expr, dtype: torch.dtype) -> Expr:
    """Without a last rounding that the store to this type does anyway."""
    match body:
        case Op(name, (value,)) if name == expr.rounding(dtype):
            return value
        case Store(value):
            return replace(body, value=left_to_store(value, dtype))
        case WithScale(codes):
            return replace(body, codes=left_to_store(codes, dtype))
    return body


def simplify(graph: Graph) -> None:
    for node in graph.nodes:
        if isinstance(node, Compute):
            body = simplified(node.body)
            body = body if node.scan else left_to_store(body, node.out.dtype)
            if _rows(body) == _rows(node.body):  # fusion relies on which loops each depends on
                node.body = body
