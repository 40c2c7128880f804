"""Moves matmuls from cuBLASLt to `TmaGemm` on Hopper, where that saves time.

It saves the element-wise kernel after a matmul, or after the two of a gated MLP, and it makes one
launch of the projections of one tensor. Layouts are final by now, so it asks for none: a matmul
whose operands TMA cannot read where they lie stays with the library.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from stitch_compiler.ir import expr
from stitch_compiler.ir.builders import joined, per_column
from stitch_compiler.ir.contractions import MmaPrecision, contractions
from stitch_compiler.ir.expr import Expr, Guard, Load
from stitch_compiler.ir.graph import (
    Alias,
    Compute,
    Graph,
    Matmul,
    Node,
    Value,
    contiguous,
    loop,
    variables,
)
from stitch_compiler.ir.in_place import (
    VECTOR,
    axes_of,
    merged,
    strided_view,
    suits_tma,
)
from stitch_compiler.ir.index import ONE, ZERO, Index, digits, flatten, product, recombine, total
from stitch_compiler.ir.tma_gemm import Stage, TmaGemm, gemm_of, with_gemm
from stitch_compiler.options import Options
from stitch_compiler.passes import quantised_gemm
from stitch_compiler.passes.activations import with_cheap_activations
from stitch_compiler.passes.cleanup import is_own, viewed_in
from stitch_compiler.passes.folded_norms import norm_of
from stitch_compiler.passes.narrow_conv import finished
from stitch_compiler.passes.quantised_gemm import family, main_loop
from stitch_compiler.passes.stages import with_stages
from stitch_compiler.passes.tile_choice import epilogue_loads, prefers_tma
from stitch_compiler.scheduling.accesses import vector_width

MAX_PROJECTIONS = 4
PRECISIONS: dict[torch.dtype, MmaPrecision] = {
    torch.float8_e4m3fn: "float8",
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.float32: "tf32",
}


def _is_row_major(value: Value) -> bool:
    """Whether its leading dimensions are evenly spaced rows, as `RowMajor` needs."""
    rows = merged(axes_of(value)[:-1])
    return suits_tma(value) and len(rows) <= 1 and all(stride != 0 for _, stride in rows)


def _left(call: Matmul) -> Value:
    return quantised_gemm.codes_of(call.a) if main_loop(call) in ("FP8", "Promoting") else call.a


def _weight(call: Matmul, options: Options) -> Value | None:
    """As [N, K]. None if the kernel cannot take this matmul."""
    if kind := main_loop(call):
        is_readable = all(map(_is_row_major, filter(None, (_left(call), call.bias))))
        return (
            quantised_gemm.weight_of(call, kind) if is_readable and call.out.numel.example else None
        )
    if call.b.rank != 2 or call.a.dtype != call.b.dtype or call.a.dtype not in PRECISIONS:
        return None
    if call.a.dtype == torch.float32 and (call.keeps_precision or not options.tf32_matmuls):
        return None
    weight = call.b
    if not call.transposed:
        weight = strided_view(f"{weight.name}:transposed", weight, axes_of(weight)[::-1], ZERO)
    has_vectors = all(size.constant and size.is_multiple_of(VECTOR) for size in weight.shape)
    is_readable = all(map(_is_row_major, filter(None, (call.a, weight, call.bias))))
    return weight if has_vectors and is_readable and call.out.numel.example else None


def _half(weight: Value, which: int) -> Value:
    (n, stride), columns = axes_of(weight)
    name = f"{weight.name}:{('first', 'second')[which]}_half"
    return strided_view(name, weight, [(n // 2, stride), columns], n // 2 * stride * which)


@dataclass(frozen=True)
class _Linear:
    """The matmuls that one kernel computes."""

    calls: Sequence[Matmul]
    x: Value
    weights: Sequence[Value]
    stages: Sequence[Stage]
    prepared: Sequence[Compute]

    @staticmethod
    def of(calls: Sequence[Matmul], weights: Sequence[Value]) -> "_Linear":
        first = calls[0]
        bias, kind = first.bias, main_loop(first)
        stages, prepared = quantised_gemm.scaling(calls, kind) if kind else ([], [])
        if len(calls) > 1 and any(call.bias for call in calls):
            parts = [call.bias or call.out.shape[-1] for call in calls]
            columns, dtype = total(weight.shape[0] for weight in weights), first.out.dtype
            name = f"{first.origins[0].name}:biases"
            element = partial(joined, parts, 0, dtype=dtype)
            prepared.append(per_column(name, columns, dtype, element, first.origins[:1]))
            bias = prepared[-1].out
        stages += [Stage("add_bias", (bias,))] if bias else []
        return _Linear(calls, _left(first), weights, stages, prepared)

    def gemm(self, at: Sequence[Index], half: int | None = None) -> TmaGemm:
        """The result at `at`. Its tile is chosen later."""
        x, k = self.x, loop("k", self.weights[0].shape[1])
        rows, columns = self.calls[0].out.shape[:-1], total(w.shape[0] for w in self.weights)
        return TmaGemm(
            "sum",
            variables([k]),
            x[[*at[len(at) - x.rank : -1], k]],
            window=False,
            dtype=torch.float32,
            right=self.weights[0][[at[-1], k]],
            row=recombine(flatten(at[:-1], rows)),
            extent=(ONE, product(rows), columns if half is None else columns // 2),
            precision=PRECISIONS[x.dtype],
            group=ZERO,
            column=at[-1],
            weights=tuple(self.weights),
            stages=tuple(self.stages),
            half=half,
            loop=main_loop(self.calls[0]) or "",
        )

    def result(self, at: Sequence[Index], half: int | None = None) -> Expr:
        """With the call's own epilogue."""
        call = self.calls[min(half or 0, len(self.calls) - 1)]
        return finished(replace(call, bias=None), self.gemm(at, half), at)


