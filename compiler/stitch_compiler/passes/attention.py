"""Joins a matmul, whatever is done to its scores, and a second matmul into one kernel.

It matches arithmetic, so attention written by hand and `scaled_dot_product_attention` are one case,
with any mask, bias or cap, and with or without a softmax.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from stitch_compiler.ir import expr
from stitch_compiler.ir.builders import fold
from stitch_compiler.ir.contractions import Attention, Weights
from stitch_compiler.ir.expr import Const, Expr, Load, Op, apply, where
from stitch_compiler.ir.graph import Compute, Graph, Matmul, Node, Value, loop
from stitch_compiler.ir.index import Index, smaller
from stitch_compiler.options import Options
from stitch_compiler.passes.packing import Packed, Position, mma_precision

TILE = 64
MAX_HEAD, MAX_TMA_HEAD = 128, 256
MIN_ROWS = 16
"""With fewer queries, as when decoding, packing the keys costs more than the scores do."""
MIN_SCORES = 1 << 15
_ROUNDINGS = ("as_float16", "as_bfloat16")


@dataclass(frozen=True)
class _Chain:
    """What lies between two matmuls."""

    first: Matmul
    steps: dict[Value, Compute]

    def element(self, value: Value, at: Sequence[Index]) -> Expr:
        """In terms of the first matmul or of a softmax, whichever is nearer."""
        node = self.steps.get(value)
        if node is None or node.softmax:
            return value[at]

        def rule(part: Expr) -> Expr:
            if isinstance(part, Load) and part.value in self.steps:
                return self.element(part.value, part.at)
            return part.args[0] if isinstance(part, Op) and part.name in _ROUNDINGS else part

        return expr.rewrite(node.element(at), rule)


def _trace(
    second: Matmul, producers: Mapping[Value, Node], users: Mapping[Value, Sequence[Node]]
) -> _Chain | None:
    firsts: set[Matmul] = set()
    steps: dict[Value, Compute] = {}
    known: dict[Value, bool] = {}

    def leads_to_matmul(value: Value, depth: int) -> bool:
        node = producers.get(value)
        if value in known or value.numel != second.a.numel or value.role != "temp" or depth > 32:
            return known.get(value, False)
        known[value] = isinstance(node, Matmul) and node.b.rank > 2
        if isinstance(node, Matmul) and known[value]:
            firsts.add(node)
        elif isinstance(node, Compute) and not node.whole:
            is_plain = not any(
                isinstance(p, expr.Reduce) or getattr(p, "picks", ()) for p in expr.nodes(node.body)
            )
            sources = [node.softmax.source] if node.softmax else node.reads * is_plain
            if sum(leads_to_matmul(source, depth + 1) for source in sources):
                known[value], steps[value] = True, node
        return known[value]

    if not leads_to_matmul(second.a, 0) or len(firsts) != 1:
        return None
    (first,) = firsts
    softmaxes = [node.origins for node in steps.values() if node.softmax]
    is_private = all(
        user is second
        or (isinstance(user, Compute) and (user.out in steps or user.origins in softmaxes))
        for value in (first.out, *steps)
        for user in users[value]
    )
    return _Chain(first, steps) if is_private and len(softmaxes) <= 1 else None


def _only_load(root: Expr, values: Sequence[Value], key: Index, dim: int = -1) -> Load | None:
    """The one load of any of the values, if it runs along `dim` as the key does."""
    found = [load for load in expr.loads(root) if load.value in values]
    if len(found) != 1 or found[0].at[dim] != key:
        return None
    others = (i for d, i in enumerate(found[0].at) if d != dim % len(found[0].at))
    fits = found[0].value.shape[dim] == next(iter(key.variables)).extent
    return found[0] if fits and all(key.variables.isdisjoint(i.variables) for i in others) else None


def _forced(score: Expr, masked: Expr, value: float) -> float | None:
    """The score where `masked` has this value, if nothing else matters then."""
    match score:
        case _ if score is masked:
            return value
        case Op("relu", (inner,)) if (known := _forced(inner, masked, value)) is not None:
            return max(known, 0)
        case Op("mul" | "div", (inner, Const(factor))) if 0 < factor < math.inf:
            return known if (known := _forced(inner, masked, value)) in (0, -math.inf) else None
    return None


def _hidden(score: Expr, logit: Load, nothing: float) -> Expr | None:
    """A condition, free of the logit, under which a score is `nothing`."""
    for part in expr.nodes(score):
        if isinstance(part, Op) and part.name == "where" and logit not in expr.loads(part.args[0]):
            condition, *choices = part.args
            for choice, test in zip(
                choices, (condition, apply("logical_not", condition)), strict=True
            ):
                if isinstance(choice, Const) and _forced(score, part, choice.value) == nothing:
                    return test
    return None


def _visible_keys(second: Matmul, at: Position, key: Index, hidden: Expr) -> tuple[Compute, Expr]:
    """A table of how many keys each tile of rows can see, and this row's entry in it."""
    *group, row = at
    rows = second.out.shape[-2]
    varying = [index for index in group if index.variables & hidden.variables]
    shape = (
        *(var.extent for index in varying for var in index.variables),
        (rows + TILE - 1) // TILE,
    )
    out = Value(f"{second.origins[0].name}:visible_keys", shape, torch.int32)

    def element(place: Position) -> Expr:
        within = loop("r", TILE)
        values = [*place[:-1], smaller(place[-1] * TILE + within, rows - 1)]
        moved = {
            var: new
            for old, new in zip([*varying, row], values, strict=True)
            for var in old.variables
        }
        count = where(expr.substitute(hidden, moved), 0, expr.number(key + 1).to(torch.int32))
        return fold("max", [within, key], count)

    table = Compute.define(out, element, second.origins)
    table.whole = True
    return table, out[[*varying, row // TILE]]


def _suits(first: Matmul, second: Matmul, options: Options) -> bool:
    heads = (first.a.shape[-1].constant, second.out.shape[-1].constant)
    has_tma = options.hopper_sms and first.a.dtype.itemsize == 2
    needs_no_packing = bool(has_tma and second.a.shape[-1].constant)  # see `ShortAttention`
    is_large = needs_no_packing or second.a.numel.example >= MIN_SCORES
    is_large &= second.out.shape[-2].example >= MIN_ROWS
    most = MAX_TMA_HEAD if has_tma else MAX_HEAD
    fits = all(size and size <= most for size in heads) and second.a.shape[-2] != 1
    return fits and (is_large or options.tensor_cores == "always")


@dataclass(frozen=True)
class Pattern:
    """An attention, in terms of the loops of `node`, which makes its result and has no body yet."""

    first: Matmul
    second: Matmul
    node: Compute
    key: Index
    logit: Load
    score: Expr
    weights: Weights


def _pattern(chain: _Chain, second: Matmul) -> Pattern | None:
    first = chain.first
    weights: Weights = "scores"
    between = (origin for step in chain.steps.values() for origin in step.origins)
    origins = dict.fromkeys([*first.origins, *between, *second.origins])
    node = Compute.define(second.out, lambda _: expr.constant(0, torch.float32), origins)
    (*group, row, _), key, node.lead = node.at, loop("key", second.a.shape[-1]), first.origins[0]
    score = chain.element(second.a, [*group, row, key])
    softmax = next((step for step in chain.steps.values() if step.softmax), None)
    if softmax and softmax.softmax:
        if score is not _only_load(score, [softmax.out], key, softmax.softmax.dim):
            return None
        assert isinstance(score, Load)
        score = chain.element(softmax.softmax.source, score.at)
        weights = "safe_softmax" if softmax.softmax.is_safe else "softmax"
    logit = _only_load(score, [first.out], key)
    if logit is None or any(row.variables & index.variables for index in logit.at[:-2]):
        return None
    if any(
        isinstance(part, expr.Guard) and logit in expr.loads(part) for part in expr.nodes(score)
    ):
        return None
    return Pattern(first, second, node, key, logit, score, weights)


def patterns(graph: Graph, suits: Callable[[Matmul, Matmul], bool]) -> Iterator[Pattern]:
    """Each attention whose two matmuls pass the test. No two share a matmul."""
    producers, users, taken = graph.producers(), graph.users(), set[Matmul]()
    for node in graph.nodes:
        if isinstance(node, Matmul) and node.b.rank > 2 and not node.out.is_constant:
            chain = _trace(node, producers, users)
            has_keys = node.a.shape[-1] != 1
            if chain and chain.first not in taken and has_keys and suits(chain.first, node):
                taken.add(node)
                yield from filter(None, [_pattern(chain, node)])


def _joined(found: Pattern, options: Options) -> list[Node]:
    first, second, node, key = found.first, found.second, found.node, found.key
    (*groups, rows, columns), keys = second.out.shape, second.a.shape[-1]
    (*group, row, column), logit, score = node.at, found.logit, found.score

    def key_of(other: Position, n: Index, at_k: Position) -> Expr:
        moved = {var: new for old, new in zip(group, other, strict=True) for var in old.variables}
        return first.right([i.substitute(moved) for i in logit.at[:-2]], at_k[0], n)

    precision = mma_precision(first.a.dtype, is_fast=options.rounds_to_bfloat16, allows_tf32=False)
    origin = first.origins[0]
    k = Packed.of(origin, "keys", precision, groups, keys, [("d", first.a.shape[-1])], key_of)
    v = Packed.of(
        origin,
        "values",
        precision,
        groups,
        columns,
        [("key", keys)],
        lambda other, n, at_k: second.right(other, at_k[0], n),
    )
    gemm = k.gemm(group, [row], [rows], key, lambda d: first.a[[*logit.at[:-1], *d]])
    whole = expr.swap(score, logit, gemm)
    weighted = v.gemm(
        group,
        [row],
        [rows],
        column,
        lambda at: expr.substitute(whole, dict.fromkeys(key.variables, at[0])),
    )
    nodes: list[Node] = [k.node, v.node]
    visible_keys = expr.number(keys)
    if hidden := _hidden(score, logit, 0 if found.weights == "scores" else -math.inf):
        table, visible_keys = _visible_keys(second, [*group, row], key, hidden)
        nodes.append(table)
    node.body = weighted.to_kind(Attention, weights=found.weights, visible_keys=visible_keys)
    return [*nodes, node]


def join_attention(graph: Graph, options: Options) -> None:
    if options.tensor_cores != "never":
        found = patterns(graph, partial(_suits, options=options))
        graph.replace({each.second: _joined(each, options) for each in found})
