"""Nested arguments and results, spelled as literals in a record.

Tuples, lists, strings, numbers and None stand for themselves. Anything else is a dict whose first
key says what it is: "tensor" (a name in the program), "size" (an expression over run-time sizes),
"dict", "float" (one that has no literal), "torch" (an attribute such as a dtype), "device", or
"object" (the module and name of a named tuple's or dataclass's type, followed by its "fields").
A string among a record's arguments may be a secret or a path, and so is kept as a "hash".
"""

import dataclasses
import importlib
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, reduce
from types import CodeType, MappingProxyType
from typing import Any

import torch
from torch.utils import _pytree as pytree

from stitch_runtime.cache import digest
from stitch_runtime.errors import NotCompiledError
from stitch_runtime.record import Tree

_FUNCTIONS = {"math": math, "torch": torch}


@cache
def _compiled(expression: str) -> CodeType:
    return compile(expression, "<size>", "eval")


def evaluate(expression: str, sizes: Mapping[str, int]) -> Any:
    return eval(_compiled(expression), _FUNCTIONS, sizes)


def holds(condition: str, sizes: Mapping[str, int]) -> bool:
    """Not where it divides by a size that is 0, such as `n // 4` at 3."""
    try:
        return bool(evaluate(condition, sizes))
    except ZeroDivisionError:
        return False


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
    if (fields := fields_of(value)) is not None:
        spelled = {name: spell(item, leaf) for name, item in fields.items()}
        return {"object": (type(value).__module__, type(value).__qualname__), "fields": spelled}
    return leaf(value)


def fields_of(value: Any) -> dict[str, Any] | None:
    """The arguments that would construct it again."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
    if isinstance(value, tuple) and hasattr(value, "__match_args__"):
        return dict(zip(value.__match_args__, value, strict=True))
    is_named = type(value) is OrderedDict and all(type(key) is str for key in value)
    return dict(value) if is_named else None


def attributes_of(value: Any) -> dict[str, Any]:
    """A dataclass's, with those that its constructor does not take."""
    names = (field.name for field in dataclasses.fields(value))
    held = {name: getattr(value, name) for name in names if hasattr(value, name)}
    return held | getattr(value, "__dict__", {})


def map_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """As `pytree.tree_map_only`, but with no dataclass to register."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if (fields := fields_of(value)) is not None:
        return instance(type(value), map_tensors(fields, change))
    if type(value) is dict:
        return {key: map_tensors(item, change) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map_tensors(item, change) for item in value)
    return value


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)
    elif (parts := value if type(value) is dict else fields_of(value)) is not None:
        yield from tensors_in(list(parts.values()))


def hashed(text: str) -> Tree:
    return {"hash": digest(text)[:16]}


def register_dataclasses(value: object) -> None:
    """Let `torch.utils._pytree`, and so export, see into each dataclass in `value`."""
    for leaf in pytree.tree_leaves(value):
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            with suppress(ValueError):  # an earlier leaf had this type
                torch.export.register_dataclass(
                    type(leaf), serialized_type_name=f"{id(type(leaf))}"
                )
            register_dataclasses(fields_of(leaf))


def _construct(where: tuple[str, str], fields: dict[str, Any], namespace: Mapping[str, Any]) -> Any:
    """A file that was imported by its path has no lasting name, so `namespace` comes first."""
    module, (first, *rest) = where[0], where[1].split(".")
    outer = namespace.get(first)
    if not isinstance(outer, type):
        outer = getattr(importlib.import_module(module), first)
    return instance(reduce(getattr, rest, outer), fields)


def instance(kind: Any, fields: dict[str, Any]) -> Any:
    return kind(tuple(fields.values())) if hasattr(kind, "n_sequence_fields") else kind(**fields)


def build(
    tree: Tree,
    tensor: Callable[[str], torch.Tensor],
    sizes: Mapping[str, int],
    device: torch.device,
    namespace: Mapping[str, Any] = MappingProxyType({}),
) -> Any:
    """The value that `tree` spells. `namespace` has the globals of the original's `forward`."""
    if isinstance(tree, tuple | list):
        return type(tree)(build(item, tensor, sizes, device, namespace) for item in tree)
    if not isinstance(tree, dict):
        return tree
    kind, content = next(iter(tree.items()))
    if kind == "tensor":
        return tensor(content)
    if kind in ("dict", "object"):
        items = tree["dict" if kind == "dict" else "fields"].items()
        built = {key: build(item, tensor, sizes, device, namespace) for key, item in items}
        return built if kind == "dict" else _construct(content, built, namespace)
    if kind == "size":
        return evaluate(content, sizes)
    if kind in ("float", "hash"):
        return float(content) if kind == "float" else content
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
            got = f"has the keys {[*value]}" if type(value) is dict else "is no dict"
            raise NotCompiledError(f"{where} {got}, and was compiled with {[*tree['dict']]}")
        for key, item in value.items():
            match(tree["dict"][key], item, f"{where}[{key!r}]", found)
    elif isinstance(tree, dict) and "object" in tree:
        name, fields = tree["object"][1], fields_of(value)
        if type(value).__qualname__ != name or fields is None or [*fields] != [*tree["fields"]]:
            raise NotCompiledError(f"{where} is not a {name} with {[*tree['fields']]}")
        for key, item in fields.items():
            match(tree["fields"][key], item, f"{where}.{key}", found)
    elif isinstance(tree, tuple | list):
        if not isinstance(value, tuple | list) or len(value) != len(tree):
            raise NotCompiledError(f"{where} is not a sequence of {len(tree)}")
        for position, item in enumerate(value):
            match(tree[position], item, f"{where}[{position}]", found)
    else:
        given = spell(value, lambda other: {"unknown": type(other).__name__})
        if isinstance(tree, dict) and "hash" in tree:
            if not isinstance(value, str) or hashed(value) != tree:
                raise NotCompiledError(f"{where} is not the string that it was compiled for")
            return
        if type(given) is not type(tree) or given != tree:
            shown = "a tensor" if isinstance(value, torch.Tensor) else repr(value)
            raise NotCompiledError(f"{where} is {shown}, and was compiled as {tree!r}")
