"""Writes a graph of Dynamo's as the source of a module.

Each submodule that ran is a submodule again, since the compiler names kernels after those, and
finds repeated layers by them. Submodules that do the same share a class.
"""

import math
import operator
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from keyword import iskeyword
from textwrap import indent
from typing import Any

import torch
from torch import fx
from torch._library.custom_ops import OPDEFS

from stitch_compiler.errors import CaptureError
from stitch_compiler.frontends.dynamo.sizes import Sizes
from stitch_compiler.frontends.dynamo.views import value_of

_KNOWN = {"torch": torch, "device": torch.device, "math": math, "inf": math.inf, "nan": math.nan}
_ROOT = re.compile(r"getattr\(|\._modules|\b[LG](\[[^]]*\])+")
_DEVICE = "device"
_FILE = '''\
"""A forward pass as Dynamo traced it. Stitch wrote this file, and will write it again."""

import math
from math import inf, nan

import torch
{imports}
{classes}
PARTS = {{{parts}
}}


class Model(torch.nn.Module):
    def __init__(self, weights):
        """`weights` has each parameter and buffer that `forward` reads, by its path."""
        super().__init__()
        for path in PARTS:
            self._part(path)
        for path, tensor in weights.items():
            owner, _, name = path.rpartition(".")
            if isinstance(tensor, torch.nn.Parameter):
                self._part(owner).register_parameter(name, tensor)
            else:
                self._part(owner).register_buffer(name, tensor)

    def _part(self, path):
        owner, _, name = path.rpartition(".")
        if path and name not in self._part(owner)._modules:
            self._part(owner).add_module(name, PARTS.get(path, torch.nn.Module)())
        return self.get_submodule(path)

    def forward(self, {parameters}):
{body}
'''


class _Variable:
    """An operand that fx prints as this expression."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


def _import(name: str, value: Any) -> str:
    module, attribute = getattr(value, "__module__", None) or "", getattr(value, "__name__", "")
    is_standard = module.partition(".")[0] in ("torch", *sys.stdlib_module_names)
    if not is_standard or getattr(sys.modules.get(module), attribute, None) is not value:
        raise CaptureError(f"its graph calls {attribute or name}, which is not PyTorch's")
    return f"from {module} import {attribute} as {name}\n"


def _operator_imports(graph: fx.Graph) -> set[str]:
    """Of the modules that define its custom operators, since a worker starts without them."""
    names = (getattr(node.target, "overloadpacket", node.target) for node in graph.nodes)
    found = (OPDEFS.get(getattr(name, "_qualified_op_name", "")) for name in names)
    return {f"import {definition._init_fn.__module__}\n" for definition in found if definition}


def _scope(node: fx.Node, depth: int) -> tuple[str, str] | None:
    """The path and the class of the submodule at this depth that ran the node."""
    for way, kind in [*node.meta.get("nn_module_stack", {}).values()][depth : depth + 1]:
        return ".".join(re.findall(r"\w+", _ROOT.sub("", way))), getattr(kind, "__name__", "Part")
    return None


def is_usable(path: str) -> bool:
    """Whether the written module can have a submodule or a weight there."""
    return not any(
        name in ("", "_part") or iskeyword(name) or hasattr(torch.nn.Module, name)
        for name in path.split(".")
    )


def _unnumbered(name: str) -> str:
    return re.sub(r"^(self)?$", "value", re.sub(r"_+\d+", "", name).strip("_"))


@dataclass
class _File:
    weights: Mapping[fx.Node, str]
    imports: set[str]
    parts: dict[str, str] = field(default_factory=dict)
    """The name of each submodule's class, by its path."""
    classes: dict[tuple[str, str], str] = field(default_factory=dict)
    """By the original's name and the text of `forward`."""

    def may_hold(self, path: str) -> bool:
        """A submodule that runs a second time is written out in its caller."""
        is_weight = any(f"{path}.".startswith(f"{other}.") for other in self.weights.values())
        return is_usable(path) and not (path in self.parts or is_weight)

    def text(self, graph: fx.Graph) -> str:
        code = graph.python_code("self")
        used = compile(code.src, "<graph>", "exec").co_consts[0].co_names
        wanted = {name: value for name, value in code.globals.items() if name in used}
        self.imports |= {_import(k, v) for k, v in wanted.items() if _KNOWN.get(k) is not v}
        return code.src.strip()

    def add(self, path: str, kind: str, graph: fx.Graph) -> None:
        name = kind if re.fullmatch(r"[A-Z]\w*[a-z]\w*", kind) else "Part"
        count = sum(other == name for other, _ in self.classes) + (name == "Model")
        unique = f"{name}_{count + 1}" if count else name
        self.parts[path] = self.classes.setdefault((name, self.text(graph)), unique)


