"""Chooses between a narrow direct convolution and the other kernels for few channels.

The first has several taps in each step of K, and takes in a pool of pairs: see `conv/direct.cuh`.
Its rival is a plain window or an implicit GEMM. It is as exact as that rival, so timing never
changes a program's accuracy.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import TypeGuard

from stitch_compiler.ir import expr
from stitch_compiler.ir.choices import Candidate
from stitch_compiler.ir.contractions import ImplicitGemm, MmaPrecision, contractions
from stitch_compiler.ir.expr import Expr, Load
from stitch_compiler.ir.graph import Compute, Conv, Graph, Node, Value, contiguous
from stitch_compiler.ir.index import product
from stitch_compiler.options import Options
from stitch_compiler.passes import routing
from stitch_compiler.passes.cleanup import mark_constants
from stitch_compiler.passes.direct_conv import direct_conv, narrow_geometry_of, pooling_of
from stitch_compiler.passes.fusion import fuse
from stitch_compiler.passes.layout import choose_layouts
from stitch_compiler.passes.narrow_conv import is_thin, reduce_thin_convolutions
from stitch_compiler.passes.packing import mma_precision
from stitch_compiler.passes.tensor_cores import use_tensor_cores
from stitch_compiler.tuning.choices import choose
from stitch_compiler.tuning.gemm_tiles import padded

DIRECT, WINDOW, GEMM = "direct", "window", "implicit GEMM"
MAX_WASTE = 4
"""The multiplications with padded channels and filters over the needed ones, to be worth timing."""
MAX_DEFAULT_WASTE, MIN_DEFAULT_K = 2, 27
"""For a pooled one to be direct without being timed."""
_MULTIPLICATIONS_PER_MICROSECOND = 1e7
"""Of a plain window on an H100."""


def _waste(call: Conv) -> float:
    shape = narrow_geometry_of(call, None)
    if shape is None:
        return math.inf
    k, filters = padded(math.prod(shape.taps) * shape.block_k), call.b.shape[0].example
    return k * padded(filters) / call.b.numel.example


def _work(call: Conv) -> int:
    return (call.out.numel * product(call.b.shape[1:])).example


def _is_candidate(call: Node) -> TypeGuard[Conv]:
    if not is_thin(call) or call.groups != 1 or "transpose" in call.origins[0].operator:
        return False
    return _work(call) >= routing.MIN_GEMM and _waste(call) <= MAX_WASTE


def _up_to_pool(call: Conv, users: Mapping[Value, Sequence[Node]]) -> list[Compute]:
    """What follows the call, as far as the first reduction. A plain window takes that in."""
    chain: list[Compute] = []
    value = call.out
    while len(users[value]) == 1 and isinstance(user := users[value][0], Compute):
        chain.append(user)
        if user.parts or user.is_store or expr.reductions(user.body):
            return chain if any(r.window for r in expr.reductions(user.body)) else []
        value = user.out
    return []


def _alone(call: Conv, chain: Sequence[Compute]) -> Graph:
    """These nodes on tensors of their own, which passes may change."""
    written = {call.out, *(node.out for node in chain)}

    @cache
    def own(value: Value) -> Value:
        if value in written:
            return replace(value, role="temp")
        order = value.order or contiguous(value.rank)
        return replace(value, role="weight" if value.is_constant else "input", order=order)

    def rule(part: Expr) -> Expr:
        return replace(part, value=own(part.value)) if isinstance(part, Load) else part

    bias, residual = (value and own(value) for value in (call.bias, call.residual))
    conv = replace(
        call, a=own(call.a), b=own(call.b), out=own(call.out), bias=bias, residual=residual
    )
    rest = (replace(node, out=own(node.out), body=expr.rewrite(node.body, rule)) for node in chain)
    return Graph([], [], {}, [conv, *rest])


def _make_direct(graph: Graph, call: Conv, precision: MmaPrecision) -> None:
    pooling = pooling_of(call, graph.users()[call.out])
    nodes = direct_conv(call, precision, pooling, narrow_geometry_of(call, pooling))
    assert isinstance(nodes[-1], Compute)
    nodes[-1].prefers_channels_last = True
    graph.replace({call: nodes, pooling[0]: []} if pooling else {call: nodes})


def _candidate(graph: Graph) -> Candidate:
    for run in (mark_constants, fuse, choose_layouts):
        run(graph)
    return Candidate(graph.nodes)


def _key(call: Conv, chain: Sequence[Compute], precision: MmaPrecision) -> str:
    image, filters, result = (
        "x".join(str(size.example) for size in value.shape)
        for value in (call.a, call.b, (chain[-1] if chain else call).out)
    )
    after = [origin.operator for node in chain for origin in node.origins]
    layout = f"{call.a.dtype} {image} in order {call.a.order}"
    convolution = f"{precision} narrow convolution of {layout} by {filters}, stride {call.stride}"
    return f"{' then '.join([convolution, *after])} to {result}"


def _choose(graph: Graph, call: Conv, options: Options) -> None:
    users = graph.users()
    chain = _up_to_pool(call, users)
    rival, own = _alone(call, chain), _alone(call, chain)
    use_tensor_cores(rival, options)
    reduce_thin_convolutions(rival)
    gemms = [
        c for node in rival.nodes if isinstance(node, Compute) for c in contractions(node.body)
    ]
    if not all(isinstance(gemm, ImplicitGemm) for gemm in gemms):
        return
    exact = mma_precision(call.a.dtype, is_fast=routing.is_fast(call, options), allows_tf32=False)
    other, precision = (GEMM, gemms[0].precision) if gemms else (WINDOW, exact)
    if options.min_tf32_batch > 1:  # its one tile of K cannot take three passes
        precision = exact
    if precision == "split" and not options.splits_float32:
        return
    conv = own.nodes[0]
    assert isinstance(conv, Conv)
    _make_direct(own, conv, precision)
    is_dense = (
        _waste(call) <= MAX_DEFAULT_WASTE and product(call.b.shape[1:]).example >= MIN_DEFAULT_K
    )
    default = DIRECT if is_dense and pooling_of(call, users[call.out]) else other
    candidates = {DIRECT: _candidate(own), other: _candidate(rival)}
    key, time = _key(call, chain, precision), _work(call) / _MULTIPLICATIONS_PER_MICROSECOND
    if choose(graph, options, key, candidates, default, time) == DIRECT:
        _make_direct(graph, call, precision)


def choose_narrow_convolutions(graph: Graph, options: Options) -> None:
    if options.tensor_cores == "where faster":
        for call in [*filter(_is_candidate, graph.nodes)]:
            _choose(graph, call, options)
