"""Decides which matmuls and convolutions get a generated kernel, and which go to a library.

The limits were measured on an H100.

float32 matmul of 3e7 multiplications or more, or of 3e5 with up to 1 MB of weights
    A GEMM. cuBLASLt uses no tensor cores for it, and runs at under a third of the speed.
Large convolution that may not use TF32
    An implicit GEMM. cuDNN uses no tensor cores either, and runs at a sixth of the speed.
Grouped convolution
    A generated kernel. Channels-last, cuDNN launches a kernel for each group.
TF32 convolution of stride 1 with nine taps or more
    A direct convolution, unless it has many channels and filters and would fill its tiles badly.
    It is up to 1.6 times as fast as cuDNN from 64 channels on, and more below that.
1x1 TF32 convolution of up to 320 channels
    An implicit GEMM, which starts about 2 us sooner than cuDNN's kernel.
1x1 convolution of up to 192 channels, that only a depthwise one reads
    One kernel for both, where `expanded.py` expects that to be faster.
16-bit convolution with under 8 channels, that only an overlapping max pool reads
    One kernel for both (`stem.py`), if the image's rows are whole vectors.
Convolution with under 8 channels per group
    A plain reduction (`narrow_conv.py`), or a tensor-core kernel if it is large. cuDNN would need
    a change of layout. `narrow_choice.py` may take a direct convolution for either.
Any other large convolution
    An implicit GEMM, if that saves a pass over memory. The rates are alike in TF32. In 16 bits
    cuDNN is up to twice as fast, so K must also be short.
Any 2-D convolution that is left, on Hopper
    `TmaGemm`, where `tma_conv.py` expects that to beat cuDNN.
Batch of tiny matmuls, or convolution of one pixel
    A plain reduction (`algebra.py`, `narrow_conv.py`), which reads any layout and fuses.
Anything else
    cuBLASLt or cuDNN.
"""

import math
from collections.abc import Mapping, Sequence

import torch

from stitch_compiler.ir import expr
from stitch_compiler.ir.builders import MAX_THIN
from stitch_compiler.ir.contractions import MmaPrecision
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
from stitch_compiler.passes.direct_conv import count_splits, geometry_of
from stitch_compiler.passes.fusion import is_pointwise
from stitch_compiler.passes.narrow_conv import is_thin
from stitch_compiler.passes.packing import mma_precision, needs_tf32
from stitch_compiler.tuning.conv_tiles import count_blocks
from stitch_compiler.tuning.gemm_tiles import MAX_SMALL_K

# The least multiplications that are worth a generated kernel.
MIN_GEMM = 3e7
MIN_LIGHT_GEMM = 3e5
"""Of one with few weights, which cuBLASLt takes twice as long over."""
MIN_CONVOLUTION = 1e8
"""Of one that is strided or split. Below this, the time to launch is most of the time."""
MIN_THIN = 2e8
"""Of a first layer, which a plain window computes otherwise."""
MIN_SMALL = 1e6
"""Of a direct convolution or a short 1x1 convolution, which start sooner than cuDNN's kernels."""

MAX_LIGHT_WEIGHTS = 1 << 18
MAX_SHORT = 320
"""Channels of a 1x1 convolution."""
MAX_SHORT_16_BIT = 3e8
"""Multiplications of such a one in 16 bits, beyond which cuDNN's rate counts for more."""
MAX_ONE_TILE = 192
"""The longest K that a kernel holds in registers: `SmallKGemm` or `ExpandedDepthwise`."""
MAX_K_PER_PASS = 600
"""Multiplications for each element of a tensor, that in 16 bits lose as much as a pass over it."""
WIDE = 3840
"""Columns that give every multiprocessor a tile, however few the rows."""
MIN_SECONDS = 15e-6
MIN_TILES = 100
_MULTIPLICATIONS_PER_SECOND, _BYTES_PER_SECOND = 1.5e14, 3.5e12


def packs_left_operand(call: Matmul) -> bool:
    """Whether to pack the left operand instead, since it never changes or is far the smaller."""
    is_smaller = 4 * call.a.numel.example <= call.b.numel.example
    return call.b.rank > 2 and not call.b.is_constant and (call.a.is_constant or is_smaller)


def is_fast(call: LibraryCall, options: Options) -> bool:
    """Whether float32 operands may be rounded to bfloat16.

    The input matmuls of nn.RNN, nn.GRU and nn.LSTM keep their precision: under autocast cuDNN runs
    those layers in float16, which sets a tighter tolerance.
    """
    return options.rounds_to_bfloat16 and not (isinstance(call, Matmul) and call.keeps_precision)


