"""Dotted paths into a module, which name its tensors in a record and in a program."""

import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from stitch_runtime.hooks import derived_weights
from stitch_runtime.subclasses import plain_tensors

MISSING: Any = type("Missing", (), {"__repr__": lambda _: "<missing>"})()
TABLES = ("_parameters", "_buffers", "_modules")
_MAX_DEPTH = 3


def _part(owner: object, name: str) -> Any:
    if isinstance(owner, tuple | list):
        return owner[int(name)] if int(name) < len(owner) else MISSING
    if isinstance(owner, dict):
        return next((value for key, value in owner.items() if str(key) == name), MISSING)
    attributes = getattr(owner, "__dict__", {})
    tables = [attributes[table] for table in TABLES] if isinstance(owner, torch.nn.Module) else []
    for table in (*tables, attributes):
        if name in table:
            return table[name]
    return inspect.getattr_static(type(owner), name, MISSING)


def resolve(root: object, path: str) -> Any:
    """The value at `path`, or `MISSING`. It runs no property."""
    for name in filter(None, path.split(".")):
        root = _part(root, name)
    return root


def assign(root: torch.nn.Module, path: str, tensor: torch.Tensor) -> None:
    owner, _, name = path.rpartition(".")
    setattr(root.get_submodule(owner), name, tensor)


def held_tensors(root: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Every path to a tensor, through lists, dicts, objects and tensor subclasses too."""

    def visit(owner: object, path: str, depth: int) -> Iterator[tuple[str, torch.Tensor]]:
        parts: Iterable[tuple[object, object]] = ()
        if isinstance(owner, torch.Tensor):
            yield from plain_tensors({path: owner}).items()
        elif isinstance(owner, tuple | list):
            parts = enumerate(owner)
        elif isinstance(owner, dict):
            parts = owner.items()
        elif not callable(owner):
            parts = getattr(owner, "__dict__", {}).items()
        for key, part in parts if depth else ():
            yield from visit(part, f"{path}.{key}", depth - 1)

    for path, module in root.named_modules(remove_duplicate=False):
        attributes = {**module._parameters, **module._buffers, **vars(module)}
        skipped = (*TABLES, "_flat_weights", "_stitch", *derived_weights(module))
        for name, value in attributes.items():
            if name not in skipped:
                yield from visit(value, f"{path}.{name}".lstrip("."), _MAX_DEPTH)


def namespace(kind: type[torch.nn.Module]) -> dict[str, Any]:
    """The global variables that the class's `forward` sees."""
    forward = inspect.unwrap(kind.forward)
    return getattr(forward, "__globals__", {})
