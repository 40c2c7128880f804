"""Runs inside the user's program, and notes how it constructs and calls one class."""

import inspect
import json
import os
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from stitch_agents.jobs.settings import INPUTS_PREFIX
from stitch_agents.recording.records import Recording, Request, Site
from stitch_agents.recording.spelling import Arguments, Speller, UnspellableError
from stitch_runtime import trees
from stitch_runtime.requirements import autocast_state

MAX_CALLS = 256
"""Distinct ones. A number that changes in every call must not slow the program for good."""
_TEXT = '''"""How a real run built and called {name}. Recorded by Stitch, and yours to edit.

Tensors are random, and strings that the code does not name are empty.
Sizes that differ between the calls are set at run time.
"""

import torch

{imports}


def {function}():
    module = {construction}
{calls}
'''


@dataclass(frozen=True)
class _Form:
    """What the calls that one program serves have in common."""

    construction: str
    arguments: str
    wants_gradients: bool
    training: bool
    autocast: str | None


_Shapes = tuple[tuple[int, ...], ...]


def _telling(calls: Sequence[_Shapes]) -> list[_Shapes]:
    """The largest, which kernels are tuned for, and then only those that vary a further size."""
    first, *others = sorted(calls, key=lambda call: -sum(torch.Size(s).numel() for s in call))
    chosen, varying = [first], set[int]()
    for call in others:
        sizes = enumerate(zip(sum(first, ()), sum(call, ()), strict=True))
        if further := {axis for axis, (one, other) in sizes if one != other} - varying:
            chosen.append(call)
            varying |= further
    return chosen


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def _sites(module: torch.nn.Module) -> list[Site]:
    """Where the outermost module that is running has a name, innermost first."""
    frames = [frame for frame in _frames() if frame.f_code.co_filename != __file__]
    owners = (frame.f_locals.get("self") for frame in reversed(frames))
    model = next((owner for owner in owners if isinstance(owner, torch.nn.Module)), module)
    return [
        Site(os.path.realpath(frame.f_code.co_filename), frame.f_lineno, name)
        for frame in frames
        for name, value in [*frame.f_locals.items()]
        if value is model and name != "self"
    ]


class Recorder:
    def __init__(self, request: Request) -> None:
        self._request, self._lock = request, threading.RLock()
        self._made: dict[int, Arguments] = {}
        self._latest: dict[type, Arguments] = {}
        self._constructions: dict[int, str] = {}
        self._watched: set[type] = set()
        self._calls: dict[_Form, dict[_Shapes, str]] = {}
        self._sites: dict[_Form, list[Site]] = {}
        home = Path(request.file).resolve()
        self._speller = Speller(home, request.module, lambda module: self._made.get(id(module)))

    def install(self) -> None:
        def new(kind: type, /, *args: Any, **kwargs: Any) -> Any:
            module: Any = object.__new__(kind)
            given: Arguments = args, kwargs
            if sys._getframe(1).f_code.co_name == "__newobj__":  # a copy, as of a first layer
                given = self._latest.get(kind, given)
            self._made[id(module)] = self._latest[kind] = given
            weakref.finalize(module, self._made.pop, id(module), None)
            self._constructions.pop(id(module), None)
            if kind.__name__ == self._request.name:
                self._guarded(self._constructed, module)
            return module

        torch.nn.Module.__new__ = staticmethod(new)  # type: ignore[assignment, method-assign]

    def _guarded(self, note: Any, *arguments: Any) -> None:
        """Nothing that goes wrong here may reach the program."""
        with self._lock:
            try:
                note(*arguments)
            except UnspellableError as error:
                self._save(str(error))
            except Exception as error:
                self._save(f"{type(error).__name__}: {error}")

    def _constructed(self, module: torch.nn.Module) -> None:
        """At once, since a config may be changed for the next layer."""
        kind, home = type(module), os.path.realpath(self._request.file)
        generated = getattr(kind, "_stitch_class", None)
        original: Any = generated.original if generated else kind
        file = getattr(sys.modules.get(original.__module__), "__file__", None)
        if os.path.realpath(file or "") != home:
            return
        given = self._made[id(module)]
        self._constructions[id(module)] = self._speller.call(original, given, original.__name__)
        if original not in self._watched:
            self._watched.add(original)
            call = original.__call__

            def noting(instance: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
                if id(instance) in self._constructions:
                    self._guarded(self._called, instance, args, kwargs)
                return call(instance, *args, **kwargs)

            original.__call__ = noting

    def _called(self, module: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        tensors = [*trees.tensors_in((args, kwargs))]
        is_traced = any(type(t) not in (torch.Tensor, torch.nn.Parameter) for t in tensors)
        if is_traced or sum(map(len, self._calls.values())) >= MAX_CALLS:
            return

        def kind(value: Any) -> str:
            return f"{value.dtype} {value.ndim}" if torch.is_tensor(value) else type(value).__name__

        weights = [*module.parameters()]
        types = {weight.dtype for weight in weights if weight.is_floating_point()}
        cast = f".to({types.pop()})" if len(types) == 1 and torch.float32 not in types else ""
        wants = torch.is_grad_enabled() and any(t.requires_grad for t in (*weights, *tensors))
        autocast = autocast_state("cuda") or autocast_state("cpu")
        form = _Form(
            self._constructions[id(module)] + cast,
            repr(trees.spell((args, kwargs), kind)),
            wants,
            module.training and not wants,
            autocast[1] if autocast else None,
        )
        shapes = tuple(tuple(tensor.shape) for tensor in tensors)
        if shapes not in self._calls.get(form, ()):
            given = [self._speller.spell(args, "args")]
            given += [self._speller.spell(kwargs, "kwargs")] if kwargs else []
            self._calls.setdefault(form, {})[shapes] = ", ".join(given)
            self._sites.setdefault(form, _sites(module))
            self._save()

    def _recording(self) -> Recording:
        form = max(self._calls, key=lambda f: (not f.wants_gradients, len(self._calls[f])))
        name, calls = self._request.name, self._calls[form]
        lines = "\n".join(f"    yield module, {calls[shapes]}" for shapes in _telling([*calls]))
        text = _TEXT.format(
            name=name,
            imports="\n".join(self._speller.imports(form.construction + lines)),
            function=INPUTS_PREFIX + name,
            construction=form.construction,
            calls=lines,
        )
        others = len(self._calls) - 1
        return Recording(
            text, form.training, form.autocast, form.wants_gradients, others, self._sites[form]
        )

    def _save(self, problem: str = "") -> None:
        """After each news, since a program may end in any way. Each process has its own file."""
        recording = self._recording() if self._calls else Recording(problem=problem)
        path = Path(self._request.folder, f"{os.getpid()}.json")
        path.with_suffix(".partial").write_text(json.dumps(asdict(recording)))
        path.with_suffix(".partial").replace(path)
