"""Finds module classes in Python text, by syntax alone."""

import ast
import warnings
from dataclasses import dataclass


@dataclass(frozen=True)
class ModuleClass:
    name: str
    first_line: int
    last_line: int
    """Both counted from 0."""


def _torch_names(tree: ast.Module) -> set[str]:
    """The names that the file gives to torch or to things in `torch.nn`."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {a.asname or "torch" for a in node.names if a.name.split(".")[0] == "torch"}
        elif isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[0] == "torch":
            names |= {alias.asname or alias.name for alias in node.names}
    return names


def module_classes(text: str) -> list[ModuleClass]:
    """The top-level classes that derive from a module, or from anything and define `forward`."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text.removeprefix("\ufeff"))
    except (SyntaxError, ValueError, RecursionError):
        return []
    from_torch, found = _torch_names(tree), dict[str, ModuleClass]()
    for node in tree.body:
        if not isinstance(node, ast.ClassDef):
            continue
        bases = [ast.unparse(base).split(".") for base in node.bases]
        is_module = any(
            base[0] in found or (base[0] in from_torch and base[-1] in ("Module", "Sequential"))
            for base in bases
        )
        has_forward = any(getattr(member, "name", None) == "forward" for member in node.body)
        if is_module or (has_forward and bases and all(b[-1] != "Function" for b in bases)):
            first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
            found[node.name] = ModuleClass(node.name, first - 1, (node.end_lineno or first) - 1)
    return list(found.values())
