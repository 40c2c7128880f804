"""Turns products and convolutions into generated tensor-core kernels."""

from functools import reduce
from operator import add

import torch

from stitch_compiler.ir import expr
from stitch_compiler.ir.builders import fold
from stitch_compiler.ir.expr import Expr, Terms
from stitch_compiler.ir.graph import (
    Compute,
    Conv,
    Graph,
    Matmul,
    Node,
    Order,
    Value,
    channels_last,
    contiguous,
    loop,
)
from stitch_compiler.ir.index import Index, product
from stitch_compiler.options import Options
from stitch_compiler.passes import routing
from stitch_compiler.passes.direct_conv import (
    can_slide,
    count_slices,
    pooling_of,
    sliced_stencil,
    stencil,
)
from stitch_compiler.passes.narrow_conv import finished
from stitch_compiler.passes.operands import reordered
from stitch_compiler.passes.packing import Packed, Position, terms_for
from stitch_compiler.tuning.gemm_tiles import MULTIPROCESSORS

MIN_SLICE = 256
MAX_UNROLLED_SLICES = 8


def _slices(call: Matmul) -> int:
    """Into how many parts to cut a long sum, where its results alone would not fill the card."""
    depth, columns = call.a.shape[-1].constant, call.out.shape[-1].example
    if call.b.rank > 2 or depth is None or depth < 4 * MIN_SLICE:
        return 1
    tiles = -(-call.out.numel.example // columns // 128) * -(-columns // 128)
    most = min(
        depth // MIN_SLICE, MULTIPROCESSORS // tiles, max(MAX_UNROLLED_SLICES, depth // 1024)
    )
    return next((n for n in range(most, 1, -1) if depth % (64 * n) == 0), 1)


def _sliced_product(call: Matmul, terms: Terms, count: int) -> list[Node]:
    """Each slice is a group of one product, and a second kernel adds them up."""
    shape, length = call.out.shape, call.a.shape[-1] // count
    right = Packed.of(
        call.origins[0],
        "packed",
        terms,
        [Index.of(count)],
        shape[-1],
        [("k", length)],
        lambda group, n, k: call.right((), group[0] * length + k[0], n),
    )

    def part(at: Position) -> Expr:
        row = at[1:-1]
        return right.dot(
            at[:1], row, shape[:-1], at[-1], lambda k: call.a[[*row, at[0] * length + k[0]]]
        )

    def element(at: Position) -> Expr:
        if count <= MAX_UNROLLED_SLICES:  # which a norm after it can then take in
            return finished(call, reduce(add, (parts[[s, *at]] for s in range(count))), at)
        turn = loop("s", count)
        return finished(call, fold("sum", [turn], parts[[turn, *at]], window=True), at)

    parts = Value(f"{call.origins[0].name}:slices", (Index.of(count), *shape), torch.float32)
    parts.order = contiguous(parts.rank)
    product_node = Compute.define(parts, part, call.origins[:1])
    return [right.node, product_node, Compute.define(call.out, element, call.origins)]


def _product(call: Matmul, options: Options) -> list[Node]:
    # At `fast` it is generated only where it waits for memory, which hides the cost of more bits.
    terms = terms_for(call.a.dtype, is_fast=False, allows_tf32=routing.is_fast(call, options))
    if (count := _slices(call)) > 1:
        return _sliced_product(call, terms, count)
    split, is_turned = call.out.rank - 2 if call.b.rank > 2 else 0, routing.is_turned(call)
    shape = call.out.shape
    right = Packed.of(
        call.origins[0],
        "packed",
        terms,
        shape[:split],
        shape[-1 - is_turned],
        [("k", call.a.shape[-1])],
        lambda group, n, k: call.a[[*group, n, *k]] if is_turned else call.right(group, k[0], n),
    )

    def element(at: Position) -> Expr:
        group = at[:split]
        if is_turned:
            dot = right.dot(
                group, at[-1:], shape[-1:], at[-2], lambda k: call.right(group, k[0], at[-1])
            )
        else:
            dot = right.dot(
                group, at[split:-1], shape[split:-1], at[-1], lambda k: call.a[[*at[:-1], *k]]
            )
        return finished(call, dot, at)

    return [right.node, Compute.define(call.out, element, call.origins)]


def _widened(value: Value, order: Order | None) -> Compute:
    """With channels of zeros up to a multiple of 4, so that a tap is whole vectors."""
    channels = value.shape[1]
    shape = (value.shape[0], (channels + 3) // 4 * 4, *value.shape[2:])
    out = Value(f"{value.name}:widened", shape, value.dtype, order=order)
    zero = expr.constant(0, value.dtype)
    return Compute.define(out, lambda at: expr.guard([channels - 1 - at[1]], value[at], zero), ())


def _convolution(call: Conv, terms: Terms, copies: dict[Value, Value]) -> list[Node]:
    nodes, order = list[Node](), channels_last(call.a.rank)
    cuts_patches = routing.cuts_patches(call)
    has_taps = product(call.b.shape[2:]) != 1 and not cuts_patches
    if has_taps and call.groups == 1 and not call.b.shape[1].is_multiple_of(4):
        nodes += [image := _widened(call.a, order), weight := _widened(call.b, None)]
        call.a, call.b = image.out, weight.out
    elif has_taps and routing.is_planar(call.a):
        if call.a not in copies:
            nodes.append(copy := reordered(call.a, order))
            copies[call.a] = copy.out
        call.a = copies[call.a]
    filters, channels, *window = call.b.shape
    columns = filters // call.groups
    taps = list(zip("trs"[-len(window) :], window, strict=True))
    # All taps of a few channels, then the next few: neighbouring taps then meet in L1.
    inner = next((n for n in (64, 48, 32, 16) if channels.is_multiple_of(n)), channels.example)
    inner = inner if has_taps else 1 if cuts_patches else channels.example

    def source(term: Position) -> Index:
        return term[0] * inner + term[-1]

    right = Packed.of(
        call.origins[0],
        "packed",
        terms,
        [call.groups],
        columns,
        [("k", channels // inner), *taps, ("k", Index.of(inner))],
        lambda group, n, term: call.b[[group[0] * columns + n, source(term), *term[1:-1]]],
    )

    def element(at: Position) -> Expr:
        dot = right.dot(
            [at[1] // columns],
            [at[0], *at[2:]],
            [call.out.shape[0], *call.out.shape[2:]],
            at[1] % columns,
            lambda term: call.sample(at, source(term), term[1:-1]),
        )
        return finished(call, dot, at)

    return [*nodes, right.node, Compute.define(call.out, element, call.origins)]


def use_tensor_cores(graph: Graph, options: Options) -> None:
    if options.tensor_cores == "never":
        return
    always, neighbours = options.tensor_cores == "always", routing.Neighbours(graph)
    users = graph.users()
    new: dict[Node, list[Node]] = {}
    copies: dict[Value, Value] = {}
    for node in graph.nodes:
        if isinstance(node, Matmul) and (always or routing.suits_product(node, options)):
            new[node] = _product(node, options)
        if not isinstance(node, Conv):
            continue
        terms, pooling = routing.terms_of(node, options), pooling_of(node, users[node.out])
        if can_slide(node, terms) and (always or routing.suits_stencil(node, neighbours, options)):
            if (slices := count_slices(node)) > 1:
                nodes = sliced_stencil(node, terms, slices)
            else:
                nodes = stencil(node, terms, pooling)
                if pooling:
                    new[pooling[0]] = []
        elif always or routing.suits_convolution(node, neighbours, options):
            nodes = _convolution(node, terms, copies)
        else:
            continue
        new[node], kernel = nodes, nodes[-1]
        assert isinstance(kernel, Compute)
        kernel.prefers_channels_last = True
        kernel.needs_tf32 = terms == "float16" and node.a.dtype == torch.float32
    graph.replace(new)
