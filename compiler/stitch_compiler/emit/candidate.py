"""Writes one candidate of a choice as a program of its own, for timing."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from stitch_compiler.emit.cuda import cuda_text
from stitch_compiler.ir.graph import Graph, Node, Value
from stitch_compiler.passes.cleanup import name_tensors, tensors
from stitch_compiler.passes.simplify import simplify
from stitch_compiler.plan import Plan


@contextmanager
def _restoring(values: Sequence[Value]) -> Iterator[None]:
    """The whole program shares these tensors."""
    before = [(value.name, value.role) for value in values]
    try:
        yield
    finally:
        for value, (name, role) in zip(values, before, strict=True):
            value.name, value.role = name, role


def candidate_text(plan: Plan, nodes: Sequence[Node], repeats: int) -> str:
    """What the nodes read becomes weights and inputs. Repeated, they overlap as in a program."""
    graph = Graph(plan.graph.sizes, [], {}, [replace(node) for node in nodes])
    values, written = tensors(graph), {value for node in nodes for value in node.writes}
    written.update(value.alias.base for value in [*written] if value.alias)
    with _restoring(values):
        for value in values:
            if value.role != "state" and not (value.alias or value in written):
                value.role = "weight" if value.is_constant else "input"
        name_tensors(graph)
        simplify(graph)
        graph.nodes *= repeats
        return cuda_text(plan.of_graph(graph), "candidate_cuda.py", ("candidate.py", "Candidate"))
