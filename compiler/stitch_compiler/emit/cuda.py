"""Writes NAME_cuda.cu: the kernels, and then the forward pass that launches them."""

import linecache
import math
import textwrap
from pathlib import Path

import torch

from stitch_compiler.emit import cpp
from stitch_compiler.emit.cpp import C_TYPES, Indices, Names, comment, string
from stitch_compiler.emit.launchers import Launcher, Launchers
from stitch_compiler.emit.templating import render
from stitch_compiler.ir.graph import (
    Compute,
    Conv,
    LibraryCall,
    Matmul,
    Recurrence,
    Shape,
    Value,
    contiguous,
    dense_strides,
    same_strides,
)
from stitch_compiler.plan import Plan, Step
from stitch_runtime import support

_HEADERS = {
    "convolution": "library/conv",
    "product": "library/matmul",
    "attention": "attention/attention",
    "recurrence": "library/recurrent",
}
_MAIN_LOOPS = {"Gemm": "gemm/gemm", "DirectConv": "conv/direct"}


def declared(value: Value) -> Value:
    """The tensor that the file has for this one."""
    return declared(value.alias.base) if value.alias and value.is_renaming else value


def _braces(items: object) -> str:
    assert isinstance(items, list | tuple)
    return "{" + ", ".join(map(str, items)) + "}"


def _activation(low: float, high: float) -> str:
    named = {(0, math.inf): "ReLU", (0, 6): "ReLU6"}.get((low, high))  # type: ignore[arg-type]
    return named or _braces([cpp.literal(limit, torch.float32).text for limit in (low, high)])


def _operation(call: LibraryCall) -> str:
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
    return "Conv" + _braces(fields + [".tf32 = false"] * (not call.tf32))


class _Forward:
    """The body of `stitch::define`. Each tensor is declared just before the step that needs it."""

    def __init__(self, plan: Plan) -> None:
        self._names = Names()
        self.launchers = Launchers(self._names)
        self._identifiers: dict[Value, str] = {}
        sizes = {size: self._names.new(size.name) for size in plan.graph.sizes}
        self._indices = Indices(sizes)
        self.lines = [
            f"  const int64_t {name} = p.size({string(size.name)}, {size.example});"
            for size, name in sizes.items()
        ]
        # A prepare step stands just before the first step that needs its result.
        self._preparations = {s.node.writes[0]: s for s in plan.steps if s.kind == "prepare"}
        for value in plan.graph.inputs:
            self._tensor(value)
        for step in plan.steps:
            if step.kind != "prepare":
                self.lines += ["", *self._heading(step)]
                self._step(step)

    @staticmethod
    def _heading(step: Step) -> list[str]:
        working = [origin for origin in step.origins if not origin.moves_only]
        places = dict.fromkeys((origin.file, origin.line) for origin in working or [step.anchor])
        quoted = (
            f"{Path(file).name}:{line}  {linecache.getline(file, line).strip()}"
            for file, line in places
        )
        lines = [f"  // {comment(text[:95])}" for text in quoted]
        return lines if working else [f"{lines[0][:78]}  (a change of layout)"]

    def _dims(self, shape: Shape) -> str:
        return _braces([self._indices.code(size).text for size in shape])

    def _tensor(self, value: Value) -> str:
        value = declared(value)
        if value in self._identifiers:
            return self._identifiers[value]
        step = self._preparations.pop(value, None)
        for operand in step.node.reads if step else ():
            self._tensor(operand)
        if value.alias:
            head, base = "p.view", self._tensor(value.alias.base)
            details = [base, self._dims(value.shape), self._dims(value.strides)]
            details += [self._indices.code(value.alias.offset).text] * (value.alias.offset != 0)
        else:
            head, details = f"p.{value.role}<{C_TYPES[value.dtype]}>", [self._dims(value.shape)]
            if not same_strides(
                value.shape, value.strides, dense_strides(value.shape, contiguous(value.rank))
            ):
                details.append(
                    "channels_last" if value.order == (0, 2, 3, 1) else _braces(value.order)
                )
        name = self._identifiers[value] = self._names.new(value.name)
        self.lines.append(
            cpp.call(f"auto {name} = {head}", [string(value.name), *details], ";", "  ")
        )
        if step:
            self._step(step)
        return name

    def _step(self, step: Step) -> None:
        node = step.node
        if isinstance(node, Compute):
            launcher, tensors = self.launchers.for_node(node, step.id)
            method = "prepare" if step.kind == "prepare" else "step"
            rest = [launcher, *map(self._tensor, tensors)]
        elif isinstance(node, LibraryCall):
            method, rest = "step", [_operation(node), self._tensor(node.a), self._tensor(node.b)]
            added = (("bias", node.bias), ("residual", node.residual))
            epilogue = [f".{role} = {self._tensor(value)}" for role, value in added if value]
            epilogue += [f".activation = {_activation(*node.clamp)}"] if node.clamp else []
            rest += [self._tensor(node.out), *([_braces(epilogue)] if epilogue else [])]
        elif isinstance(node, Recurrence):
            lists = [_braces([*map(self._tensor, side)]) for side in (node.operands, node.writes)]
            method, rest = "step", [f"Recurrent{{Cell::{node.cell}}}", *lists]
        else:
            method = "external"
            rest = [_braces([*map(self._tensor, side)]) for side in (node.reads, node.writes)]
        source = f"{Path(step.anchor.file).name}:{step.anchor.line}"
        self.lines.append(
            cpp.call(f"p.{method}", [string(step.id), string(source), *rest], ";", "  ")
        )


def _used_by(launcher: Launcher) -> str:
    steps = launcher.steps
    listed = (
        ", ".join(steps) if len(steps) <= 4 else f"{', '.join(steps[:3])} and {len(steps) - 3} more"
    )
    return textwrap.fill(comment(listed), 100, initial_indent="// ", subsequent_indent="// ")


def cuda_text(plan: Plan, wrapper_name: str, original: tuple[str, str]) -> str:
    forward = _Forward(plan)
    kinds = {step.kind for step in plan.steps}
    headers = [header for kind, header in _HEADERS.items() if kind in kinds]
    kernels = "".join(launcher.kernel for launcher in forward.launchers.all())
    headers += (header for loop, header in _MAIN_LOOPS.items() if f"{loop}<" in kernels)
    return render(
        "program.cu.jinja",
        title=comment(f"{original[1]}, from {Path(original[0]).name}"),
        wrapper=comment(wrapper_name),
        precision=plan.options.precision,
        support=support.folder_name(),
        headers=["stitch", *headers],
        launchers=[(_used_by(launcher), launcher) for launcher in forward.launchers.all()],
        forward="\n".join(forward.lines),
    )
