"""Finds every Python value that `forward` can have read, as it runs.

Code reaches a value only by the names that it holds, or hands to `getattr`. So, as each function is
entered, its names are followed from the module and from its globals, and whatever they lead to is
saved. That happens before the function runs, so the same copies show what `forward` changed, undo
it, and become the guards.
"""

import dataclasses
import dis
import functools
import gc
import logging
import os
import sys
import sysconfig
import threading
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from types import (
    CodeType,
    FrameType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import torch
from torch.utils import _pytree as pytree

from stitch_runtime.errors import NotCompiledError
from stitch_runtime.hooks import has_other_hooks
from stitch_runtime.paths import TABLES
from stitch_runtime.tracing import guards
from stitch_runtime.tracing.guards import Attribute, ClassEntries, Computed, Entries, Items, Place

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MODELLING = tuple(
    _TORCH + part for part in ("nn", "ao", "backends", "distributed", "distributions")
)
"""The parts of PyTorch that models are built of. The rest is machinery."""
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_MUTED = ("<frozen importlib", *(_STANDARD + name for name in ("logging", "warnings", "inspect")))
_LOOKUPS = {"__getattr__", "__getattribute__", "__getitem__"}
_CALL, _ASSIGN = torch.nn.Module._call_impl.__code__, torch.nn.Module.__setattr__.__code__
_MODULE_TABLES = [k for k, v in vars(torch.nn.Module()).items() if isinstance(v, dict | set)]
_IMMUTABLE_TYPE = 1 << 8
_CACHE: type = type(functools.cache(len))
_OPAQUE = (
    *guards.PLAIN,
    logging.Logger,
    torch._ops.OpOverloadPacket,
    dataclasses.Field,
)
_DESCRIPTORS = (property, staticmethod, classmethod, functools.partialmethod)
_WRAPPERS = (*_DESCRIPTORS, functools.partial, MethodType, MappingProxyType)
_thread = threading.local()


def is_tracing() -> bool:
    return getattr(_thread, "reads", None) is not None


def is_torch_code(code: CodeType) -> bool:
    return code.co_filename.startswith(_TORCH)


def users_place() -> tuple[str, int]:
    """The innermost file and line of `forward` that are outside PyTorch."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not Reads.run.__code__:
        if not frame.f_code.co_filename.startswith((_TORCH, _OURS, _STANDARD + "contextlib")):
            return frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return "", 0


def users_line() -> str:
    file, line = users_place()
    return file and f"{os.path.basename(file)}:{line}"


@functools.lru_cache(4096)
def _names(code: CodeType) -> tuple[set[str], set[str], set[str]]:
    """The attributes, globals and imports that it names. A string may name an attribute."""
    named: dict[str, set[str]] = defaultdict(set)
    for instruction in dis.get_instructions(code):
        if instruction.opcode in dis.hasname:
            named[instruction.opname.rpartition("_")[2]].add(instruction.argval)
    texts = (text for text in pytree.tree_leaves(code.co_consts) if isinstance(text, str))
    words = {word for text in texts for word in text.split(".") if word.isidentifier()}
    variables, imports = named.pop("GLOBAL", set()), named.get("NAME", set())
    return words.union(*named.values(), *(name.split(".") for name in imports)), variables, imports


def _noting(builtin: Callable[..., Any]) -> Callable[..., Any]:
    def look_up(owner: object, name: str, /, *rest: object) -> Any:
        if reads := getattr(_thread, "reads", None):
            reads.learn({name})
        return builtin(owner, name, *rest)

    return look_up


def _length(value: Any, /) -> Any:
    """Python's `len` would make a plain int of a run-time size."""
    return value.shape[0] if isinstance(value, torch.Tensor) and value.ndim else len(value)


_BUILTINS = {"getattr": _noting(getattr), "hasattr": _noting(hasattr), "len": _length}


class Reads:
    def __init__(self, root: torch.nn.Module) -> None:
        self.places: list[Place] = []
        self.objects: list[tuple[str, object]] = []
        """Those whose class could be changed, with their labels."""
        self.caches: list[Any] = []
        self.refusal: NotCompiledError | None = None
        self.assignments: dict[tuple[int, str], tuple[str, int]] = {}
        """Where each attribute was first assigned, by its module's id and its name."""
        self.tensors: Counter[int] = Counter()
        """In how many ways each can be reached, by its id."""
        self._used: dict[int, torch.nn.Module] = {}
        """The modules that have had a method called, if only to get a child."""
        self._at_last_index = (0, 0, 0)
        """How many places, objects and used modules there were by then."""
        self._paths = {id(module): path for path, module in root.named_modules()}
        self._root = root
        self._names = {"forward"}
        self._takers: set[type] = set()
        """The classes of the first arguments of code that takes a whole `__dict__`."""
        self._visited: dict[int, object] = {}
        self._waiting: dict[object, list[tuple[str, object]]] = defaultdict(list)
        """What becomes readable with a name, or when a function's code runs."""
        self._entered: set[tuple[CodeType, int]] = set()
        self.codes: set[CodeType] = set()
        self._entries: dict[int, Entries] = {}
        self._globals: dict[int, set[str]] = defaultdict(set)
        self._by_attribute: dict[int, type | None] = {}
        """The dicts of attributes, and for an instance's its class."""
        self._data: set[int] = set()
        self._imports: set[str] = set()
        self._shadowed: list[tuple[dict[str, Any], str]] = []
        self._muted: FrameType | None = None
        self.own = self._place("", vars(root))
        self._visit("", root)
        self._visit("Tensor", torch.Tensor)

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._visit("forward", function)
        watcher = sys.gettrace()
        _thread.reads, self._entered = self, set()
        sys.settrace(self._on_call)
        try:
            return function(*args, **kwargs)
        finally:
            sys.settrace(watcher)
            _thread.reads = self._muted = None
            while self._shadowed:
                variables, name = self._shadowed.pop()
                del variables[name]
            for name in self._imports:  # some were not loaded yet
                self._visit(name, sys.modules.get(name))

    def _on_call(self, frame: FrameType, *_: object) -> Any:
        code = frame.f_code
        if self._muted:
            return None
        if code.co_filename.startswith(_MUTED):
            self._muted, frame.f_trace_lines = frame, False
            return self._on_muted
        if (code, id(frame.f_globals)) not in self._entered:
            self._entered.add((code, id(frame.f_globals)))
            self._enter(frame)
        if code.co_varnames[:1] == ("self",) and id(frame.f_locals.get("self")) in self._paths:
            self._used[id(frame.f_locals["self"])] = frame.f_locals["self"]
        if code is _CALL and has_other_hooks(module := frame.f_locals["self"]):
            path = self._paths.get(id(module)) or type(module).__name__
            self.refusal = NotCompiledError(f"{path} has forward hooks")
            raise self.refusal  # before a hook can keep a fake tensor
        if code is _ASSIGN:
            attribute = id(frame.f_locals["self"]), frame.f_locals["name"]
            self.assignments.setdefault(attribute, users_place())
            self.learn({attribute[1]})
        is_lookup = code.co_name in _LOOKUPS and code.co_argcount == 2
        if is_lookup and isinstance(name := frame.f_locals.get(code.co_varnames[1]), str):
            self.learn({name})
        return None

    def _on_muted(self, frame: FrameType, event: str, _: object) -> Any:
        if event == "return":
            self._muted = None
        return self._on_muted

    def _enter(self, frame: FrameType) -> None:
        code, variables, file = frame.f_code, frame.f_globals, frame.f_code.co_filename
        if file.startswith(_OURS):
            return
        self.codes.add(code)
        self._release(code)
        if is_torch_code(code) and not file.startswith(_MODELLING):
            return
        attributes, named, imports = _names(code)
        place = self._place("the global ", variables)
        self._globals[id(variables)] |= named | (set(variables) if "globals" in named else set())
        self.learn(attributes | {code.co_name})
        for name in named & place.saved.keys():
            self._visit(name, place.saved[name])
        for name in imports:
            modules = {name, name.partition(".")[0], variables.get("__package__") or name}
            self._imports |= modules
            for module in modules:
                self._visit(module, sys.modules.get(module))
        if not is_torch_code(code):
            if "__dict__" in attributes or "vars" in named:
                self._takers.add(type(frame.f_locals.get(next(iter(code.co_varnames), ""))))
            for name in named & _BUILTINS.keys() - variables.keys():
                variables[name] = _BUILTINS[name]
                self._shadowed.append((variables, name))

    def learn(self, names: set[str]) -> None:
        for name in names - self._names:
            self._names.add(name)
            self._release(name)

    def _release(self, key: object) -> None:
        for label, value in self._waiting.pop(key, ()):
            self._visit(label, value)

    def _place(self, prefix: str, entries: dict[Any, Any], kind: type | None = None) -> Entries:
        if id(entries) not in self._entries:
            place = ClassEntries(prefix, entries, kind) if kind else Entries(prefix, entries)
            self._entries[id(entries)] = place
            self.places.append(place)
        return self._entries[id(entries)]

    def _visit(self, label: str, value: object) -> None:
        waiting = [(label, value)]
        while waiting:
            label, value = waiting.pop()
            if issubclass(type(value), torch.Tensor):
                self.tensors[id(value)] += 1
            if issubclass(type(value), _OPAQUE) or id(value) in self._visited:
                continue
            if type(value) is FunctionType and value.__code__ not in self.codes:
                self._waiting[value.__code__].append((label, value))
            else:
                self._visited[id(value)] = value
                waiting += self._parts(self._paths.get(id(value), label), value)

    def _parts(self, label: str, value: Any) -> Iterator[tuple[str, object]]:
        """Saves what can change in `value`, and yields what can be reached from it by now."""
        kind, prefix = type(value), f"{label}.".lstrip(".")
        if isinstance(value, Place):  # a slot, which has now been named
            self.places.append(value)
            yield label, value.saved[None]
        elif issubclass(kind, torch.Tensor):
            for name in list(vars(value)):
                yield from self._named(name, label, vars(value))
        elif kind is FunctionType:
            yield from self._function_parts(label, value)
        elif value is os.environ:
            self._place("the environment variable ", vars(value)["_data"])
        elif issubclass(kind, type):
            if not value.__flags__ & _IMMUTABLE_TYPE:
                (entries,) = gc.get_referents(vars(value))
                yield from self._attributes(self._place(f"{value.__name__}.", entries, value))
                yield from ((label, base) for base in value.__bases__)
        elif issubclass(kind, ModuleType):
            name = vars(value).get("__name__", "")
            if not name.startswith("torch.") or name.startswith("torch.nn"):
                yield from self._attributes(self._place(prefix, vars(value)))
        elif issubclass(kind, _WRAPPERS):
            yield from ((label, part) for part in gc.get_referents(value))
        elif kind is _CACHE:
            self.caches.append(value)
            yield label, value.__wrapped__
            yield from ((label, part) for part in pytree.tree_leaves(gc.get_referents(value)))
        elif kind is weakref.ref:
            yield label, value()
        elif kind is ContextVar:
            self.places.append(Computed(label, functools.partial(value.get, None)))
            yield label, value.get(None)
        elif value is not sys.modules:
            yield from self._object_parts(label, value)

    def _function_parts(self, label: str, function: FunctionType) -> Iterator[tuple[str, object]]:
        code = function.__code__
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        slots: list[tuple[str, object, str]] = [(n, cell, "cell_contents") for n, cell in cells]
        if not is_torch_code(code):  # a notebook's autoreload replaces these
            parts = ("__code__", "__defaults__", "__kwdefaults__")
            slots += [(label, function, name) for name in parts if getattr(function, name)]
        for slot in slots:
            with suppress(ValueError):  # an empty cell
                yield slot[0], Attribute(*slot)
        if vars(function):
            yield from self._attributes(self._place(f"{label}.", vars(function)))

    def _object_parts(self, label: str, value: Any) -> Iterator[tuple[str, object]]:
        kind, prefix = type(value), f"{label}.".lstrip(".")
        if issubclass(kind, dict):
            owner, _, name = label.rpartition(".")
            place = self._place(f"{owner}.".lstrip(".") if name in TABLES else prefix, value)
            self._data.add(id(value))
            yield from ((place.name(key), item) for key, item in place.saved.items())
        elif issubclass(kind, set):
            self.places.append(Items(label, value))
        elif issubclass(kind, list | deque | tuple):
            if not issubclass(kind, tuple):
                self.places.append(Items(label, value))
            yield from ((f"{prefix}{index}", item) for index, item in enumerate(value))
        elif hasattr(kind, "tobytes") and hasattr(kind, "__setitem__"):
            self.places.append(Computed(label, value.tobytes))
        if not kind.__flags__ & _IMMUTABLE_TYPE:
            yield label, kind
            if value is not self._root:
                self.objects.append((label, value))
            for name, member in (item for base in kind.__mro__ for item in vars(base).items()):
                if type(member) is MemberDescriptorType and not name.startswith("__"):
                    yield from self._named(
                        name, prefix + name, Attribute(prefix + name, value, name)
                    )
        has_attributes = kind.__dictoffset__ or issubclass(kind, threading.local)
        if has_attributes and (vars(value) or not kind.__flags__ & _IMMUTABLE_TYPE):
            yield from self._attributes(self._place(prefix, vars(value)), kind)

    def _attributes(self, place: Entries, kind: type | None = None) -> Iterator[tuple[str, object]]:
        self._by_attribute[id(place.owner)] = kind
        for name, value in place.saved.items():
            if type(value) is FunctionType and _is_special(name):
                yield place.name(name), value
            elif not issubclass(type(value), _OPAQUE):
                yield from self._named(name, place.name(name), value)

    def _named(self, name: str, label: str, value: object) -> Iterator[tuple[str, object]]:
        if name in self._names:
            yield label, value
        else:
            self._waiting[name].append((label, value))

    def _keys(self, place: Entries, attributes: set[str]) -> set[Any] | None:
        """Those that code can have read. None stands for all."""
        key = id(place.owner)
        kind = self._by_attribute.get(key)
        is_settings = kind is not None and not issubclass(kind, torch.nn.Module)
        if key in self._data or kind in self._takers or (self._takers and is_settings):
            return None
        if place.owner is vars(os.environ)["_data"]:
            return set(map(os.fsencode, attributes))
        if isinstance(place, ClassEntries):
            methods = (name for name, value in place.saved.items() if type(value) is FunctionType)
            return attributes | {*filter(_is_special, methods), *_LOOKUPS, "__call__"}
        named = self._globals.get(key)
        return (attributes | named if named else attributes) if key in self._by_attribute else named

    def note_indexing(self) -> None:
        self._at_last_index = len(self.places), len(self.objects), len(self._used)

    def before_indexing(self, more: list[Place]) -> tuple[list[Place], list[tuple[str, object]]]:
        """The places and objects that can have been read by the last indexing operator."""
        places, objects, used = self._at_last_index
        parents = [self._root, *list(self._used.values())[:used]]
        near = {id(part) for parent in parents for part in (parent, *parent.children())}
        far = [part for part in self._root.modules() if id(part) not in near]
        tables = (vars(part).get(name) for part in far for name in _MODULE_TABLES)
        unread = {*map(id, far), *map(id, map(vars, far)), *map(id, tables)}
        return (
            [p for p in (*self.places[:places], *more) if id(p.owner) not in unread],
            [entry for entry in self.objects[:objects] if id(entry[1]) not in unread],
        )

    def changes(self) -> dict[tuple[Place, Any], Any]:
        """The new value of all that has changed. What no code named is another thread's work."""
        for place in self._entries.values():
            place.keys = self._keys(place, self._names)
        places = (place for place in self.places if not isinstance(place, Computed))
        return {(place, key): new for place in places for key, new in place.changes().items()}

    def narrow(self, ignored: list[tuple[Place, Any]]) -> None:
        """Let go of the values that will not be guarded."""
        for place, key in ignored:
            if isinstance(place, Entries):
                place.ignored.add(key)
            else:
                place.is_guarded = False
        for place in self._entries.values():
            place.saved = place.counted(place.saved)


def _is_special(name: object) -> bool:
    """Python calls such a method without naming it."""
    return str(name).startswith("__")
