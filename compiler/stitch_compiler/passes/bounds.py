"""Bounds the tensors after a norm, from the weights alone.

A normalised row of K values has a length of at most sqrt(K), so a linear's result is at most that
times the length of a row of weights. Activations and attention then only pass the bound on.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

import torch

from stitch_compiler.ir import expr
from stitch_compiler.ir.builders import fold
from stitch_compiler.ir.expr import Const, Expr, Guard, Load, Op, apply
from stitch_compiler.ir.graph import Compute, Graph, Matmul, Node, Origin, Value, loop
from stitch_compiler.ir.index import Index, Var
from stitch_compiler.passes.folded_norms import normalised

MAX_OPERATIONS = 24
"""Between a norm and a bound. Each may make it looser."""
_AT_MOST_ONE = ("sigmoid", "tanh", "erf", "cos", "sin")


@dataclass(frozen=True)
class Bound:
    limit: Expr
    """Of each element's magnitude. It depends on weights alone."""
    norms: int = 0
    """How many results of norms are multiplied together in it. Each is about sqrt(K) too large."""
    is_of_rows: bool = False
    """It also bounds the length of each row."""
    operations: int = 0


def _constant(value: float) -> Bound:
    return Bound(expr.constant(abs(value), torch.float32))


def _combined(name: str, parts: Sequence[Bound]) -> Bound:
    norms = sum(part.norms for part in parts) if name == "mul" else max(p.norms for p in parts)
    limit = reduce(partial(apply, name), (part.limit for part in parts))
    return Bound(limit, norms, operations=1 + max(part.operations for part in parts))


def moved_from(node: Node | None) -> Load | None:
    """What the node only moves, or also makes smaller by a constant factor."""
    match node.body if isinstance(node, Compute) and not node.scan else None:
        case Op("mul", (Load() as load, Const(factor))) if 2**-6 <= abs(factor) <= 1:
            pass
        case Load() as load:
            pass
        case _:
            return None
    return load if not load.picks and load.value.dtype == torch.float32 else None


