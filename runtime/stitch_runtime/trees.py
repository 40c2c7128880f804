"""Nested arguments and results, spelled as literals in a record.

Tuples, lists, strings, numbers and None stand for themselves. Anything else is a dict whose first
key says what it is: "tensor" (a name in the program), "size" (an expression over run-time sizes),
"dict", "float" (one that has no literal), "torch" (an attribute such as a dtype) or "device".
"""

import math
from collections.abc import Callable, Mapping
from functools import cache
from types import CodeType
from typing import Any

import torch

from stitch_runtime.errors import NotCompiledError
from stitch_runtime.record import Tree

_FUNCTIONS = {"math": math, "torch": torch}


@cache
def _compiled(expression: str) -> CodeType:
    return compile(expression, "<size>", "eval")


def evaluate(expression: str, sizes: Mapping[str, int]) -> Any:
    return eval(_compiled(expression), _FUNCTIONS, sizes)


def spell(value: object, leaf: Callable[[Any], Tree]) -> Tree:
    """The tree for `value`. `leaf` spells whatever has no spelling of its own."""
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": None}
    if type(value) is tuple:
        return tuple(spell(item, leaf) for item in value)
    if type(value) is list:
        return [spell(item, leaf) for item in value]
    if type(value) is dict and all(type(key) in (str, int) for key in value):
        return {"dict": {key: spell(item, leaf) for key, item in value.items()}}
    return leaf(value)


def build(
    tree: Tree,
    tensor: Callable[[str], torch.Tensor],
    sizes: Mapping[str, int],
    device: torch.device,
) -> Any:
    """The value that `tree` spells."""
    if isinstance(tree, tuple | list):
        return type(tree)(build(item, tensor, sizes, device) for item in tree)
    if not isinstance(tree, dict):
        return tree
    kind, content = next(iter(tree.items()))
    if kind == "tensor":
        return tensor(content)
    if kind == "dict":
        return {key: build(item, tensor, sizes, device) for key, item in content.items()}
    if kind == "size":
        return evaluate(content, sizes)
    if kind == "float":
        return float(content)
    return getattr(torch, content) if kind == "torch" else device


def match(tree: Tree, value: object, where: str, found: list[tuple[Tree, torch.Tensor]]) -> None:
    """Check `value` against `tree`, and add its tensors to `found`, each with its leaf."""
    if isinstance(tree, dict) and "tensor" in tree:
        if type(value) not in (torch.Tensor, torch.nn.Parameter):
            raise NotCompiledError(f"{where} is a {type(value).__name__}, not a plain tensor")
        assert isinstance(value, torch.Tensor)
        found.append((tree, value))
    elif isinstance(tree, dict) and "dict" in tree:
        if type(value) is not dict or list(value) != list(tree["dict"]):
            raise NotCompiledError(f"{where} is not a dict with the keys {list(tree['dict'])}")
        for key, item in value.items():
            match(tree["dict"][key], item, f"{where}[{key!r}]", found)
    elif isinstance(tree, tuple | list):
        if not isinstance(value, tuple | list) or len(value) != len(tree):
            raise NotCompiledError(f"{where} is not a sequence of {len(tree)}")
        for position, item in enumerate(value):
            match(tree[position], item, f"{where}[{position}]", found)
    else:
        given = spell(value, lambda other: {"unknown": type(other).__name__})
        if type(given) is not type(tree) or given != tree:
            shown = "a tensor" if isinstance(value, torch.Tensor) else repr(value)
            raise NotCompiledError(f"{where} is {shown}, and was compiled as {tree!r}")
