"""Joins a 16-bit convolution of few channels and the overlapping max pool after it.

That is the stem of a ResNet and of many others. The convolution's result, which is typically four
times the pool's, is never stored. See `conv/stem.cuh`.
"""

from collections.abc import Sequence

import torch

from stitch_compiler.ir.builders import MAX_THIN, neutral, per_column
from stitch_compiler.ir.expr import Expr, Guard, Load, Reduce, constant, guard, within
from stitch_compiler.ir.graph import Compute, Conv, Graph, Node, Value, contiguous, loop, variables
from stitch_compiler.ir.in_place import VECTOR
from stitch_compiler.ir.index import ONE, ZERO, Index, flatten, product
from stitch_compiler.ir.stem import StemConv, StemGeometry
from stitch_compiler.ir.windows import SlidingWindow, sliding_windows
from stitch_compiler.options import Options
from stitch_compiler.passes.narrow_conv import clamped
from stitch_compiler.passes.routing import conv_precision
from stitch_compiler.passes.weight_scales import unscaled

TILE_ROWS, TILE_W = 256, 8
"""The pixels of a tile before pooling, and its width after."""
MAX_K = 224
"""All of A is in registers at once."""
MAX_PATCH = 8192
"""Values. With two such patches, a block's shared memory fits every GPU from sm_80 on."""


def _is_candidate(call: Conv) -> bool:
    if call.a.rank != 4 or call.a.dtype not in (torch.float16, torch.bfloat16):
        return False
    filters, channels, *_ = call.b.shape
    is_plain = call.groups == 1 and set(call.dilation) == {1} and not call.residual
    is_aligned = (
        filters.is_multiple_of(VECTOR)
        and (call.a.shape[3] * channels).is_multiple_of(VECTOR)
        and (channels * call.stride[1]).is_multiple_of(2)
    )
    is_thin = 0 < channels.example <= MAX_THIN and call.out.numel.example > 0
    return is_plain and is_aligned and is_thin and call.b.is_constant


def _pool_windows(pool: Compute, image: Value) -> tuple[SlidingWindow, ...] | None:
    """If it is a max pool of this image, and nothing else."""
    match pool.body:
        case Reduce("max", (_, _) as over, (Guard(inside=Load(at=at)) | Load(at=at)) as body, True):
            is_alike = (pool.out.shape[:2], pool.out.dtype) == (image.shape[:2], image.dtype)
        case _:
            return None
    windows = sliding_windows(pixel := at[2:], pool.at[2:], over)
    if not (is_alike and windows):
        return None
    tests = [t for i, size in zip(pixel, image.shape[2:], strict=True) for t in within(i, size)]
    plain = guard(tests, image[[*pool.at[:2], *pixel]], neutral("max", image.dtype))
    return windows if body is plain else None


