"""Has the kernels that make the parts of a concatenation write them straight into its result."""

from collections import Counter

from stitch_compiler.ir import expr
from stitch_compiler.ir.contractions import Convolution, Gemm, contractions
from stitch_compiler.ir.graph import Compute, Conv, Graph, Node, Value
from stitch_compiler.ir.in_place import VECTOR
from stitch_compiler.ir.index import total
from stitch_compiler.ir.stem import stem_of
from stitch_compiler.passes.cleanup import is_own, viewed_in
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


def _convolves(node: Node, image: Value) -> bool:
    if not isinstance(node, Compute):
        return isinstance(node, Conv)
    found = (dot for dot in contractions(node.body) if isinstance(dot, Convolution))
    return any(load.value is image for dot in found for load in expr.loads(dot.body))


def _takes_strides(node: Node | None) -> bool:
    """Whether it is a kernel that finds every element by its own index arithmetic."""
    if not isinstance(node, Compute) or node.also or isinstance(node.body, expr.Store):
        return False
    dots = contractions(node.body)
    return not stem_of(node) and all(isinstance(dot, Convolution | Gemm) for dot in dots)


def concatenate_in_place(graph: Graph) -> None:
    """Where one result grows, a part comes from a reduction, or a skip connection is convolved.

    Any other fuses as a whole.
    """
    users, reduced = graph.users(), tails(graph)
    new: dict[Node, list[Node]] = {}
    for family in _families(graph):
        last, (dim, parts) = family[-1]
        # A reduction that several parts come from, as in RoPE after a norm, can join none of them.
        heads = Counter(reduced[part] for part in parts if part in reduced)
        absorbs = any(heads[reduced[p]] == len(users[p]) == 1 for p in parts if p in reduced)
        skips = [p for p in parts if p in reduced and all(map(_takes_strides, users[p]))]
        is_stored = any(_convolves(user, last.out) for user in users[last.out])
        absorbs |= is_stored and len({reduced[p] for p in skips}) >= max(len(parts) - 1, 1)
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


def store_parts_once(graph: Graph) -> None:
    """A part that others read too, such as a skip connection, lives in the result: no copy."""
    users, makers, viewed = graph.users(), graph.producers(), viewed_in(graph)
    rivals = (each for choice in graph.choices.values() for each in choice.candidates.values())
    for rival in (node for each in rivals for node in each.nodes if not _takes_strides(node)):
        viewed.update(rival.reads, rival.writes)  # it may yet be timed on these
    new: dict[Node, list[Node]] = {}
    for piece in graph.nodes:
        if not (isinstance(piece, Compute) and piece.into and piece.is_view):
            continue
        (part,), whole, place = piece.reads, piece.into[0], piece.out
        is_copy = piece.body is part[piece.at] and part.shape == place.shape
        is_free = is_own(part, viewed) and is_own(whole, ()) and part.order == whole.order
        if not (is_copy and is_free and all(map(_takes_strides, (makers.get(part), *users[part])))):
            continue
        steps = (step for step in (place.start, *place.strides) if step != 1)
        if all(step.is_multiple_of(VECTOR) for step in steps):
            part.alias, new[piece] = place.alias, []
    graph.replace(new)
