"""Joins matmuls that share their left operand, as a query's, a key's and a value's do.

Convolutions are joined too, such as those that begin the branches of an Inception module.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from stitch_compiler.ir.builders import joined
from stitch_compiler.ir.graph import Compute, Conv, Graph, LibraryCall, Matmul, Node, Value
from stitch_compiler.ir.index import ZERO, Index, total
from stitch_compiler.options import Options
from stitch_compiler.passes.fusion import is_pointwise
from stitch_compiler.passes.routing import suits_gemm

MAX_RESULTS = 1 << 20
"""Of one matmul. With more, it fills the GPU alone, and takes in what follows it."""
MAX_JOINED = 4


def _concatenated(parts: Sequence[Value], dim: int, call: LibraryCall, hint: str) -> Compute:
    shape = [*parts[0].shape]
    shape[dim] = total(part.shape[dim] for part in parts)
    out = Value(f"{call.origins[0].name}:{hint}", tuple(shape), parts[0].dtype, "prepared")
    return Compute.define(out, lambda at: joined(parts, dim, at, out.dtype), call.origins[:1])


def _slice(whole: Value, start: Index, call: LibraryCall) -> Compute:
    dim = call.channel_dim
    return Compute.define(
        call.out, lambda at: whole[[*at[:dim], at[dim] + start, *at[dim + 1 :]]], ()
    )


def _join(calls: Sequence[Conv | Matmul]) -> tuple[list[Node], Conv | Matmul]:
    first, dim = calls[0], calls[0].channel_dim
    nodes = [_concatenated([call.b for call in calls], first.filter_dim, first, "weights")]
    if biases := [call.bias for call in calls if call.bias]:
        nodes.append(_concatenated(biases, 0, first, "biases"))
    channels = nodes[0].out.shape[first.filter_dim]
    shape = (*first.out.shape[:dim], channels, *first.out.shape[dim + 1 :])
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
        start += call.out.shape[dim]
    return [*nodes, whole, *slices], whole


def _is_epilogue(user: Node) -> bool:
    """A GEMM of its own takes that in, and a joined one cannot."""
    return isinstance(user, Compute) and is_pointwise(user) and not user.is_load


def _kind(call: Conv | Matmul, users: Sequence[Node]) -> tuple[object, ...] | None:
    """Equal for calls that can be joined. None if this one is better off alone."""
    is_fixed = call.b.is_constant and (not call.bias or call.bias.is_constant)
    has_vectors = call.out.shape[call.channel_dim].is_multiple_of(4)
    if call.residual or call.out.role != "temp" or not (is_fixed and has_vectors):
        return None
    shared = (call.a, call.clamp, not call.bias)
    if isinstance(call, Conv):
        geometry = (call.b.shape[1:], call.out.shape[2:], call.stride, call.padding, call.dilation)
        is_inner = all(isinstance(user, Conv) and user.a is call.out for user in users)
        return (*shared, *geometry) if is_inner and call.groups == 1 else None
    is_small = call.b.rank == 2 and call.out.numel.example <= MAX_RESULTS
    return (*shared, call.transposed) if is_small and not all(map(_is_epilogue, users)) else None


def join_siblings(graph: Graph, options: Options) -> None:
    """Matmuls only for generated kernels: a library would need a second copy of the weights."""
    if options.tensor_cores == "never":
        return
    families: dict[tuple[object, ...], list[Conv | Matmul]] = defaultdict(list)
    users = graph.users()
    for call in graph.nodes:
        if isinstance(call, Conv | Matmul) and (kind := _kind(call, users[call.out])):
            families[kind].append(call)
    new: dict[Node, list[Node]] = {}
    for calls in families.values():
        if 1 < len(calls) <= MAX_JOINED:
            nodes, whole = _join(calls)
            if isinstance(whole, Conv) or suits_gemm(whole, options):
                new |= {call: [] for call in calls} | {calls[0]: nodes}
    if new:  # each family's weights are now needed where its first member stood
        graph.nodes.sort(key=lambda node: not all(value.is_constant for value in node.writes))
    graph.replace(new)
