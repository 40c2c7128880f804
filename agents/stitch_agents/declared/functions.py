"""Presents a function as a module, so that two functions are checked as two modules are.

Every process of a job loads its model from a file. So each function gets a small one, in the
cache, and findings about that file are moved back to the function.
"""

import ast
import inspect
from collections.abc import Callable
from typing import Any

import torch

from stitch_agents.jobs import JobError, Status, Target
from stitch_agents.models.under_test import load_file
from stitch_runtime import cache, support

_ADAPTER = """\
from stitch_agents.declared import functions
from stitch_agents.jobs import Target


class {name}(functions.as_module({function!r})):
    pass


def example():
    return {name}(), *functions.arguments({inputs!r})
"""


def adapter(function: Target, inputs: Target) -> Target:
    """A module class that calls the function. Its file's inputs function is `example`."""
    name = f"{function.name}_"
    text = _ADAPTER.format(name=name, function=function, inputs=inputs)
    path = cache.folder("adapters") / cache.digest(text) / f"{function.path.stem}_adapter.py"
    support.write_atomically({path: text.encode()})
    return Target(str(path), name)


def line_of(function: Target) -> int:
    try:
        statements = ast.parse(function.path.read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return 1
    return next((s.lineno for s in statements if getattr(s, "name", None) == function.name), 1)


def _find(function: Target) -> Callable[..., Any]:
    found: Callable[..., Any] | None = getattr(load_file(function.path), function.name or "", None)
    if not callable(found) or isinstance(found, type):
        message = f"{function.path.name} has no function {function.name}."
        raise JobError.of(Status.BAD_INPUT, "no-module", message, function.file)
    return found


def as_module(target: Target) -> type[torch.nn.Module]:
    function = _find(target)

    def forward(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    if inspect.isfunction(function):  # so that findings name its arguments
        own = inspect.Parameter("_module", inspect.Parameter.POSITIONAL_ONLY)
        parameters = [own, *inspect.signature(function).parameters.values()]
        forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return type("Function", (torch.nn.Module,), {"forward": forward})


def arguments(inputs: Target) -> tuple[tuple[Any, ...], dict[str, Any]]:
    match made := _find(inputs)():
        case (tuple() | list() as args, dict() as kwargs):
            return tuple(args), kwargs
        case tuple() | list():
            return tuple(made), {}
    return (made,), {}
