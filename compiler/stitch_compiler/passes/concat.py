"""Has the kernels that make the parts of a concatenation write them straight into its result."""

from stitch_compiler.ir import expr
from stitch_compiler.ir.graph import Compute, Graph, Node, Value
from stitch_compiler.ir.index import total


def _piece(node: Compute, dim: int, parts: tuple[Value, ...], position: int) -> Compute:
    part = parts[position]
    is_copy = part.dtype == node.out.dtype and part.role == "temp"
    out = Value(f"{part.name}{'@' if is_copy else ':'}part", part.shape, node.out.dtype)
    piece = Compute.define(out, lambda at: part[at].to(out.dtype), node.origins)
    piece.into = (node.out, dim, total(before.shape[dim] for before in parts[:position]))
    piece.whole = True
    return piece


def concatenate_in_place(graph: Graph) -> None:
    """Only where a part comes from a reduction. Any other concatenation fuses as a whole."""
    users = graph.users()
    reduced: set[Value] = set()  # tensors whose own kernel would hold a reduction
    nodes: list[Node] = []
    for node in graph.nodes:
        if not isinstance(node, Compute):
            nodes.append(node)
            continue
        absorbs = any(value in reduced and len(users[value]) == 1 for value in node.reads)
        if node.parts and absorbs and not node.out.is_constant:
            nodes += (_piece(node, *node.parts, n) for n in range(len(node.parts[1])))
            continue
        if node.out.order is None and (absorbs or expr.reductions(node.body)):
            reduced.add(node.out)
        nodes.append(node)
    graph.nodes = nodes
