"""Makes one `TmaGemm` of a convolution and the one that it adds, as a residual block's shortcut."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from stitch_compiler.ir import expr
from stitch_compiler.ir.builders import per_column
from stitch_compiler.ir.expr import Expr, Load
from stitch_compiler.ir.graph import Compute, Conv, Graph, Node, Value, contiguous, loop, variables
from stitch_compiler.ir.index import ONE, ZERO, Index, flatten, product, recombine, unflatten
from stitch_compiler.ir.tma_gemm import JoinedConv, Stage, gemm_of, with_gemm
from stitch_compiler.options import Options
from stitch_compiler.passes.cleanup import is_own, viewed_in
from stitch_compiler.passes.fusion import inlined
from stitch_compiler.passes.narrow_conv import finished
from stitch_compiler.passes.tile_choice import prefers_tma
from stitch_compiler.passes.tma_conv import fits_tma, windows_of
from stitch_compiler.passes.tma_gemm import PRECISIONS, follows_tiles


def _k(call: Conv) -> Index:
    return product(call.b.shape[1:])


def _can_join(call: Node | None) -> bool:
    if not (isinstance(call, Conv) and fits_tma(call)) or call.wanted:
        return False
    is_fixed = all(value.is_constant for value in (call.b, call.bias) if value)
    return is_fixed and call.b.shape[1].is_multiple_of(128 // call.a.dtype.itemsize)


def _filters(call: Conv, shortcut: Conv) -> Compute:
    """As [N, K], with the shortcut's after the other's."""

    def part(of: Conv, n: Index, k: Index) -> Expr:
        *taps, channel = unflatten(k, [*of.b.shape[2:], of.b.shape[1]])
        return of.b[[n, channel, *taps]]

    def element(at: Sequence[Index]) -> Expr:
        n, k = at
        return expr.guard([_k(call) - 1 - k], part(call, n, k), part(shortcut, n, k - _k(call)))

    name, shape = f"{call.origins[0].name}:weights", (call.b.shape[0], _k(call) + _k(shortcut))
    out = Value(name, shape, call.b.dtype, "prepared", contiguous(2))
    return Compute.define(out, element, call.origins[:1])


def _biases(call: Conv, shortcut: Conv) -> list[Compute]:
    if not (biases := [each.bias for each in (call, shortcut) if each.bias]):
        return []

    def element(at: Sequence[Index]) -> Expr:
        return sum((bias[at] for bias in biases[1:]), biases[0][at])

    name = f"{call.origins[0].name}:biases"
    return [per_column(name, call.b.shape[0], torch.float32, element, call.origins[:1])]


def _kernel(call: Conv, shortcut: Conv, filters: Value, biases: Sequence[Value]) -> Compute:
    rows = [call.out.shape[0], *call.out.shape[2:]]

    def pixel(of: Conv, at: Sequence[Index], k: Index) -> Load:
        *taps, channel = unflatten(k, [*of.b.shape[2:], of.b.shape[1]])
        axes = zip(at[2:], taps, windows_of(of), strict=True)
        return of.a[[at[0], channel, *(w.pixel(i, tap) for i, tap, w in axes)]]

    def element(at: Sequence[Index]) -> Expr:
        k = loop("k", filters.shape[1])
        conv = JoinedConv(
            "sum",
            variables([k]),
            pixel(call, at, k),
            window=False,
            dtype=torch.float32,
            right=filters[[at[1], k]],
            row=recombine(flatten([at[0], *at[2:]], rows)),
            extent=(ONE, product(rows), filters.shape[0]),
            precision=PRECISIONS[filters.dtype],
            group=ZERO,
            column=at[1],
            weights=(filters,),
            stages=tuple(Stage("add_bias", (bias,)) for bias in biases),
            windows=windows_of(call),
            second=pixel(shortcut, at, k - _k(call)),
            second_windows=windows_of(shortcut),
        )
        return finished(replace(call, bias=None, residual=None), conv, at)

    return Compute.define(call.out, element, dict.fromkeys((*call.origins, *shortcut.origins)))


def join_convolutions(graph: Graph, options: Options) -> None:
    if not options.hopper_sms or options.tensor_cores == "never":
        return
    users, makers = graph.users(), graph.producers()
    viewed = viewed_in(graph)
    new: dict[Node, list[Node]] = {}

    def is_only_for(value: Value, user: Node, role: str = "temp") -> bool:
        return is_own(value, viewed, role) and users[value] == [user]

    def with_its_folds(prepared: Compute, calls: Sequence[Conv]) -> Compute:
        """So that the weights are copied once."""
        for value in prepared.reads:
            maker = makers.get(value)
            is_fold = any(is_only_for(value, call, "prepared") for call in calls)
            if isinstance(maker, Compute) and is_fold:
                prepared, new[maker] = inlined(maker, prepared), []
        return prepared

    for call in graph.nodes:
        if not (isinstance(call, Conv) and call.residual and call.residual is not call.a):
            continue
        shortcut = makers.get(call.residual)
        if not (isinstance(shortcut, Conv) and _can_join(call) and _can_join(shortcut)):
            continue
        is_linear = not (shortcut.clamp or shortcut.residual) and shortcut.a.dtype == call.a.dtype
        if not (is_linear and is_only_for(shortcut.out, call)):
            continue
        filters, biases = _filters(call, shortcut), _biases(call, shortcut)
        node = _kernel(call, shortcut, filters.out, [bias.out for bias in biases])
        conv, both = gemm_of(node), [shortcut, call]
        if (
            conv
            and follows_tiles(node, conv)
            and (key := prefers_tma(graph, options, node, both, 0))
        ):
            node.body = with_gemm(node, choice=key)
            new[shortcut] = []
            new[call] = [*(with_its_folds(each, both) for each in (filters, *biases)), node]
    graph.replace(new)
