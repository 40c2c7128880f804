"""Sets the types that library calls compute in."""

import torch

from stitch_compiler.ir.graph import Compute, Conv, Graph, LibraryCall, Node, Value
from stitch_compiler.options import Options


def set_precision(graph: Graph, options: Options) -> None:
    for node in graph.nodes:
        if isinstance(node, Conv):
            node.tf32 = options.tf32_convolutions
    if options.precision == "fast":
        _narrow(graph)


def _narrow(graph: Graph) -> None:
    """Library calls read and write bfloat16, as under autocast. The casts fuse into neighbours."""
    nodes: list[Node] = []
    narrowed: dict[Value, Value] = {}

    def narrow(value: Value) -> Value:
        if value not in narrowed:
            narrowed[value] = Value(f"{value.name}:bfloat16", value.shape, torch.bfloat16)
            narrowed[value].role = "prepared" if value.is_constant else "temp"
            nodes.append(Compute.copy(value, narrowed[value]))
        return narrowed[value]

    for node in graph.nodes:
        if not isinstance(node, LibraryCall) or node.out.dtype != torch.float32:
            nodes.append(node)
            continue
        node.a, node.b = narrow(node.a), narrow(node.b)
        node.bias = node.bias and narrow(node.bias)
        node.residual = node.residual and narrow(node.residual)
        wide = node.out
        node.out = narrowed[wide] = Value(wide.name, wide.shape, torch.bfloat16)
        wide.name += "@float32"
        nodes += [node, Compute.copy(node.out, wide)]
    graph.nodes = nodes
