"""Writes a graph of Dynamo's as the source of a module."""

import math
import sys
from collections.abc import Mapping
from textwrap import indent
from typing import Any

import torch
from torch import fx
from torch._library.custom_ops import OPDEFS

from stitch_compiler.errors import CaptureError
from stitch_compiler.frontends.dynamo.sizes import Sizes
from stitch_compiler.frontends.dynamo.views import value_of

_KNOWN = {"torch": torch, "math": math, "inf": math.inf, "nan": math.nan}
_FILE = '''\
"""A forward pass as Dynamo traced it. Stitch wrote this file, and will write it again."""

import math
from math import inf, nan

import torch
{imports}

class Model(torch.nn.Module):
    def __init__(self, weights):
        """`weights` has each parameter and buffer that `forward` reads, by its path."""
        super().__init__()
        for path, tensor in weights.items():
            owner, (*parents, name) = self, path.split(".")
            for parent in parents:
                if parent not in owner._modules:
                    owner.add_module(parent, torch.nn.Module())
                owner = owner._modules[parent]
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            (owner.register_parameter if is_parameter else owner.register_buffer)(name, tensor)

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


def _operator_imports(graph: fx.Graph) -> list[str]:
    """Of the modules that define its custom operators, since a worker starts without them."""
    names = (getattr(node.target, "overloadpacket", node.target) for node in graph.nodes)
    found = (OPDEFS.get(getattr(name, "_qualified_op_name", "")) for name in names)
    modules = {definition._init_fn.__module__ for definition in found if definition}
    return [f"import {module}\n" for module in sorted(modules)]


def source_of(graph: fx.Graph, weights: Mapping[fx.Node, str], sizes: Sizes) -> str:
    body, device = fx.Graph(), _Variable("device")
    for name in (*sizes.arguments.values(), *sizes.names.values()):
        body.placeholder(name)  # so that no result takes its name
    made: dict[fx.Node, Any] = {}

    def operand(value: Any) -> Any:
        if isinstance(value, torch.device):
            return device
        if not isinstance(value, fx.Node):
            return value
        if value in weights and value not in made:
            made[value] = body.get_attr(weights[value])
        if value.op != "placeholder" or value in weights:
            return made[value]
        if isinstance(value_of(value), torch.SymInt):
            return _Variable(f"({sizes.python(value_of(value))})")
        return parameters[sizes.arguments[value]]

    parameters = {node.target: node for node in body.nodes}
    for node in graph.nodes:
        if node.op != "placeholder":
            kwargs = {k: device if k == "device" and v else v for k, v in node.kwargs.items()}
            operands: Any = fx.node.map_aggregate((node.args, kwargs), operand)
            made[node] = body.create_node(node.op, node.target, *operands, name=node.name)

    code = body.python_code("self")
    statements = code.src.partition("):\n")[2].rstrip()
    used = set(compile(code.src, "<graph>", "exec").co_consts[0].co_names)
    imports = [
        _import(name, value)
        for name, value in code.globals.items()
        if name in used and name != "device" and _KNOWN.get(name) is not value
    ]
    first = next(iter(sizes.arguments.values()), "next(iter(self.state_dict().values()))")
    prologue = "\n".join([*sizes.prologue(), f"device = {first}.device"])
    return _FILE.format(
        imports="".join([*imports, *_operator_imports(graph)]),
        parameters=", ".join(sizes.arguments.values()),
        body=indent(prologue, " " * 8) + "\n\n" + indent(statements, " " * 4),
    )
