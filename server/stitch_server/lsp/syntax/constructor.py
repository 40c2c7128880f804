"""Guesses a module's constructor arguments, and follows them through `__init__`."""

import ast
import operator
import re
import textwrap
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from stitch_agents.jobs.files import module_name
from stitch_server.lsp.syntax.project import Located, Project

_GUESSES: tuple[tuple[str, object], ...] = (
    (r"shape$", (1,)),
    (r"resolution", (8, 8)),
    (r"^(use|is|has|with)_|bias|causal|affine|inplace|bidirectional", False),
    (r"drop|^p$", 0.0),
    (r"eps", 1e-5),
    (r"(^|_)min($|_val)", -1.0),
    (r"(^|_)max($|_val)|scale|alpha|beta|slope|temperature|constant|value$", 0.5),
    (r"head_?(dim|size)|d_head|dim_head", 16),
    (r"head", 4),
    (r"stride|dilation|groups|padding", 1),
    (r"kernel", 3),
    (r"vocab|tokens|num_embeddings", 1000),
    (r"class|label", 10),
    (r"(sizes|dims|widths|list)$", [64, 64]),
    (r"layer|pool|depth|blocks|ratio|expan|factor|mult|reduction", 2),
    (r"patch|window", 8),
    (r"im(g|age)_size", 32),
    (r"len|block_size|context|position", 128),
)
_BY_TYPE = {"bool": False, "float": 1.0, "str": "", "list": [64, 64], "tuple": (64, 64)}
_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}
WIDTH, COLOURS = 64, 3


def method(project: Project, located: Located, name: str) -> ast.FunctionDef | None:
    """The class's own, or else an inherited one. Raises `SyntaxError`."""
    for path, found in project.lineage(*located):
        lines = project.read(path).split("\n")[found.line : found.last_line + 1]
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(textwrap.dedent("\n".join(lines)))
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef) and node.name == name:
                return node
    return None


def parameters(function: ast.FunctionDef | None) -> list[tuple[ast.arg, ast.expr | None]]:
    """With their defaults, and without `self`."""
    if function is None:
        return []
    spec = function.args
    plain = [*spec.posonlyargs, *spec.args]
    defaults = [*[None] * (len(plain) - len(spec.defaults)), *spec.defaults, *spec.kw_defaults]
    return list(zip([*plain, *spec.kwonlyargs], defaults, strict=True))[1:]


def guess(name: str, annotation: ast.expr | None = None) -> Any:
    value = next((v for pattern, v in _GUESSES if re.search(pattern, name.lower())), WIDTH)
    kind = re.split(r"\W", ast.unparse(annotation).lower())[0] if annotation else ""
    kind = "list" if kind == "sequence" else kind
    if kind == type(value).__name__:
        return value
    return WIDTH if kind == "int" else _BY_TYPE.get(kind, value)


@dataclass
class Scope:
    """What the names in one `__init__` hold, as far as that is plain arithmetic."""

    values: dict[str, Any] = field(default_factory=dict)
    parts: dict[str, ast.expr] = field(default_factory=dict)
    """What each attribute and local was assigned, in order."""

    def evaluate(self, node: ast.expr | None) -> Any:
        """None where it is not known."""
        with suppress(TypeError, LookupError, ZeroDivisionError):
            match node:
                case ast.Constant(value):
                    return value
                case ast.Name() | ast.Attribute(ast.Name("self")):
                    return self.values[ast.unparse(node)]
                case ast.Attribute(owner, name):
                    return getattr(self.evaluate(owner), name, None)
                case ast.BinOp(left, op, right):
                    sides = self.evaluate(left), self.evaluate(right)
                    is_safe = isinstance(op, ast.Add) or all(type(s) is int for s in sides)
                    return _ARITHMETIC[type(op)](*sides) if is_safe else None
                case ast.List(items) | ast.Tuple(items):
                    return [self.evaluate(item) for item in items]
                case ast.Subscript(items, index):  # a loop's variable starts at 0
                    return self.evaluate(items)[self.evaluate(index) or 0]
        return None

    def run(self, constructor: ast.FunctionDef | None) -> None:
        for parameter, default in parameters(constructor):
            self.values.setdefault(parameter.arg, self.evaluate(default))
        nodes = ast.walk(constructor) if constructor else ()
        for node in sorted(nodes, key=lambda node: getattr(node, "lineno", 0)):
            match node:
                case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                    self.values.setdefault(ast.unparse(target), self.evaluate(value))
                    self.parts.setdefault(ast.unparse(target), value)
                case ast.Call(ast.Attribute(_, "append" | "add_module"), [*_, value]):
                    self.parts[f"line {node.lineno}"] = value


def _having(project: Project, path: Path, names: Sequence[str]) -> Located | str:
    """The class, in this file or beside it, that has a field for each name. Or else ""."""
    for file in (path, *sorted(path.parent.glob("*.py"))) if names else ():
        for found in project.outline(file).classes.values():
            if {*names} <= {*re.findall(r"(?m)^ {1,4}(\w+) *:", found.body)}:
                return file, found
    return ""


def _settings_object(
    project: Project, located: Located, parameter: ast.arg, imports: list[str]
) -> tuple[str, Any]:
    """An argument whose attributes are read, such as `config`. Adds the imports that it needs."""
    path, kind = located[0], parameter.annotation and ast.unparse(parameter.annotation).strip("'")
    code = "\n".join(found.body for found in project.outline(path).classes.values())
    names = re.findall(rf"\b{parameter.arg}\.(\w+)\b(?!\()", code)
    declared = project.resolve(path, kind) if kind else _having(project, path, names)
    if not isinstance(declared, str):
        if not kind and project.resolve(path, kind := declared[1].name) != declared:
            imports.append(f"from {module_name(declared[0])} import {kind}")
        fields = re.findall(r"(?m)^ {1,4}(\w+) *:[^=\n]+(?:= *([\w.-]+)?.*)?$", declared[1].body)
        values = {name: int(given) if given.isdigit() else guess(name) for name, given in fields}
        needed = re.findall(r"(?m)^ {1,4}(\w+) *:[^=\n]+$", declared[1].body)
        spelled = ", ".join(f"{name}={values[name]!r}" for name in needed)
        return f"{kind}({spelled})", SimpleNamespace(**values)
    imports.append("from types import SimpleNamespace")
    values = {name: guess(name) for name in names}
    spelled = ", ".join(f"{name}={value!r}" for name, value in values.items())
    return f"SimpleNamespace({spelled})", SimpleNamespace(**values)


def arguments(
    project: Project, located: Located, *, is_main: bool
) -> tuple[dict[str, str], list[str], Scope]:
    """Code for each argument that the constructor needs, its imports, and the scope they give."""
    imports: list[str] = []
    constructor, spelled, scope = method(project, located, "__init__"), {}, Scope()
    for parameter, default in parameters(constructor):
        name = parameter.arg
        if default is not None:
            continue
        if re.search(rf"\b{name}\.\w+\b(?!\()", located[1].body) or name in ("config", "cfg"):
            spelled[name], scope.values[name] = _settings_object(
                project, located, parameter, imports
            )
        else:
            takes_images = is_main and re.match("(in|input)_?ch", name)
            scope.values[name] = COLOURS if takes_images else guess(name, parameter.annotation)
            spelled[name] = repr(scope.values[name])
    scope.run(constructor)
    return spelled, [*dict.fromkeys(imports)], scope
