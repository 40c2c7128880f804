"""Keeps quantised weights small, and tells the matmuls how their operands are encoded.

Whatever decodes a weight is left out of `prepare`, where its result would stay in memory. For a
matmul, the operators that do so become one expression, which is taken apart into an `Encoding`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import torch

from stitch_compiler.ir import expr
from stitch_compiler.ir.builders import Element
from stitch_compiler.ir.expr import Expr, Load, Op
from stitch_compiler.ir.graph import (
    Compute,
    Graph,
    Matmul,
    Node,
    Origin,
    Shape,
    Value,
    loop,
    variables,
)
from stitch_compiler.ir.index import ZERO, Index, flatten, unflatten
from stitch_compiler.ir.quantised import CODE_TYPES, EIGHT_BITS, FLOAT8
from stitch_compiler.passes.encodings import find_encoding

MAX_DEPTH = 32
"""Of the operators that are looked through."""


def _gathered(load: Load, inlined: Callable[[Expr], Expr]) -> Expr | None:
    """The element that `load` picks, from the codes and scales that it needs alone."""
    stand_ins = {
        loop("row", load.value.shape[dim]): pick
        for dim, pick in zip(load.picked, load.picks, strict=True)
    }
    rows = iter(stand_ins)
    if len(stand_ins) < len(load.picks) or ZERO in stand_ins:
        return None

    def rule(node: Expr) -> Expr:
        if not isinstance(node, Load):
            return node
        known = dict(zip(node.picked, node.picks, strict=True))
        return node.value.pick([known.get(d, stand_ins.get(i, i)) for d, i in enumerate(node.at)])

    at = [next(rows) if dim in load.picked else index for dim, index in enumerate(load.at)]
    picked = expr.rewrite(inlined(load.value[at]), rule)
    return picked if picked.variables.isdisjoint(variables(stand_ins)) else None


@cache
def _loops(shape: Shape) -> tuple[Index, ...]:
    """The same for each call, so that equal tensors have the very same expression."""
    return tuple(loop("i", size) for size in shape)


class _Recognition:
    def __init__(self, graph: Graph) -> None:
        self._users = graph.users()
        self._makers: dict[Value, Compute] = {}
        """Of the tensors whose elements are plain expressions."""
        self._fixed: set[Value] = set()
        """What is made from weights alone."""
        self._coded: set[Value] = set()
        """What is made element by element from codes."""
        self._operands: dict[object, Value] = {}
        self.new: dict[Node, list[Node]] = {}
        for node in graph.nodes:
            self._fixed.update(value for value in node.reads if value.role == "weight")
            if isinstance(node, Compute) and node.out.role == "temp":
                self._note(node)

    def _is_codes(self, value: Value) -> bool:
        is_weight = value.role == "weight" and value.dtype in CODE_TYPES and value.rank > 1
        return is_weight or (value.dtype in FLOAT8 and value.order is not None)

    def _note(self, node: Compute) -> None:
        if self._fixed.issuperset(node.reads):
            self._fixed.add(node.out)
        if node.scan or node.whole or node.out.order or expr.reductions(node.body):
            return
        self._makers[node.out] = node
        # A wide integer that picks an element is an index, and an 8-bit one a codebook's code.
        parts = expr.nodes(node.body, lambda part: not isinstance(part, Load))
        numbers = [part.value for part in parts if isinstance(part, Load)]
        numbers += (value for value in node.reads if self._is_from_bytes(value))
        if node.out.dtype != torch.bool and any(
            value in self._coded or self._is_codes(value) for value in numbers
        ):
            self._coded.add(node.out)

    def _is_from_bytes(self, value: Value) -> bool:
        sources = self._makers[value].reads if value in self._coded else ()
        return any(source.dtype in EIGHT_BITS for source in (value, *sources))

    def keep_small(self) -> None:
        needed: set[Value] = set()
        for value, node in reversed(self._makers.items()):
            is_decoded = value.dtype.is_floating_point or value in needed
            if is_decoded and value in self._coded and value in self._fixed:
                node.decodes = True
                needed.update(node.reads)

    def _inlined(self, root: Expr, enter: Callable[[Compute], bool], depth: int = 0) -> Expr:
        def rule(node: Expr) -> Expr:
            maker = isinstance(node, Load) and not node.picks and self._makers.get(node.value)
            if isinstance(node, Load) and maker and enter(maker) and depth < MAX_DEPTH:
                return self._inlined(maker.element(node.at), enter, depth + 1)
            return node

        return expr.rewrite(root, rule)

    def _of_weights(self, root: Expr) -> Expr:
        return self._inlined(root, lambda maker: maker.out in self._fixed)

    def gather(self, node: Compute) -> None:
        """An embedding decodes the rows that it looks up, and not its whole table."""
        for load in expr.loads(node.body):
            if load.picks and load.value in self._coded and load.value in self._fixed:
                element = _gathered(load, self._of_weights)
                node.body = expr.swap(node.body, load, element) if element else node.body

    def _operand(
        self, like: Value, element: Element, origins: Sequence[Origin], made: list[Node]
    ) -> Value:
        """A tensor with these elements, which equal operands share."""
        at = _loops(like.shape)
        body = element(at)
        source = body.value if isinstance(body, Load) else like
        if (source.shape, source.dtype) == (like.shape, like.dtype) and body is source[at]:
            return source
        if (key := (body, like.shape, like.dtype)) not in self._operands:
            read = (x.value for x in expr.loads(body) if at[-1].variables <= x.variables)
            codes = max(filter(self._is_codes, read), key=lambda v: v.numel.example, default=None)
            if found := codes and find_encoding(like, element, codes, made):
                like.encoding, element = found
            made.append(node := Compute.define(like, element, origins))
            node.decodes = all(load.value in self._fixed for load in expr.loads(body))
            self._operands[key] = like
        return self._operands[key]

    def _column_scale(self, user: Compute, of: Value) -> Element | None:
        """What the node multiplies each column by, if that is all that it does."""
        body, column = user.body, user.at[-1]
        if not (isinstance(body, Op) and body.name == "mul" and of.shape == user.out.shape):
            return None
        if of[user.at] not in body.args:
            return None
        factor = body.args[body.args[0] is of[user.at]]
        is_fixed = all(load.value in self._fixed for load in expr.loads(factor))
        if not (is_fixed and factor.variables <= column.variables):
            return None
        return lambda at: expr.substitute(factor, dict.fromkeys(column.variables, at[0]))

    def matmul(self, call: Matmul) -> None:
        """Takes in a scale after it, and the reshapes around it, to look as `nn.Linear` does."""
        a, out, scales = call.a, call.out, list[Element]()
        taken: list[Node] = [call]
        while len(self._users[out]) == 1 and isinstance(user := self._users[out][0], Compute):
            is_alike = (user.out.dtype, user.out.shape[-1:]) == (out.dtype, out.shape[-1:])
            if not (is_alike and user.out in self._makers):
                break
            if scale := self._column_scale(user, out):
                scales.append(scale)
            elif user.out.numel != out.numel or user.body is not _reshaped(out, user.out, user.at):
                break
            out = user.out
            taken.append(user)

        def weight(at: Sequence[Index]) -> Expr:
            element: Expr = call.right((), at[1], at[0])
            for scale in scales:
                element *= scale(at)
            return self._of_weights(element)

        def left(at: Sequence[Index]) -> Expr:
            element = _reshaped(a, x, at)
            return self._inlined(element, lambda maker: maker.is_view or maker.out in decoded)

        decoded = self._coded - self._fixed
        name, made = call.origins[0].name, list[Node]()
        b = Value(f"{name}:decoded", (out.shape[-1], a.shape[-1]), call.b.dtype)
        b = self._operand(b, weight, call.origins[:1], made)
        if b.encoding:
            x = Value(f"{name}:input", (*out.shape[:-1], a.shape[-1]), a.dtype)
            x = self._operand(x, left, call.origins[:1], made)
            origins = tuple(dict.fromkeys(origin for node in taken for origin in node.origins))
            whole = replace(call, a=x, b=b, out=out, transposed=True, origins=origins)
            self.new |= {node: [] for node in taken} | {call: [*made, whole]}

    def is_quantised(self, call: Matmul) -> bool:
        return call.b.rank == 2 and call.b in self._coded and call.b in self._fixed


def _reshaped(value: Value, like: Value, at: Sequence[Index]) -> Load:
    """The element at `at`, when the rows are arranged as those of `like` are."""
    if value.shape == like.shape:
        return value[at]
    return value[[*unflatten(flatten(at[:-1], like.shape[:-1]), value.shape[:-1]), at[-1]]]


def recognise_quantised(graph: Graph) -> None:
    if not any(value.dtype in CODE_TYPES for node in graph.nodes for value in node.reads):
        return
    recognition = _Recognition(graph)
    recognition.keep_small()
    for node in graph.nodes:
        if isinstance(node, Compute):
            recognition.gather(node)
        elif isinstance(node, Matmul) and recognition.is_quantised(node):
            recognition.matmul(node)
    graph.replace(recognition.new)
