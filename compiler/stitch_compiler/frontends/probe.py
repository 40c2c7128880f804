"""Runs `forward` on fake tensors, to learn what `torch.export` does not report.

That is which Python values it reads, whether it changes any, and whether it does the same at sizes
0 and 1, which export assumes away.
"""

import inspect
import traceback
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from stitch_compiler.errors import CaptureError
from stitch_compiler.frontends.origins import user_frame
from stitch_compiler.frontends.substitutes import tracing
from stitch_runtime import baked, hooks, trees

_MODULE_INTERNALS = set(vars(torch.nn.Module())) | set(dir(torch.nn.Module))


@dataclass(frozen=True)
class Probe:
    reads: dict[int, dict[str, None]]
    """For each module that ran, by its id, the attributes read from it."""
    calls: list[tuple[object, ...]]
    """Each torch function called, with its float arguments and the ranks of its results."""
    shapes: list[list[int]]
    """Of the tensors returned."""
    rebound: list[str]
    """The paths of the module's tensors that it replaces by others."""


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        self.calls: list[tuple[object, ...]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        ranks = [t.ndim for t in pytree.tree_leaves(result) if isinstance(t, torch.Tensor)]
        if ranks:
            floats = [repr(x) for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, float)]
            self.calls.append((getattr(func, "__name__", ""), floats, ranks))
        return result


@contextmanager
def _noting_reads(reads: dict[int, dict[str, None]]) -> Iterator[None]:
    def note(self: torch.nn.Module, name: str) -> Any:
        reads[id(self)][name] = None
        return object.__getattribute__(self, name)

    torch.nn.Module.__getattribute__ = note  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        del torch.nn.Module.__getattribute__


@contextmanager
def _noting_assignments(root: torch.nn.Module) -> Iterator[dict[str, tuple[str, int] | None]]:
    """Yields the user's line that first assigns each attribute, by its path."""
    paths, assign = {id(m): path for path, m in root.named_modules()}, torch.nn.Module.__setattr__
    places: dict[str, tuple[str, int] | None] = {}

    def note(self: torch.nn.Module, name: str, value: Any) -> None:
        if id(self) in paths:
            stack = traceback.walk_stack(inspect.currentframe())
            frames = [(frame.f_code.co_filename, n) for frame, n in stack]
            places.setdefault(f"{paths[id(self)]}.{name}".lstrip("."), user_frame(frames[::-1]))
        assign(self, name, value)

    with mock.patch.object(torch.nn.Module, "__setattr__", note):
        yield places


def _is_torch_detail(module: torch.nn.Module, name: str) -> bool:
    return name.startswith("_") and type(module).__module__.startswith("torch.")


@contextmanager
def _faked(root: torch.nn.Module, mode: FakeTensorMode, rebound: list[str]) -> Iterator[None]:
    """Swap in fake tensors. Then restore everything, and refuse state other than tensors."""
    modules = list(root.named_modules())
    tables: list[Any] = [t for _, m in modules for t in (vars(m), m._parameters, m._buffers)]
    tables += [
        value
        for _, module in modules
        for name, value in vars(module).items()
        if type(value) in (list, dict) and name not in _MODULE_INTERNALS
    ]
    saved = [table.copy() for table in tables]
    for table in tables:
        for key, value in list(table.items() if isinstance(table, dict) else enumerate(table)):
            if isinstance(value, torch.Tensor):
                table[key] = mode.from_tensor(value, static_shapes=True)

    def attributes() -> dict[str, Any]:
        return {
            f"{path}.{name}".lstrip("."): value
            for path, module in modules
            for name, value in (vars(module) | module._buffers).items()
            if name not in _MODULE_INTERNALS and not _is_torch_detail(module, name)
        }

    def state(value: object) -> object:
        if isinstance(value, torch.Tensor):
            return value.shape, value.dtype
        tensors = [id(t) for t in pytree.tree_leaves(value) if isinstance(t, torch.Tensor)]
        return baked.describe(value), tensors

    old, _alive = attributes(), [table.copy() for table in tables]
    before = {name: state(value) for name, value in old.items()}
    try:
        with _noting_assignments(root) as places:
            yield
        changed = [name for name, value in attributes().items() if before.get(name) != state(value)]
        rebound += (
            k for k, v in attributes().items() if torch.is_tensor(v) and v is not old.get(k)
        )
    finally:
        for table, contents in zip(tables, saved, strict=True):
            table.clear()
            (table.update if isinstance(table, dict) else table.extend)(contents)
    if changed:
        raise CaptureError(
            f"forward assigns self.{changed[0]}, which a CUDA program cannot do. "
            "Keep state in a tensor of fixed size, fill a cache in __init__, or return the value.",
            *places.get(changed[0]) or (),
        )


def probe(module: torch.nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Probe:
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    args, kwargs = pytree.tree_map_only(torch.Tensor, mode.from_tensor, (args, dict(kwargs)))
    reads: dict[int, dict[str, None]] = defaultdict(dict)
    recorder = _Recorder()
    rebound: list[str] = []
    with tracing(module), _faked(module, mode, rebound), mode, recorder, _noting_reads(reads):
        result = module.forward(*args, **kwargs)
    trees.register_dataclasses(result)
    tensors = [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]
    return Probe(dict(reads), recorder.calls, [list(tensor.shape) for tensor in tensors], rebound)


def _settings(name: str, value: object, depth: int = 2) -> Iterator[tuple[str, str]]:
    """The value, and the plain attributes of an object such as a configuration."""
    yield name, baked.describe(value)
    if depth and not (callable(value) or inspect.ismodule(value) or baked.is_plain(value)):
        for key, item in getattr(value, "__dict__", {}).items():
            if not key.startswith("_") and "." not in key:
                yield from _settings(f"{name}.{key}", item, depth - 1)


def baked_values(module: torch.nn.Module, reads: Mapping[str, None]) -> dict[str, str]:
    """What `forward` read from this module, other than tensors, submodules and methods."""
    values = {hooks.KEY: hooks.describe(module)} if hooks.derived_weights(module) else {}
    for name in sorted(reads):
        if name == "_modules":
            values[name] = str(len(module._modules))
        elif name == "training" or not (
            name in _MODULE_INTERNALS or _is_torch_detail(module, name)
        ):
            value = baked.resolve(module, name)
            is_method = name not in vars(module) and hasattr(value, "__get__")
            if not (is_method or isinstance(value, torch.Tensor | torch.nn.Module)):
                values.update(_settings(name, value))
    return values


def baked_globals(module: torch.nn.Module) -> dict[str, str]:
    """The plain global variables named by the module's methods, or by functions that they name."""
    variables = baked.namespace(module)
    if variables.get("__name__", "").startswith("torch."):
        return {}
    waiting: list[object] = [
        member
        for kind in type(module).__mro__
        for name, member in vars(kind).items()
        if name != "__init__"
    ]
    names: set[str] = set()
    while waiting:
        item = waiting.pop()
        if inspect.isfunction(item) and inspect.unwrap(item).__globals__ is variables:
            waiting.append(inspect.unwrap(item).__code__)
        elif isinstance(item, CodeType):
            new = (set(item.co_names) & variables.keys()) - names
            names |= new
            waiting += [*item.co_consts, *(variables[name] for name in new)]
    plain = (name for name in sorted(names) if baked.is_plain(variables[name]))
    return {name: baked.describe(variables[name]) for name in plain if not name.startswith("__")}
