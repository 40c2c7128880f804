"""Fuses by substitution: a kernel computes an element where it would have loaded it.

Nodes are visited last to first, so each one's users are already whole kernels, and a tensor that is
used twice in one kernel, as in softmax, counts as having one user.
"""

from collections import defaultdict
from dataclasses import replace

from stitch_compiler.ir import expr
from stitch_compiler.ir.expr import Const, Expr, Guard, Load, Op, Reduce
from stitch_compiler.ir.graph import Compute, Graph, Node, Value, loop
from stitch_compiler.ir.index import Binary, Var, product

MAX_NODES = 400
MAX_TENSORS = 32
MAX_REPEATS = 4
"""How many times over a kernel may redo element-wise work, rather than store and load it."""
_FREE = ("relu", "clamp")
"""So cheap beside the load that they follow that they may be redone any number of times."""


def split_axes(kernel: Compute) -> None:
    """Split each loop that is divided by a factor of its length, which removes the division."""
    indices = (index for node in expr.nodes(kernel.body) for index in node.indices)
    for atom in (atom for index in indices for atom in index.atoms()):
        if isinstance(atom, Binary) and atom.op in ("div", "mod") and not atom.right.variables:
            var = atom.left.atom
            if isinstance(var, Var) and var in kernel.axes and var.extent % atom.right == 0:
                outer, inner = loop(var.name, var.extent // atom.right), loop(var.name, atom.right)
                values = {var: outer * atom.right + inner}
                kernel.at = tuple(index.substitute(values) for index in kernel.at)
                kernel.body = expr.substitute(kernel.body, values)
                return split_axes(kernel)
    return None


def _inlined(producer: Compute, kernel: Compute) -> Compute:
    def rule(node: Expr) -> Expr:
        if isinstance(node, Load) and node.value is producer.out:
            return producer.element(node.at)
        return node

    fused = replace(kernel, body=expr.rewrite(kernel.body, rule))
    split_axes(fused)
    return fused


def _count(loops: frozenset[Var] | tuple[Var, ...]) -> int:
    return product(var.extent for var in loops).example


def _can_schedule(kernel: Compute) -> bool:
    """A kernel has windows, or reductions that all share one set of rows, or neither."""
    parts = list(expr.nodes(kernel.body))
    if len(parts) > MAX_NODES or len(kernel.reads) > MAX_TENSORS:
        return False
    if any(isinstance(part, Guard) and expr.reductions(part) for part in parts):
        return False
    reductions = [part for part in parts if isinstance(part, Reduce)]
    if all(reduction.window for reduction in reductions):
        return True
    rows = reductions[0].variables
    if any(r.window or r.variables != rows for r in reductions) or not rows <= set(kernel.axes):
        return False
    # One team writes a whole row, so a row must not be far longer than what it reduces.
    longest = max(_count(reduction.over) for reduction in reductions)
    return _count(kernel.axes) // _count(rows) <= max(MAX_REPEATS * longest, 64)


def _is_worthwhile(producer: Compute, kernel: Compute, fused: Compute) -> bool:
    uses = [load for load in expr.loads(kernel.body) if load.value is producer.out]
    size = producer.out.numel.example
    reductions = expr.reductions(producer.body)
    match producer.body:
        case Op(name, (Load(), *limits)) if name in _FREE and all(
            isinstance(x, Const) for x in limits
        ):
            return True
    if not reductions:
        return sum(_count(use.variables) for use in uses) <= MAX_REPEATS * size
    if not reductions[0].window:
        new = set(expr.reductions(fused.body))
        return len(uses) == 1 and max(_count(r.variables) for r in new) <= size
    # A window is walked again for every turn of every loop around it.
    around = [
        var for r in expr.reductions(kernel.body) if uses[0] in expr.loads(r) for var in r.over
    ]
    return len(uses) == 1 and _count((*kernel.axes, *around)) <= size


def _fusions(producer: Compute, users: list[Node]) -> list[tuple[Compute, Compute]] | None:
    """Each user with the producer inside it, or None if the producer should be stored."""
    kernels = [user for user in users if isinstance(user, Compute)]
    if producer.whole or producer.out.order is not None or len(kernels) < len(users):
        return None
    fused = [(kernel, _inlined(producer, kernel)) for kernel in kernels]
    if not all(_can_schedule(new) for _, new in fused):
        return None
    is_simple = not expr.reductions(producer.body)
    if isinstance(producer.body, Load) or (is_simple and not producer.reads):
        return fused
    if producer.out.is_constant:
        if not all(kernel.out.is_constant for kernel in kernels):
            return None
        if is_simple:  # prepare runs rarely, so fewer steps matter more than less work
            return fused
    return fused if len(fused) == 1 and _is_worthwhile(producer, *fused[0]) else None


def fuse(graph: Graph) -> None:
    users: dict[Value, dict[Node, None]] = defaultdict(dict)
    kept: list[Node] = []
    for node in reversed(graph.nodes):
        fusions = _fusions(node, list(users[node.out])) if isinstance(node, Compute) else None
        readers: list[Node] = [node]
        if fusions is None:
            kept.append(node)
            if isinstance(node, Compute):
                split_axes(node)
        else:
            assert isinstance(node, Compute)
            readers = []
            for kernel, fused in fusions:
                kernel.at, kernel.body = fused.at, fused.body
                kernel.origins = tuple(dict.fromkeys(node.origins + kernel.origins))
                kernel.lead = node.lead or kernel.lead
                kernel.prefers_channels_last |= node.prefers_channels_last
                readers.append(kernel)
        for reader in readers:
            for value in set(node.reads).intersection(reader.reads):
                users[value][reader] = None
    graph.nodes = kept[::-1]
