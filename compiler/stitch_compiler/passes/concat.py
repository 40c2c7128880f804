"""Has the kernels that make the parts of a concatenation write them straight into its result."""

from collections import Counter

from stitch_compiler.ir.graph import Compute, Graph, Node, Value
from stitch_compiler.ir.index import total
from stitch_compiler.passes.fusion import tails

MAX_FUSED_PARTS = 8
Parts = tuple[int, tuple[Value, ...]]
"""A dimension, and what is joined along it."""


def _piece(node: Compute, whole: Value, dim: int, parts: tuple[Value, ...]) -> Compute:
    """Writes the last of the parts."""
    part = parts[-1]
    is_copy = part.dtype == whole.dtype and part.role == "temp"
    out = Value(f"{part.name}{'@' if is_copy else ':'}part", part.shape, whole.dtype)
    piece = Compute.define(out, lambda at: part[at].to(out.dtype), node.origins)
    piece.into = (whole, dim, total(before.shape[dim] for before in parts[:-1]))
    piece.whole = True
    return piece


def _families(graph: Graph) -> list[list[tuple[Compute, Parts]]]:
    """Concatenations that each begin with all of the one before, as a DenseNet's do."""
    flat: dict[Value, Parts] = {}
    families: dict[tuple[object, ...], list[tuple[Compute, Parts]]] = {}
    found = []
    for node in graph.nodes:
        if not (isinstance(node, Compute) and node.parts) or node.out.is_constant:
            continue
        dim, (first, *rest) = node.parts
        is_nested = first in flat and flat[first][0] == dim and first.dtype == node.out.dtype
        parts = (*(flat[first][1] if is_nested else [first]), *rest)
        flat[node.out] = (dim, parts)
        key = (dim, parts[0], node.out.dtype)
        before, (_, so_far) = families[key][-1] if key in families else (None, (0, ()))
        if not before or before.out.order or parts[: len(so_far)] != so_far:
            families[key] = []
            found.append(families[key])
        families[key].append((node, (dim, parts)))
    return found


def concatenate_in_place(graph: Graph) -> None:
    """Where one result grows, or a part comes from a reduction. Any other fuses as a whole."""
    users, reduced = graph.users(), tails(graph)
    new: dict[Node, list[Node]] = {}
    for family in _families(graph):
        last, (dim, parts) = family[-1]
        # A reduction that several parts come from, as in RoPE after a norm, can join none of them.
        heads = Counter(reduced[part] for part in parts if part in reduced)
        absorbs = any(heads[reduced[p]] == len(users[p]) == 1 for p in parts if p in reduced)
        if len(family) == 1 and not absorbs and len(parts) <= MAX_FUSED_PARTS:
            continue
        written = 0
        for node, (_, own) in family:
            new[node] = [
                _piece(node, last.out, dim, own[: n + 1]) for n in range(written, len(own))
            ]
            written = len(own)
            if node is not last:
                new[node].append(Compute.define(node.out, last.out.__getitem__, node.origins))
    graph.replace(new)
