"""Gives each operand of a library call or of PyTorch a place in memory, in the order it needs."""

from stitch_compiler.ir.graph import (
    Compute,
    Conv,
    Fallback,
    Graph,
    LibraryCall,
    Node,
    Order,
    Value,
    channels_last,
    contiguous,
    dense_strides,
    same_strides,
)


def library_order(call: LibraryCall, value: Value) -> Order:
    is_image = isinstance(call, Conv) and value.rank > 1
    return channels_last(value.rank) if is_image else contiguous(value.rank)


def pin_operands(graph: Graph) -> None:
    nodes: list[Node] = []
    copies: dict[tuple[Value, Order], Value] = {}

    def pin(value: Value, order: Order) -> Value:
        if value.order is None:
            value.order = order
        if same_strides(value.shape, value.strides, dense_strides(value.shape, order)):
            return value
        if (value, order) not in copies:
            copy = Value(f"{value.name}@reordered", value.shape, value.dtype, order=order)
            copy.role = "prepared" if value.is_constant else "temp"
            nodes.append(Compute.copy(value, copy))
            copies[value, order] = copy
        return copies[value, order]

    for node in graph.nodes:
        if isinstance(node, LibraryCall):
            node.out.order = library_order(node, node.out)
            node.a = pin(node.a, library_order(node, node.a))
            node.b = pin(node.b, library_order(node, node.b))
            node.bias = node.bias and pin(node.bias, contiguous(1))
            node.residual = node.residual and pin(node.residual, node.out.order)
        elif isinstance(node, Fallback):
            # The order matters to PyTorch too: a random draw fills memory from first to last.
            operands = node.operands.items()
            node.operands = {key: (pin(value, order), order) for key, (value, order) in operands}
        nodes.append(node)
    graph.nodes = nodes
