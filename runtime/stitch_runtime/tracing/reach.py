"""Saves every Python value that can be reached from a module by a growing set of names."""

import ctypes
import dataclasses
import functools
import gc
import inspect
import logging
import operator
import os
import re
import sys
import threading
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from contextvars import ContextVar
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import torch
from torch.utils import _pytree as pytree

from stitch_runtime.paths import TABLES
from stitch_runtime.subclasses import is_wrapper
from stitch_runtime.tracing import guards
from stitch_runtime.tracing.guards import (
    Attribute,
    Cached,
    ClassEntries,
    Computed,
    Entries,
    Items,
    Place,
)
from stitch_runtime.tracing.switches import guard_of, is_getter

TORCH = os.path.dirname(torch.__file__) + os.sep
LOOKUPS = {"__getattr__", "__getattribute__", "__getitem__"}
_VARIADIC = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_IMMUTABLE_TYPE = 1 << 8
_CACHE: type = type(functools.cache(len))
_OPAQUE = (
    *guards.PLAIN,
    logging.Logger,
    torch._ops.OpOverloadPacket,
    dataclasses.Field,
)
_BUFFERS = (bytearray, ctypes._SimpleCData, ctypes.Array, ctypes.Structure)
_FUNCTIONAL = ("torch.nn", "torch.special", "torch.linalg", "torch.fft")
_OPERATORS = {
    name
    for kind in (torch.Tensor, int, list)
    for name in dir(kind)
    if name.startswith("__") and callable(getattr(kind, name))
}
"""Python calls these methods without naming them, so a new one counts."""
_DESCRIPTORS = (property, staticmethod, classmethod, functools.partialmethod)
_WRAPPERS = (*_DESCRIPTORS, functools.partial, MethodType, MappingProxyType)


def is_torch_code(code: CodeType) -> bool:
    return code.co_filename.startswith(TORCH)


def file_of(function: Any) -> str:
    """Behind any decorators. Empty for one that is not written in Python."""
    return getattr(getattr(inspect.unwrap(function), "__code__", None), "co_filename", "")