class _Forward:
    """That of one submodule. What it needs from outside becomes its parameters."""

    def __init__(self, file: _File, path: str, given: dict[object, Any]) -> None:
        self.graph, self.inputs = fx.Graph(), list[object]()
        self._file, self._made = file, given
        self._prefix = f"{path}." if path else ""

    def parameter(self, name: str) -> fx.Node:
        """fx lists a placeholder in the signature, wherever in the graph it stands."""
        node = self.graph.placeholder(name)
        node.target = node.name
        return node

    def _member(self, op: str, path: str, *operands: Any) -> fx.Node:
        """fx would name the result after the member, which in BERT's attention is `self`."""
        own = path.removeprefix(self._prefix)
        return self.graph.create_node(op, own, operands, name=_unnumbered(own.replace(".", "_")))

    def operand(self, value: Any) -> Any:
        key: Any = _DEVICE if isinstance(value, torch.device) else value
        if not isinstance(value, torch.device | fx.Node):
            return value
        if key not in self._made:
            path = self._file.weights.get(key)
            if path and path.startswith(self._prefix):
                self._made[key] = self._member("get_attr", path)
            else:
                is_size = key is not _DEVICE and isinstance(value_of(key), torch.SymInt)
                name = "size" if is_size else _unnumbered(getattr(key, "name", key))
                self._made[key] = self.parameter(name)
                self.inputs.append(value)
        return self._made[key]

    def write(self, nodes: Sequence[fx.Node], depth: int) -> None:
        for scope, grouped in groupby(nodes, lambda node: _scope(node, depth)):
            group = list(grouped)
            if scope is None:
                for node in group:
                    self._copy(node)
            elif scope[0] and scope[0].startswith(self._prefix) and self._file.may_hold(scope[0]):
                self._call(*scope, group, depth + 1)
            else:
                self.write(group, depth + 1)

    def _copy(self, node: fx.Node) -> None:
        kwargs = {
            key: torch.device(value) if key == "device" and isinstance(value, str) else value
            for key, value in node.kwargs.items()
        }
        args, kwargs = fx.node.map_aggregate((node.args, kwargs), self.operand)
        name = _unnumbered(node.name)
        self._made[node] = self.graph.create_node(node.op, node.target, args, kwargs, name)

    def _call(self, path: str, kind: str, nodes: list[fx.Node], depth: int) -> None:
        part, inside = _Forward(self._file, path, {}), set(nodes)
        part.write(nodes, depth)
        results = [node for node in nodes if not inside.issuperset(node.users)]
        part.graph.output(tuple(map(part.operand, results)))
        self._file.add(path, kind, part.graph)
        call = self._member("call_module", path, *map(self.operand, part.inputs))
        for number, node in enumerate(results):
            self._made[node] = self.graph.create_node(
                "call_function", operator.getitem, (call, number), name=_unnumbered(node.name)
            )


def source_of(graph: fx.Graph, weights: Mapping[fx.Node, str], sizes: Sizes) -> str:
    file, given = _File(weights, _operator_imports(graph)), dict[object, Any]()
    root = _Forward(file, "", given)
    for name in sizes.names.values():
        root.parameter(name)  # so that no result takes its name
    given[_DEVICE] = _Variable(_DEVICE)
    for node in graph.find_nodes(op="placeholder"):
        if node in sizes.arguments:
            given[node] = root.parameter(sizes.arguments[node])
        if node.users and isinstance(value_of(node), torch.SymInt):
            given[node] = _Variable(f"({sizes.python(value_of(node))})")
    root.write([node for node in graph.nodes if node.op != "placeholder"], 0)

    statements = file.text(root.graph).partition("):\n")[2]
    first = next(iter(sizes.arguments.values()), "next(iter(self.state_dict().values()))")
    prologue = "\n".join([*sizes.prologue(), f"device = {first}.device"])
    return _FILE.format(
        imports="".join(sorted(file.imports)),
        classes="".join(
            f"\nclass {name}(torch.nn.Module):\n{indent(text, ' ' * 4)}\n\n"
            for (_, text), name in file.classes.items()
        ),
        parts="".join(f'\n    "{path}": {name},' for path, name in file.parts.items()),
        parameters=", ".join(sizes.arguments.values()),
        body=indent(prologue, " " * 8) + "\n\n" + indent(statements, " " * 4),
    )
