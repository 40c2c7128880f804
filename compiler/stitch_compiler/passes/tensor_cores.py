"""Generates tensor-core kernels for the products and convolutions that a library would do slower.

cuBLASLt runs float32 products without tensor cores, at under a third of a split product's speed.
Convolutions are about as fast either way, so they move only where that saves a pass over memory,
or where their shape suits cuDNN badly.
"""

from collections.abc import Mapping, Sequence

import torch

from stitch_compiler.ir import expr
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
from stitch_compiler.lowering.rows import fold
from stitch_compiler.options import Options
from stitch_compiler.passes.direct_conv import finished, is_thin
from stitch_compiler.passes.fusion import is_pointwise
from stitch_compiler.passes.operands import reordered
from stitch_compiler.passes.packing import Packed, Position, terms_for

MIN_PRODUCT = 1e8
"""Multiplications. Below this, the time to launch is most of the time."""
WIDE = 3840
"""Columns that give every multiprocessor a tile, however few the rows."""
MIN_SECONDS = 15e-6
MIN_TILES = 100
MIN_THIN = 2e8
"""Multiplications, from which a first layer is faster on tensor cores than as a plain window."""
MIN_SLICE = 1024
_MULTIPLICATIONS_PER_SECOND, _BYTES_PER_SECOND = 1.5e14, 3.5e12


def _is_turned(call: Matmul) -> bool:
    """Whether to pack the left operand instead, since that one never changes."""
    return call.b.rank > 2 and call.a.is_constant and not call.b.is_constant


