"""Joins a 1x1 convolution and the depthwise one after it, as in an inverted residual block.

The expanded image between them, which is typically six times the block's input, is never stored.
The two kernels stay a candidate for timing. See `conv/expanded.cuh`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from stitch_compiler.ir import expr
from stitch_compiler.ir.builders import per_column
from stitch_compiler.ir.choices import Candidate
from stitch_compiler.ir.contractions import Contraction, ImplicitGemm, Pack, contractions
from stitch_compiler.ir.expanded import ExpandedDepthwise, ExpandedTile
from stitch_compiler.ir.expr import Expr, Guard, Load, Op, Reduce
from stitch_compiler.ir.graph import (
    Compute,
    Conv,
    Graph,
    Node,
    Value,
    contiguous,
    loop,
    variables,
)
from stitch_compiler.ir.index import ONE, ZERO, Index, Var, flatten, product
from stitch_compiler.ir.tma_gemm import TmaConv
from stitch_compiler.ir.windows import SlidingWindow, sliding_windows
from stitch_compiler.options import Options
from stitch_compiler.passes.cleanup import is_own, owner, viewed_in
from stitch_compiler.passes.narrow_conv import finished
from stitch_compiler.passes.packing import Packed, Position, mma_precision
from stitch_compiler.passes.routing import MAX_ONE_TILE, MIN_SMALL
from stitch_compiler.passes.simplify import left_to_store
from stitch_compiler.passes.tile_choice import MAX_TIMED_TILES
from stitch_compiler.passes.tma_conv import is_one_tap
from stitch_compiler.tuning import expanded_tiles
from stitch_compiler.tuning.choices import choose
from stitch_compiler.tuning.expanded_tiles import Problem
from stitch_compiler.tuning.tma_tiles import instructions

SEPARATE = "separate"
MAX_TAPS = 49
"""A filter is in registers."""
MARGIN = 0.85
"""Without timing, one kernel needs an estimate below this much of that for two."""


@dataclass(frozen=True)
class _Depthwise:
    """`total`, in a kernel, sums `activated` times `taps` over windows."""

    kernel: Compute
    total: Reduce
    activated: Expr
    load: Load
    """The one load of the image, in `activated`."""
    taps: Value
    windows: tuple[SlidingWindow, ...]


def _has_plain_loops(node: Compute) -> bool:
    axes = zip(node.at, node.out.shape, strict=True)
    is_plain = all(n == 1 or (isinstance(i.atom, Var) and i.atom.extent == n) for i, n in axes)
    return is_plain and node.out.rank == 4 and not (node.inside or node.is_store or node.also)


def _depthwise(kernel: Node, image: Value) -> _Depthwise | None:
    """If it is what `narrow_conv.py` makes of a depthwise convolution of this image."""
    if not (isinstance(kernel, Compute) and _has_plain_loops(kernel)) or kernel.scan:
        return None
    match expr.reductions(kernel.body), [x for x in expr.loads(kernel.body) if x.value is image]:
        case [Reduce("sum", over, Op("mul", (term, Load() as tap)), True) as total], [load]:
            windows = sliding_windows(load.at[2:], kernel.at[2:], over)
        case _:
            return None
    taps, channel = tap.value, kernel.at[1]
    if not windows or load.at[:2] != kernel.at[:2] or image.shape[:2] != kernel.out.shape[:2]:
        return None
    shape = (ONE, *(var.extent for var in over), image.shape[1])
    is_filter = (taps.shape, taps.order, taps.alias) == (shape, contiguous(4), None)
    if not is_filter or tap is not taps[[0, *map(Index.of, over), channel]]:
        return None
    activated = term.inside if isinstance(term, Guard) else term
    axes = zip(load.at[2:], image.shape[2:], strict=True)
    zero = expr.constant(0, term.dtype)
    padded = expr.guard([test for axis in axes for test in expr.within(*axis)], activated, zero)
    is_per_channel = expr.swap(activated, load, zero).variables <= channel.variables
    is_plain = term is padded and is_per_channel and load in expr.loads(activated)
    return _Depthwise(kernel, total, activated, load, taps, windows) if is_plain else None


def _on_tensor_cores(
    node: Node, weight: Value, x: Value, sample: Callable[[Position, Index], Expr], at: Position
) -> tuple[Compute, Expr]:
    """The packing of a 16-bit 1x1 convolution's weights, and its sum at `at`."""
    images, filters, *sizes = node.writes[0].shape
    right = Packed.of(
        node.origins[0],
        "packed",
        mma_precision(x.dtype, is_fast=False, allows_tf32=False),
        [ONE],
        filters,
        [("k", weight.shape[1])],
        lambda _, n, k: weight[[n, *k, *[ZERO] * (weight.rank - 2)]],
    )
    right.node.out.role = "prepared"
    gemm = right.gemm([ZERO], [at[0], *at[2:]], [images, *sizes], at[1], lambda k: sample(at, k[0]))
    return right.node, gemm.to_kind(ImplicitGemm, needs_tf32=False)


