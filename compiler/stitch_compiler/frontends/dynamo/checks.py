"""Takes assertions about the arguments' values out of a graph, to be made before its program runs.

A vision-language model, say, first checks that its prompt has a token for each patch of its image.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from stitch_compiler.errors import UnsupportedError
from stitch_compiler.frontends.dynamo.sizes import expression_of, reader
from stitch_compiler.frontends.dynamo.views import as_function, is_written, value_of

_ASSERT = torch.ops.aten._assert_scalar.default


@dataclass(frozen=True)
class Checks:
    function: Callable[..., Any]
    """Takes the graph's inputs and then `sizes`, and gives all that is asserted."""
    sizes: Callable[[Sequence[Any]], tuple[int, ...]]

    def hold(self, inputs: Sequence[Any]) -> bool:
        return all(self.function(*inputs, *self.sizes(inputs)))


def _is_size(node: fx.Node) -> bool:
    value = value_of(node)
    return isinstance(value, torch.SymInt) and not has_free_unbacked_symbols(value)


def split_checks(graph: fx.Graph, is_weight: Callable[[fx.Node], bool]) -> Checks | None:
    """None, and the graph is unchanged, if it has none or if they need the model's own work."""
    assertions = graph.find_nodes(op="call_function", target=_ASSERT)
    needed = set(assertions)
    for node in reversed(graph.nodes):
        if node in needed and not _is_size(node):
            needed.update(node.all_input_nodes)
    if not assertions or any(is_weight(node) or is_written(node) for node in needed):
        return None
    inputs = graph.find_nodes(op="placeholder")
    ordered = [node for node in graph.nodes if node in needed and node.op != "placeholder"]
    sizes = [*filter(_is_size, ordered)]
    try:
        read = reader(inputs, [expression_of(value_of(node)) for node in sizes])
    except UnsupportedError:
        return None

    checks = fx.Graph()
    made = {node: checks.placeholder(f"input_{n}") for n, node in enumerate(inputs + sizes)}
    for node in ordered:
        if node not in made and node.target is not _ASSERT:
            made[node] = checks.node_copy(node, made.__getitem__)
    checks.output(fx.map_arg([node.args[0] for node in assertions], made.__getitem__))
    for node in reversed(ordered):
        if not node.users:
            graph.erase_node(node)
    return Checks(as_function(checks), read)
