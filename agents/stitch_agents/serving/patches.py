"""Notices that a method or a function of traced code has been replaced. Dynamo's guards do not."""

import sys
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch._guards import TracingContext

from stitch_runtime.tracing.guards import Attribute, Entries, Guards, Place, class_dict

_IMPLICIT = {"forward", "__call__"}
_DYNAMOS = {"__init__", "__setstate__"}
"""It wraps these of `nn.Module` when it first traces."""
_NOTHING = SimpleNamespace()
"""For `Guards`, in place of a module whose own attributes count."""


def _is_function(value: object) -> bool:
    is_called = callable(value) and not isinstance(value, torch.nn.Module)
    return is_called or isinstance(value, property | classmethod)


@dataclass(frozen=True)
class Code:
    """The Python that a graph was traced from."""

    modules: frozenset[str] = frozenset()
    names: frozenset[str] = frozenset()

    @staticmethod
    def traced() -> "Code":
        """Of the frame that Dynamo has just traced."""
        codes = TracingContext.get_traced_code() or ()
        files = {code.co_filename for code in codes}
        loaded = ((k, getattr(module, "__dict__", {})) for k, module in [*sys.modules.items()])
        names = {name for code in codes for name in (code.co_name, *code.co_names)}
        modules = (name for name, variables in loaded if variables.get("__file__") in files)
        return Code(frozenset(modules), frozenset(names))

    def tables(self, model: torch.nn.Module) -> Iterator[Entries]:
        """Each class and Python module that can define what it calls, with those names as keys."""
        classes = {base for part in model.modules() for base in type(part).__mro__}
        names = (self.names | _IMPLICIT) - _DYNAMOS
        for module in self.modules | {kind.__module__ for kind in classes}:
            variables = dict[str, Any](getattr(sys.modules.get(module), "__dict__", {}))
            own = (each for each in variables.values() if issubclass(type(each), type))
            classes |= {
                kind for kind in own if module in self.modules and kind.__module__ == module
            }
            if keys := {name for name in names & variables.keys() if _is_function(variables[name])}:
                yield _table(f"{module}.", vars(sys.modules[module]), keys)
        methods = {
            n for kind in classes for n in names & vars(kind).keys() if _is_function(vars(kind)[n])
        }
        for kind in classes:
            yield _table(f"{kind.__qualname__}.", class_dict(kind), methods)

    def functions(self, model: torch.nn.Module) -> Iterator[tuple[str, FunctionType]]:
        for table in self.tables(model):
            found = table.saved.items()
            yield from ((table.name(k), each) for k, each in found if type(each) is FunctionType)


def _table(label: str, entries: dict[str, Any], keys: set[str]) -> Entries:
    table = Entries(label, entries)
    table.keys = keys
    table.saved = table.read()
    return table


class Patches:
    """Of all the graphs of one model."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = weakref.ref(model)  # Dynamo keeps each backend for good
        self._code = self._watched = Code()
        self._guards: Guards | None = None
        self._count = 0

    def add(self, code: Code) -> None:
        self._code = Code(self._code.modules | code.modules, self._code.names | code.names)

    def count(self) -> int:
        """Of the times that something was found replaced."""
        if self._guards and self._guards.change(_NOTHING):
            self._count, self._guards, self._watched = self._count + 1, None, Code()
        return self._count

    def watch(self) -> None:
        """After a call, since Dynamo patches things of its own while it traces."""
        if self._watched is not self._code and (model := self._model()) is not None:
            places: list[Place] = [*self._code.tables(model)]
            places += (Attribute(name, f, "__code__") for name, f in self._code.functions(model))
            self._guards, self._watched = Guards(_NOTHING, Entries("", {}), places, []), self._code
