"""The forward pass as a flat list of calls on `Program`, before any variable is named."""

import linecache
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from stitch_compiler.emit import cpp
from stitch_compiler.emit.cpp import C_TYPES, Indices, comment, string
from stitch_compiler.emit.launchers import Launchers
from stitch_compiler.ir.graph import (
    Compute,
    Conv,
    LibraryCall,
    Matmul,
    Origin,
    Recurrence,
    Shape,
    Value,
    contiguous,
    dense_strides,
    same_strides,
)
from stitch_compiler.ir.index import Index
from stitch_compiler.plan import Plan, Step

TENSOR = "\0"
"""Stands in an argument for the next of the statement's operands. No C++ literal holds it."""


@dataclass(frozen=True)
class Statement:
    """`p.method("name", arguments...)`, which declares a tensor or adds a step."""

    method: str
    name: str
    arguments: tuple[str, ...]
    operands: tuple[Value, ...] = ()
    declares: Value | None = None
    step: Step | None = None


Block = list[Statement]
"""A step of the forward pass, after the tensors and preparations that it is the first to use."""


def declared(value: Value) -> Value:
    """The tensor that the file has for this one."""
    return declared(value.alias.base) if value.alias and value.is_renaming else value


def _braces(items: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


def _activation(low: float, high: float) -> str:
    named = {(0, math.inf): "ReLU", (0, 6): "ReLU6"}.get((low, high))  # type: ignore[arg-type]
    return named or _braces(cpp.literal(limit, torch.float32).text for limit in (low, high))


def _operation(call: LibraryCall, indices: Indices) -> str:
    if isinstance(call, Matmul):
        return "Linear{}" if call.transposed else "Matmul{}"
    assert isinstance(call, Conv)
    geometry = (
        ("stride", call.stride, 1),
        ("padding", call.padding, 0),
        ("dilation", call.dilation, 1),
    )
    fields = [
        f".{name} = {_braces(given)}" for name, given, usual in geometry if set(given) != {usual}
    ]
    if call.tf32_from:
        batch, least = call.tf32_from
        fields.append(f".tf32 = {indices.code(Index.of(batch)).text} >= {least}")
    return "Conv" + _braces(fields + [".tf32 = false"] * (not call.tf32))


def _place(file: str, line: int) -> str:
    return f"{Path(file).name}:{line}"


def _source(anchor: Origin) -> str:
    """A library's line comes with the user's own that led to it, where profiles put its time."""
    places = [(anchor.file, anchor.line), *filter(None, [anchor.caller])]
    return " from ".join(_place(*place) for place in places)


def heading(step: Step) -> list[str]:
    """The lines of Python whose arithmetic it does, as comments. The editor's links read them."""
    working = [origin for origin in step.origins if not origin.moves_only]
    if step.kind == "prepare":
        working = working[-1:] or [step.anchor]
    places = dict.fromkeys((origin.file, origin.line) for origin in working or [step.anchor])
    quoted = (f"{_place(*place)}  {linecache.getline(*place).strip()}" for place in places)
    remark, width = ("", 95) if working else ("  (a change of layout)", 73)
    cut = (text if len(text) <= width else f"{text[: width - 3]}..." for text in quoted)
    return [f"  // {comment(text)}{remark}" for text in cut]


def layout(value: Value, indices: Indices) -> list[str]:
    """Its sizes, and then its strides or its order in memory, unless it is contiguous."""

    def dims(shape: Shape) -> str:
        return _braces(indices.code(size).text for size in shape)

    if value.alias:
        offset = [indices.code(value.alias.offset).text] * (value.alias.offset != 0)
        return [dims(value.shape), dims(value.strides), *offset]
    if same_strides(value.shape, value.strides, dense_strides(value.shape, contiguous(value.rank))):
        return [dims(value.shape)]
    order = "channels_last" if value.order == (0, 2, 3, 1) else _braces(value.order or ())
    return [dims(value.shape), order]


class Statements:
    """Each tensor is declared, and each weight prepared, just before the first step to use it."""

    def __init__(self, plan: Plan, launchers: Launchers, indices: Indices) -> None:
        self._launchers, self._indices = launchers, indices
        self._preparations = {s.node.writes[0]: s for s in plan.steps if s.kind == "prepare"}
        self._declared: set[Value] = set()
        self._block: Block = []
        self.inputs = self._block
        self.blocks: list[Block] = []
        held = {each.name for each in plan.captured.placeholders.values() if each.kind == "state"}
        for value in plan.graph.inputs:
            if value.role != "state" or value.name not in held:  # which stands with its layer
                self._declare(value)
        for step in plan.steps:
            if step.kind != "prepare":
                self._block = []
                self.blocks.append(self._block)
                self._add(step)

    @property
    def has_unique_names(self) -> bool:
        """Whether `p.find` can tell every tensor by its name."""
        return len({value.name for value in self._declared}) == len(self._declared)

    def _declare(self, wanted: Value) -> Value:
        """After what it is prepared from or a view of, a chain that may be too long to recurse."""
        waiting = [(wanted := declared(wanted), False)]
        while waiting:
            value, is_ready = waiting.pop()
            preparation = self._preparations.get(value)
            bases = (declared(value.alias.base),) if value.alias else ()
            if is_ready:
                shape = [] if value.is_laid_out_as_base else layout(value, self._indices)
                arguments = (*[TENSOR] * len(bases), *shape)
                method = "view" if value.alias else value.role
                self._block.append(Statement(method, value.name, arguments, bases, declares=value))
                if preparation:
                    self._add(preparation)
            elif value not in self._declared:
                self._declared.add(value)
                needed = [*map(declared, preparation.node.reads if preparation else ()), *bases]
                waiting += [(value, True), *((each, False) for each in needed[::-1])]
        return wanted

    def _add(self, step: Step) -> None:
        def listed(*sides: Sequence[Value]) -> list[str]:
            return [_braces([TENSOR] * len(side)) for side in sides]

        node, method = step.node, "prepare" if step.kind == "prepare" else "step"
        if isinstance(node, Compute):
            launcher, tensors = self._launchers.for_node(node, step.id)
            arguments = [launcher, *[TENSOR] * len(tensors)]
        elif isinstance(node, LibraryCall):
            added = {r: v for r, v in (("bias", node.bias), ("residual", node.residual)) if v}
            tensors = [node.a, node.b, node.out, *added.values()]
            for value in node.reads:  # so that the result is declared last
                self._declare(value)
            epilogue = [f".{role} = {TENSOR}" for role in added]
            epilogue += [f".activation = {_activation(*node.clamp)}"] if node.clamp else []
            arguments = [_operation(node, self._indices), *[TENSOR] * 3]
            arguments += [_braces(epilogue)] * bool(epilogue)
        elif isinstance(node, Recurrence):
            tensors = [*node.operands, *node.writes]
            arguments = [f"Recurrent{{Cell::{node.cell}}}", *listed(node.operands, node.writes)]
        else:
            method, tensors = "external", [*node.reads, *node.writes]
            arguments = listed(node.reads, node.writes)
        operands = tuple(map(self._declare, tensors))
        source = string(_source(step.anchor))
        self._block.append(Statement(method, step.id, (source, *arguments), operands, step=step))


def method_of(statement: Statement) -> str:
    """With the element type, where the call must state it."""
    if (value := statement.declares) and not value.alias:
        return f"{statement.method}<{C_TYPES[value.dtype]}>"
    return statement.method
