"""Puts each operand of a library call, a stem or PyTorch in memory, in the order it needs."""

from collections.abc import Sequence
from dataclasses import replace

from stitch_compiler.ir.expr import Expr, swap
from stitch_compiler.ir.graph import (
    Compute,
    Conv,
    Fallback,
    Graph,
    LibraryCall,
    Node,
    Order,
    Recurrence,
    Value,
    channels_last,
    contiguous,
    dense_strides,
    same_strides,
)
from stitch_compiler.ir.index import Index
from stitch_compiler.ir.stem import stem_of
from stitch_compiler.passes.narrow_conv import finished


def library_order(call: LibraryCall, value: Value) -> Order:
    is_image = isinstance(call, Conv) and value.rank > 1
    return channels_last(value.rank) if is_image else contiguous(value.rank)


def reordered(value: Value, order: Order) -> Compute:
    copy = Value(f"{value.name}@reordered", value.shape, value.dtype, order=order)
    copy.role = "prepared" if value.is_constant else "temp"
    return Compute.copy(value, copy)


def pad_evenly(graph: Graph) -> None:
    """cuDNN pads both ends of an axis alike. Where they differ, it makes more, and some is cut."""
    new: dict[Node, list[Node]] = {}
    for conv in (node for node in graph.nodes if isinstance(node, Conv)):
        margins, starts, sizes = [], [], []
        axes = (conv.a.shape[2:], conv.b.shape[2:], conv.out.shape[2:])
        for given, taps, wanted, step, pad, gap in zip(
            *axes, conv.stride, conv.padding, conv.dilation, strict=True
        ):
            span = (taps - 1) * gap + 1
            margin = max(0, pad, ((wanted - 1) * step + span - given - pad).example)
            margins.append(margin)
            starts.append(margin - pad)  # only a stride of 1 is ever padded unevenly
            sizes.append((given + 2 * margin - span) // step + 1)
        if any(starts) or any(a.example != b.example for a, b in zip(sizes, axes[2], strict=True)):
            new[conv] = _cut(conv, margins, starts, sizes)
    graph.replace(new)


def _cut(conv: Conv, margins: list[int], starts: list[int], sizes: list[Index]) -> list[Node]:
    more = Value(f"{conv.origins[0].name}:uncut", (*conv.out.shape[:2], *sizes), conv.out.dtype)

    def element(at: Sequence[Index]) -> Expr:
        pixel = [i + start for i, start in zip(at[2:], starts, strict=True)]
        return finished(conv, more[[*at[:2], *pixel]], at)

    bare = replace(conv, out=more, padding=tuple(margins), bias=None, residual=None, clamp=None)
    bare.wanted = tuple(zip(starts, conv.out.shape[2:], strict=True))
    return [bare, Compute.define(conv.out, element, conv.origins)]


def pin_operands(graph: Graph) -> None:
    nodes: list[Node] = []
    copies: dict[tuple[Value, Order], Value] = {}

    def pin(value: Value, order: Order) -> Value:
        if value.order is None:
            value.order = order
        if same_strides(value.shape, value.strides, dense_strides(value.shape, order)):
            return value
        if (value, order) not in copies:
            nodes.append(copy := reordered(value, order))
            copies[value, order] = copy.out
        return copies[value, order]

    for node in graph.nodes:
        if isinstance(node, LibraryCall):
            node.out.order = library_order(node, node.out)
            node.a = pin(node.a, library_order(node, node.a))
            node.b = pin(node.b, library_order(node, node.b))
            node.bias = node.bias and pin(node.bias, contiguous(1))
            node.residual = node.residual and pin(node.residual, node.out.order)
        elif isinstance(node, Recurrence):
            node.operands = [pin(value, contiguous(value.rank)) for value in node.operands]
            for value in node.writes:
                value.order = contiguous(value.rank)
        elif isinstance(node, Fallback):
            # The order matters to PyTorch too: a random draw fills memory from first to last.
            operands = node.operands.items()
            node.operands = {key: (pin(value, order), order) for key, (value, order) in operands}
        elif stem := stem_of(node):
            image = pin(stem.image.value, channels_last(4))
            node.body = swap(node.body, stem.image, image[stem.image.at])
        nodes.append(node)
    graph.nodes = nodes
