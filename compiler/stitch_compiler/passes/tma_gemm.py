"""Moves 16-bit matmuls from cuBLASLt to `TmaGemm` on Hopper, where that saves time.

It saves the element-wise kernel after a matmul, or after the two of a gated MLP, and it makes one
launch of the projections of one tensor. Layouts are final by now, so it asks for none: a matmul
whose operands TMA cannot read where they lie stays with the library.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from stitch_compiler.ir import expr
from stitch_compiler.ir.contractions import MmaPrecision, contractions
from stitch_compiler.ir.expr import Expr, Guard, Load, apply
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
    Axis,
    Projection,
    TmaGemm,
    merged,
    strided_view,
    suits_tma,
)
from stitch_compiler.ir.index import ONE, ZERO, Index, digits, flatten, product, recombine, total
from stitch_compiler.options import Options
from stitch_compiler.passes.activations import with_cheap_activations
from stitch_compiler.passes.cleanup import tensors
from stitch_compiler.passes.narrow_conv import finished
from stitch_compiler.scheduling.accesses import vector_width
from stitch_compiler.tuning import tma_tiles

MAX_PROJECTIONS = 4
_PRECISIONS: dict[torch.dtype, MmaPrecision] = {
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
}


def _axes(value: Value) -> list[Axis]:
    return [*zip(value.shape, value.strides, strict=True)]


def _is_row_major(value: Value) -> bool:
    """Whether its leading dimensions are evenly spaced rows, as `RowMajor` needs."""
    rows = merged(_axes(value)[:-1])
    return suits_tma(value) and len(rows) <= 1 and all(stride != 0 for _, stride in rows)


def _projection(call: Matmul) -> Projection | None:
    """None if the kernel cannot take this matmul."""
    types = {value.dtype for value in (*call.reads, call.out)}
    if call.b.rank != 2 or len(types) > 1 or call.a.dtype not in _PRECISIONS:
        return None
    weight = call.b
    if not call.transposed:
        weight = strided_view(f"{weight.name}:transposed", weight, _axes(weight)[::-1], ZERO)
    has_vectors = all(size.constant and size.is_multiple_of(VECTOR) for size in weight.shape)
    projection = Projection(weight, call.bias)
    is_readable = all(map(_is_row_major, (call.a, *projection.tensors)))
    return projection if has_vectors and is_readable and call.out.numel.example else None


def _half(projection: Projection, which: int) -> Projection:
    def part(of: Value) -> Value:
        (n, stride), *columns = _axes(of)
        name = f"{of.name}:{('first', 'second')[which]}_half"
        return strided_view(name, of, [(n // 2, stride), *columns], n // 2 * stride * which)

    return Projection(part(projection.weight), projection.bias and part(projection.bias))


def _gemm(call: Matmul, projections: Sequence[Projection], at: Sequence[Index]) -> TmaGemm:
    """The result at `at`. Its tile is chosen later."""
    x, k = call.a, loop("k", call.a.shape[-1])
    rows, columns = call.out.shape[:-1], total(each.weight.shape[0] for each in projections)
    return TmaGemm(
        "sum",
        variables([k]),
        x[[*at[len(at) - x.rank : -1], k]],
        window=False,
        dtype=torch.float32,
        right=projections[0].weight[[at[-1], k]],
        row=recombine(flatten(at[:-1], rows)),
        extent=(ONE, product(rows), columns),
        precision=_PRECISIONS[x.dtype],
        group=ZERO,
        column=at[-1],
        projections=tuple(projections),
        tile=(0, 0),
    )


def _epilogue_loads(body: Expr) -> list[Load]:
    parts = expr.nodes(body, lambda part: not isinstance(part, TmaGemm))
    return [part for part in parts if isinstance(part, Load)]


def _follows_tiles(kernel: Compute, gemm: TmaGemm) -> bool:
    """Whether the kernel visits each result once, and moves through memory along the columns."""
    rows, columns = map(digits, gemm.position[1:], gemm.extent[1:])
    if rows is None or not columns or len(rows + columns) != len(kernel.axes):
        return False
    guards = (part for part in expr.nodes(kernel.body) if isinstance(part, Guard))
    if any(map(contractions, guards)):  # the emitter would fold the guard into a load
        return False
    inner, loads = columns[-1], _epilogue_loads(kernel.body)
    return (
        {*rows, *columns} == {*kernel.axes}
        and inner.extent.is_multiple_of(VECTOR)
        and vector_width(inner, kernel.out, kernel.out.offset(kernel.at)) >= 4
        and all(not x.picks and x.value.offset(x.at).step(inner) in (0, 1) for x in loads)
    )


def _bytes(values: Sequence[Value]) -> int:
    return sum(value.numel.example * value.dtype.itemsize for value in set(values))


def _has_own_clamp_kernel(call: Matmul) -> bool:
    return call.clamp not in (None, (0, float("inf")))


def _library_time(call: Matmul) -> float:
    n, k = call.out.shape[-1].example, call.a.shape[-1].example
    clamping = tma_tiles.elementwise_time(2 * _bytes([call.out])) * _has_own_clamp_kernel(call)
    return tma_tiles.library_time(call.out.numel.example // n, n, k) + clamping


class _Routing:
    def __init__(self, graph: Graph, sms: int) -> None:
        self._sms, self._users = sms, graph.users()
        self._makers = graph.producers()
        self._viewed = {value.alias.base for value in tensors(graph) if value.alias}
        matmuls = (node for node in graph.nodes if isinstance(node, Matmul))
        self._left = {call: found for call in matmuls if (found := _projection(call))}
        self.new: dict[Node, list[Node]] = {}

    def _is_private(self, value: Value) -> bool:
        """Whether only generated kernels depend on how it lies in memory."""
        is_own = value.role == "temp" and not value.alias and value not in self._viewed
        return is_own and all(isinstance(user, Compute) for user in self._users[value])

    def _route(self, node: Compute, calls: Sequence[Matmul], place: Node, saved: float = 0) -> bool:
        """Put `node` at `place` instead of `calls`, if it is faster than they are with `saved`."""
        node.body = with_cheap_activations(node.body)
        gemms = [gemm for gemm in contractions(node.body) if isinstance(gemm, TmaGemm)]
        problem = tma_tiles.Problem(
            gemms[0].extent[1].example,
            tuple(each.weight.shape[0].example for gemm in gemms for each in gemm.projections),
            gemms[0].k.example,
            is_gated=len(gemms) == 2,
            instructions=tma_tiles.instructions(node.body),
            epilogue_bytes=_bytes([load.value for load in _epilogue_loads(node.body)]),
        )
        tile = tma_tiles.best_tile(problem, self._sms)
        if tma_tiles.tma_time(problem, tile, self._sms) >= saved + sum(map(_library_time, calls)):
            return False
        node.body = expr.rewrite(
            node.body, lambda part: replace(part, tile=tile) if isinstance(part, TmaGemm) else part
        )
        before = (origin for call in calls for origin in call.origins)
        node.origins, node.lead = (
            tuple(dict.fromkeys((*before, *node.origins))),
            calls[0].origins[0],
        )
        for call in calls:
            del self._left[call]
            self.new[call] = []
        self.new[place] = [node]
        return True

    def _result(self, call: Matmul, projection: Projection, at: Sequence[Index]) -> Expr:
        value = finished(replace(call, bias=None), _gemm(call, [projection], at), at)
        return apply(f"as_{_PRECISIONS[call.a.dtype]}", value) if call.residual else value

    def _offers(self, kernel: Compute) -> Iterator[tuple[list[Matmul], dict[Load, Expr]]]:
        """Matmuls that the kernel might take in, best first, and what its loads of them become."""
        uses: dict[Matmul, list[Load]] = defaultdict(list)
        for load in expr.loads(kernel.body):
            call = self._makers.get(load.value)
            is_own = self._users[load.value] == [kernel] and self._is_private(load.value)
            if isinstance(call, Matmul) and call in self._left and is_own:
                uses[call].append(load)
        single = {call: own[0] for call, own in uses.items() if len(own) == 1 and not own[0].picks}
        results = {x: self._result(call, self._left[call], x.at) for call, x in single.items()}
        if len(single) == 2:
            (gate, a), (up, b) = single.items()
            if (gate.a, gate.out.shape, a.at) == (up.a, up.out.shape, b.at):
                yield [gate, up], results
        for call, own in uses.items():
            if len(own) == 2 and not (call.residual or own[0].picks or own[1].picks):
                a, b = sorted(own, key=lambda load: load.at[-1].example)  # halves, as of chunk(2)
                if b.at == (*a.at[:-1], a.at[-1] + call.out.shape[-1] // 2):
                    halves = (_half(self._left[call], which) for which in (0, 1))
                    first, second = (self._result(call, half, a.at) for half in halves)
                    yield [call], {a: first, b: second}
        for call, load in reversed(single.items()):
            yield [call], {load: results[load]}

    def absorb(self, kernel: Compute) -> None:
        if kernel.scan or kernel.inside or expr.reductions(kernel.body):
            return
        saved = tma_tiles.elementwise_time(_bytes([*kernel.reads, kernel.out]))
        for calls, results in self._offers(kernel):
            fused = replace(kernel)
            for load, result in results.items():
                fused.body = expr.swap(fused.body, load, result)
            gemms = (gemm for gemm in contractions(fused.body) if isinstance(gemm, TmaGemm))
            if all(_follows_tiles(fused, g) for g in gemms) and self._route(
                fused, calls, kernel, saved
            ):
                return

    def absorb_clamps(self) -> None:
        for call in [*filter(_has_own_clamp_kernel, self._left)]:
            node = Compute.define(call.out, partial(self._result, call, self._left[call]), ())
            self._route(node, [call], call)

    def join(self) -> None:
        """Only those of one module, so that no layer's work moves into another's."""
        families: dict[object, list[Matmul]] = defaultdict(list)
        for call, projection in self._left.items():
            is_fixed = all(tensor.is_constant for tensor in projection.tensors)
            if is_fixed and self._is_private(call.out) and not (call.residual or call.clamp):
                families[call.a, call.origins[0].scopes[:-1]].append(call)
        for calls in families.values():
            if 1 < len(calls) <= MAX_PROJECTIONS:
                self._join(calls)

    def _join(self, calls: Sequence[Matmul]) -> None:
        first, projections = calls[0], [self._left[call] for call in calls]
        shape = (*first.out.shape[:-1], total(call.out.shape[-1] for call in calls))
        whole = Value(f"{first.origins[0].name}:joined", shape, first.out.dtype)
        whole.order, start = contiguous(whole.rank), ZERO
        node = Compute.define(whole, partial(_gemm, first, projections), ())
        for call in calls if self._route(node, calls, first) else ():
            call.out.alias = Alias(whole, whole.strides, start)
            start += call.out.shape[-1]


def use_tma_gemm(graph: Graph, options: Options) -> None:
    if not options.hopper_sms or options.tensor_cores == "never":
        return
    routing = _Routing(graph, options.hopper_sms)
    for node in graph.nodes:
        if isinstance(node, Compute):
            routing.absorb(node)
    routing.absorb_clamps()
    routing.join()
    graph.replace(routing.new)
    # A joined GEMM needs all its weights where its first projection stood.
    graph.nodes.sort(key=lambda node: not any(value.is_constant for value in node.writes))
