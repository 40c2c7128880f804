"""Writes NAME_cuda.py: the drop-in class, and the record of what it was compiled from and for."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from stitch_compiler.emit.statements import declared
from stitch_compiler.emit.templating import render
from stitch_compiler.ir.graph import Fallback, Value
from stitch_compiler.passes.cleanup import tensors
from stitch_compiler.plan import Plan, copied_updates
from stitch_runtime import record, trees
from stitch_runtime.record import Record, Tree

WIDTH = 100


def _renamed(tree: Tree, values: Mapping[str, Value]) -> Tree:
    """The tree with each tensor under the name that it has in the .cu file."""
    if isinstance(tree, tuple | list):
        return type(tree)(_renamed(item, values) for item in tree)
    if isinstance(tree, dict) and "tensor" in tree:
        return {"tensor": declared(values[tree["tensor"]]).name}
    if isinstance(tree, dict) and "dict" in tree:
        return {"dict": {key: _renamed(item, values) for key, item in tree["dict"].items()}}
    if isinstance(tree, dict) and "object" in tree:
        return {**tree, "fields": {k: _renamed(item, values) for k, item in tree["fields"].items()}}
    return tree


def _without_text(tree: Tree) -> Tree:
    """A wrapper gets committed, and a string may be a secret or a path."""
    if isinstance(tree, tuple | list):
        return type(tree)(map(_without_text, tree))
    if isinstance(tree, dict) and (key := next((k for k in ("dict", "fields") if k in tree), None)):
        return {**tree, key: {name: _without_text(item) for name, item in tree[key].items()}}
    return trees.hashed(tree) if isinstance(tree, str) else tree


def _fallback(node: Fallback) -> dict[str, Tree]:
    operands = {key: value for key, (value, _) in node.operands.items()}
    results = [value and declared(value).name for value in node.results]
    return {key: _renamed(tree, operands) for key, tree in node.call.items()} | {"results": results}


def relative(path: Path, folder: Path) -> str:
    """A file that is a link keeps its own name, which moves with the project."""
    return Path(os.path.relpath(path.parent.resolve() / path.name, folder.resolve())).as_posix()


def record_of(plan: Plan, cuda: Path, original: tuple[str, str], part_of: Sequence[str]) -> Record:
    captured, assumed, graph = plan.captured, plan.assumptions, plan.graph
    used = {value.name for value in tensors(graph)}
    placeholders = [p for p in captured.placeholders.values() if p.name in used]
    own = [original[0]] * original[0].endswith(".py")
    ran = {file.resolve() for file in assumed.files} - {(cuda.parent / f).resolve() for f in own}
    files = [*own, *(relative(file, cuda.parent) for file in sorted(ran))]
    served = {"training": captured.module.training, "autocast": assumed.autocast}
    return Record(
        format=record.FORMAT,
        precision=plan.options.precision,
        original=original,
        cuda=cuda.name,
        sources={file: record.source_hash((cuda.parent / file).resolve()) for file in files},
        generated={},
        sizes=assumed.limits,
        arguments={name: _without_text(tree) for name, tree in captured.argument_trees().items()},
        returns=_renamed(plan.returns, graph.outputs),
        traces=assumed.traces,
        conditions=assumed.conditions,
        ties=assumed.ties,
        rebound=assumed.rebound,
        aliasing=captured.aliasing,
        needs=plan.needs,
        served={key: value for key, value in served.items() if value},
        part_of=tuple(part_of),
        choices={plan.options.gpu: plan.chosen} if plan.chosen else {},
        switches_at=[least] if (least := plan.options.min_tf32_batch) > 1 else [],
        updates={
            name: graph.outputs[captured.name(node)].name
            for name, node in copied_updates(captured, assumed).items()
        },
        constants={
            p.name: trees.spell(p.literal.tolist(), repr)
            for p in placeholders
            if p.literal is not None
        },
        fallbacks={s.id: _fallback(s.node) for s in plan.steps if isinstance(s.node, Fallback)},
    )


def _flat(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_flat(key)}: {_flat(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_flat, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(_flat, value))}{',' * (len(value) == 1)})"
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False) if value.isprintable() else repr(value)
    return repr(value)


def _lines(head: str, value: Any, indent: str) -> list[str]:
    """A literal and its comma. What does not fit a line is opened, and its items fill lines."""
    line = f"{indent}{head}{_flat(value)},"
    if len(line) <= WIDTH or not isinstance(value, dict | list | tuple):
        return [line]
    is_dict = isinstance(value, dict)
    items = (
        [(f"{_flat(k)}: ", v) for k, v in value.items()]
        if isinstance(value, dict)
        else [("", v) for v in value]
    )
    fill = not any(isinstance(item, dict | list | tuple) for _, item in items)
    lines: list[str] = []
    for key, item in items:
        new = _lines(key, item, indent + "    ")
        if fill and lines and len(lines[-1]) + 1 + len(new[0].strip()) <= WIDTH:
            lines[-1] += f" {new[0].strip()}"
        else:
            lines += new
    opening, closing = "{}" if is_dict else "[]" if isinstance(value, list) else "()"
    return [f"{indent}{head}{opening}", *lines, f"{indent}{closing},"]


def wrapper_text(unhashed: Record, cuda_text: str) -> str:
    def text(of: Record) -> str:
        lines = [line for k, v in of.as_dict().items() for line in _lines(f'"{k}": ', v, "    ")]
        return render(
            "wrapper.py.jinja",
            name=of.original[1],
            record=lines,
            training=of.served.get("training", False),
        )

    hashes = {"cuda": record.text_hash(cuda_text), "module": record.text_hash(text(unhashed))}
    return text(replace(unhashed, generated=hashes))
