"""Moves 16-bit softmax attention on Hopper to kernels that need no packing of K and V.

Layouts are final by now. An operand that is computed on the way in, as by RoPE, gets a kernel.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

import torch

from stitch_compiler.ir import expr
from stitch_compiler.ir.contractions import Attention, Contraction, Pack, main_contraction
from stitch_compiler.ir.expr import Const, Expr, Load, Op
from stitch_compiler.ir.graph import Compute, Graph, Node, Origin, Value, contiguous, variables
from stitch_compiler.ir.in_place import (
    VECTOR,
    Axis,
    InPlace,
    ShortAttention,
    TmaAttention,
    merged,
    strided_view,
    suits_tma,
)
from stitch_compiler.ir.index import ZERO, Index, Var, digits, flatten, product, unflatten
from stitch_compiler.options import Options
from stitch_compiler.passes.attention import MAX_HEAD
from stitch_compiler.passes.cleanup import insert_early, mark_constants, owner
from stitch_compiler.passes.masks import KeyTables, Loops, Masking, masking_of, without_broadcasts
from stitch_compiler.passes.simplify import simplified
from stitch_compiler.tuning.tma_tiles import attention_tile, is_short_attention

MAX_GROUP_AXES = 3
SHORT = 256
"""With so few keys, the packing kernels that are saved count for more than the main loop."""
MIN_TABULATED = 1 << 21
"""Scores of a short attention. With fewer, tables of the mask would cost more than they save."""
_STORED = {"q": "queries", "k": "keys"}
"""A V that is not in place is mostly transposed, which its packing kernel does better."""
C = TypeVar("C", bound=InPlace)
_TYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}


def _flat(loops: Sequence[Var]) -> Index:
    return flatten([*map(Index.of, loops)], [var.extent for var in loops])


def _count(loops: Sequence[Var]) -> Index:
    return product(var.extent for var in loops)


def _digits(index: Index, count: Index) -> list[Var]:
    found = digits(index, count)
    assert found is not None, "fusion lets a GEMM into a kernel only if its loops are digits"
    return found


@dataclass(frozen=True)
class _Operand:
    """Q, K or V: its element, and the loops over its groups, rows and columns."""

    element: Expr
    groups: Sequence[Var]
    rows: Sequence[Var]
    columns: Sequence[Var]

    def unscaled(self) -> tuple["_Operand", float]:
        """Without a constant factor, which can as well go on the logits."""
        match self.element:
            case Op("as_float16" | "as_bfloat16", (Op("mul", (Load() as x, Const(factor))),)) | Op(
                "mul", (Load() as x, Const(factor))
            ):
                return replace(self, element=x), factor
        return self, 1

    def in_place(self, name: str, dtype: torch.dtype) -> Value | None:
        """A view of [groups..., rows, columns], if TMA can read it where it lies."""
        load = self.element
        if not isinstance(load, Load) or load.picks or load.value.dtype != dtype:
            return None
        offset, parts = load.value.offset(load.at), list[list[Axis]]()
        for loops in (self.groups, self.rows, self.columns):
            axes = [(var.extent, step) for var in loops if (step := offset.step(var)) is not None]
            if len(axes) < len(loops):
                return None
            parts.append(merged(axes))
        groups, rows, columns = parts
        if len(groups) > MAX_GROUP_AXES or len(rows) != 1 or len(columns) != 1:
            return None
        if not (rows[0][1] - columns[0][0]).is_nonnegative:  # rows overlap
            return None
        start = offset.substitute(dict.fromkeys(offset.variables, ZERO))
        view = strided_view(name, load.value, [*groups, *rows, *columns], start)
        return view if suits_tma(view) else None

    def stored(self, name: str, dtype: torch.dtype, origins: tuple[Origin, ...]) -> Compute:
        """Once for all the groups that share it."""
        axes = [[var] for var in self.groups if var in self.element.variables]
        axes += [[*self.rows], [*self.columns]]
        out = Value(name, tuple(map(_count, axes)), dtype, order=contiguous(len(axes)))
        return Compute(out, tuple(map(_flat, axes)), self.element, origins, whole=True)


def _packed(node: Node, groups: Index) -> _Operand:
    """What a packing kernel reads, with a row for each of the packed columns."""
    assert isinstance(node, Compute) and isinstance(node.body, Pack)
    count = _count(variables(node.at[2:3]))
    loops = _digits(node.at[0], groups), _digits(node.at[2], count), node.body.over
    return _Operand(node.body.body, *loops)


def _reading(old: Contraction, view: Value, row: Index, column: Index) -> Load:
    return view[[*unflatten(old.position[0], view.shape[:-2]), row, column]]


def _in_place(kind: type[C], old: Contraction, **changes: Any) -> C:
    own = {field.name: getattr(old, field.name) for field in fields(old)}
    return kind(**own | changes, group=old.position[0], column=old.position[2])


def _is_shared(masking: Masking | None, groups: Sequence[Var]) -> bool:
    """Whether tables could tell where scores are plain, for less than it takes to compute them."""
    if masking is None:
        return False
    return not groups or any(all(v not in x.variables for x in masking.changed) for v in groups)


class _Routing:
    def __init__(self, graph: Graph, sms: int) -> None:
        self._sms, self._producers = sms, graph.producers()
        self.tables = KeyTables()
        self.masks: set[Compute] = set()
        """Kernels whose results an attention no longer reads."""
        self.new: dict[Node, list[Node]] = {}

    def _views(self, kernel: Compute, old: Attention) -> tuple[list[Value], float] | None:
        """Q, K and V, and a factor that the logits lack. Kernels that make them go into `new`."""
        groups, rows = map(_digits, old.position[:2], old.extent)
        makers = [kernel, *(self._producers[gemm.right.value] for gemm in (old.logits, old))]
        q, q_factor = _Operand(old.logits.body, groups, rows, old.logits.over).unscaled()
        k, k_factor = _packed(makers[1], old.extent[0]).unscaled()
        v = _packed(makers[2], old.extent[0])
        v = replace(v, rows=v.columns, columns=v.rows)
        prefix, dtype = old.right.value.name.rpartition(":")[0], _TYPES[old.precision]
        views, new = [], dict[Node, list[Node]]()
        for name, operand, maker in zip("qkv", (q, k, v), makers, strict=True):
            view, new[maker] = operand.in_place(f"{prefix}:{name}", dtype), []
            if view is None and name in _STORED:
                node = operand.stored(f"{prefix}:{_STORED[name]}", dtype, maker.origins)
                node.out.role = "prepared" if maker.writes[0].is_constant else "temp"
                new[maker] = [node]
                copy = replace(operand, element=node.out[node.at])
                view = copy.in_place(f"{prefix}:{name}", dtype)
            if view is None:
                return None
            views.append(view)
        self.new |= new
        return views, q_factor * k_factor

    def _key_counts(
        self, masking: Masking | None, loops: Loops, origin: Origin
    ) -> tuple[Expr, Expr]:
        """How many keys a row may see, and how many have plain scores."""
        keys = _count(loops.keys)
        visible = plain = expr.number(keys)
        scores = _count([*loops.groups, *loops.rows, *loops.keys]).example
        is_small = keys.example <= SHORT and scores < MIN_TABULATED
        tests = masking.changed if masking else ()
        is_padding = all(test.variables.isdisjoint(loops.rows) for test in tests)
        is_small |= is_padding and keys.example <= SHORT // 2  # one tile, and one line of the mask
        is_small &= bool(keys.constant)  # or the next call may be far longer than the example
        if not (masking and _is_shared(masking, loops.groups)) or (masking.changed and is_small):
            return visible, expr.number(ZERO)
        if masking.hidden:
            visible = self.tables.visible_keys(masking.hidden, loops, origin)
        if masking.changed:
            plain = self.tables.plain_keys(masking.changed, loops, origin)
        return visible, plain

    def route(self, kernel: Compute, old: Attention) -> None:
        groups, rows, columns = map(_digits, old.position, old.extent)
        has_vectors = columns and columns[-1].extent.is_multiple_of(VECTOR) and not kernel.inside
        is_supported = has_vectors and old.weights != "scores" and old.precision in _TYPES
        # With a bias for each head, or a cap, every tile of keys takes the kernel's slow path.
        gains = old.k.example <= SHORT or _is_shared(masking_of(old.body, old.logits), groups)
        head_dim = max(old.extent[2].example, old.logits.k.example)
        gains |= head_dim > MAX_HEAD  # with which the other kernel spills
        if not (is_supported and gains and (found := self._views(kernel, old))):
            return
        (q, k, v), factor = found
        head, key = _flat(old.logits.over), _flat(old.over)
        left, right = _reading(old, q, old.row, head), _reading(old, k, key, head)
        logits = _in_place(InPlace, old.logits, body=left, right=right)
        stand_in = Value("logits", (), torch.float32)[()]
        before = expr.swap(old.body, old.logits, stand_in)
        score = without_broadcasts(before, self._producers)
        dropped = (
            self._producers.get(x.value) for x in {*expr.loads(before)} - {*expr.loads(score)}
        )
        self.masks.update(node for node in dropped if isinstance(node, Compute))
        score = simplified(expr.swap(score, stand_in, logits * factor))
        operands = {"body": score, "right": _reading(old, v, key, old.position[2])}
        sizes = old.extent[0].example, old.extent[1].example, old.k.example, head_dim, self._sms
        new: Attention
        if old.k.constant and is_short_attention(*sizes):
            new = _in_place(ShortAttention, old, **operands, visible_keys=expr.number(old.k))
        else:
            masking, origin = masking_of(score, logits), kernel.lead or kernel.origins[0]
            visible, plain = self._key_counts(masking, Loops(groups, rows, old.over), origin)
            new = _in_place(
                TmaAttention,
                old,
                **operands,
                visible_keys=visible,
                plain_keys=plain,
                scale=(masking or Masking()).scale,
                tile=attention_tile(*sizes, skips_tiles=visible is not expr.number(old.k)),
            )
        self.new[kernel].append(replace(kernel, body=expr.swap(kernel.body, old, new)))
        for load in expr.loads(old.visible_keys):
            self.new[self._producers[load.value]] = []


def use_tma_attention(graph: Graph, options: Options) -> None:
    if not options.hopper_sms:
        return
    routing = _Routing(graph, options.hopper_sms)
    for node in graph.nodes:
        main = main_contraction(node.body) if isinstance(node, Compute) else None
        if isinstance(node, Compute) and type(main) is Attention:
            routing.route(node, main)
    graph.replace(routing.new)
    tables: list[Node] = [*routing.tables.nodes]
    mark_constants(replace(graph, nodes=tables))
    for table in tables:
        insert_early(graph.nodes, table)
    used = {owner(value) for node in graph.nodes for value in node.reads}
    unused = (mask for mask in routing.masks if mask.out.role == "temp" and not mask.out.alias)
    graph.replace({mask: [] for mask in unused if mask.out not in used})
