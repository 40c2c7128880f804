"""Keeps Dynamo's traces of whole calls, to run them without Dynamo, and in later processes too.

Tracing takes a second for each layer of a decoder. A trace is the Python that Dynamo wrote around
a graph, with its guards. A stored one is used only if `guards.py` finds the call to be as it was,
the files of the code that was traced are unchanged, and its first result is eager PyTorch's.
"""

import builtins
import importlib
import io
import marshal
import pickle
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from types import CodeType, EllipsisType, FunctionType, ModuleType, NoneType, SimpleNamespace
from typing import Any

import torch
from torch import fx
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import Source, TracingContext
from torch.utils import _pytree as pytree

from stitch_agents.serving.backend import Backend, Facts, Graph
from stitch_agents.serving.guards import Built, Guards, Scope
from stitch_agents.serving.store import version
from stitch_compiler.frontends.origins import is_torch_file
from stitch_runtime import cache, support
from stitch_runtime.errors import StitchError

MAX_STORED = 16
"""For one form of call. The oldest make room."""
_OURS = "_allows_graph_breaks"
"""A constant result, which is False in every trace of a whole call."""
_PLAIN = (int, float, str, bytes, slice, type, CodeType, EllipsisType, NoneType)
_CONSTANTS = (*_PLAIN, torch.dtype, torch.device, torch.Size)
_UTILITIES = SimpleNamespace(**vars(torch._dynamo.utils) | {"call_size": torch.Tensor.size})
"""Dynamo's own hides each read of a size from itself, which takes ten times as long."""


@dataclass(frozen=True)
class _Stored:
    code: CodeType
    names: Scope
    """Its globals and those of its guards, but for the graph."""
    graph_name: str
    facts: Facts
    guards: Guards
    files: list[str]


@dataclass(eq=False)
class Trace:
    stored: _Stored
    graph: Graph
    guards: Built
    function: Callable[..., Any]
    _argument_guards: Built | None = None

    @staticmethod
    def of(stored: _Stored, graph: Graph, scope: Scope) -> "Trace":
        names = stored.names | {stored.graph_name: graph.run, "__builtins__": builtins}
        guards = stored.guards.build(stored.code, scope, names)
        quick = {name: _UTILITIES for name, each in names.items() if each is torch._dynamo.utils}
        return Trace(stored, graph, guards, FunctionType(stored.code, names | quick))

    def holds_for_arguments(self, scope: Scope) -> bool:
        """Where the module and the globals are known to be as they were when it last held."""
        if self._argument_guards is not None:
            return bool(self._argument_guards.check(scope))
        if holds := bool(self.guards.check(scope)):  # guards take their values from this call
            self._argument_guards = self.guards
            with suppress(Exception):
                stored = self.stored
                few = stored.guards.of_arguments()
                self._argument_guards = few.build(stored.code, scope, stored.names)
        return holds

    def digest(self, module: torch.nn.Module) -> str:
        texts = (Path(file).read_bytes() for file in self.stored.files if Path(file).is_file())
        return cache.digest(self.guards.digest(), *texts, *self.stored.facts.code.state(module))


def _code(marshalled: bytes, constants: tuple[object, ...]) -> CodeType:
    code: CodeType = marshal.loads(marshalled)
    return code.replace(co_consts=constants)


def _function(code: CodeType, names: Scope) -> FunctionType:
    return FunctionType(code, names | {"__builtins__": builtins})


class _Pickler(pickle.Pickler):
    """Also takes modules, code, and the functions that the frontend has generated."""

    def persistent_id(self, value: object) -> str | None:
        return "builtins" if value is vars(builtins) else None

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, ModuleType):
            return importlib.import_module, (value.__name__,)
        if isinstance(value, CodeType):
            if not all(
                isinstance(each, _CONSTANTS) for each in pytree.tree_leaves(value.co_consts)
            ):
                raise pickle.PicklingError("it knows an object by its identity")
            return _code, (marshal.dumps(value.replace(co_consts=())), value.co_consts)
        if isinstance(value, Source):  # not all of these can be rebuilt as they ask to be
            return type(value), tuple(getattr(value, f.name) for f in fields(value) if f.init)
        if isinstance(value, FunctionType) and value.__module__ in (None, "builtins"):
            return _function, (value.__code__, _globals_of(value.__code__, value.__globals__))
        if isinstance(value, torch.Tensor | torch.nn.Module):
            raise pickle.PicklingError("a trace holds no values")
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, _: object) -> object:
        return vars(builtins)


def _globals_of(code: CodeType, names: Scope) -> Scope:
    return {name: names[name] for name in code.co_names if name in names}


def _form(value: object) -> object:
    """What tells most signatures apart at a glance."""
    if isinstance(value, torch.Tensor):
        return value.dtype, [size == 1 for size in value.shape]
    if isinstance(value, dict):
        return [(str(key), _form(each)) for key, each in value.items()]
    return [*map(_form, value)] if isinstance(value, list | tuple) else type(value).__qualname__


