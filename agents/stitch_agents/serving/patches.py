"""Notices changes to Python that Dynamo's guards take for granted.

Those are a method or a function that is replaced, and a name that was missing and now is not: an
environment variable, or an attribute or key whose absence `forward` caught.
"""

import dis
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

import torch
from torch._guards import TracingContext
from torch.utils import _pytree as pytree

from stitch_agents.serving.guards import function_in, portraits
from stitch_agents.serving.memos import Memos
from stitch_compiler.frontends.origins import is_users_file
from stitch_runtime.tracing.guards import Attribute, Entries, Guards, Place, class_dict

_IMPLICIT = {"forward", "__call__"}
_DYNAMOS = {"__init__", "__setstate__"}
"""It wraps these of `nn.Module` when it first traces."""
_NOTHING = SimpleNamespace()
"""For `Guards`, in place of a module whose own attributes count."""
_ENVIRONMENT: dict[bytes, bytes] = vars(os.environ)["_data"]


def _is_function(value: object) -> bool:
    is_called = callable(value) and not isinstance(value, torch.nn.Module)
    return is_called or isinstance(value, property | classmethod)


def _catches(code: CodeType) -> bool:
    """Whether it has a `try` or a `with`."""
    return any(each.opname == "PUSH_EXC_INFO" for each in dis.get_instructions(code))


def _functions(tables: Iterable[Entries]) -> Iterator[tuple[str, FunctionType]]:
    for table in tables:
        found = ((table.name(key), function_in(each)) for key, each in table.saved.items())
        yield from ((name, function) for name, function in found if function)


@dataclass(frozen=True)
class Code:
    """The Python that a graph was traced from."""

    modules: frozenset[str] = frozenset()
    names: frozenset[str] = frozenset()
    variables: frozenset[bytes] = frozenset()
    """All that it may have looked for in the environment."""
    tried: frozenset[str] = frozenset()
    """The attributes and keys that the user's code names where it catches exceptions."""

    @staticmethod
    def traced() -> "Code":
        """Of the frame that Dynamo has just traced."""

        def texts(code: CodeType) -> Iterator[str]:
            constants = pytree.tree_leaves(code.co_consts)
            return (each for each in constants if isinstance(each, str) and each.isidentifier())

        codes = {*(TracingContext.get_traced_code() or ())}
        loaded = {k: getattr(m, "__dict__", {}).get("__file__") for k, m in [*sys.modules.items()]}
        files = {code.co_filename for code in codes}
        modules = {name for name, file in loaded.items() if file in files}
        modules |= {"__main__"} if files.difference(loaded.values()) else set()  # a notebook's
        names = {name for code in codes for name in (code.co_name, *code.co_names)}
        asking = codes if names & {"environ", "getenv"} else ()
        catching = (code for code in codes if is_users_file(code.co_filename) and _catches(code))
        return Code(
            frozenset(modules),
            frozenset(names),
            frozenset(os.fsencode(text) for code in asking for text in texts(code)),
            frozenset(name for code in catching for name in (*code.co_names, *texts(code))),
        )

    def __or__(self, other: "Code") -> "Code":
        return Code(**{name: own | vars(other)[name] for name, own in vars(self).items()})

    def _definitions(self, model: torch.nn.Module) -> Iterator[Entries]:
        """Each class and Python module that can define what it calls, with those names as keys."""
        classes = {base for part in model.modules() for base in type(part).__mro__}
        names = self.names | _IMPLICIT

        def functions_in(entries: dict[str, Any]) -> set[str]:
            return {name for name in names & entries.keys() if _is_function(entries[name])}

        for module in self.modules | {kind.__module__ for kind in classes}:
            variables: dict[str, Any] = getattr(sys.modules.get(module), "__dict__", {})
            if module in self.modules:
                own = (each for each in [*variables.values()] if issubclass(type(each), type))
                classes |= {kind for kind in own if kind.__module__ == module}
            if keys := functions_in(variables):
                yield Entries(f"{module}.", variables, keys)
        methods = {name for kind in classes for name in functions_in(class_dict(kind))}
        for kind in classes:
            keys = methods - _DYNAMOS if kind is torch.nn.Module else methods
            yield Entries(f"{kind.__qualname__}.", class_dict(kind), keys)

    def _absences(self, model: torch.nn.Module) -> Iterator[Entries]:
        if unset := {name for name in self.variables if name not in _ENVIRONMENT}:
            yield Entries("the environment variable ", _ENVIRONMENT, unset)
        for path, part in model.named_modules() if self.tried else ():
            for name, value in {"": part, **vars(part)}.items():
                entries = value if isinstance(value, dict) else getattr(value, "__dict__", None)
                if isinstance(entries, dict):
                    yield Entries(f"{path}.{name}.", entries, {*self.tried.difference(entries)})

    def places(self, model: torch.nn.Module) -> list[Place]:
        tables = [*self._definitions(model)]
        codes = (Attribute(name, each, "__code__") for name, each in _functions(tables))
        return [*tables, *self._absences(model), *codes]

    def state(self, model: torch.nn.Module) -> list[str]:
        """Of those places, in words that are the same in every process."""
        absent = (table.name(key) for table in self._absences(model) for key in table.keys or ())
        return [*portraits(_functions(self._definitions(model))), *sorted(absent)]


class Patches:
    """Of all the graphs of one model."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self.memos = Memos(model)
        self._code = self._watched = Code()
        self._guards: Guards | None = None
        self._count = 0

    def add(self, code: Code) -> None:
        self._code |= code

    def count(self) -> int:
        """Of the times that something was found changed."""
        if self._guards and self._guards.change(_NOTHING):
            self._count, self._guards, self._watched = self._count + 1, None, Code()
            self.memos.note_change()
        return self._count

    def watch(self) -> None:
        """After a call, since Dynamo patches things of its own while it traces."""
        if self._watched is not self._code:
            places = [*self._code.places(self._model), *self.memos.places]
            self._guards = Guards(_NOTHING, Entries("", {}), places, [])
            self._watched = self._code