def _suits_product(call: Matmul, options: Options) -> bool:
    if call.a.dtype != torch.float32 or options.precision == "fast" or options.tf32_products:
        return False
    depth, columns = call.a.shape[-1].example, call.out.shape[-1].example
    rows = (call.a.shape[-2] if call.b.rank > 2 else call.a.numel // call.a.shape[-1]).example
    if _is_turned(call):
        rows, columns = columns, rows
    least = 256  # to repay packing in each call
    if call.b.is_constant or _is_turned(call):
        least = 4 if columns >= WIDE else 48
    return (
        rows >= least
        and min(depth, columns) >= 16
        and call.out.numel.example * depth >= MIN_PRODUCT
    )


def _slices(call: Matmul) -> int:
    """Into how many parts to cut a long sum, where its results alone would not fill the card."""
    depth, columns = call.a.shape[-1].constant, call.out.shape[-1].example
    if call.b.rank > 2 or depth is None or depth < 4 * MIN_SLICE:
        return 1
    tiles = -(-call.out.numel.example // columns // 128) * -(-columns // 128)
    most = min(depth // MIN_SLICE, 132 // tiles)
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
        turn = loop("s", count)
        return finished(call, fold("sum", [turn], parts[[turn, *at]], window=True), at)

    parts = Value(f"{call.origins[0].name}:slices", (Index.of(count), *shape), torch.float32)
    parts.order = contiguous(parts.rank)
    product_node = Compute.define(parts, part, call.origins[:1])
    return [right.node, product_node, Compute.define(call.out, element, call.origins)]


def _product(call: Matmul, options: Options) -> list[Node]:
    terms = terms_for(call.a.dtype, is_fast=options.precision == "fast", allows_tf32=False)
    if (count := _slices(call)) > 1:
        return _sliced_product(call, terms, count)
    split, is_turned = call.out.rank - 2 if call.b.rank > 2 else 0, _is_turned(call)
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


class _Neighbours:
    def __init__(self, graph: Graph) -> None:
        self._producers: Mapping[Value, Node] = graph.producers()
        self._users: Mapping[Value, Sequence[Node]] = graph.users()

    def has_prologue(self, call: Conv) -> bool:
        """Whether cuDNN would need a kernel before it, for the layout or for an activation."""
        source = self._producers.get(call.a)
        if isinstance(source, Compute) and not source.parts and not expr.reductions(source.body):
            return not source.is_view and len(self._users[call.a]) == 1
        return call.a.order not in (None, channels_last(call.a.rank))

    def is_pooled(self, call: Conv) -> bool:
        """Whether pooling follows that a plain window would take in, and so never store."""
        value = call.out
        while len(users := self._users[value]) == 1 and isinstance(user := users[0], Compute):
            if found := expr.reductions(user.body):
                reads = user.out.numel * product(var.extent for var in found[0].over)
                return found[0].window and reads.example <= value.numel.example
            value = user.out
        return False

    def has_epilogue(self, call: Conv) -> bool:
        """Whether it would need one after it, which no reduction would do in passing."""
        value, works = call.out, False
        while len(users := self._users[value]) == 1 and isinstance(user := users[0], Compute):
            if expr.reductions(user.body) or user.scan:
                return False
            is_copy = user.out.shape == value.shape and user.body is value[user.at]
            works |= not is_copy or user.out.order not in (None, channels_last(value.rank))
            value = user.out
        works |= len(users) > 1 and all(map(is_pointwise, users))
        return works and not any(map(is_thin, users))


def _terms(call: Conv, options: Options) -> Terms:
    is_fast = options.precision == "fast"
    return terms_for(call.a.dtype, is_fast=is_fast, allows_tf32=options.tf32_convolutions)


def _suits_convolution(call: Conv, neighbours: _Neighbours, options: Options) -> bool:
    filters, depth = call.b.shape[0].example, (call.b.numel // call.b.shape[0]).example
    columns, rows = filters // call.groups.example, call.out.numel.example // filters
    moved = (call.a.numel + call.out.numel).example * call.a.dtype.itemsize
    seconds = max(rows * filters * depth / _MULTIPLICATIONS_PER_SECOND, moved / _BYTES_PER_SECOND)
    tiles = rows // 128 * -(-columns // 256) * call.groups.example
    if call.groups != 1 and not is_thin(call):
        return True  # channels-last, cuDNN launches a slow kernel for each group
    if is_thin(call) and not neighbours.is_pooled(call):
        return depth >= 24 and columns >= 16 and rows * filters * depth >= MIN_THIN
    if _terms(call, options) == "split" and not is_thin(call):  # cuDNN would use no tensor cores
        return columns >= 16 and rows * filters * depth >= MIN_PRODUCT and rows >= 256
    if seconds < MIN_SECONDS or tiles < MIN_TILES or columns < 8:
        return False
    if is_thin(call):
        return depth >= 48 and columns >= 16
    if depth == call.b.shape[1].example:
        return neighbours.has_prologue(call) or neighbours.has_epilogue(call)
    suits_cudnn = 48 < columns < 256 and call.b.shape[1].example >= 32 and call.a.rank < 5
    return not suits_cudnn or neighbours.has_epilogue(call)


def _widened(value: Value, order: Order | None) -> Compute:
    """With channels of zeros up to a multiple of 4, so that a tap is whole vectors."""
    channels = value.shape[1]
    shape = (value.shape[0], (channels + 3) // 4 * 4, *value.shape[2:])
    out = Value(f"{value.name}:widened", shape, value.dtype, order=order)
    zero = expr.constant(0, value.dtype)
    return Compute.define(out, lambda at: expr.guard([channels - 1 - at[1]], value[at], zero), ())


def _convolution(call: Conv, options: Options, copies: dict[Value, Value]) -> list[Node]:
    nodes, order = list[Node](), channels_last(call.a.rank)
    has_taps = product(call.b.shape[2:]) != 1
    if has_taps and call.groups == 1 and not call.b.shape[1].is_multiple_of(4):
        nodes += [image := _widened(call.a, order), weight := _widened(call.b, None)]
        call.a, call.b = image.out, weight.out
    elif has_taps and call.a.order not in (None, order):
        if call.a not in copies:
            nodes.append(copy := reordered(call.a, order))
            copies[call.a] = copy.out
        call.a = copies[call.a]
    filters, channels, *window = call.b.shape
    columns = filters // call.groups
    taps = list(zip("trs"[-len(window) :], window, strict=True))
    # All taps of a few channels, then the next few: neighbouring taps then meet in L1.
    inner = next((n for n in (64, 48, 32, 16) if channels.is_multiple_of(n)), channels.example)
    inner = inner if has_taps else channels.example

    def source(term: Position) -> Index:
        return term[0] * inner + term[-1]

    right = Packed.of(
        call.origins[0],
        "packed",
        _terms(call, options),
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

    node = Compute.define(call.out, element, call.origins)
    node.prefers_channels_last = True
    node.needs_tf32 = right.terms == "float16" and call.a.dtype == torch.float32
    return [*nodes, right.node, node]


def use_tensor_cores(graph: Graph, options: Options) -> None:
    if options.tensor_cores == "never":
        return
    always, neighbours = options.tensor_cores == "always", _Neighbours(graph)
    new: dict[Node, list[Node]] = {}
    copies: dict[Value, Value] = {}
    for node in graph.nodes:
        if isinstance(node, Matmul) and (always or _suits_product(node, options)):
            new[node] = _product(node, options)
        elif isinstance(node, Conv) and (always or _suits_convolution(node, neighbours, options)):
            new[node] = _convolution(node, options, copies)
    graph.replace(new)
