"""Builds direct convolutions, which read each pixel once for all taps: see `conv/direct.cuh`.

A block loads the pixels under its tile into shared memory, and takes each tap from there. It can
pool pairs of results before it writes them. The main loop has a stride of 1: with a longer one, as
in a first layer, the pixels within a stride count as more channels.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from stitch_compiler.ir.builders import fold
from stitch_compiler.ir.contractions import ConvGeometry, DirectConv, MmaPrecision
from stitch_compiler.ir.expr import Expr, Load, Reduce, constant, guard
from stitch_compiler.ir.graph import Compute, Conv, Node, Value, channels_last, loop, variables
from stitch_compiler.ir.index import Index, Var, product, unflatten
from stitch_compiler.passes.narrow_conv import finished
from stitch_compiler.passes.packing import Packed, Position, needs_tf32
from stitch_compiler.tuning.conv_tiles import count_blocks

MAX_TAPS = 49
MAX_LINE = 7
MAX_WASTE = 2.5
MAX_NARROW = 8
MIN_SPLIT_K_CHANNELS = 128

Pooling = tuple[Compute, tuple[int, ...]]
Element = Callable[[Position], Expr]


def _taps(call: Conv) -> tuple[int, ...]:
    axes = zip(call.b.shape[2:], call.stride, strict=True)
    return tuple(-(-size.example // step) for size, step in axes)


def _channels(call: Conv) -> Index:
    return (call.b.shape[1] * math.prod(call.stride) + 15) // 16 * 16


def _waste(call: Conv) -> float:
    """Its multiplications, with those by the zeros that pad its filters, over the needed ones."""
    return _channels(call).example * math.prod(_taps(call)) / product(call.b.shape[1:]).example


def _has_small_window(call: Conv) -> bool:
    taps = _taps(call)
    return 1 < math.prod(taps) <= MAX_TAPS and max(taps) <= MAX_LINE and set(call.dilation) == {1}


def fits_direct_conv(call: Conv, precision: MmaPrecision) -> bool:
    return precision != "split" and _has_small_window(call) and _waste(call) <= MAX_WASTE


def pooling_of(call: Conv, users: Sequence[Node]) -> Pooling | None:
    """Its one user and that one's window, if it takes the maximum of pairs along some axes.

    A bias and a clamp keep the order of values, so they can as well come after that.
    """
    match users:
        case [Compute(body=Reduce("max", over, Load(value, at, picks=()), True)) as pool] if (
            value is call.out and not call.residual and at[:2] == pool.at[:2]
        ):
            pairs = list(zip(at[2:], pool.at[2:], strict=False))
            taps = [(read - place * 2).atom for read, place in pairs if read != place]
            is_pairs = all(isinstance(tap, Var) and tap.extent == 2 for tap in taps)
            is_alike = pool.out.shape[:2] == value.shape[:2] and pool.out.rank == value.rank
            if is_pairs and is_alike and taps == list(over) and pool.out.dtype == value.dtype:
                return pool, tuple(1 if read == place else 2 for read, place in pairs)
    return None


def geometry_of(call: Conv, pooling: Pooling | None = None) -> ConvGeometry:
    taps = _taps(call)
    out, pool = (pooling[0].out, pooling[1]) if pooling else (call.out, (1,) * len(taps))
    block_k = 32 if _channels(call).is_multiple_of(32) and math.prod(taps) <= 9 else 16
    return ConvGeometry(out.shape[2:], taps, pool, block_k)


def narrow_geometry_of(call: Conv, pooling: Pooling | None) -> ConvGeometry | None:
    """With channels padded to 4 or 8 and not to 16, if there are so few."""
    channels = (call.b.shape[1] * math.prod(call.stride)).constant
    if not (channels and channels <= MAX_NARROW and _has_small_window(call)):
        return None
    return replace(geometry_of(call, pooling), block_k=(channels + 3) // 4 * 4)


def count_splits(call: Conv, sms: int) -> int:
    """Split-K over its channels, where its results alone would not fill the GPU."""
    shape, filters = geometry_of(call), call.b.shape[0].example
    chunks = _channels(call).example // shape.block_k
    if call.groups != 1 or chunks * shape.block_k < MIN_SPLIT_K_CHANNELS:
        return 1
    wanted = sms * (3 if filters <= 64 else 1)  # narrow blocks share an SM
    most = wanted // count_blocks(shape, call.a.shape[0].example, filters, 64)
    return -(-chunks // -(-chunks // max(most, 1)))


def _operands(
    call: Conv, precision: MmaPrecision, shape: ConvGeometry, splits: int
) -> tuple[Compute, Element]:
    """The packing of the filters, and a result's sum. Each split is a group of its own."""
    taps, block_k, columns = shape.taps, shape.block_k, call.b.shape[0] // call.groups
    channels = Index.of(block_k) if shape.is_narrow else _channels(call)
    chunks = (channels // block_k + splits - 1) // splits
    digits = [channels, *map(Index.of, call.stride)]

    def place(group: Index, column: Index, channel: Index) -> list[Index]:
        """The filter, the image's channel, and the pixel within a stride."""
        if splits > 1:
            return [column, *unflatten(group * chunks * block_k + channel, digits)]
        return [group * columns + column, *unflatten(channel, digits)]

    def weight(group: Position, column: Index, k: Position) -> Expr:
        own, source, *phases = place(group[0], column, k[0] * block_k + k[-1])
        axes = zip(k[1:-1], call.stride, phases, strict=True)
        at = [own, source, *(tap * step + phase for tap, step, phase in axes)]
        tests = [size - 1 - i for i, size in zip(at[1:], call.b.shape[1:], strict=True)]
        return guard(tests, call.b[at], constant(0, call.b.dtype))

    window = zip("trs"[-len(taps) :], map(Index.of, taps), strict=True)
    summed = [("k", chunks), *window, ("k", Index.of(block_k))]
    groups = [call.groups * splits]
    right = Packed.of(call.origins[0], "packed", precision, groups, columns, summed, weight)

    def element(at: Position) -> Expr:
        axes = zip("dhw"[-len(taps) :], shape.sizes, shape.pool, taps, strict=True)
        pixel = [loop(name, size * step + count - 1) for name, size, step, count in axes]
        group, column, channel = at[1] // columns, at[1] % columns, loop("k", chunks * block_k)
        own, source, *phases = place(group, column, channel)
        body = call.sample([at[0], own, *pixel], source, phases)
        body = guard([call.b.shape[1] - 1 - source], body, constant(0, body.dtype))
        rows = [call.out.shape[0], *shape.sizes]
        gemm = right.gemm([group], [at[0], *at[2:]], rows, column, lambda _: body)
        over, is_tf32 = variables([*pixel, channel]), needs_tf32(call, precision)
        return gemm.to_kind(DirectConv, over=over, geometry=shape, needs_tf32=is_tf32)

    return right.node, element


def direct_conv(
    call: Conv, precision: MmaPrecision, pooling: Pooling | None, shape: ConvGeometry | None = None
) -> list[Node]:
    packing, convolved = _operands(call, precision, shape or geometry_of(call, pooling), 1)
    out, more = (pooling[0].out, pooling[0].origins) if pooling else (call.out, ())
    origins = (*call.origins, *more)
    return [packing, Compute.define(out, lambda at: finished(call, convolved(at), at), origins)]


def split_k_direct_conv(call: Conv, precision: MmaPrecision, splits: int) -> list[Node]:
    """A second kernel adds up the partial sums."""
    packing, convolved = _operands(call, precision, geometry_of(call), splits)
    images, filters, *sizes = call.out.shape
    parts = Value(
        f"{call.origins[0].name}:split_k", (images, filters * splits, *sizes), torch.float32
    )
    parts.order = channels_last(parts.rank)

    def element(at: Position) -> Expr:
        split = loop("s", splits)
        part = parts[[at[0], split * filters + at[1], *at[2:]]]
        return finished(call, fold("sum", [split], part, window=True), at)

    first = Compute.define(parts, convolved, call.origins[:1])
    return [packing, first, Compute.define(call.out, element, call.origins)]
