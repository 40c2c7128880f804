"""Takes the views that a graph returns out of its program, and makes them afterwards.

A generated module would trace `forward` to find them, for each new shape: that is, for each token.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import fx

from stitch_runtime import trees
from stitch_runtime.overlaps import memory


def value_of(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    return list(trees.tensors_in(value_of(node)))


def is_written(node: fx.Node) -> bool:
    return any(tensor.is_inference() or tensor._version for tensor in tensors_of(node))


def _storages(node: fx.Node) -> set[int]:
    return set(map(memory, tensors_of(node)))


def _updates_statistics(node: fx.Node) -> bool:
    """The first flag of each of these operators says so."""
    name = getattr(node.target, "__name__", "")
    flags = (each for each in (*node.args, *node.kwargs.values()) if isinstance(each, bool))
    is_norm = "batch_norm" in name or "instance_norm" in name
    return is_norm and next(flags, "instance_norm" in name)


def reveal_writes(graph: fx.Graph) -> None:
    """Has `is_written` see those through `.data`, and those to running statistics."""
    written = {s for node in graph.nodes if is_written(node) for s in _storages(node)}
    for node in filter(_updates_statistics, graph.nodes):
        operands = (tensor for each in node.all_input_nodes[1:] for tensor in tensors_of(each))
        written |= {memory(t) for t in operands if not isinstance(t, torch.nn.Parameter)}
    for node in graph.find_nodes(op="placeholder"):
        if not (is_written(node) or written.isdisjoint(_storages(node))):
            torch.autograd.graph.increment_version(tensors_of(node))


def assertions_in(graph: fx.Graph) -> list[fx.Node]:
    """Dynamo makes these of an `assert` about a tensor's value."""
    return [n for n in graph.nodes if getattr(n.target, "__name__", "").startswith("_assert_async")]


def as_function(graph: fx.Graph) -> Callable[..., Any]:
    """One that a stored trace can hold."""
    code = graph.python_code("self")
    names: dict[str, Any] = code.globals | {"__name__": None}
    exec(code.src, names)
    return partial(names["forward"], None)


def split_views(graph: fx.Graph, inputs: Sequence[fx.Node]) -> Callable[..., Any]:
    """Have the graph return what such results are views of.

    The function that is returned takes `inputs` and those results, and makes the views again. It
    also makes the graph's assertions, whose conditions become results.
    """
    output = graph.output_node()
    holders = Counter(s for node in {*inputs, *output.all_input_nodes} for s in _storages(node))
    views, results = fx.Graph(), list[fx.Node]()
    given = {node: views.placeholder(f"input_{n}") for n, node in enumerate(inputs)}
    start = views.create_node("call_function", tuple)

    @cache
    def made(node: fx.Node) -> fx.Node:
        if node in given:
            return given[node]
        shared = {storage for storage in _storages(node) if holders[storage] > 1}
        bases = [other for other in node.all_input_nodes if shared & _storages(other)]
        for base in bases:
            if value_of(base) is value_of(node):  # the operator worked in place, or did nothing
                return made(base)
        if bases:
            return views.node_copy(node, made)
        results.append(node)
        with views.inserting_before(start):
            return views.placeholder(f"result_{len(results)}")

    for node in assertions_in(graph):
        condition, message, *_ = (*fx.map_arg(node.args, made), "")
        views.call_function(torch._assert, (condition, message))
        graph.erase_node(node)
    views.output(fx.map_arg(output.args[0], made))
    views.erase_node(start)
    output.args = (tuple(results),)
    return as_function(views)
