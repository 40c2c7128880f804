"""Chooses each remaining tensor's order in memory, and removes copies that strides can replace."""

from collections.abc import Sequence

from stitch_compiler.ir import expr
from stitch_compiler.ir.contractions import Attention, Contraction, DirectConv, contractions
from stitch_compiler.ir.expr import Load
from stitch_compiler.ir.graph import (
    Alias,
    Compute,
    Fallback,
    Graph,
    Matmul,
    Node,
    Order,
    Shape,
    Value,
    channels_last,
    contiguous,
    same_strides,
)
from stitch_compiler.ir.index import ONE, ZERO, Index, product, total
from stitch_compiler.ir.stem import stem_of
from stitch_compiler.passes.fusion import MAX_VIEWS


def _k_innermost(value: Value, users: Sequence[Node], *, only_for_taps: bool) -> Order | None:
    """The order that makes K contiguous for a generated GEMM, if one reads this tensor."""
    for dot in (d for user in users if isinstance(user, Compute) for d in contractions(user.body)):
        if isinstance(dot, DirectConv) and dot.geometry.is_narrow:  # it reads planes as well
            continue
        for load in (
            expr.loads(dot.body)
            if len(dot.over) > only_for_taps and not isinstance(dot, Attention)
            else ()
        ):
            along = [d for d, i in enumerate(load.at) if i.step(dot.over[-1]) == 1]
            if load.value is value and along:
                return (*(d for d in range(value.rank) if d != along[0]), along[0])
    return None


def _kept_by_users(value: Value, users: Sequence[Node]) -> Order | None:
    """The order of the norm that reads it. A GEMM writes any, which spares the norm a transpose."""
    for user in users:
        if isinstance(user, Compute) and user.out.order and not contractions(user.body):
            is_alike = value.shape == user.out.shape and value[user.at] in expr.loads(user.body)
            has_vectors = product(value.shape[2:]).is_multiple_of(4)
            if is_alike and (has_vectors or expr.reductions(user.body)):
                return user.out.order
    return None


def _makes_channels(node: Compute) -> bool:
    """Whether it is a GEMM whose columns are an image's channels."""
    dots = [
        dot
        for dot in contractions(node.body)
        if node.out.rank > 3 and not isinstance(dot, Attention)
    ]
    return any(dot.position[2] == node.at[1] for dot in dots)


def _natural_order(node: Compute, value: Value, users: Sequence[Node]) -> Order:
    """The order of the output that it is copied to, that a GEMM wants, or that it reads in."""
    rank = node.out.rank
    for user in users:
        match user:
            case Compute(Value(role="output", order=order), at, Load(at=read)) if (
                order and read == at
            ):
                return order
    if contractions(node.body) and (wanted := _kept_by_users(value, users)):
        return wanted
    is_window = any(r.window and not isinstance(r, Contraction) for r in expr.reductions(node.body))
    if wanted := _k_innermost(value, users, only_for_taps=is_window):
        return wanted
    if (node.prefers_channels_last and rank > 2) or _makes_channels(node):
        return channels_last(rank)
    source = max(expr.loads(node.body), key=lambda load: load.value.numel.example, default=None)
    if source is None or source.picks or contractions(node.body):
        return contiguous(rank)
    offset = source.value.offset(source.at)

    def stride(index: Index) -> int:
        steps = (offset.substitute({var: ONE}).example - offset.example for var in index.variables)
        return min(map(abs, steps), default=0)

    strides = [stride(index) for index in node.at]
    if any(step == 0 and size != 1 for step, size in zip(strides, node.out.shape, strict=True)):
        return contiguous(rank)
    moving = iter(sorted((d for d in range(rank) if strides[d]), key=lambda d: -strides[d]))
    return tuple(next(moving) if strides[d] else d for d in range(rank))


def _as_alias(node: Compute) -> Alias | None:
    """The strides that give what this node copies, if any do."""
    if not (node.is_view and isinstance(node.body, Load)):
        return None
    offset = node.body.value.offset(node.body.at)
    start = offset.substitute(dict.fromkeys(node.axes, ZERO))
    strides = []
    for index in node.at:
        innermost = next((var for var in index.variables if index.step(var) == 1), None)
        stride = offset.step(innermost) if innermost else ZERO
        if stride is None or not stride.is_nonnegative:
            return None
        strides.append(stride)
    if offset != start + total(i * stride for i, stride in zip(node.at, strides, strict=True)):
        return None
    return Alias(node.body.value, tuple(strides), start)


def _collapse(shape: Shape, strides: Shape) -> tuple[Index, Index] | None:
    """The size and stride of these dimensions taken as one, as `matmul.cu` will take them."""
    size, step = ONE, ZERO
    for extent, stride in reversed([*zip(shape, strides, strict=True)]):
        if extent != 1:
            step = stride if size == 1 else step
            if stride != step * size:
                return None
            size *= extent
    return size, step


def _is_matrices(shape: Shape, strides: Shape, *, stacked: bool) -> bool:
    split = len(shape) - 2 if stacked else 0
    rows = _collapse(shape[split:-1], strides[split:-1])
    if rows is None or _collapse(shape[:split], strides[:split]) is None:
        return False
    columns = (shape[-1], strides[-1])
    return any(
        1 in inner and (outer[0] == 1 or (outer[1] - inner[0]).is_nonnegative)
        for outer, inner in ((rows, columns), (columns, rows))
    )


def _accepts(user: Node, value: Value, alias: Alias) -> bool:
    if isinstance(user, Compute) and not ((stem := stem_of(user)) and value is stem.image.value):
        return True
    aligned = ((alias.base.start + alias.offset) * value.dtype.itemsize).is_multiple_of(16)
    if isinstance(user, Matmul) and value not in (user.bias, user.residual):
        return _is_matrices(value.shape, alias.strides, stacked=user.b.rank > 2)
    return same_strides(value.shape, alias.strides, value.strides) and (
        aligned or isinstance(user, Fallback)
    )


def _shortened(alias: Alias) -> Alias:
    """Past the views in between, if there are many. Those who follow them recurse."""
    base, offset, count = alias.base, alias.offset, 0
    while view := base.alias:
        base, offset, count = view.base, offset + view.offset, count + 1
    return Alias(base, alias.strides, offset) if count > MAX_VIEWS else alias


def _replace_by_strides(node: Compute, users: Sequence[Node]) -> bool:
    out, alias = node.out, _as_alias(node)
    if alias is None or node.whole:
        return False
    if out.role != "output":
        if not all(_accepts(user, out, alias) for user in users):
            return False
        if same_strides(out.shape, alias.strides, out.strides):
            alias = Alias(alias.base, out.strides, alias.offset)
        out.alias = _shortened(alias)
        return True
    # A result that is all of a temporary, in the same order: the temporary lives in the result.
    source = alias.base
    if source.role != "temp" or source.alias or source.numel != out.numel or alias.offset != 0:
        return False
    if not same_strides(out.shape, alias.strides, out.strides):
        return False
    source.alias = Alias(out, source.strides, ZERO)
    return True


def choose_layouts(graph: Graph) -> None:
    users = graph.users()
    kept = []
    for node in graph.nodes:
        if isinstance(node, Compute) and node.into:
            whole, dim, start = node.into
            whole.order = whole.order or _natural_order(node, whole, users[whole])
            node.out.alias = Alias(whole, whole.strides, start * whole.strides[dim])
        elif isinstance(node, Compute):
            if node.out.order is None:
                node.out.order = _natural_order(node, node.out, users[node.out])
            if _replace_by_strides(node, users[node.out]):
                continue
        kept.append(node)
    graph.nodes = kept
