"""Fuses GEMVs with their neighbours, so that a decoder's layer needs four launches of them.

A GEMV takes in the element-wise kernel after it, which may combine two of them, as SwiGLU does. The
projections of one tensor become one launch. Last, it takes in the kernel before it, such as a norm.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

from stitch_compiler.ir import expr
from stitch_compiler.ir.expr import Expr, Guard, Load
from stitch_compiler.ir.gemv import BLOCK_N, Gemv, gemvs
from stitch_compiler.ir.graph import Alias, Compute, Graph, Value, contiguous
from stitch_compiler.ir.index import ZERO, Index, Var, digits, product, total
from stitch_compiler.passes.staging import Neighbours, element_of, stored_by_rows
from stitch_compiler.tuning.gemv_tiles import can_stage

MAX_JOINED = 4


def _leading_loops(gemv: Gemv) -> list[list[Var]] | None:
    """Those of its groups and of its rows, if they go through each in order."""
    groups, rows = map(digits, gemv.position[:2], gemv.extent)
    return None if groups is None or rows is None else [groups, rows]


def _sharing_x(gemv: Gemv, other: Gemv) -> Gemv | None:
    """`gemv` with the K loop of `other`, if all that they differ in is their weights."""
    moved = dict(zip(gemv.over, map(Index.of, other.over), strict=True))
    formats = {matrix.format for matrix in (*gemv.matrices, *other.matrices)}
    is_alike = gemv.position == other.position and gemv.k == other.k and len(formats) == 1
    if not (is_alike and expr.substitute(gemv.body, moved) is other.body):
        return None
    return replace(gemv, over=other.over, body=other.body)


def _narrowed(gemv: Gemv) -> Gemv | None:
    """Over just the columns that its loops go through, if those are neighbours."""
    (matrix, *others), loops = gemv.matrices, gemv.column.variables
    first = gemv.column.substitute(dict.fromkeys(loops, ZERO))
    count = product(var.extent for var in loops)
    is_whole_tiles = count.is_multiple_of(BLOCK_N) and first.is_multiple_of(BLOCK_N)
    if others or not digits(gemv.column - first, count):
        return None
    if not (count == matrix.columns or (is_whole_tiles and first.constant is not None)):
        return None
    narrowed = gemv.on([replace(matrix, first=matrix.first + first, columns=count)])
    return replace(narrowed, column=gemv.column - first)


def _with_results(kernel: Compute, makers: Sequence[Compute]) -> Expr | None:
    """The body with the GEMVs in it, if it then visits each of their results once."""
    body = kernel.body
    for maker in makers:
        for load in [load for load in expr.loads(body) if load.value is maker.out]:
            result = None if load.picks else element_of(maker, load.at)
            if result is None:
                return None
            if maker.out.dtype != load.dtype:
                result = expr.apply(expr.rounding(maker.out.dtype), result)
            body = expr.swap(body, load, result)
    found = gemvs(body)
    first = _narrowed(found[0])
    loops = first and _leading_loops(first)
    if not (first and loops) or len(found) > 2:
        return None
    own = [*loops[0], *loops[1], *first.column.variables]
    is_guarded = any(isinstance(part, Guard) and gemvs(part) for part in expr.nodes(body))
    if is_guarded or len(own) != len(kernel.axes) or {*own} != {*kernel.axes}:
        return None
    for old in found:
        new = (narrowed := _narrowed(old)) and _sharing_x(narrowed, first)
        if not new:
            return None
        body = expr.swap(body, old, new)
    return body


class _Fusion(Neighbours):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        computes = [node for node in graph.nodes if isinstance(node, Compute)]
        self._bare = dict.fromkeys(node for node in computes if gemvs(node.body))
        """The GEMVs that have taken in nothing yet."""

    def absorb(self, kernel: Compute, count: int) -> None:
        """Make `kernel` the epilogue of so many GEMVs."""
        if kernel.scan or kernel.inside or expr.reductions(kernel.body):
            return
        makers = (self.only_for(value, kernel) for value in reversed(kernel.reads))
        for own in combinations([maker for maker in makers if maker in self._bare], count):
            if body := _with_results(kernel, own):
                kernel.body, kernel.lead = body, own[-1].lead
                self.merge(kernel, own)
                for maker in own:
                    del self._bare[maker]
                return

    def join(self) -> None:
        """Only those of one module, so that no layer's work moves into another's."""
        families: dict[object, list[Compute]] = defaultdict(list)
        for node in self._bare:
            (gemv,) = gemvs(node.body)
            is_fixed = all(v.is_constant or v in _reads(gemv.body) for v in node.reads)
            has_vectors = node.out.shape[-1].is_multiple_of(8)
            if is_fixed and has_vectors and self.is_private(node.out) and gemv.extent[0] == 1:
                kind = (node.out.shape[:-1], node.out.dtype, gemv.matrices[0].format)
                families[*_reads(gemv.body), *kind, node.origins[0].scopes[:-1]].append(node)
        for nodes in families.values():
            if 1 < len(nodes) <= MAX_JOINED:
                self._join(nodes)

    def _join(self, nodes: Sequence[Compute]) -> None:
        first = nodes[0]
        shape = (*first.out.shape[:-1], total(node.out.shape[-1] for node in nodes))
        whole = Value(f"{first.origins[0].name}:joined", shape, first.out.dtype)
        whole.order = contiguous(whole.rank)
        joined = Compute.define(whole, lambda _: first.body, ())
        *row, column = joined.at
        starts = {node: total(n.out.shape[-1] for n in nodes[:i]) for i, node in enumerate(nodes)}
        parts = [node.element([*row, column - start]) for node, start in starts.items()]
        own = [gemvs(part)[0] for part in parts]
        if not all(_sharing_x(replace(gemv, column=column), own[0]) for gemv in own):
            return
        result = own[0].on([matrix for gemv in own for matrix in gemv.matrices])
        *others, body = (expr.swap(*pair, result) for pair in zip(parts, own, strict=True))
        for part, following in reversed([*zip(others, nodes[1:], strict=True)]):
            body = (
                body if part is body else expr.guard([starts[following] - 1 - column], part, body)
            )
        joined.body, joined.lead = body, first.lead
        self.merge(joined, nodes)
        self.new[first] = [joined]
        for node, start in starts.items():
            node.out.alias = Alias(whole, whole.strides, start)
            del self._bare[node]

    def stage(self, kernel: Compute) -> None:
        """Compute x in the kernel. Where that cannot be, see that it lies row by row."""
        found = gemvs(kernel.body)
        gemv, loops = found[0], _leading_loops(found[0])
        assert isinstance(gemv.body, Load) and loops
        maker, x = self.only_for(gemv.body.value, kernel), None
        outside = expr.nodes(kernel.body, lambda part: not isinstance(part, Gemv))
        is_read_after = any(isinstance(p, Load) and p.value is gemv.body.value for p in outside)
        if maker and can_stage(gemv) and not is_read_after:
            x = self.staged(gemv.body, gemv.over, maker)
        if maker and x:
            self.merge(kernel, [maker])
        elif gemv.x_stride is None and not can_stage(gemv):
            copy = stored_by_rows(gemv.body, [*loops[0], *loops[1], *gemv.over], kernel)
            x, self.new[kernel] = copy.out[copy.at], [copy, kernel]
        for old in found:
            kernel.body = expr.swap(kernel.body, old, replace(old, body=x or old.body))


def _reads(body: Expr) -> list[Value]:
    return [load.value for load in expr.loads(body)]


def fuse_gemvs(graph: Graph) -> None:
    kernels = [node for node in graph.nodes if isinstance(node, Compute)]
    if not any(gemvs(kernel.body) for kernel in kernels):
        return
    fusion = _Fusion(graph)
    for kernel in kernels:
        fusion.absorb(kernel, 2)
    fusion.join()
    for kernel in kernels:
        fusion.absorb(kernel, 1)
    graph.replace(fusion.new)
    # A joined GEMV needs all its weights where its first projection stood.
    graph.nodes.sort(key=lambda node: not any(value.is_constant for value in node.writes))

    fusion = _Fusion(graph)
    for node in graph.nodes:
        if isinstance(node, Compute) and gemvs(node.body):
            fusion.stage(node)
    graph.replace(fusion.new)
