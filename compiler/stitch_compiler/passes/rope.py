"""Moves RoPE into the GEMM that makes Q and K, so that attention reads those where they lie."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from stitch_compiler.ir import expr
from stitch_compiler.ir.expr import Expr, Guard, Load, Op
from stitch_compiler.ir.graph import Compute, Graph, Node, Value
from stitch_compiler.ir.in_place import is_dense
from stitch_compiler.ir.index import ZERO, Index, flatten, product
from stitch_compiler.ir.tma_gemm import Stage, TmaGemm, with_gemm
from stitch_compiler.passes.cleanup import tensors
from stitch_compiler.passes.folded_norms import without_roundings

HEADS = (64, 128)
"""A thread of the GEMM has both halves of these."""


@dataclass(frozen=True)
class _Rotation:
    cos: Value
    sin: Value
    head: int
    positions: Index


def _rotation(part: Expr, of: Value) -> tuple[Load, _Rotation] | None:
    """For x * cos + rotate_half(x) * sin, with tables that repeat down the rows of x."""
    if not (isinstance(part, Op) and part.name == "add"):
        return None
    match without_roundings(part):
        case Op(
            "add",
            (
                Op("mul", (Load() as x, Load() as cos)),
                Op("mul", (Guard((test,), Op("neg", (later,)), earlier), Load() as sin)),
            ),
        ) if x.value is of and cos.at and not (x.picks or cos.picks or sin.picks):
            head, within = cos.value.shape[-1].example, cos.at[-1]
            halves = (of[[*x.at[:-1], x.at[-1] + n]] for n in (head // 2, -head // 2))
            if head not in HEADS or (test, later, earlier) != (head // 2 - 1 - within, *halves):
                return None
            is_aligned = (x.at[-1] - within).is_multiple_of(head) and of.shape[-1].is_multiple_of(
                head
            )
            for first in range(of.rank - 1) if is_aligned else ():
                offset = flatten(x.at[first:-1], of.shape[first:-1]) * head + within
                if all(is_dense(t.value) and t.value.offset(t.at) == offset for t in (cos, sin)):
                    return x, _Rotation(cos.value, sin.value, head, product(of.shape[first:-1]))
    return None


def _unrotated(users: Sequence[Node], of: Value) -> tuple[dict[Compute, Expr], set[_Rotation]]:
    """The users' bodies for a tensor that is rotated already. None if one needs it as it is."""
    bodies, rotations = {}, set()
    stand_in = Value("", of.shape, of.dtype)
    for user in users:
        if not isinstance(user, Compute):
            return {}, set()
        found = {part: r for part in expr.nodes(user.body) if (r := _rotation(part, of))}
        body = check = user.body
        for part, (x, rotation) in found.items():
            body, check = expr.swap(body, part, x), expr.swap(check, part, stand_in[x.at])
            rotations.add(rotation)
        if any(load.value is of for load in expr.loads(check)):
            return {}, set()
        bodies[user] = body
    return bodies, rotations


def _is_ready(table: Value, before: int, written: Mapping[Value, int]) -> bool:
    is_made = table.alias is None or _is_ready(table.alias.base, before, written)
    return is_made and written.get(table, -1) < before


def rotate_in_gemms(graph: Graph) -> None:
    users, written = (
        graph.users(),
        {v: n for n, node in enumerate(graph.nodes) for v in node.writes},
    )
    views: dict[Value, list[Value]] = {}
    for value in tensors(graph):
        if value.alias:
            views.setdefault(value.alias.base, []).append(value)
    for position, node in enumerate(graph.nodes):
        if not (isinstance(node, Compute) and isinstance(gemm := node.body, TmaGemm)):
            continue
        if node.out.hint != "joined":
            continue
        starts = {view.alias.offset: view for view in views.get(node.out, ()) if view.alias}
        columns, kinds = ZERO, set[_Rotation]()
        while (projection := starts.get(columns)) and projection not in views:
            bodies, rotations = _unrotated(users[projection], projection)
            tables = (table for each in rotations for table in (each.cos, each.sin))
            fits = all(
                t.dtype == node.out.dtype and _is_ready(t, position, written) for t in tables
            )
            if not (bodies and fits and len(kinds | rotations) == 1):
                break
            for user, body in bodies.items():
                user.body = body
            projection.name += ":rotated"
            columns, kinds = columns + projection.shape[-1], rotations
        for kind in kinds:
            arguments = (kind.cos, kind.sin, kind.positions)
            stage = Stage("rotate_heads", arguments, (kind.head, columns.example))
            node.body = with_gemm(node, stages=(*gemm.stages, stage))