class Bounds:
    """`prepared` has the nodes that the bounds read."""

    def __init__(self, graph: Graph) -> None:
        self.prepared: list[Compute] = []
        self._makers = graph.producers()
        self._bounds: dict[Value, Bound] = {}
        self._largest: dict[tuple[Value, int | None], Expr] = {}
        self._probabilities: set[Value] = set()
        # Rows that shrink with an input can fall far below epsilon, and so below any bound.
        self._shrinking = {value for value in graph.inputs if value.dtype.is_floating_point}
        for node in graph.nodes:
            if self._shrinks(node):
                self._shrinking.update(node.writes)
            if isinstance(node, Compute | Matmul) and node.out.dtype == torch.float32:
                bound = (
                    self._of_kernel(node) if isinstance(node, Compute) else self._of_matmul(node)
                )
                if bound and bound.norms <= 1 and bound.operations <= MAX_OPERATIONS:
                    self._bounds[node.out] = bound

    def __getitem__(self, value: Value) -> Bound | None:
        bound = self._bounds.get(value)
        return bound if bound and bound.norms else None

    def is_softmax(self, value: Value) -> bool:
        return value in self._probabilities

    def prepare(
        self, name: str, shape: Sequence[Index], element: Callable[..., Expr], origin: Origin
    ) -> Value:
        out = Value(name, tuple(shape), torch.float32, "prepared")
        self.prepared.append(replace(Compute.define(out, element, [origin]), whole=True))
        return out

    def longest_row(self, call: Matmul) -> Expr:
        """Of the weights of one result."""
        weight, dim, origin = call.b, call.filter_dim, call.origins[0]
        if (weight, dim) not in self._largest:
            k = loop("k", call.a.shape[-1])

            def length(at: Sequence[Index]) -> Expr:
                own = call.right((), k, at[0])
                return apply("sqrt", fold("sum", [k], own * own))

            lengths = self.prepare(f"{origin.name}:lengths", [weight.shape[dim]], length, origin)
            self._largest[weight, dim] = self._greatest(lengths)
        return self._largest[weight, dim]

    def _greatest(self, value: Value) -> Expr:
        if (value, None) not in self._largest:
            at = [loop("r", size) for size in value.shape]
            self._largest[value, None] = fold("max", at, apply("abs", value[at]))
        return self._largest[value, None]

    def _shrinks(self, node: Node) -> bool:
        """Not once a table such as a position embedding has been added."""
        fixed = [value for value in node.reads if value not in self._shrinking]
        is_sum = isinstance(node, Compute) and isinstance(node.body, Op) and node.body.name == "add"
        has_table = any(sum(size != 1 for size in value.shape) > 1 for value in fixed)
        return len(fixed) < len(node.reads) and not (is_sum and has_table)

    def _inlined(self, body: Expr, until: Value, depth: int = 6) -> Expr:
        def rule(part: Expr) -> Expr:
            if not isinstance(part, Load) or part.value is until or part.picks:
                return part
            maker = self._makers.get(part.value)
            is_plain = isinstance(maker, Compute) and not maker.scan
            if not (is_plain and isinstance(maker, Compute) and depth):
                return part
            return self._inlined(maker.element(part.at), until, depth - 1)

        return expr.rewrite(body, rule)

    def _is_normalised(self, node: Compute) -> bool:
        column = node.at[-1].atom if node.at else None
        rows = [value for value in node.reads if value.shape == node.out.shape]
        statistics = [value for value in node.reads if value.shape[-1:] == (Index.of(1),)]
        if not (
            isinstance(column, Var) and column.extent.constant and len(rows) == 1 and statistics
        ):
            return False
        maker = self._makers.get(rows[0])
        sources = [] if rows[0] in self._shrinking else [*rows, *(maker.reads[:1] if maker else ())]
        found = (normalised(self._inlined(node.body, x), column) for x in sources)
        return any(norm and norm.epsilon >= 0 for norm in found)

    def _of_expression(self, part: Expr, known: dict[Expr, Bound | None]) -> Bound | None:
        match part:
            case Const(value):
                return _constant(value)
            case Load(value) if value.is_constant and value.dtype == torch.float32:
                return Bound(self._greatest(value))
            case Load(value):
                return self._bounds.get(value)
            case Op(name) if name in _AT_MOST_ONE:
                return _constant(1)
        choices = part.children[1:] if isinstance(part, Op) and part.name == "where" else None
        parts = [bound for child in choices or part.children if (bound := known[child])]
        if len(parts) < len(choices or part.children):
            return None
        match part:
            case Guard() | Op("where" | "maximum" | "minimum" | "relu" | "neg" | "abs"):
                return _combined("maximum", parts)
            case Op("add" | "sub" | "mul"):
                return _combined("mul" if part.name == "mul" else "add", parts)
            case Op("div", (_, Const(divisor))) if divisor:
                return _combined("mul", [parts[0], _constant(1 / divisor)])
        return None

    def _of_kernel(self, node: Compute) -> Bound | None:
        source = moved_from(node)
        if node.softmax or (source and source.value in self._probabilities):
            is_along_rows = node.softmax and node.softmax.dim == node.out.rank - 1
            if is_along_rows or (source and source.at[-1:] == node.at[-1:]):
                self._probabilities.add(node.out)
            return None
        if node.scan or node.out.is_constant:
            return None
        width = math.sqrt(node.out.shape[-1].example if node.at else 1)
        if self._is_normalised(node):
            return replace(_constant(width), norms=1, is_of_rows=True)
        own = [load for load in expr.loads(node.body) if not load.value.is_constant]
        inner = self._bounds.get(own[0].value) if len(own) == 1 else None
        keeps_rows = bool(inner and inner.is_of_rows and own[0].at[-1:] == node.at[-1:])
        if source and inner:
            return replace(inner, is_of_rows=keeps_rows)
        known: dict[Expr, Bound | None] = {}
        for part in expr.nodes(node.body):
            known[part] = self._of_expression(part, known)
        bound = known[node.body]
        match node.body:
            case Op("mul", (Load(), Load())) if bound and keeps_rows and len(node.reads) == 2:
                return replace(bound, is_of_rows=True)
            case Op("add", (Load(), Load(shift))) if inner and keeps_rows and shift.is_constant:
                return replace(inner, limit=inner.limit + self._greatest(shift) * width)
        return bound

    def _of_matmul(self, call: Matmul) -> Bound | None:
        low, high = call.clamp or (0, 0)
        if call.residual or not low <= 0 <= high or (call.bias and not call.bias.is_constant):
            return None
        if call.a in self._probabilities and not call.bias:
            values = self._bounds.get(call.b)
            return values and replace(values, is_of_rows=False)
        x = self._bounds.get(call.a)
        if not (x and x.is_of_rows and call.b.is_constant and call.b.rank == 2):
            return None
        limit = x.limit * self.longest_row(call)
        return Bound(limit + self._greatest(call.bias) if call.bias else limit, x.norms)