def suits_gemm(call: Matmul, options: Options) -> bool:
    if call.a.dtype != torch.float32 or options.tf32_matmuls:
        return False
    if not (options.splits_float32 or is_fast(call, options)):
        return False
    k, columns = call.a.shape[-1].example, call.out.shape[-1].example
    rows = (call.a.shape[-2] if call.b.rank > 2 else call.a.numel // call.a.shape[-1]).example
    streamed, packed = call.a, call.b
    if packs_left_operand(call):
        rows, columns, streamed, packed = columns, rows, packed, streamed
    if is_fast(call, options):
        # Such a GEMM takes less time than the cast that a library would need before it.
        is_long = streamed.numel.example * 4 / _BYTES_PER_SECOND >= MIN_SECONDS
        if columns > 128 or not is_long:
            return False
    work = call.out.numel.example * k
    if packed.is_constant and packed.numel.example <= MAX_LIGHT_WEIGHTS:
        return min(k, columns) >= 16 and work >= MIN_LIGHT_GEMM
    least = 256  # to repay packing in each call
    if packed.is_constant:
        least = 4 if columns >= WIDE else 48
    return rows >= least and min(k, columns) >= 16 and work >= MIN_GEMM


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


def conv_precision(call: Conv, options: Options) -> MmaPrecision:
    allows_tf32 = options.tf32_convolutions
    return mma_precision(call.a.dtype, is_fast=is_fast(call, options), allows_tf32=allows_tf32)


def implicit_gemm_precision(call: Conv, options: Options) -> MmaPrecision:
    """A K that may become a single tile cannot take three passes at small batches."""
    precision, k = conv_precision(call, options), product(call.b.shape[1:]).example
    must_split = options.min_tf32_batch > 1 and needs_tf32(call, precision) and k <= MAX_ONE_TILE
    return "split" if must_split else precision


def _is_16_bit(call: Conv, options: Options) -> bool:
    """Whether cuDNN would compute it in 16 bits, at up to twice a generated kernel's rate."""
    return is_fast(call, options) or call.a.dtype != torch.float32


def _saves_a_pass(call: Conv, neighbours: Neighbours) -> bool:
    filters, channels, *window = call.b.shape
    before, after = ((size * product(window)).example for size in (filters, channels))
    return (before <= MAX_K_PER_PASS and neighbours.has_prologue(call)) or (
        after <= MAX_K_PER_PASS and neighbours.has_epilogue(call)
    )


def _occupancy(call: Conv, sms: int) -> float:
    """The share of a direct convolution's tiles, in whole waves of blocks, that holds results."""
    blocks = count_blocks(geometry_of(call), call.a.shape[0].example, call.b.shape[0].example, 128)
    return call.out.numel.example / (-(-blocks // sms) * sms * 128 * 128)


def suits_direct_conv(call: Conv, neighbours: Neighbours, options: Options) -> bool:
    filters, channels, *window = (size.example for size in call.b.shape)
    k, is_strided = channels * math.prod(window), set(call.stride) != {1}
    work, is_pooled = call.out.numel.example * k, neighbours.is_pooled(call)
    if is_strided or channels <= 8:
        # cuDNN computes a short first layer in true float32, which `match` may then demand.
        least = MIN_GEMM if k >= 48 else MIN_THIN
        is_first = call.groups == 1 and channels <= 8 and work >= least
        return is_first and (is_strided or k > MAX_SMALL_K)
    if call.groups != 1:
        return True
    if work < MIN_SMALL or (math.prod(window) < 9 and not is_pooled):
        return False
    if _is_16_bit(call, options):
        is_small = channels <= 32 and (filters <= 64 or k > 9 * channels)
        return is_small or (is_pooled and k <= MAX_K_PER_PASS) or _saves_a_pass(call, neighbours)
    if is_planar(call.a):  # an implicit GEMM is then mostly as fast
        return filters <= 64 or k > 9 * channels or is_pooled
    if channels <= 192 or filters < 256 or count_splits(call, options.sms) > 1:
        return True
    return _occupancy(call, options.sms) >= (0.7 if is_pooled else 0.8)


def suits_implicit_gemm(call: Conv, neighbours: Neighbours, options: Options) -> bool:
    filters, k = call.b.shape[0].example, (call.b.numel // call.b.shape[0]).example
    columns, rows = filters // call.groups.example, call.out.numel.example // filters
    work, moved = rows * filters * k, (call.a.numel + call.out.numel).example
    seconds = max(
        work / _MULTIPLICATIONS_PER_SECOND, moved * call.a.dtype.itemsize / _BYTES_PER_SECOND
    )
    tiles = rows // 128 * -(-columns // 256) * call.groups.example
    if call.groups != 1 and not is_thin(call):
        return True  # channels-last, cuDNN launches a slow kernel for each group
    if cuts_patches(call):
        return columns >= 16 and work >= MIN_CONVOLUTION
    if is_thin(call) and not neighbours.is_pooled(call):
        return k >= 24 and columns >= 16 and work >= MIN_THIN
    if conv_precision(call, options) == "split" and not is_thin(call):
        # cuDNN would use no tensor cores.
        return options.splits_float32 and columns >= 16 and work >= MIN_CONVOLUTION and rows >= 256
    is_large = seconds >= MIN_SECONDS and tiles >= MIN_TILES and columns >= 8
    if is_thin(call):
        return is_large and k >= 48 and columns >= 16
    has_taps, is_16_bit = k != call.b.shape[1].example, _is_16_bit(call, options)
    is_short = not has_taps and k <= MAX_SHORT and columns >= 8 and work >= MIN_SMALL
    if is_short and (not is_16_bit or work <= MAX_SHORT_16_BIT):
        return True
    if not is_large:
        return False
    if is_16_bit:
        return _saves_a_pass(call, neighbours)
    if not has_taps:
        return neighbours.has_prologue(call) or neighbours.has_epilogue(call)
    suits_cudnn = 48 < columns < 256 and call.b.shape[1].example >= 32 and call.a.rank < 5
    return not suits_cudnn or neighbours.has_epilogue(call)