def _filter_rows(call: Conv, geometry: StemGeometry) -> tuple[int, int]:
    """K is a filter's rows, each from a whole word of the image on: its skew, and its length."""
    channels, conv, pool = call.b.shape[1].example, geometry.conv[1], geometry.pool[1]
    skew = (pool.padding * conv.stride + conv.padding) * channels % 2
    return skew, -(-(skew + conv.taps * channels) // VECTOR) * VECTOR


def _geometry(call: Conv, user: Compute) -> StemGeometry | None:
    """If the pool's windows overlap, and the tile fits."""
    pool = _pool_windows(user, call.out)
    if not pool or not all(0 < window.stride < window.taps for window in pool):
        return None
    filters, channels, *taps = (size.example for size in call.b.shape)
    conv = tuple(map(SlidingWindow, taps, call.stride, call.padding))
    tile = (TILE_ROWS // pool[1].span(TILE_W) - pool[0].taps) // pool[0].stride + 1, TILE_W
    sizes, block_n = (call.out.shape[2:], user.out.shape[2:]), 32 if filters <= 32 else 64
    geometry = StemGeometry(conv, pool, *sizes, tile, block_n)
    height, width = (c.span(p.span(n)) for c, p, n in zip(conv, pool, tile, strict=True))
    fits = height * (width * channels + 2 * VECTOR) <= MAX_PATCH
    fits &= taps[0] * _filter_rows(call, geometry)[1] <= MAX_K
    is_half_new = 2 * tile[0] * pool[0].stride * TILE_W * pool[1].stride >= TILE_ROWS
    return geometry if fits and is_half_new else None


def _packed(call: Conv, weight: Value, geometry: StemGeometry) -> Compute:
    """For each block of filters, a tile of B as `place_in_b` in `arch/mma.cuh` lays it out."""
    (filters, channels, rows, taps), block_n = weight.shape, geometry.block_n
    skew, length = _filter_rows(call, geometry)

    def element(at: Sequence[Index]) -> Expr:
        block, step, eight, slab, column, i = at
        own = block * block_n + eight // 4 * 32 + column // 2 * 8 + eight % 4 * 2 + column % 2
        chunk = step * 2 + slab
        row, place = chunk // (length // VECTOR), chunk % (length // VECTOR) * VECTOR + i - skew
        tests = [filters - 1 - own, rows - 1 - row, *within(place, taps * channels)]
        value = weight[[own, place % channels, row, place // channels]]
        return guard(tests, value, constant(0, weight.dtype))

    blocks, steps = (filters + block_n - 1) // block_n, (rows * length + 15) // 16
    shape = (blocks, steps, *map(Index.of, (block_n // 8, 2, 8, VECTOR)))
    out = Value(f"{call.origins[0].name}:packed", shape, weight.dtype, "prepared", contiguous(6))
    return Compute.define(out, element, call.origins[:1])


def _stem(
    call: Conv, pool: Compute, geometry: StemGeometry, graph: Graph, options: Options
) -> list[Node]:
    name, filters, makers = call.origins[0].name, call.b.shape[0], graph.producers()
    packed = _packed(call, unscaled(call, makers, ZERO)[0], geometry)
    vectors = {
        "scale": lambda at: unscaled(call, makers, at[0])[1],
        "shift": lambda at: call.bias[at] if call.bias else constant(0, torch.float32),
    }
    scale, shift = (
        per_column(f"{name}:{hint}", filters, torch.float32, element, call.origins[:1])
        for hint, element in vectors.items()
    )

    def element(at: Sequence[Index]) -> Expr:
        *pixel, channel = map(loop, ("h_in", "w_in", "k"), (*call.a.shape[2:], call.a.shape[1]))
        rows = [pool.out.shape[0], *geometry.pooled]
        stem = StemConv(
            "max",
            variables([*pixel, channel]),
            call.a[[at[0], channel, *pixel]],
            window=True,
            dtype=torch.float32,
            right=packed.out[[0] * packed.out.rank],
            row=flatten([at[0], *at[2:]], rows),
            extent=(ONE, product(rows), filters),
            precision=conv_precision(call, options),
            needs_tf32=False,
            scale=scale.out[at[1:2]],
            shift=shift.out[at[1:2]],
            geometry=geometry,
        )
        return clamped(call, stem)  # which keeps the order of values, and so can follow the pool

    kernel = Compute.define(pool.out, element, (*call.origins, *pool.origins))
    kernel.prefers_channels_last = True
    return [packed, scale, shift, kernel]


def fuse_stems(graph: Graph, options: Options) -> None:
    if options.tensor_cores == "never":
        return
    users = graph.users()
    new: dict[Node, list[Node]] = {}
    for call in (node for node in graph.nodes if isinstance(node, Conv) and _is_candidate(node)):
        match users[call.out]:
            case [Compute() as pool] if geometry := _geometry(call, pool):
                new |= {call: _stem(call, pool, geometry, graph, options), pool: []}
    graph.replace(new)
