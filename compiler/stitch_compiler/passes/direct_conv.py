"""Generates a kernel for each convolution with too few channels to fill a tensor core.

Those are first layers and depthwise ones. As plain windows they read and write any layout, and fuse
with their neighbours.
"""

import math
from collections.abc import Sequence
from typing import TypeGuard

from stitch_compiler.ir.expr import Expr, apply, guard, within
from stitch_compiler.ir.graph import Compute, Conv, Graph, Node, Value, contiguous, loop
from stitch_compiler.ir.index import Index
from stitch_compiler.lowering.reductions import fold, neutral

MAX_CHANNELS = 7
MAX_TAPS = 512


def _clamped(value: Expr, limits: tuple[float, float] | None) -> Expr:
    if limits is None:
        return value
    return apply("relu", value) if limits == (0, math.inf) else apply("clamp", value, *limits)


def _generate(conv: Conv) -> list[Node]:
    x, (filters, channels, *window) = conv.a, conv.b.shape
    filters_per_group = filters // (x.shape[1] // channels)
    # Filters last, so that one vector load serves neighbouring output channels.
    taps = Value(f"{conv.origins[0].name}:taps", (channels, *window, filters), conv.b.dtype)
    taps.role, taps.order = "prepared" if conv.b.is_constant else "temp", contiguous(taps.rank)
    reorder = Compute.define(taps, lambda at: conv.b[[at[-1], *at[:-1]]], ())
    reorder.whole = True

    def element(at: Sequence[Index]) -> Expr:
        batch, channel, *pixel = at
        source = loop("k", channels)
        offsets = [
            loop(name, size) for name, size in zip("trs"[-len(window) :], window, strict=True)
        ]
        geometry = zip(pixel, offsets, conv.stride, conv.dilation, conv.padding, strict=True)
        inner = [i * step + offset * gap - pad for i, offset, step, gap, pad in geometry]
        tests = [test for i, n in zip(inner, x.shape[2:], strict=True) for test in within(i, n)]
        sample = x[[batch, channel // filters_per_group * channels + source, *inner]]
        term = (
            guard(tests, sample, neutral("sum", sample.dtype)) * taps[[source, *offsets, channel]]
        )
        value = fold("sum", [source, *offsets], term, window=True)
        if conv.bias:
            value += conv.bias[[channel]]
        if conv.residual:
            value += conv.residual[at]
        return _clamped(value, conv.clamp)

    node = Compute.define(conv.out, element, conv.origins)
    node.prefers_channels_last = filters_per_group != 1 and filters.is_multiple_of(4)
    return [reorder, node]


def is_thin(conv: Node) -> TypeGuard[Conv]:
    if not isinstance(conv, Conv):
        return False
    channels, depth = conv.b.shape[1].example, conv.b.numel.example // conv.b.shape[0].example
    return channels <= MAX_CHANNELS and depth <= MAX_TAPS


def generate_thin_convolutions(graph: Graph) -> None:
    graph.nodes = [
        new for node in graph.nodes for new in (_generate(node) if is_thin(node) else [node])
    ]
