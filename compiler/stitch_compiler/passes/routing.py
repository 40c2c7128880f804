"""Decides which products and convolutions a generated kernel runs faster than a library.

cuBLASLt runs float32 products without tensor cores, at under a third of a split product's speed.
Generated convolutions are somewhat faster than cuDNN's in TF32, and slower than those in 16 bits,
so there they must save a pass over memory. The limits were measured on an H100.
"""

import math
from collections.abc import Mapping, Sequence

import torch

from stitch_compiler.ir import expr
from stitch_compiler.ir.builders import MAX_THIN
from stitch_compiler.ir.expr import Terms
from stitch_compiler.ir.graph import (
    Compute,
    Conv,
    Graph,
    LibraryCall,
    Matmul,
    Node,
    Value,
    channels_last,
)
from stitch_compiler.ir.index import product
from stitch_compiler.options import Options
from stitch_compiler.passes.direct_conv import count_slices, shape_of
from stitch_compiler.passes.fusion import is_pointwise
from stitch_compiler.passes.narrow_conv import is_thin
from stitch_compiler.passes.packing import terms_for
from stitch_compiler.tuning.conv_tiles import count_blocks
from stitch_compiler.tuning.gemm_tiles import MAX_SHALLOW, MULTIPROCESSORS

# The least multiplications that are worth a generated kernel.
MIN_PRODUCT = 3e7
MIN_LIGHT_PRODUCT = 3e5
"""Of one with few weights, which cuBLASLt takes twice as long over."""
MIN_CONVOLUTION = 1e8
"""Of one that is strided or split. Below this, the time to launch is most of the time."""
MIN_THIN = 2e8
"""Of a first layer, which a plain window computes otherwise."""
MIN_SMALL = 1e6
"""Of a stencil or a short 1x1 convolution, which start sooner than cuDNN's kernels."""

MAX_LIGHT_WEIGHTS = 1 << 18
MAX_SHORT = 320
"""Channels of a 1x1 convolution."""
MAX_SMALL_NARROW = 3e8
"""Multiplications of such a one in 16 bits, beyond which cuDNN's rate counts for more."""
MAX_TERMS_PER_PASS = 600
"""Multiplications for each element of a tensor, that in 16 bits lose as much as a pass over it."""
WIDE = 3840
"""Columns that give every multiprocessor a tile, however few the rows."""
MIN_SECONDS = 15e-6
MIN_TILES = 100
_MULTIPLICATIONS_PER_SECOND, _BYTES_PER_SECOND = 1.5e14, 3.5e12


def is_turned(call: Matmul) -> bool:
    """Whether to pack the left operand instead, since it never changes or is far the smaller."""
    is_smaller = 4 * call.a.numel.example <= call.b.numel.example
    return call.b.rank > 2 and not call.b.is_constant and (call.a.is_constant or is_smaller)


def is_fast(call: LibraryCall, options: Options) -> bool:
    """Whether float32 operands may be rounded to bfloat16."""
    return options.rounds_to_bfloat16 and not (isinstance(call, Matmul) and call.keeps_precision)


