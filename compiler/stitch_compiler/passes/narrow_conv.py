"""Generates a kernel for each convolution with too few channels to fill a tensor core.

Those are first layers and depthwise ones. As plain windows they read and write any layout, and fuse
with their neighbours.
"""

import math
from collections.abc import Sequence
from typing import TypeGuard

from stitch_compiler.ir.builders import MAX_THIN, fold
from stitch_compiler.ir.expr import Expr, apply, reductions
from stitch_compiler.ir.graph import (
    Compute,
    Conv,
    Graph,
    LibraryCall,
    Node,
    Value,
    contiguous,
    loop,
)
from stitch_compiler.ir.index import Index

MAX_TAPS = 512
MAX_ONE_PIXEL = 4e6
"""Multiplications."""


def clamped(call: LibraryCall, value: Expr) -> Expr:
    if call.clamp is None:
        return value
    return (
        apply("relu", value) if call.clamp == (0, math.inf) else apply("clamp", value, *call.clamp)
    )


def finished(call: LibraryCall, value: Expr, at: Sequence[Index]) -> Expr:
    """The call's epilogue, on its sum for this position."""
    if call.bias:
        value += call.bias[[at[call.channel_dim]]]
    if call.residual:
        value += call.residual[at]
    return clamped(call, value)


def _generate(conv: Conv) -> list[Node]:
    filters, channels, *window = conv.b.shape
    # Filters last, so that one vector load serves neighbouring output channels.
    taps = Value(f"{conv.origins[0].name}:taps", (channels, *window, filters), conv.b.dtype)
    taps.role, taps.order = "prepared" if conv.b.is_constant else "temp", contiguous(taps.rank)
    reorder = Compute.define(taps, lambda at: conv.b[[at[-1], *at[:-1]]], ())
    reorder.whole = True

    def element(at: Sequence[Index]) -> Expr:
        channel, source = at[1], loop("k", channels)
        offsets = [
            loop(name, size) for name, size in zip("trs"[-len(window) :], window, strict=True)
        ]
        term = conv.sample(at, source, offsets) * taps[[source, *offsets, channel]]
        return finished(conv, fold("sum", [source, *offsets], term, window=True), at)

    node = Compute.define(conv.out, element, conv.origins)
    node.prefers_channels_last = filters != conv.groups and filters.is_multiple_of(4)
    return [reorder, node]


def is_thin(conv: Node) -> TypeGuard[Conv]:
    if not isinstance(conv, Conv):
        return False
    channels, k = conv.b.shape[1].example, conv.b.numel.example // conv.b.shape[0].example
    return channels <= MAX_THIN and k <= MAX_TAPS


def _is_one_pixel(conv: Node) -> TypeGuard[Conv]:
    if not isinstance(conv, Conv) or conv.groups != 1 or any(conv.padding):
        return False
    is_one_pixel = all(size == 1 for size in (*conv.a.shape[2:], *conv.out.shape[2:]))
    return is_one_pixel and (conv.b.numel * conv.a.shape[0]).example <= MAX_ONE_PIXEL


def _one_pixel(conv: Conv) -> Compute:
    def element(at: Sequence[Index]) -> Expr:
        k = loop("k", conv.a.shape[1])
        term = conv.a[[at[0], k, *at[2:]]] * conv.b[[at[1], k, *at[2:]]]
        return finished(conv, fold("sum", [k], term), at)

    return Compute.define(conv.out, element, conv.origins)


def reduce_one_pixel_convolutions(graph: Graph) -> None:
    """Small convolutions of one pixel, as in squeeze-and-excite, become plain reductions."""
    users = graph.users()
    new: dict[Node, list[Node]] = {}
    for conv in filter(_is_one_pixel, graph.nodes):
        new[conv] = [last := _one_pixel(conv)]
        while len(users[last.out]) == 1 and isinstance(user := users[last.out][0], Compute):
            if user.out.shape != conv.out.shape or reductions(user.body):
                break
            last = user
        last.whole = True  # or a group would go on to scale a channel, with strided accesses
    graph.replace(new)


def reduce_thin_convolutions(graph: Graph) -> None:
    graph.replace({node: _generate(node) for node in graph.nodes if is_thin(node)})