def follows_tiles(kernel: Compute, gemm: TmaGemm) -> bool:
    """Whether the kernel visits each result once, and moves through memory along the columns."""
    rows, columns = map(digits, gemm.position[1:], gemm.extent[1:])
    if rows is None or not columns or len(rows + columns) != len(kernel.axes):
        return False
    guards = (part for part in expr.nodes(kernel.body) if isinstance(part, Guard))
    if any(map(contractions, guards)):  # the emitter would fold the guard into a load
        return False
    inner, loads = columns[-1], epilogue_loads(kernel.body)
    return (
        {*rows, *columns} == {*kernel.axes}
        and inner.extent.is_multiple_of(4 if kernel.out.dtype.itemsize >= 4 else VECTOR)
        and vector_width(inner, kernel.out, kernel.out.offset(kernel.at)) >= 4
        and all(not x.picks and x.value.offset(x.at).step(inner) in (0, 1) for x in loads)
    )


def _has_fixed_bias(call: Matmul) -> bool:
    return not call.bias or call.bias.is_constant


class _Routing:
    def __init__(self, graph: Graph, options: Options) -> None:
        self._graph, self._options = graph, options
        self._users, self._makers = graph.users(), graph.producers()
        self._viewed = viewed_in(graph)
        matmuls = (node for node in graph.nodes if isinstance(node, Matmul))
        self._left = {call: found for call in matmuls if (found := _weight(call, options))}
        self.new: dict[Node, list[Node]] = {}

    def _is_private(self, value: Value) -> bool:
        """Whether only generated kernels depend on how it lies in memory."""
        users = self._users[value]
        return is_own(value, self._viewed) and all(isinstance(user, Compute) for user in users)

    def _linear(self, *calls: Matmul) -> _Linear:
        return _Linear.of(calls, [self._left[call] for call in calls])

    def _route(self, node: Compute, linear: _Linear, place: Node) -> bool:
        """Put `node` at `place` instead of the matmuls, if it is faster than all those are."""
        calls, gemm = linear.calls, gemm_of(node)
        assert gemm is not None
        if not follows_tiles(node, gemm):
            return False
        node.body = with_stages(node)
        if gemm.precision != "tf32":
            node.body = with_cheap_activations(node.body)
        before = (origin for call in calls for origin in call.origins)
        node.origins = tuple(dict.fromkeys((*before, *node.origins)))
        node.lead = calls[0].origins[0]
        # Without the norm before it, the GEMM that makes x would have less to store.
        norms = bool(norm_of(self._makers.get(calls[0].a))) / 2
        norms += any(map(norm_of, self._users[node.out]))
        replaced = [*dict.fromkeys((*calls, place))]
        key = prefers_tma(self._graph, self._options, node, replaced, norms)
        if key is None:
            return False
        node.body = with_gemm(node, choice=key)
        for call in calls:
            del self._left[call]
            self.new[call] = []
        self.new[place] = [*linear.prepared, node]
        return True

    def _offers(self, kernel: Compute) -> Iterator[tuple[_Linear, dict[Load, Expr]]]:
        """Matmuls that the kernel might take in, best first, and what its loads of them become."""
        uses: dict[Matmul, list[Load]] = defaultdict(list)
        for load in expr.loads(kernel.body):
            call = self._makers.get(load.value)
            is_alone = self._users[load.value] == [kernel] and self._is_private(load.value)
            if isinstance(call, Matmul) and call in self._left and is_alone:
                uses[call].append(load)

        def gated(linear: _Linear, a: Load, b: Load) -> tuple[_Linear, dict[Load, Expr]]:
            first, second = (linear.result(a.at, half) for half in (0, 1))
            return linear, {a: first, b: second}

        single = {call: own[0] for call, own in uses.items() if len(own) == 1 and not own[0].picks}
        if len(single) == 2 and all(map(_has_fixed_bias, single)):
            (gate, a), (up, b) = single.items()
            is_alike = (gate.a, family(gate)) == (up.a, family(up))
            if is_alike and (gate.out.shape, a.at) == (up.out.shape, b.at):
                yield gated(self._linear(gate, up), a, b)
        for call, own in uses.items():
            has_halves = len(own) == 2 and main_loop(call) != "Decoding"
            if has_halves and not (call.residual or own[0].picks or own[1].picks):
                a, b = sorted(own, key=lambda load: load.at[-1].example)  # halves, as of chunk(2)
                if b.at == (*a.at[:-1], a.at[-1] + call.out.shape[-1] // 2):
                    yield gated(
                        _Linear.of([call], [_half(self._left[call], n) for n in (0, 1)]), a, b
                    )
        for call, load in reversed(single.items()):
            linear = self._linear(call)
            yield linear, {load: linear.result(load.at)}

    def absorb(self, kernel: Compute) -> None:
        if kernel.scan or kernel.inside or expr.reductions(kernel.body):
            return
        for linear, results in self._offers(kernel):
            fused = replace(kernel)
            for load, result in results.items():
                fused.body = expr.swap(fused.body, load, result)
            if self._route(fused, linear, kernel):
                return

    def join(self) -> None:
        """Only those of one module, so that no layer's work moves into another's."""
        families: dict[object, list[Matmul]] = defaultdict(list)
        for call, weight in self._left.items():
            is_fixed = (weight.is_constant or weight.encoding) and _has_fixed_bias(call)
            if is_fixed and self._is_private(call.out) and not (call.residual or call.clamp):
                families[call.a, call.out.dtype, family(call), call.origins[0].scopes[:-1]].append(
                    call
                )
        for calls in families.values():
            if 1 < len(calls) <= MAX_PROJECTIONS:
                self._join(calls)

    def _join(self, calls: Sequence[Matmul]) -> None:
        first, linear = calls[0], self._linear(*calls)
        shape = (*first.out.shape[:-1], total(call.out.shape[-1] for call in calls))
        whole = Value(f"{first.origins[0].name}:joined", shape, first.out.dtype)
        whole.order, start = contiguous(whole.rank), ZERO
        node = Compute.define(whole, linear.gemm, ())
        for call in calls if self._route(node, linear, first) else ():
            call.out.alias = Alias(whole, whole.strides, start)
            start += call.out.shape[-1]

    def take_the_rest(self) -> None:
        for call in [*self._left]:
            linear = self._linear(call)
            node = Compute.define(call.out, linear.result, ())
            self._route(node, linear, call)


def use_tma_gemm(graph: Graph, options: Options) -> None:
    if not options.hopper_sms or options.tensor_cores == "never":
        return
    routing = _Routing(graph, options)
    for node in graph.nodes:
        if isinstance(node, Compute):
            routing.absorb(node)
    routing.join()
    routing.take_the_rest()
    graph.replace(routing.new)
    quantised_gemm.remove_unread_decoders(graph)
    # A joined GEMM needs all its weights where its first projection stood.
    graph.nodes.sort(key=lambda node: not any(value.is_constant for value in node.writes))