def _expansion(node: Node, at: Position) -> tuple[list[Node], Expr] | None:
    """An element of a 1x1 convolution as an implicit GEMM, after any new node that it needs."""

    def suits(weight: Value) -> bool:
        return weight.is_constant and weight.dtype in (torch.float16, torch.bfloat16)

    if isinstance(node, Conv):
        if not (is_one_tap(node) and node.groups == 1 and suits(node.b)):
            return None
        packing, gemm = _on_tensor_cores(
            node, node.b, node.a, lambda at, k: node.a[[at[0], k, *at[2:]]], at
        )
        return [packing], finished(node, gemm, at)
    if not (isinstance(node, Compute) and _has_plain_loops(node)):
        return None
    body = node.element(at)
    row = flatten([at[0], *at[2:]], [node.out.shape[0], *node.out.shape[2:]])
    match contractions(body):
        case [conv] if conv.position != (ZERO, row, at[1]) or len(conv.over) != 1:
            return None
        case [ImplicitGemm()]:
            return [], body
        case [TmaConv(windows=(), weights=(weight,)) as conv] if suits(weight):
            if any(s.function not in ("add_bias", "prefetch_columns") for s in conv.stages):
                return None
            packing, gemm = _on_tensor_cores(
                node,
                weight,
                conv.left,
                lambda _, k: expr.substitute(conv.body, {conv.over[0]: k}),
                at,
            )
            if bias := conv.stage("add_bias"):
                gemm += bias.tensors[0][at[1:2]]
            return [packing], expr.swap(body, conv, gemm)
    return None


def _without_scale(weight: Expr, column: Index) -> tuple[Expr, Expr]:
    match weight:
        case Op("mul" | "div" as name, (scaled, factor)) if factor.variables <= column.variables:
            original, scale = _without_scale(scaled, column)
            return original, expr.apply(name, scale, factor)
    return weight, expr.constant(1, torch.float32)


def _unfolded(
    packing: list[Node], element: Expr, makers: Mapping[Value, Node]
) -> tuple[list[Node], Expr]:
    """With the scale that `epilogues.py` folded into 16-bit weights applied to the sums instead.

    PyTorch never rounds such weights again. Behind a clamp, that rounding is most of the error.
    """
    (gemm,) = contractions(element)
    node = packing[0] if packing else makers[gemm.right.value]
    assert isinstance(node, Compute) and isinstance(node.body, Pack)
    weight, column = node.body.body, node.at[2]
    if isinstance(weight, Load) and isinstance(maker := makers.get(owner(weight.value)), Compute):
        is_whole = (*weight.value.shape[:2], ONE, ONE) == maker.out.shape
        is_alike = is_whole and weight.value.strides[:2] == maker.out.strides[:2]
        if is_alike and _has_plain_loops(maker):
            weight = maker.element([*weight.at[:2], ZERO, ZERO])
    original, scale = _without_scale(weight, column)
    is_16_bit = isinstance(original, Load) and original.value.dtype.itemsize == 2
    if original is weight or not (is_16_bit and node.out.is_constant):
        return packing, element
    exact = replace(node, out=replace(node.out), body=replace(node.body, body=original))
    scales = per_column(
        f"{node.origins[0].name}:scale",
        gemm.extent[2],
        torch.float32,
        lambda at: expr.substitute(scale, dict.fromkeys(column.variables, at[0])),
        node.origins[:1],
    )
    scaled = replace(gemm, right=exact.out[gemm.right.at]) * scales.out[gemm.position[2:]]
    return [exact, scales], expr.swap(element, gemm, scaled)


def _problem(depthwise: _Depthwise, expanded: Expr, gemm: Contraction) -> Problem:
    image, out = depthwise.load.value, depthwise.kernel.out
    x = max(expr.loads(gemm.body), key=lambda load: load.value.numel.example)
    epilogue = expr.swap(depthwise.kernel.body, depthwise.total, depthwise.load)
    return Problem(
        gemm.precision,
        image.shape[0].example,
        tuple(size.example for size in image.shape[2:]),
        tuple(size.example for size in out.shape[2:]),
        gemm.k.example,
        image.shape[1].example,
        depthwise.windows,
        (x.value.dtype.itemsize, image.dtype.itemsize, out.dtype.itemsize),
        (instructions(expanded, ()), instructions(epilogue, ())),
        (x.value.offset(x.at).step(gemm.over[0]) != 1, out.strides[1] != 1),
    )


