"""Fuses by substitution: a kernel computes an element where it would have loaded it.

Nodes are visited last to first, so each one's users are already whole kernels, and a tensor that is
used twice in one kernel, as in softmax, counts as having one user.
"""

from collections import defaultdict
from dataclasses import replace
from itertools import islice

from stitch_compiler.ir import expr
from stitch_compiler.ir.chunks import Chunks
from stitch_compiler.ir.contractions import (
    Attention,
    Contraction,
    Pack,
    contractions,
    main_contraction,
)
from stitch_compiler.ir.expr import Const, Expr, Guard, Load, Op, Reduce
from stitch_compiler.ir.graph import Compute, Graph, Node, Value, contiguous, loop, variables
from stitch_compiler.ir.index import Binary, Index, Var, digits, product
from stitch_compiler.passes.wide_shuffles import join_last_axis, scatters_stores

MAX_NODES = 400
MAX_DEPTH = 100
"""Scheduling and emission recurse over an expression, with a few Python frames for each level."""
MAX_ATOMS = 500
"""In one index. Each reshape that does not cancel can double them."""
MAX_TENSORS = 32
MAX_VIEWS = 16
"""In a chain of views of views, beyond which the chain is cut short."""
MAX_REPEATS = 4
"""How many times over a kernel may redo element-wise work, rather than store and load it."""
_FREE = ("relu", "clamp")
"""So cheap beside the load that they follow that they may be redone any number of times."""
_LIGHT = (*_FREE, "add", "sub", "mul", "cast")


def _over_parts(body: Expr, var: Var, parts: tuple[Var, ...]) -> Expr:
    def rule(node: Expr) -> Expr:
        if isinstance(node, Reduce) and var in node.over:
            place = node.over.index(var)
            return replace(node, over=(*node.over[:place], *parts, *node.over[place + 1 :]))
        return node

    return expr.rewrite(body, rule)


