"""Passes that change no arithmetic."""

from collections import Counter
from collections.abc import Container

from stitch_compiler.ir import expr
from stitch_compiler.ir.builders import matmul_as_reduction
from stitch_compiler.ir.graph import Compute, Fallback, Graph, Matmul, Node, Value
from stitch_compiler.ir.index import Size

MAX_PREPARED_MATMUL = 1e10
"""Multiplications."""


def remove_dead(graph: Graph) -> None:
    """An unused random draw stays, because later draws depend on it."""
    needed = {*graph.outputs.values(), *(v for own in graph.versions.values() for v in own)}
    kept = []
    for node in reversed(graph.nodes):
        if needed.intersection(node.writes) or (isinstance(node, Fallback) and node.is_random):
            needed.update(node.reads)
            kept.append(node)
    graph.nodes = kept[::-1]


def _uses_sizes(node: Compute) -> bool:
    indices = [index for part in expr.nodes(node.body) for index in part.indices]
    indices += [var.extent for reduction in expr.reductions(node.body) for var in reduction.over]
    return any(isinstance(a, Size) for index in (*node.out.shape, *indices) for a in index.atoms())


def mark_constants(graph: Graph) -> None:
    """What depends on weights alone moves to prepare, unless it is cheaper to make than to read.

    Prepare has no library calls, so a matmul there is generated.
    """
    patterns: dict[Value, Compute] = {}  # made from nothing, as a triangular mask is

    def is_fixed(node: Compute) -> bool:
        has_fixed_reads = all(value.is_constant or value in patterns for value in node.reads)
        return (
            node.out.role == "temp" and has_fixed_reads and not (node.decodes or _uses_sizes(node))
        )

    def move(node: Compute) -> None:
        moved = [node]
        for each in moved:
            each.out.role = "prepared"
            moved += (patterns.pop(value) for value in each.reads if value in patterns)

    for position, node in enumerate(graph.nodes):
        if isinstance(node, Matmul) and node.reads == [node.a, node.b] and node.a.is_constant:
            is_small = (node.out.numel * node.a.shape[-1]).example <= MAX_PREPARED_MATMUL
            if is_small and is_fixed(plain := matmul_as_reduction(node)):
                node = graph.nodes[position] = plain
        if isinstance(node, Compute) and is_fixed(node):
            largest = max((value.numel.example for value in node.reads), default=0)
            is_broadcast = node.is_view and node.out.numel.example > largest
            is_light = not (node.scan or expr.reductions(node.body))
            if is_light and all(value in patterns for value in node.reads):
                patterns[node.out] = node
            elif not is_broadcast:
                move(node)


def tensors(graph: Graph) -> list[Value]:
    """Every tensor that the program declares, each after the one that it views."""
    found: dict[Value, None] = {}

    def add(value: Value) -> None:
        if value.alias:
            add(value.alias.base)
        found[value] = None

    for value in (*graph.inputs, *(v for n in graph.nodes for v in (*n.reads, *n.writes))):
        add(value)
    return list(found)


def viewed_in(graph: Graph) -> set[Value]:
    return {value.alias.base for value in tensors(graph) if value.alias}


def is_own(value: Value, viewed: Container[Value], role: str = "temp") -> bool:
    """Whether it has that role, and shares its memory with no other tensor."""
    return value.role == role and not value.alias and value not in viewed


def owner(value: Value) -> Value:
    return owner(value.alias.base) if value.alias else value


def insert_early(nodes: list[Node], new: Node) -> None:
    """Right after what it reads, so that a table which layers share stands in none of them."""
    read = {*map(owner, new.reads)}
    writers = (n for n in reversed(range(len(nodes))) if read & {*map(owner, nodes[n].writes)})
    nodes.insert(next(writers, -1) + 1, new)


def name_tensors(graph: Graph) -> None:
    """Make names unique, and drop each `@suffix` that nothing makes necessary."""
    values = [value for value in tensors(graph) if not value.is_renaming]
    taken = {value.name for value in values}
    for value in values:
        plain = value.name.partition("@")[0]
        if plain not in taken and value.role != "weight" and value not in graph.inputs:
            value.name = plain
            taken.add(plain)
    seen: Counter[str] = Counter()
    for value in values:
        seen[value.name] += 1
        if seen[value.name] > 1:
            value.name += f"@{seen[value.name]}"