def _fused(
    first: Node, depthwise: _Depthwise, expanded: Expr, at: Position, tile: ExpandedTile
) -> Compute:
    kernel, (gemm,) = depthwise.kernel, contractions(expanded)
    rows = [kernel.out.shape[0], *kernel.out.shape[2:]]
    conv = ExpandedDepthwise(
        "sum",
        variables(at[2:]),
        expanded,
        window=True,
        dtype=torch.float32,
        right=depthwise.taps[[0, 0, 0, at[1]]],
        row=flatten([at[0], *kernel.at[2:]], rows),
        extent=(ONE, product(rows), kernel.out.shape[1]),
        precision=gemm.precision,
        needs_tf32=False,
        windows=depthwise.windows,
        sizes=kernel.out.shape[2:],
        tile=tile,
    )
    origins = tuple(dict.fromkeys((*first.origins, *kernel.origins)))
    return replace(kernel, body=expr.swap(kernel.body, depthwise.total, conv), origins=origins)


def _with_packing(nodes: Sequence[Node], graph: Graph) -> Candidate:
    """Random bits in place of packed weights would send a GEMM down its slow path."""
    read = {value for node in nodes for value in node.reads}
    packing = (n for n in graph.nodes if isinstance(n, Compute) and isinstance(n.body, Pack))
    return Candidate([*(node for node in packing if node.out in read), *nodes])


def _joined(graph: Graph, options: Options, first: Node, depthwise: _Depthwise) -> list[Node]:
    """What takes the place of both nodes, if anything is faster."""
    image, kernel = depthwise.load.value, depthwise.kernel
    at = [*kernel.at[:2], *map(loop, ("h_in", "w_in"), image.shape[2:])]
    if len(variables(at[2:])) < 2 or not (expansion := _expansion(first, at)):
        return []
    packing, element = _unfolded(*expansion, graph.producers())
    if image.dtype.itemsize < 4:  # as its store would, which may overflow
        element = expr.apply(expr.rounding(image.dtype), left_to_store(element, image.dtype))
    expanded = expr.swap(depthwise.activated, depthwise.load, element)
    (gemm,) = contractions(expanded)
    is_fixed = gemm.k.constant and image.shape[1].constant and expr.loads(gemm.body)
    if not is_fixed or gemm.k.example > MAX_ONE_TILE or depthwise.taps.shape[3] == 1:
        return []
    problem = _problem(depthwise, expanded, gemm)
    if image.numel.example * problem.k < MIN_SMALL or problem.taps > MAX_TAPS:
        return []
    if not (tiles := expanded_tiles.ranked(problem, options.sms)):
        return []

    fused = {str(t): [*packing, _fused(first, depthwise, expanded, at, t)] for t in tiles}
    timed = dict([*fused.items()][:MAX_TIMED_TILES]) | {SEPARATE: [first, kernel]}
    own = expanded_tiles.fused_time(problem, tiles[0], options.sms)
    other = expanded_tiles.separate_time(problem, options.sms)
    default = str(tiles[0]) if own < MARGIN * other else SEPARATE
    key = f"expanded depthwise {problem}"
    candidates = {label: _with_packing(nodes, graph) for label, nodes in timed.items()}
    chosen = choose(graph, options, key, candidates, default, min(own, other))
    return fused.get(options.winners.get(key, chosen), [])


def _all_read(graph: Graph) -> set[Value]:
    return {owner(value) for node in graph.nodes for value in node.reads}


def fuse_expansions(graph: Graph, options: Options) -> None:
    if options.tensor_cores == "never":
        return
    users, viewed = graph.users(), viewed_in(graph)
    new: dict[Node, list[Node]] = {}
    for first in (node for node in graph.nodes if isinstance(node, Compute | Conv)):
        image = first.out
        if image.rank != 4 or len(users[image]) != 1 or not is_own(image, viewed):
            continue
        depthwise = _depthwise(users[image][0], image)
        if depthwise and (nodes := _joined(graph, options, first, depthwise)):
            new |= {first: [], depthwise.kernel: nodes}
    read = _all_read(graph)
    graph.replace(new)
    while unread := {value for value in read - _all_read(graph) if value.is_constant}:
        read -= unread
        graph.nodes = [node for node in graph.nodes if unread.isdisjoint(node.writes)]
