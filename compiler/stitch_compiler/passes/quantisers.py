"""Makes one kernel of quantising an activation by rows: its producer, the scale and the codes.

A kernel has one result, and what it computes on the way is gone. But the matmul needs the scale
too. So before fusion, the kernel of the codes is told to store that as well, and to the rest of the
graph the scale is a temporary that can be fused like any other.
"""

from dataclasses import replace

from stitch_compiler.ir import expr
from stitch_compiler.ir.expr import Expr, Load, Op
from stitch_compiler.ir.graph import Compute, Graph, Node, Value
from stitch_compiler.ir.index import flatten, unflatten
from stitch_compiler.ir.quantised import WithScale
from stitch_compiler.passes.fusion import is_pointwise, tails


def _source(scale: Value, makers: dict[Value, Node]) -> Value:
    """The tensor whose largest magnitudes give the scale."""
    is_reduced = False
    while isinstance(node := makers.get(scale), Compute) and len(node.reads) == 1:
        is_magnitude = node.is_load or (isinstance(node.body, Op) and node.body.name == "abs")
        if is_reduced and not is_magnitude:
            break
        scale, is_reduced = node.reads[0], is_reduced or bool(expr.reductions(node.body))
    return scale


def _store_scale(decoder: Compute, makers: dict[Value, Node], stored: dict[Value, Value]) -> None:
    x, encoding = decoder.out, decoder.out.encoding
    if not (encoding and len(encoding.terms) == 1 and encoding.group == x.shape[-1]):
        return
    place, (term,) = encoding.codes.place, encoding.terms
    codes, scale, quantiser = place.first.value, term.first.value, makers.get(place.first.value)
    is_whole = codes.numel == x.numel and codes.shape[-1] == x.shape[-1]
    is_by_row = scale.numel * x.shape[-1] == x.numel and (scale.numel == 1 or term.strides[0] == 1)
    if not (is_whole and is_by_row and isinstance(quantiser, Compute) and scale in makers):
        return
    order = [*makers]
    if scale not in stored and not quantiser.also and order.index(scale) < order.index(codes):
        kept = stored[scale] = replace(scale)
        scale.name, scale.order = f"{scale.name}:unstored", None
        at = unflatten(flatten(quantiser.at[:-1], codes.shape[:-1]), scale.shape)
        quantiser.body = WithScale(quantiser.body, scale[at], kept[at])
        quantiser.also, quantiser.whole = (kept,), True
    if isinstance(quantiser.body, WithScale) and stored.get(scale) in quantiser.also:

        def rule(node: Expr) -> Expr:
            is_scale = isinstance(node, Load) and node.value is scale
            return replace(node, value=stored[scale]) if is_scale else node  # type: ignore[type-var]

        decoder.body = expr.rewrite(decoder.body, rule)
        x.encoding = replace(encoding, terms=(term._replace(first=stored[scale][term.first.at]),))


def store_scales(graph: Graph) -> None:
    """What follows a matmul element by element stays in its epilogue, and so in memory."""
    nodes = (node for node in graph.nodes if isinstance(node, Compute))
    decoders = [node for node in nodes if node.out.encoding and not node.decodes]
    if not decoders:
        return
    makers, stored, norms = graph.producers(), dict[Value, Value](), tails(graph)
    for decoder in decoders:
        _store_scale(decoder, makers, stored)
    for source in (_source(scale, makers) for scale in stored):
        if source in makers and is_pointwise(makers[source]) and source not in norms:
            source.order = source.order or tuple(range(source.rank))


def separate_scales(graph: Graph) -> None:
    """Where a scale's reduction did not join the kernel of the codes, as for a very long row."""
    new: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if not (isinstance(node, Compute) and isinstance(body := node.body, WithScale)):
            continue
        if all(reduction.window for reduction in expr.reductions(body.scale)):
            node.body, node.also = body.codes, ()
            new[node] = [Compute(body.target.value, body.target.at, body.scale, ()), node]
    graph.replace(new)