def split_axes(kernel: Compute) -> None:
    """Split each loop that is divided by a factor of its length, which removes the division."""
    if kernel.scan:
        return None
    loops = [
        *kernel.axes,
        *(v for r in expr.reductions(kernel.body) if not r.window for v in r.over),
    ]
    indices = (index for node in expr.nodes(kernel.body) for index in node.indices)
    for atom in (atom for index in indices for atom in index.atoms()):
        if isinstance(atom, Binary) and atom.op in ("div", "mod") and not atom.right.variables:
            var = atom.left.atom
            if isinstance(var, Var) and var in loops and var.extent % atom.right == 0:
                outer, inner = loop(var.name, var.extent // atom.right), loop(var.name, atom.right)
                values = {var: outer * atom.right + inner}
                kernel.body = _over_parts(kernel.body, var, variables([outer, inner]))
                kernel.at = tuple(index.substitute(values) for index in kernel.at)
                kernel.inside = tuple(test.substitute(values) for test in kernel.inside)
                kernel.body = expr.substitute(kernel.body, values)
                return split_axes(kernel)
    return None


def _split_padded_axes(kernel: Compute, dot: Contraction) -> None:
    """Split each loop that the GEMM divides by a stride, even if that pads the loop at its ends.

    A transposed convolution then writes its result in place, whatever the size of that.
    """
    for atom in dict.fromkeys(dot.row.atoms()):
        if isinstance(atom, Binary) and atom.op == "div" and atom.right.constant:
            var = next(iter(atom.left.variables), None)
            lead = (atom.left - Index.of(var)).constant if var else None
            if var in kernel.axes and var and lead is not None and lead >= 0:
                strides = (var.extent + lead + atom.right - 1) // atom.right
                place = loop(var.name, strides) * atom.right + loop(var.name, atom.right) - lead
                tests = expr.within(place, var.extent)
                kernel.inside += tuple(test for test in tests if not test.is_nonnegative)
                kernel.at = tuple(index.substitute({var: place}) for index in kernel.at)
                kernel.body = expr.substitute(kernel.body, {var: place})


def inlined(producer: Compute, kernel: Compute) -> Compute:
    def rule(node: Expr) -> Expr:
        if isinstance(node, Load) and node.value is producer.out:
            return producer.element(node.at)
        return node

    fused = replace(kernel, body=expr.rewrite(kernel.body, rule))
    split_axes(fused)
    if contractions(producer.body) and not expr.reductions(kernel.body):
        for dot in contractions(fused.body)[-1:]:
            _split_padded_axes(fused, dot)
        split_axes(fused)
    return fused


def _count(loops: frozenset[Var] | tuple[Var, ...]) -> int:
    return product(var.extent for var in loops).example


def _is_tiled(kernel: Compute, dot: Contraction, reductions: list[Reduce]) -> bool:
    """Whether the kernel's loops are the GEMM's own, and it has no other reduction."""
    loops = [digits(*axis) for axis in zip(dot.position, dot.extent, strict=True)]
    if None in loops or sorted(v.serial for own in loops for v in own or ()) != sorted(
        axis.serial for axis in kernel.axes
    ):
        return False
    return len(reductions) == 1 + isinstance(dot, Attention) and dot.body.variables.isdisjoint(
        loops[2] or ()
    )


def _is_too_large(parts: list[Expr]) -> bool:
    """`parts` are a kernel's nodes, children first."""
    depths: dict[Expr, int] = {}
    for part in parts:
        depths[part] = 1 + max((depths[child] for child in part.children), default=0)
    indices = {index for part in parts for index in part.indices}
    return (
        len(parts) > MAX_NODES
        or depths[parts[-1]] > MAX_DEPTH
        or len({part.value for part in parts if isinstance(part, Load)}) > MAX_TENSORS
        or any(next(islice(index.atoms(), MAX_ATOMS, None), None) for index in indices)
    )


def _guards_unsafely(parts: list[Expr]) -> bool:
    """Whether a guard holds a reduction or a gather, which would run where it is not chosen."""
    unsafe: set[Expr] = set()
    for part in parts:
        is_gather = isinstance(part, Load) and part.picks
        if is_gather or isinstance(part, Reduce) or not unsafe.isdisjoint(part.children):
            unsafe.add(part)
    return any(isinstance(part, Guard) for part in unsafe)


def _can_schedule(kernel: Compute) -> bool:
    """A kernel has a GEMM, or windows, or reductions that share one set of rows, or none."""
    parts = list(expr.nodes(kernel.body))
    if _is_too_large(parts) or _guards_unsafely(parts):
        return False
    reductions = [part for part in parts if isinstance(part, Reduce)]
    if kernel.scan or isinstance(kernel.body, Pack):
        return len(reductions) == (0 if kernel.scan else 1)
    if any(isinstance(reduction, Contraction) for reduction in reductions):
        return isinstance(reductions[-1], Contraction) and _is_tiled(
            kernel, reductions[-1], reductions
        )
    if all(reduction.window for reduction in reductions):
        return True
    rows = reductions[0].variables
    if any(r.window or r.variables != rows for r in reductions) or not rows <= set(kernel.axes):
        return False
    # One thread group writes a whole row, which must not be far longer than what it reduces.
    longest = max(_count(reduction.over) for reduction in reductions)
    return _count(kernel.axes) // _count(rows) <= max(MAX_REPEATS * longest, 64)


def is_pointwise(node: Node) -> bool:
    return isinstance(node, Compute) and not (
        node.whole or node.parts or expr.reductions(node.body)
    )


def tails(graph: Graph) -> dict[Value, Compute]:
    """The tensors that the kernel of a reduction could make in passing, and that reduction."""
    users = graph.users()
    found: dict[Value, Compute] = {}

    def has_one_reader(value: Value) -> bool:
        """Or will have, as the input of an activation that is written out in parts."""
        readers = users[value]
        return len(readers) == 1 or all(map(is_pointwise, readers))

    for node in graph.nodes:
        if isinstance(node, Compute) and node.out.order is None and not (node.whole or node.parts):
            heads = [found[v] for v in node.reads if v in found and has_one_reader(v)]
            heads = [node] if expr.reductions(node.body) else heads
            if heads and not node.out.is_constant:
                found[node.out] = heads[0]
    return found


def _suits_prologue(producer: Compute, kernel: Compute, head: Compute | None) -> bool:
    """A GEMM's prologue runs again for each tile of columns, so it must be cheap."""
    dot = main_contraction(kernel.body)
    if (
        not dot
        or isinstance(dot, Attention)
        or all(x.value is not producer.out for x in expr.loads(dot.body))
    ):
        return True
    if producer.is_load:  # the kernel before it can as well write in this order
        return not head
    parts = expr.nodes(producer.body)
    is_light = all(isinstance(p, Load | Const) or getattr(p, "name", "") in _LIGHT for p in parts)
    return is_light and not head and dot.extent[2].example <= 512


def _shuffles(node: Compute, head: Compute) -> bool:
    """Whether it deals a convolution's channels out to pixels, as a transposed one needs."""
    is_image = head.prefers_channels_last and node.out.rank == head.out.rank
    is_load = is_image and node.is_load and node.reads == [head.out]
    return is_load and any(isinstance(a, Binary) for i in node.body.indices for a in i.atoms())


def _is_better_in_epilogue(producer: Compute, kernel: Compute, head: Compute | None) -> bool:
    """A clamp or a pixel shuffle costs less in a GEMM's epilogue than in the next reduction."""
    reads = [value for value in producer.reads if not value.is_constant]
    if not (head and contractions(head.body) and reads == [head.out]):
        return False
    if not producer.is_load:
        is_clamp = isinstance(producer.body, Op) and producer.body.name in _FREE
        return is_clamp and any(reduction.window for reduction in expr.reductions(kernel.body))
    return _shuffles(producer, head) and bool(expr.reductions(kernel.body))


def _splits_a_softmax(producer: Compute, kernel: Compute, use: Load) -> bool:
    """A softmax is one kernel, but four if its last part joins a reduction over other rows."""
    if not producer.softmax or Chunks.of(producer.out.shape, [producer.softmax.dim], rereads=True):
        return False
    rows = use.variables - use.at[producer.softmax.dim].variables
    return any(r.window or r.variables != rows for r in expr.reductions(kernel.body))


def _is_scaled_clamp(producer: Compute) -> bool:
    """As `weight_scales.py` leaves after a library call. Redone, it costs less than a kernel."""
    match producer.body:
        case Op("clamp", (Op("add", (Op("mul", (Load(), Load(scale))), Load(shift))), *_)):
            return scale.is_constant and shift.is_constant
    return False


def _is_worthwhile(producer: Compute, kernel: Compute, fused: Compute) -> bool:
    uses = [load for load in expr.loads(kernel.body) if load.value is producer.out]
    size = producer.out.numel.example
    reductions = expr.reductions(producer.body)
    if any(_splits_a_softmax(producer, kernel, use) for use in uses):
        return False
    match producer.body:
        case Op(name, (Load(), *limits)) if (
            name in _FREE
            and all(isinstance(x, Const) for x in limits)
            and not contractions(kernel.body)
        ):
            return True
    if not reductions:
        return sum(_count(use.variables) for use in uses) <= MAX_REPEATS * size
    if not reductions[0].window:
        new = set(expr.reductions(fused.body))
        return len(uses) == 1 and max(_count(r.variables) for r in new) <= size
    # A window is walked again for every iteration of every loop around it.
    around = [
        var for r in expr.reductions(kernel.body) if uses[0] in expr.loads(r) for var in r.over
    ]
    return len(uses) == 1 and _count((*kernel.axes, *around)) <= size


def _fusions(
    producer: Compute, users: list[Node], head: Compute | None
) -> list[tuple[Compute, Compute]] | None:
    """Each user with the producer inside it, or None if the producer should be stored."""
    kernels = [user for user in users if isinstance(user, Compute)]
    if producer.whole or producer.out.order is not None or len(kernels) < len(users):
        return None
    loads = (load for kernel in kernels for load in expr.loads(kernel.body))
    if any(load.picks and load.value is producer.out for load in loads):
        return None
    is_simple = not expr.reductions(producer.body)
    is_free = producer.is_load or (is_simple and not producer.reads)
    if producer.out.is_constant and not is_free:
        if not all(kernel.out.is_constant for kernel in kernels):
            return None
        is_free = is_simple  # prepare runs rarely, so fewer steps matter more than less work
    if len(kernels) != 1 and not is_free:
        return None
    if len(kernels) == 1 and producer.reads and not _suits_prologue(producer, kernels[0], head):
        return None
    if any(_is_better_in_epilogue(producer, kernel, head) for kernel in kernels):
        return None
    fused = [(kernel, inlined(producer, kernel)) for kernel in kernels]
    if not all(_can_schedule(new) for _, new in fused):
        return None
    is_free |= not head and _is_scaled_clamp(producer) and not contractions(kernels[0].body)
    return fused if is_free or _is_worthwhile(producer, *fused[0]) else None


def _deep_views(graph: Graph) -> set[Value]:
    """Those behind many others. Their users pile up, and each would take in the whole chain."""
    depths: dict[Value, int] = defaultdict(int)
    for node in graph.nodes:
        if isinstance(node, Compute) and node.is_view:
            depths[node.out] = depths[node.reads[0]] + 1
    return {value for value, depth in depths.items() if depth > MAX_VIEWS}


def _in_fusion_order(graph: Graph, reduced: dict[Value, Compute]) -> list[Node]:
    """With each transposed convolution just before the pointwise node that takes its result.

    It is then the first to be fused there, and splits the loops as its GEMM needs them. Another
    operand, such as an image that is upsampled, would split them at other places.
    """
    users, kernels = graph.users(), (node for node in graph.nodes if isinstance(node, Compute))
    strided = {reduced[k.out] for k in kernels if k.out in reduced and _shuffles(k, reduced[k.out])}
    sinking = {value for value, head in reduced.items() if head in strided}
    waiting: dict[Node, list[Node]] = defaultdict(list)
    ordered: list[Node] = []
    for node in graph.nodes:
        readers = users[node.out] if isinstance(node, Compute) and node.out in sinking else []
        waits = len(readers) == 1 and is_pointwise(readers[0])
        (waiting[readers[0]] if waits else ordered).extend([*waiting.pop(node, ()), node])
    return ordered


def fuse(graph: Graph) -> None:
    users: dict[Value, dict[Node, None]] = defaultdict(dict)
    kept: list[Node] = []
    reduced, deep = tails(graph), _deep_views(graph)
    absorbed: dict[Compute, list[Compute]] = defaultdict(list)
    gathers: list[Compute] = []
    for node in reversed(_in_fusion_order(graph, reduced)):
        fusions = None
        if isinstance(node, Compute) and not (
            node.out in deep and len(users[node.out]) > MAX_VIEWS
        ):
            fusions = _fusions(node, list(users[node.out]), reduced.get(node.out))
            if fusions and contractions(node.body) and scatters_stores(fusions[0][1]):
                gathers.append(fusions[0][0])
                node.out.order, fusions = contiguous(node.out.rank), None
        readers: list[Node] = [node]
        if fusions is None:
            kept.append(node)
            if isinstance(node, Compute):
                split_axes(node)
        else:
            assert isinstance(node, Compute)
            readers = []
            for kernel, fused in fusions:
                kernel.at, kernel.body, kernel.inside = fused.at, fused.body, fused.inside
                absorbed[kernel].append(node)
                kernel.lead = node.lead or kernel.lead
                kernel.prefers_channels_last |= node.prefers_channels_last
                readers.append(kernel)
        for reader in readers:
            for value in set(node.reads).intersection(reader.reads):
                users[value][reader] = None
    for kernel in gathers:
        join_last_axis(kernel)
    for kernel, nodes in absorbed.items():
        origins = (origin for node in (*nodes[::-1], kernel) for origin in node.origins)
        kernel.origins = tuple(dict.fromkeys(origins))
    graph.nodes = kept[::-1]