def suits_product(call: Matmul, options: Options) -> bool:
    if call.a.dtype != torch.float32 or options.tf32_products:
        return False
    depth, columns = call.a.shape[-1].example, call.out.shape[-1].example
    rows = (call.a.shape[-2] if call.b.rank > 2 else call.a.numel // call.a.shape[-1]).example
    streamed, packed = call.a, call.b
    if is_turned(call):
        rows, columns, streamed, packed = columns, rows, packed, streamed
    if is_fast(call, options):
        # Such a product takes less time than the cast that a library would need before it.
        is_long = streamed.numel.example * 4 / _BYTES_PER_SECOND >= MIN_SECONDS
        if columns > 128 or not is_long:
            return False
    work = call.out.numel.example * depth
    if packed.is_constant and packed.numel.example <= MAX_LIGHT_WEIGHTS:
        return min(depth, columns) >= 16 and work >= MIN_LIGHT_PRODUCT
    least = 256  # to repay packing in each call
    if packed.is_constant:
        least = 4 if columns >= WIDE else 48
    return rows >= least and min(depth, columns) >= 16 and work >= MIN_PRODUCT


def cuts_patches(call: Conv) -> bool:
    """Whether it has few channels, and filters whose rows are whole vectors and never overlap."""
    window = tuple(size.example for size in call.b.shape[2:])
    is_tiling = window == call.stride and not any(call.padding) and set(call.dilation) == {1}
    has_vectors = window[-1] % 4 == 0 and call.a.shape[-1].is_multiple_of(4)
    return is_tiling and has_vectors and call.groups == 1 and call.a.shape[1].example <= MAX_THIN


def is_planar(image: Value) -> bool:
    """Whether its order in memory is fixed already, and is not channels-last."""
    return image.order not in (None, channels_last(image.rank))


class Neighbours:
    def __init__(self, graph: Graph) -> None:
        self._producers: Mapping[Value, Node] = graph.producers()
        self._users: Mapping[Value, Sequence[Node]] = graph.users()

    def has_prologue(self, call: Conv) -> bool:
        """Whether cuDNN would need a kernel before it, for the layout or for an activation."""
        source = self._producers.get(call.a)
        if isinstance(source, Compute) and not source.parts and not expr.reductions(source.body):
            return not source.is_view and len(self._users[call.a]) == 1
        return is_planar(call.a)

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
    allows_tf32 = options.tf32_convolutions
    return terms_for(call.a.dtype, is_fast=is_fast(call, options), allows_tf32=allows_tf32)


def _is_narrow(call: Conv, options: Options) -> bool:
    """Whether cuDNN would compute it in 16 bits, at up to twice a generated kernel's rate."""
    return is_fast(call, options) or call.a.dtype != torch.float32


def _saves_a_pass(call: Conv, neighbours: Neighbours) -> bool:
    filters, channels, *window = call.b.shape
    before, after = ((size * product(window)).example for size in (filters, channels))
    return (before <= MAX_TERMS_PER_PASS and neighbours.has_prologue(call)) or (
        after <= MAX_TERMS_PER_PASS and neighbours.has_epilogue(call)
    )


def _occupancy(call: Conv) -> float:
    """The share of a stencil's tiles, in whole waves of blocks, that holds results."""
    blocks = count_blocks(shape_of(call), call.a.shape[0].example, call.b.shape[0].example, 128)
    return call.out.numel.example / (-(-blocks // MULTIPROCESSORS) * MULTIPROCESSORS * 128 * 128)


def suits_stencil(call: Conv, neighbours: Neighbours, options: Options) -> bool:
    filters, channels, *window = (size.example for size in call.b.shape)
    depth, is_strided = channels * math.prod(window), set(call.stride) != {1}
    work, is_pooled = call.out.numel.example * depth, neighbours.is_pooled(call)
    if is_strided or channels <= 8:
        # cuDNN computes a short first layer in true float32, which `match` may then demand.
        least = MIN_PRODUCT if depth >= 48 else MIN_THIN
        is_first = call.groups == 1 and channels <= 8 and work >= least
        return is_first and (is_strided or depth > MAX_SHALLOW)
    if call.groups != 1:
        return True
    if work < MIN_SMALL or (math.prod(window) < 9 and not is_pooled):
        return False
    if _is_narrow(call, options):
        is_slight = channels <= 32 and (filters <= 64 or depth > 9 * channels)
        return (
            is_slight
            or (is_pooled and depth <= MAX_TERMS_PER_PASS)
            or _saves_a_pass(call, neighbours)
        )
    if is_planar(call.a):  # a product is then mostly as fast
        return filters <= 64 or depth > 9 * channels or is_pooled
    if channels <= 192 or filters < 256 or count_slices(call) > 1:
        return True
    return _occupancy(call) >= (0.7 if is_pooled else 0.8)


def suits_convolution(call: Conv, neighbours: Neighbours, options: Options) -> bool:
    filters, depth = call.b.shape[0].example, (call.b.numel // call.b.shape[0]).example
    columns, rows = filters // call.groups.example, call.out.numel.example // filters
    work, moved = rows * filters * depth, (call.a.numel + call.out.numel).example
    seconds = max(
        work / _MULTIPLICATIONS_PER_SECOND, moved * call.a.dtype.itemsize / _BYTES_PER_SECOND
    )
    tiles = rows // 128 * -(-columns // 256) * call.groups.example
    if call.groups != 1 and not is_thin(call):
        return True  # channels-last, cuDNN launches a slow kernel for each group
    if cuts_patches(call):
        return columns >= 16 and work >= MIN_CONVOLUTION
    if is_thin(call) and not neighbours.is_pooled(call):
        return depth >= 24 and columns >= 16 and work >= MIN_THIN
    if terms_of(call, options) == "split" and not is_thin(call):  # cuDNN would use no tensor cores
        return columns >= 16 and work >= MIN_CONVOLUTION and rows >= 256
    is_large = seconds >= MIN_SECONDS and tiles >= MIN_TILES and columns >= 8
    if is_thin(call):
        return is_large and depth >= 48 and columns >= 16
    has_taps, is_narrow = depth != call.b.shape[1].example, _is_narrow(call, options)
    is_short = not has_taps and depth <= MAX_SHORT and columns >= 8 and work >= MIN_SMALL
    if is_short and (not is_narrow or work <= MAX_SMALL_NARROW):
        return True
    if not is_large:
        return False
    if is_narrow:
        return _saves_a_pass(call, neighbours)
    if not has_taps:
        return neighbours.has_prologue(call) or neighbours.has_epilogue(call)
    suits_cudnn = 48 < columns < 256 and call.b.shape[1].example >= 32 and call.a.rank < 5
    return not suits_cudnn or neighbours.has_epilogue(call)