class Reach:
    def __init__(self, root: torch.nn.Module) -> None:
        self.places: list[Place] = []
        self.objects: list[tuple[str, object]] = []
        """Those whose class could be changed, with their labels."""
        self.caches: list[Any] = []
        self.getters: list[Any] = []
        self.tensors: Counter[int] = Counter()
        """In how many ways each can be reached, by its id."""
        self.codes: set[CodeType] = set()
        """What has run."""
        self._root = root
        self._paths = {id(module): path for path, module in root.named_modules()}
        self._names = {"forward"}
        self._subscripted: set[str] = set()
        """The names that are used as in `name["key"]`."""
        self._wholes: set[str] = set()
        """Those that are used in any other way."""
        self._takers: set[type] = set()
        """The classes of the first arguments of code that takes a whole `__dict__`."""
        self._visited: dict[int, object] = {}
        self._waiting: dict[object, list[tuple[str, object]]] = defaultdict(list)
        """What becomes readable with a name, or when a function's code runs."""
        self._entries: dict[int, Entries] = {}
        self._globals: dict[int, set[str]] = defaultdict(set)
        self._by_attribute: dict[int, type | None] = {}
        """The dicts of attributes, and for an instance's its class."""
        self._data: dict[int, set[str]] = defaultdict(set)
        """The other dicts, with the labels under which each was found."""
        self.own = self._place("", vars(root))
        self._visit("", root)
        self._visit("Tensor", torch.Tensor)

    def learn(self, names: set[str], wholes: set[str] | None = None) -> None:
        self._wholes |= names if wholes is None else wholes
        for name in names - self._names:
            self._names.add(name)
            self._release(name)

    def reach(self, kind: type) -> None:
        self._visit(kind.__name__, kind)

    def has_reached(self, value: object) -> bool:
        return id(value) in self._visited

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
            elif issubclass(type(value), dict):
                self._data[id(value)].add(label)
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
        if kind in weakref.ProxyTypes:
            with suppress(ReferenceError, AttributeError):
                yield label, value.__repr__.__self__
        elif isinstance(value, Place):  # a slot, which has now been named
            self.places.append(value)
            yield label, value.saved[None]
        elif issubclass(kind, torch.Tensor) and is_wrapper(value):
            self.places.append(Attribute(label, value, "__dict__"))  # which `to` exchanges
            yield from self._object_parts(label, value)
        elif issubclass(kind, torch.Tensor):
            for name in list(vars(value)):
                yield from self._named(name, label, vars(value))
        elif kind is FunctionType:
            yield from self._function_parts(label, value)
        elif value is os.environ:
            self._place("the environment variable ", vars(value)["_data"])
        elif issubclass(kind, type):
            if not value.__flags__ & _IMMUTABLE_TYPE:
                entries = guards.class_dict(value)
                yield from self._attributes(self._place(f"{value.__name__}.", entries, value))
                self.places.append(Attribute(f"{value.__name__}.__bases__", value, "__bases__"))
                yield from ((label, base) for base in value.__bases__)
        elif issubclass(kind, ModuleType):
            name = vars(value).get("__name__", "")
            if not name.startswith("torch.") or name.startswith(_FUNCTIONAL):
                yield from self._attributes(self._place(prefix, vars(value)))
        elif issubclass(kind, _WRAPPERS):
            yield from ((label, part) for part in gc.get_referents(value))
        elif kind is _CACHE:
            self.caches.append(value)
            yield label, value.__wrapped__
            yield from ((label, part) for part in pytree.tree_leaves(gc.get_referents(value)))
        elif is_getter(value):
            self.getters.append(value)
        elif kind is BuiltinMethodType and not isinstance(value.__self__, ModuleType):
            yield label, value.__self__
        elif kind in (operator.attrgetter, operator.methodcaller):
            self.learn(set(re.findall(r"\w+", repr(value))))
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
            yield from ((place.name(key), item) for key, item in place.saved.items())
            yield from _members(label, place.saved)
        elif issubclass(kind, set | frozenset):
            if issubclass(kind, set):
                self.places.append(Items(label, value))
            yield from _members(label, value)
        elif issubclass(kind, list | deque | tuple):
            if not issubclass(kind, tuple):
                self.places.append(Items(label, value))
            yield from ((f"{prefix}{index}", item) for index, item in enumerate(value))
        elif hasattr(kind, "tobytes") and hasattr(kind, "__setitem__"):
            self.places.append(Computed(label, value.tobytes))
            if getattr(getattr(value, "dtype", None), "hasobject", False):
                yield from ((label, item) for item in value.flat)
        elif issubclass(kind, _BUFFERS):
            self.places.append(Computed(label, functools.partial(bytes, value)))
        if not kind.__flags__ & _IMMUTABLE_TYPE:
            yield label, kind
            if value is not self._root:
                self.objects.append((label, value))
            for name, member in (item for base in kind.__mro__ for item in vars(base).items()):
                if type(member) is MemberDescriptorType and not name.startswith("__"):
                    yield from self._named(
                        name, prefix + name, Attribute(prefix + name, value, name)
                    )
        attributes = None
        if kind.__dictoffset__ or issubclass(kind, threading.local):
            with suppress(TypeError):  # Python 3.12's `TypeVar` has a dict, and does not show it
                attributes = vars(value)
        if attributes is not None and (attributes or not kind.__flags__ & _IMMUTABLE_TYPE):
            yield from self._attributes(self._place(prefix, attributes), kind)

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
        if key in self._data:
            return attributes if self._is_only_subscripted(place) else None
        if kind in self._takers or (self._takers and is_settings):
            return None
        if place.owner is vars(os.environ)["_data"]:
            return set(map(str.encode, filter(str.isascii, attributes)))
        if isinstance(place, ClassEntries):
            methods = (name for name, value in place.saved.items() if type(value) is FunctionType)
            return attributes | {*filter(_is_special, methods), *LOOKUPS, "__call__"} | _OPERATORS
        named = self._globals.get(key)
        return (attributes | named if named else attributes) if key in self._by_attribute else named

    def _is_only_subscripted(self, place: Entries) -> bool:
        """Then a key that no code names may change in every call, at no cost."""
        names = {label.rpartition(".")[2] for label in self._data[id(place.owner)]}
        return (
            type(place.owner) is dict
            and not self._takers
            and names <= self._subscripted - self._wholes
        )

    def changes(self) -> dict[tuple[Place, Any], Any]:
        """The new value of all that has changed. What no code named is another thread's work."""
        for place in self._entries.values():
            place.keys = self._keys(place, self._names)
        places = (place for place in self.places if not isinstance(place, Computed))
        return {(place, key): new for place in places for key, new in place.changes().items()}

    def narrow(self, ignored: list[tuple[Place, Any]]) -> None:
        """Keep only what will be guarded."""
        for place, key in ignored:
            if isinstance(place, Entries):
                place.ignored.add(key)
            else:
                place.is_guarded = False
        for cache in self.caches:
            if _holds_a_setting(cache):
                self.places.append(Computed(f"{cache.__name__}()", cache))
            elif getattr(cache.__wrapped__, "__code__", None) not in self.codes:
                self.places += [Cached(cache)] * bool(cache.cache_info().currsize)
        # Read only now, since `forward` may have asked while it had changed one for a while.
        self.places += filter(None, map(guard_of, self.getters))
        for place in self._entries.values():
            place.saved = place.counted(place.saved)


def _members(label: str, keys: Any) -> Iterator[tuple[str, object]]:
    """Of a set, or a dict's keys. Registries have classes for keys, and tensors are not read so."""
    return ((label, key) for key in list(keys) if not issubclass(type(key), type | torch.Tensor))


def _holds_a_setting(cache: Any) -> bool:
    """As a cached function without parameters does, until someone clears it."""
    code = getattr(cache.__wrapped__, "__code__", None)
    takes_none = code and not (
        code.co_argcount or code.co_kwonlyargcount or code.co_flags & _VARIADIC
    )
    return bool(takes_none and cache.cache_info().currsize)


def _is_special(name: object) -> bool:
    """Python calls such a method without naming it."""
    return str(name).startswith("__")
