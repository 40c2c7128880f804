"""Moves convolutions from cuDNN to `TmaGemm` on Hopper, where that saves time.

Unlike cuDNN's kernels it starts early, and takes in the element-wise kernel after it, be that an
activation or the pixel shuffle of a transposed convolution. See `conv/im2col.cuh`.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from stitch_compiler.ir import expr
from stitch_compiler.ir.graph import Compute, Conv, Graph, Node, loop, variables
from stitch_compiler.ir.in_place import VECTOR, axes_of, strided_view
from stitch_compiler.ir.index import ONE, ZERO, Index, flatten, product, recombine
from stitch_compiler.ir.tma_gemm import Stage, TmaConv, Window, gemm_of, with_gemm
from stitch_compiler.options import Options
from stitch_compiler.passes.cleanup import is_own, viewed_in
from stitch_compiler.passes.fusion import inlined
from stitch_compiler.passes.narrow_conv import finished
from stitch_compiler.passes.stages import with_stages
from stitch_compiler.passes.tile_choice import prefers_tma
from stitch_compiler.passes.tma_gemm import PRECISIONS, follows_tiles

MAX_STRIDE, MAX_REACH = 8, 127
"""Of TMA's im2col mode."""
MIN_LARGE, MIN_FILTERS, MAX_SHORT_K = 4e9, 256, 512


def windows_of(call: Conv) -> tuple[Window, ...]:
    taps = (size.example for size in call.b.shape[2:])
    return tuple(map(Window, taps, call.stride, call.padding, call.dilation, call.padding))


def _cropped(call: Conv) -> tuple[Window, ...] | None:
    """With the uneven padding that cuDNN could not have, so that only what is wanted is made."""
    windows, axes = [], zip(windows_of(call), call.wanted, call.out.shape[2:], strict=False)
    for window, (start, size), made in axes:
        spare = (made - size - start).constant
        if spare is None or window.stride != 1:
            return None
        before, after = window.padding - start, window.padding - spare
        windows.append(window._replace(padding=before, end_padding=after))
    is_usual = all(min(w.padding, w.end_padding) >= 0 for w in windows) and not is_one_tap(call)
    return tuple(windows) if windows and is_usual else None


def is_one_tap(call: Conv) -> bool:
    return all(window[:3] == (1, 1, 0) for window in windows_of(call))


def fits_tma(call: Conv) -> bool:
    filters, channels, *_ = call.b.shape
    dtype = call.a.dtype
    has_type = dtype in PRECISIONS and (
        dtype != torch.float32 or (call.tf32 and not call.tf32_from)
    )
    is_plain = call.a.rank == 4 and call.groups == 1 and all(n.constant for n in call.b.shape)
    if not (has_type and is_plain and call.out.numel.example):
        return False
    reach = max(max(w.padding, (w.taps - 1) * w.dilation) for w in windows_of(call))
    return (
        channels.is_multiple_of(VECTOR if is_one_tap(call) else 128 // dtype.itemsize)
        and all(x.is_multiple_of(VECTOR) for x in (filters, call.a.start, call.b.start))
        and (call.bias is None or call.bias.start.is_multiple_of(VECTOR))
        and max(call.stride) <= MAX_STRIDE
        and reach <= MAX_REACH
    )


def beats_implicit_gemm(call: Conv, options: Options) -> bool:
    """With a short K and many filters, as in a transposed convolution, it is 1.4 to 1.7 times as
    fast: an implicit GEMM gathers its rows again for each tile of filters."""
    filters, k = call.b.shape[0].example, product(call.b.shape[1:]).example
    is_always_tf32 = options.tf32_convolutions and options.min_tf32_batch == 1
    is_allowed = is_always_tf32 or call.a.dtype != torch.float32
    is_large = call.out.numel.example * k >= MIN_LARGE and not is_one_tap(call)
    suits = is_allowed and is_large and filters >= MIN_FILTERS and k <= MAX_SHORT_K
    return bool(options.hopper_sms) and suits and fits_tma(call)


def _kernel(call: Conv, cropped: tuple[Window, ...] | None = None) -> Compute:
    """Its tile is chosen later. One that is `cropped` is only for inlining into its user."""
    filters, channels, *taps = call.b.shape
    k, windows = product([*taps, channels]), cropped or windows_of(call)
    weight = strided_view(f"{call.b.name}:matrix", call.b, [(filters, k), (k, ONE)], ZERO)
    parts = call.wanted if cropped else [(0, size) for size in call.out.shape[2:]]
    rows, x = [call.out.shape[0], *(size for _, size in parts)], call.a
    if is_one_tap(call):
        pixels = (axes_of(x)[dim] for dim in (0, 2, 3))
        x = strided_view(f"{x.name}:pixels", x, [*pixels, (k, ONE)], ZERO)

    def element(at: Sequence[Index]) -> expr.Expr:
        over = [*map(loop, "rs", taps), loop("k", channels)]
        place = [i - start for i, (start, _) in zip(at[2:], parts, strict=True)]
        axes = zip(place, over, windows, strict=False)
        pixel = [w.pixel(i, tap) for i, tap, w in axes]
        conv = TmaConv(
            "sum",
            variables(over),
            x[[at[0], over[-1], *pixel] if x is call.a else [at[0], *pixel, over[-1]]],
            window=False,
            dtype=torch.float32,
            right=weight[[at[1], flatten(over, [*taps, channels])]],
            row=recombine(flatten([at[0], *place], rows)),
            extent=(ONE, product(rows), filters),
            precision=PRECISIONS[x.dtype],
            group=ZERO,
            column=at[1],
            weights=(weight,),
            stages=(Stage("add_bias", (call.bias,)),) if call.bias else (),
            windows=windows if x is call.a else (),
        )
        return finished(replace(call, bias=None), conv, at)

    return Compute.define(call.out, element, call.origins)


def _with_user(kernel: Compute, user: Node) -> Compute | None:
    if not isinstance(user, Compute) or user.scan or user.inside or expr.reductions(user.body):
        return None
    uses = [load for load in expr.loads(user.body) if load.value is kernel.out]
    if len(uses) != 1 or uses[0].picks or user.is_store:
        return None
    origins = tuple(dict.fromkeys((*kernel.origins, *user.origins)))
    return replace(inlined(kernel, user), origins=origins, lead=kernel.lead)


def use_tma_conv(graph: Graph, options: Options) -> None:
    if not options.hopper_sms or options.tensor_cores == "never":
        return
    users, viewed = graph.users(), viewed_in(graph)
    new: dict[Node, list[Node]] = {}
    for call in (node for node in graph.nodes if isinstance(node, Conv) and fits_tma(node)):
        out, kernel = call.out, _kernel(call)
        offers: list[tuple[Compute | None, list[Node]]] = [(kernel, [call])]
        if is_own(out, viewed) and len(users[out]) == 1 and users[out][0] not in new:
            fused = _with_user(_kernel(call, _cropped(call)), users[out][0])
            offers.insert(0, (fused, [call, *users[out]]))
        for node, replaced in offers:
            if not (node and (conv := gemm_of(node)) and follows_tiles(node, conv)):
                continue
            node.body = with_stages(node)
            if key := prefers_tma(graph, options, node, replaced, 0):
                node.body = with_gemm(node, choice=key)
                new |= {call: [], replaced[-1]: [node]}
            break
    graph.replace(new)
