"""Finds what a mask does to an attention's scores, and tabulates which keys that touches."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

import torch

from stitch_compiler.ir import expr
from stitch_compiler.ir.builders import fold
from stitch_compiler.ir.contractions import contractions
from stitch_compiler.ir.expr import Const, Expr, Load, Op, Reducer, apply, compare, where
from stitch_compiler.ir.graph import Compute, Node, Origin, Shape, Value, contiguous, loop
from stitch_compiler.ir.index import Index, Var, flatten, product, smaller, unflatten
from stitch_compiler.passes.attention import TILE
from stitch_compiler.passes.narrow_tf32 import LOGIT_SCALE
from stitch_compiler.passes.simplify import simplified

MAX_INLINED = 12
"""Nodes of an expression."""
_ONE = expr.constant(1, torch.float32)


@dataclass(frozen=True)
class Masking:
    """A score is `scale` times its logit, unless one of `changed` holds."""

    scale: Expr = _ONE
    changed: tuple[Expr, ...] = ()
    hidden: tuple[Expr, ...] = ()
    """Under each of these, it is minus infinity."""

    def masked(self, changed: Expr, hidden: Expr | None) -> "Masking":
        all_hidden = (*self.hidden, hidden) if hidden else self.hidden
        return Masking(self.scale, (*self.changed, changed), all_hidden)


def _times(scale: Expr, factor: float) -> Expr:
    return Const(scale.value * factor, scale.dtype) if isinstance(scale, Const) else scale * factor


def _added(inner: Masking, term: Expr) -> Masking:
    match term:
        case Op("where", (keep, Const(0), Const(fill))):
            masked = apply("logical_not", keep)
            return inner.masked(masked, masked if fill == -math.inf else None)
    return inner.masked(compare("ne", term, 0), compare("eq", term, -math.inf))


def masking_of(score: Expr, logit: Expr) -> Masking | None:
    """None if the score is more than a scaled logit under masks and biases."""
    if score is logit:
        return Masking()
    if not isinstance(score, Op):
        return None
    carriers = [arg for arg in score.args if contractions(arg)]
    inner = masking_of(carriers[0], logit) if len(carriers) == 1 else None
    if inner is None:
        return None
    match score.name, [arg for arg in score.args if arg is not carriers[0]]:
        case "mul", [Const(factor)] if 0 < factor < math.inf:
            return replace(inner, scale=_times(inner.scale, factor))
        case "mul", [Load(value) as factor] if value.hint == LOGIT_SCALE:
            return replace(inner, scale=factor * (1 if inner.scale is _ONE else inner.scale))
        case "div", [Const(factor)] if 0 < factor < math.inf and score.args[0] is carriers[0]:
            return replace(inner, scale=_times(inner.scale, 1 / factor))
        case "add", [term]:
            return _added(inner, term)
        case "where", [test, Const(fill)] if test is score.args[0]:
            masked = test if score.args[2] is carriers[0] else apply("logical_not", test)
            return inner.masked(masked, masked if fill == -math.inf else None)
    return None


def without_broadcasts(score: Expr, makers: Mapping[Value, Node]) -> Expr:
    """Reads a mask where it was before a kernel repeated it for every row, which is far less."""

    def rule(part: Expr) -> Expr:
        maker = makers.get(part.value) if isinstance(part, Load) and not part.picks else None
        if not (isinstance(part, Load) and isinstance(maker, Compute)) or maker.whole or maker.scan:
            return part
        loops = [index.atom for index in maker.at if index != 0]
        if len(loops) != len(maker.axes) or {*loops} != {*maker.axes} or maker.out.rank < 2:
            return part
        body = simplified(maker.body)
        is_light = not expr.reductions(body) and sum(1 for _ in expr.nodes(body)) <= MAX_INLINED
        is_repeated = maker.at[-2].variables - body.variables
        is_fixed = all(value.role != "state" for value in maker.reads)
        if not (is_light and is_repeated and is_fixed):
            return part
        element, stored = replace(maker, body=body).element(part.at), maker.out.dtype
        return element if stored == element.dtype else apply(expr.rounding(stored), element)

    return expr.rewrite(score, rule)


@dataclass(frozen=True)
class Loops:
    """An attention's, slowest first."""

    groups: Sequence[Var]
    rows: Sequence[Var]
    keys: Sequence[Var]


class KeyTables:
    """Counts of keys for each tile of rows. Layers under one mask share them."""

    def __init__(self) -> None:
        self.nodes: list[Compute] = []
        self._loops: dict[tuple[int, Index], Index] = {}
        self._tables: dict[Expr, Value] = {}

    def visible_keys(self, hidden: Sequence[Expr], loops: Loops, origin: Origin) -> Expr:
        """From this key on, all are hidden."""
        return self._entry("max", hidden, loops, origin)

    def plain_keys(self, changed: Sequence[Expr], loops: Loops, origin: Origin) -> Expr:
        """Up to this key, none is changed."""
        return self._entry("min", changed, loops, origin)

    def _entry(self, op: Reducer, tests: Sequence[Expr], loops: Loops, origin: Origin) -> Expr:
        test = reduce(partial(apply, "logical_or"), tests)
        groups = [var for var in loops.groups if var in test.variables]
        # With the same loops for every layer, equal masks are one expression.
        at, renamed = list[Index](), dict[Var, Index]()
        for place, own in enumerate([*([var] for var in groups), loops.rows, loops.keys]):
            size = product(var.extent for var in own)
            at.append(self._loops.setdefault((place, size), loop("i", size)))
            renamed |= zip(own, unflatten(at[-1], [var.extent for var in own]), strict=True)
        test, key = expr.substitute(test, renamed), at.pop()
        position, keys = (expr.number(i).to(torch.int32) for i in (key + (op == "max"), size))
        counts = where(test, 0, position) if op == "max" else where(test, position, keys)
        by_row = fold(op, [key], counts)
        rows = product(var.extent for var in loops.rows)
        if by_row not in self._tables:
            shape = (*(var.extent for var in groups), rows)
            name = f"{origin.name}:{'visible' if op == 'max' else 'plain'}_keys"
            self._tables[by_row] = self._tabulate(op, name, shape, at, by_row, origin)
        row = flatten([*map(Index.of, loops.rows)], [var.extent for var in loops.rows])
        return self._tables[by_row][[*map(Index.of, groups), row // TILE]]

    def _tabulate(
        self, op: Reducer, name: str, shape: Shape, at: Sequence[Index], body: Expr, origin: Origin
    ) -> Value:
        """Row by row first, since a kernel with a thread group for each tile would be too small."""
        order, tiles = contiguous(len(shape)), (shape[-1] + TILE - 1) // TILE
        rows = Value(f"{name}_by_row", shape, torch.int32, order=order)
        table = Value(name, (*shape[:-1], tiles), torch.int32, order=order)

        def entry(place: Sequence[Index]) -> Expr:
            within = loop("r", TILE)
            row = smaller(place[-1] * TILE + within, shape[-1] - 1)
            return fold(op, [within], rows[[*place[:-1], row]])

        nodes = [Compute(rows, tuple(at), body, (origin,)), Compute.define(table, entry, (origin,))]
        self.nodes += (replace(node, whole=True) for node in nodes)
        return table