class Traces:
    """Those of one module. All that goes wrong here only means that Dynamo is asked."""

    def __init__(self, module: torch.nn.Module, backend: Backend, call: FunctionType) -> None:
        """`call` takes the module and its arguments, and has code and globals of its own."""
        self._module, self._backend, self._call = module, backend, call
        self._on_guards: Callable[[], None] = lambda: None
        self._origins: dict[Graph, tuple[Guards, str, list[str]]] = {}
        """Until it is adopted: its guards, Dynamo's name for it, and the files that were traced."""
        self._traces: list[Trace] = []
        """The last to be used first."""
        self._untried: dict[Path, dict[str, _Stored]] = {}

    @cached_property
    def through_dynamo(self) -> Callable[..., Any]:
        """Making it takes a second of imports, which stored traces do without."""
        weak = weakref.proxy(self)  # Dynamo keeps each backend for good, and would keep the model
        optimize: Callable[..., Callable[..., Any]] = torch._dynamo.optimize(
            lambda traced, inputs: weak._compile(traced, inputs),
            nopython=True,
            dynamic=True,
            guard_export_fn=lambda _: weak._on_guards(),
        )
        return optimize(self._call)

    def _compile(self, traced: fx.GraphModule, inputs: Any) -> Callable[..., Any]:
        run: Any = self._backend(traced, inputs)
        output = InstructionTranslator.current_tx().output
        every = {code.co_filename for code in TracingContext.get_traced_code() or ()}
        files = sorted(file for file in every if not is_torch_file(file))

        def on_guards() -> None:
            """They are complete only now, and Dynamo is about to drop them."""
            self._on_guards = lambda: None
            with suppress(Exception):
                self._origins[run.__self__] = Guards.of(output), traced.meta["backend_id"], files

        self._on_guards = on_guards
        return run  # type: ignore[no-any-return]

    def find(self, scope: Scope) -> Trace | None:
        for trace in self._traces:
            if trace.guards.check(scope):
                if trace is not self._traces[0]:
                    self.add(trace)
                return trace
        return None

    def add(self, trace: Trace) -> None:
        self._traces = [trace, *(other for other in self._traces if other is not trace)]

    def discard(self, graph: Graph) -> None:
        self._traces = [trace for trace in self._traces if trace.graph is not graph]

    def adopt(self, graph: Graph, scope: Scope) -> Trace | None:
        """The trace that Dynamo has just made, for a call that has not run yet."""
        with suppress(Exception):
            (guards, name, files), every = self._origins.pop(graph), self._call.__globals__
            entries = torch._dynamo.eval_frame._debug_get_cache_entry_list(self._call.__code__)
            (entry,) = (entry for entry in entries if name in entry.code.co_names)
            names = _globals_of(entry.code, every) | {n: every[n] for n in guards.global_names()}
            del names[name]
            stored = _Stored(entry.code, names, name, graph.facts, guards, files)
            trace = Trace.of(stored, graph, scope)
            counts = {len(each.guard_manager.code_parts) for each in (entry, trace.guards)}
            if len(counts) == 1 and trace.guards.check(scope):
                self.add(trace)
                return trace
        return None

    @cached_property
    def _key(self) -> str:
        weights = [(t.dtype, *t.shape) for t in self._module.parameters()]
        return cache.digest(sys.version, type(self._module).__qualname__, repr(weights))

    def _folder(self, scope: Scope) -> Path:
        form = repr(_form((scope["args"], scope["kwargs"])))
        return cache.folder("traces") / version() / cache.digest(self._key, form)[:16]

    def save(self, trace: Trace, scope: Scope) -> None:
        """Not if it knows a global object by its identity alone, or took a result for constant."""
        if (patches := self._backend.patches and self._backend.patches()) and patches.memos.places:
            return  # a later process would not watch those
        known = (ModuleType, type, FunctionType)
        values = (value for name, value in trace.stored.names.items() if _OURS not in name)
        if all(isinstance(value, known) or value is vars(builtins) for value in values):
            with suppress(Exception):
                _Pickler(data := io.BytesIO()).dump(trace.stored)
                (folder := self._folder(scope)).mkdir(parents=True, exist_ok=True)
                support.write_atomically(
                    {folder / f"{trace.digest(self._module)}.pickle": data.getvalue()}
                )
                for old in _newest_first(folder)[MAX_STORED:]:
                    old.unlink()

    def load(self, scope: Scope) -> Trace | None:
        """A stored one that holds for this call. Each is built at most once."""
        try:
            folder = self._folder(scope)
        except (OSError, StitchError):
            return None
        if folder not in self._untried:
            self._untried[folder] = dict(_read(folder))
        for digest, stored in [*self._untried[folder].items()]:
            with suppress(Exception):
                if stored.guards.suits_sizes(scope, stored.names):
                    del self._untried[folder][digest]
                    trace = Trace.of(stored, Graph(stored.facts, self._backend), scope)
                    if trace.guards.check(scope) and trace.digest(self._module) == digest:
                        self.add(trace)
                        return trace
        return None


def _newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.pickle"), key=lambda file: -file.stat().st_mtime)


def _read(folder: Path) -> Iterator[tuple[str, _Stored]]:
    with suppress(OSError):
        for file in _newest_first(folder):
            with suppress(Exception):
                yield file.stem, _Unpickler(io.BytesIO(file.read_bytes())).load()
