"""Joins products that share their left operand, as a query's, a key's and a value's do."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from stitch_compiler.ir.graph import Compute, Graph, Matmul, Node, Value
from stitch_compiler.ir.index import ZERO, Index, total
from stitch_compiler.lowering.views import joined
from stitch_compiler.options import Options
from stitch_compiler.passes.fusion import is_pointwise
from stitch_compiler.passes.routing import suits_product

MAX_RESULTS = 1 << 20
"""Of one product. With more, it fills the card alone, and takes in what follows it."""
MAX_JOINED = 4


def _concatenated(parts: Sequence[Value], dim: int, call: Matmul, hint: str) -> Compute:
    shape = [*parts[0].shape]
    shape[dim] = total(part.shape[dim] for part in parts)
    out = Value(f"{call.origins[0].name}:{hint}", tuple(shape), parts[0].dtype, "prepared")
    return Compute.define(out, lambda at: joined(parts, dim, at, out.dtype), call.origins[:1])


def _slice(whole: Value, start: Index, call: Matmul) -> Compute:
    return Compute.define(call.out, lambda at: whole[[*at[:-1], at[-1] + start]], ())


def _join(calls: Sequence[Matmul]) -> tuple[list[Node], Matmul]:
    first = calls[0]
    nodes = [_concatenated([call.b for call in calls], first.filter_dim, first, "weights")]
    if biases := [call.bias for call in calls if call.bias]:
        nodes.append(_concatenated(biases, 0, first, "biases"))
    shape = (*first.out.shape[:-1], nodes[0].out.shape[first.filter_dim])
    whole = replace(
        first,
        b=nodes[0].out,
        bias=nodes[-1].out if biases else None,
        out=Value(f"{first.origins[0].name}:joined", shape, first.out.dtype),
        origins=tuple(origin for call in calls for origin in call.origins),
    )
    start = ZERO
    slices = []
    for call in calls:
        slices.append(_slice(whole.out, start, call))
        start += call.out.shape[-1]
    return [*nodes, whole, *slices], whole


def _is_epilogue(user: Node) -> bool:
    """A product of its own takes that in, and a joined one cannot."""
    return isinstance(user, Compute) and is_pointwise(user) and not user.is_load


def join_siblings(graph: Graph, options: Options) -> None:
    """Only for generated kernels: a library would need a second copy of the weights."""
    if options.tensor_cores == "never":
        return
    families: dict[tuple[object, ...], list[Matmul]] = defaultdict(list)
    users = graph.users()
    for call in graph.nodes:
        if isinstance(call, Matmul) and call.b.rank == 2 and not call.residual:
            if all(map(_is_epilogue, users[call.out])):
                continue
            is_fixed = call.b.is_constant and (not call.bias or call.bias.is_constant)
            is_small = call.out.numel.example <= MAX_RESULTS and call.out.role == "temp"
            if is_fixed and is_small and call.out.shape[-1].is_multiple_of(4):
                families[call.a, call.transposed, call.clamp, not call.bias].append(call)
    new: dict[Node, list[Node]] = {}
    for calls in families.values():
        if 1 < len(calls) <= MAX_JOINED:
            nodes, whole = _join(calls)
            if suits_product(whole, options):
                new |= {call: [] for call in calls} | {calls[0]: nodes}
    if new:  # each family's weights are now needed where its first member stood
        graph.nodes.sort(key=lambda node: not all(value.is_constant for value in node.writes))
    graph.replace(new)
