"""Decides which products and convolutions a generated kernel runs faster than a library.

cuBLASLt runs float32 products without tensor cores, at under a third of a split product's speed.
Convolutions are about as fast either way, so they move only where that saves a pass over memory,
or where their shape suits cuDNN badly.
"""

from collections.abc import Mapping, Sequence

import torch

from stitch_compiler.ir import expr
from stitch_compiler.ir.expr import Terms
from stitch_compiler.ir.graph import Compute, Conv, Graph, Matmul, Node, Value, channels_last
from stitch_compiler.ir.index import product
from stitch_compiler.options import Options
from stitch_compiler.passes.direct_conv import is_thin
from stitch_compiler.passes.fusion import is_pointwise
from stitch_compiler.passes.packing import terms_for

MIN_PRODUCT = 1e8
"""Multiplications. Below this, the time to launch is most of the time."""
MIN_MATMUL = 3e7
WIDE = 3840
"""Columns that give every multiprocessor a tile, however few the rows."""
MIN_SECONDS = 15e-6
MIN_TILES = 100
MIN_THIN = 2e8
"""Multiplications, from which a first layer is faster on tensor cores than as a plain window."""
_MULTIPLICATIONS_PER_SECOND, _BYTES_PER_SECOND = 1.5e14, 3.5e12


def is_turned(call: Matmul) -> bool:
    """Whether to pack the left operand instead, since it never changes or is far the smaller."""
    is_smaller = 4 * call.a.numel.example <= call.b.numel.example
    return call.b.rank > 2 and not call.b.is_constant and (call.a.is_constant or is_smaller)


def suits_product(call: Matmul, options: Options) -> bool:
    if call.a.dtype != torch.float32 or options.tf32_products:
        return False
    depth, columns = call.a.shape[-1].example, call.out.shape[-1].example
    rows = (call.a.shape[-2] if call.b.rank > 2 else call.a.numel // call.a.shape[-1]).example
    streamed, packed = call.a, call.b
    if is_turned(call):
        rows, columns, streamed, packed = columns, rows, packed, streamed
    if options.precision == "fast":
        # Such a product takes less time than the cast that a library would need before it.
        is_long = streamed.numel.example * 4 / _BYTES_PER_SECOND >= MIN_SECONDS
        if columns > 128 or not is_long:
            return False
    least = 256  # to repay packing in each call
    if packed.is_constant:
        least = 4 if columns >= WIDE else 48
    return (
        rows >= least and min(depth, columns) >= 16 and call.out.numel.example * depth >= MIN_MATMUL
    )


def cuts_patches(call: Conv) -> bool:
    """Whether it has few channels, and filters whose rows are whole vectors and never overlap."""
    window = tuple(size.example for size in call.b.shape[2:])
    is_tiling = window == call.stride and not any(call.padding) and set(call.dilation) == {1}
    has_vectors = window[-1] % 4 == 0 and call.a.shape[-1].is_multiple_of(4)
    return is_tiling and has_vectors and call.groups == 1 and call.a.shape[1].example < 8


class Neighbours:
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
            if user.parts:  # cuDNN cannot write its part of a concatenation in place
                return True
            is_copy = user.out.shape == value.shape and user.body is value[user.at]
            works |= not is_copy or user.out.order not in (None, channels_last(value.rank))
            value = user.out
        works |= len(users) > 1 and all(map(is_pointwise, users))
        return works and not any(map(is_thin, users))


def terms_of(call: Conv, options: Options) -> Terms:
    is_fast = options.precision == "fast"
    return terms_for(call.a.dtype, is_fast=is_fast, allows_tf32=options.tf32_convolutions)


MIN_STENCIL = 0


def suits_stencil(call: Conv, neighbours: Neighbours, options: Options) -> bool:
    work = (call.out.numel * call.b.numel // call.b.shape[0]).example
    if is_thin(call) or set(call.stride) != {1}:
        return call.groups == 1 and call.b.shape[1].example <= 8 and work >= max(MIN_STENCIL, 3e7)
    return call.groups != 1 or work >= MIN_STENCIL


def suits_convolution(call: Conv, neighbours: Neighbours, options: Options) -> bool:
    filters, depth = call.b.shape[0].example, (call.b.numel // call.b.shape[0]).example
    columns, rows = filters // call.groups.example, call.out.numel.example // filters
    moved = (call.a.numel + call.out.numel).example * call.a.dtype.itemsize
    seconds = max(rows * filters * depth / _MULTIPLICATIONS_PER_SECOND, moved / _BYTES_PER_SECOND)
    tiles = rows // 128 * -(-columns // 256) * call.groups.example
    if call.groups != 1 and not is_thin(call):
        return True  # channels-last, cuDNN launches a slow kernel for each group
    if cuts_patches(call):
        return columns >= 16 and rows * filters * depth >= MIN_PRODUCT
    if is_thin(call) and not neighbours.is_pooled(call):
        return depth >= 24 and columns >= 16 and rows * filters * depth >= MIN_THIN
    if terms_of(call, options) == "split" and not is_thin(call):  # cuDNN would use no tensor cores
        return columns >= 16 and rows * filters * depth >= MIN_PRODUCT and rows >= 256
    if seconds < MIN_SECONDS or tiles < MIN_TILES or columns < 8:
        return False
    if is_thin(call):
        return depth >= 48 and columns >= 16
    if depth == call.b.shape[1].example:
        return neighbours.has_prologue(call) or neighbours.has_epilogue(call)
    suits_cudnn = 48 < columns < 256 and call.b.shape[1].example >= 32 and call.a.rank < 5
    return not suits_cudnn or neighbours.has_epilogue(call)
