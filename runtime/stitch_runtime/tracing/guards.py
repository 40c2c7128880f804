"""The Python values that a trace read, and a cheap test of whether they are still the same."""

import gc
from collections import OrderedDict, deque
from collections.abc import Container, Iterable, Sequence
from itertools import repeat
from operator import call, is_
from typing import Any

import torch

from stitch_runtime.glance import ObjectGlance, dict_version
from stitch_runtime.paths import MISSING

PLAIN = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device)


def same(a: object, b: object) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return isinstance(a, PLAIN) and a == b


def form_of(tensor: torch.Tensor) -> tuple[object, ...]:
    return tuple(tensor.shape), tensor.dtype, tensor.device


def _copy(entries: dict[Any, Any]) -> dict[Any, Any]:
    """Without a subclass's own methods."""
    if type(entries) is dict:
        return entries.copy()
    return dict(OrderedDict.items(entries) if type(entries) is OrderedDict else dict.items(entries))


def class_dict(kind: type) -> dict[str, Any]:
    """The one behind `vars(kind)`, whose version tells of each change."""
    entries: dict[str, Any] = gc.get_referents(vars(kind))[0]
    return entries


class Place:
    """Something that can change, with what it held when it was found."""

    def __init__(self, label: str, owner: Any) -> None:
        self.label, self.owner = label, owner
        self.is_guarded = True
        self.saved = self.read()

    def read(self) -> dict[Any, Any]:
        raise NotImplementedError

    def counted(self, entries: dict[Any, Any]) -> dict[Any, Any]:
        return entries

    def put(self, key: Any, value: Any) -> None:
        """Where that can be done. `MISSING` removes it."""

    def restore(self, key: Any) -> None:
        self.put(key, self.saved.get(key, MISSING))

    def changes(self) -> dict[Any, Any]:
        now, saved = self.read(), self.saved
        if len(now) == len(saved) and all(
            map(is_, map(now.get, saved, repeat(now)), saved.values())
        ):
            return {}
        saved = self.counted(saved)
        values = ((key, now.get(key, MISSING)) for key in saved | now)
        return {key: value for key, value in values if not same(value, saved.get(key, MISSING))}

    def name(self, key: object) -> str:
        return self.label


class Entries(Place):
    """A dict of data, or the attributes of an object, a class or a Python module."""

    def __init__(self, label: str, owner: dict[Any, Any], keys: set[Any] | None = None) -> None:
        self.keys = keys
        """Those that count. None for all of them, and for their order."""
        self.ignored: set[Any] = {"_stitch"}
        super().__init__(label, owner)

    def counted(self, entries: dict[Any, Any]) -> dict[Any, Any]:
        keys = entries if self.keys is None else entries.keys() & self.keys
        return {key: entries[key] for key in keys if key not in self.ignored}

    def read(self) -> dict[Any, Any]:
        return self.counted(_copy(self.owner))

    def put(self, key: Any, value: Any) -> None:
        if value is not MISSING:
            self.owner[key] = value
        else:
            self.owner.pop(key, None)

    def name(self, key: object) -> str:
        return f"{self.label}{key.decode(errors='replace') if isinstance(key, bytes) else key}"


class ClassEntries(Entries):
    def __init__(self, label: str, owner: dict[Any, Any], kind: type) -> None:
        super().__init__(label, owner)
        self._kind = kind

    def put(self, key: Any, value: Any) -> None:
        """Python caches a class's attributes, so they must not be written to its dict."""
        if value is not MISSING:
            type.__setattr__(self._kind, key, value)
        else:
            type.__delattr__(self._kind, key)


class Cached(Entries):
    """What `functools.lru_cache` holds for a function that did not run, so that its own reads are
    unknown. Further entries change nothing."""

    def __init__(self, cache: Any) -> None:
        *_, table = (d for d in gc.get_referents(cache) if type(d) is dict and d is not vars(cache))
        super().__init__(
            f"the cache of {getattr(cache, '__name__', 'a function')}", table, {*table}
        )

    def name(self, key: object) -> str:
        return self.label


class Items(Place):
    """A list, set or deque."""

    def read(self) -> dict[Any, Any]:
        return {None: tuple(self.owner)}

    def put(self, key: Any, value: Any) -> None:
        self.owner.clear()
        (self.owner.extend if isinstance(self.owner, list | deque) else self.owner.update)(value)


class Attribute(Place):
    """One that is in no dict: a slot, a cell's contents, or a function's code or defaults."""

    def __init__(self, label: str, owner: object, attribute: str) -> None:
        self.attribute = attribute
        super().__init__(label, owner)

    def read(self) -> dict[Any, Any]:
        return {None: getattr(self.owner, self.attribute, MISSING)}

    def put(self, key: Any, value: Any) -> None:
        if value is MISSING:
            delattr(self.owner, self.attribute)
        else:
            setattr(self.owner, self.attribute, value)


class Computed(Place):
    """What a function returns, such as the bytes of an array."""

    def read(self) -> dict[Any, Any]:
        return {None: self.owner()}


class Guards:
    """Takes a glance, and looks closer only if some dict, list or attribute was touched.

    It holds neither the module nor its `__dict__`, so that dropping the module frees it at once.
    """

    def __init__(
        self,
        module: object,
        own: Entries,
        places: Iterable[Place],
        objects: list[tuple[str, object]],
        lone: dict[int, bool] | None = None,
    ) -> None:
        """`own` is the module's `__dict__`. `lone` has the ids of all tensors that were in reach,
        and for each whether it was held in one place only."""
        self.has_exchanged = False
        """Set when such a tensor was replaced by a new one of its form, which needs no trace."""
        self._own, self._lone = own, lone or {}
        self._places = [own, *(p for p in places if p.is_guarded and p is not own)]
        own.owner = None
        self._type = type(module)
        self._labels, self._objects = ([entry[n] for entry in objects] for n in range(2))
        self._types = list(map(type, self._objects))
        computed = [place for place in self._places if isinstance(place, Computed)]
        self._functions = [place.owner for place in computed]
        self._results = [place.saved[None] for place in computed]
        self._attributes = [
            (p.owner, p.attribute) for p in self._places if isinstance(p, Attribute)
        ]
        self._lists = [place.owner for place in self._places if isinstance(place, Items)]
        self._entries = [place for place in self._places[1:] if isinstance(place, Entries)]
        self._glance: ObjectGlance | None = None
        """None until all has been found as it was, and again once something is not."""
        self._version = 0

    def change(self, module: object) -> str | None:
        """What is no longer as it was, if anything."""
        version = dict_version(vars(module))
        touched = self._glance.touched() if self._glance else None
        if (
            touched is None
            or type(module) is not self._type
            or (self._functions and not all(map(same, map(call, self._functions), self._results)))
        ):
            dicts = [place.owner for place in self._entries]
            self._glance = ObjectGlance(dicts, self._objects, self._attributes, self._lists)
            change = self._new_class(module) or self._look_closer(module, self._places)
        elif touched or version != self._version:  # as a script's own loop writes to its globals
            places = [self._own] * (version != self._version) + [self._entries[n] for n in touched]
            change = self._look_closer(module, places)
        else:
            return None
        self._version, self._glance = version, None if change else self._glance
        return change

    def accept(self, owners: Container[int]) -> None:
        """Take these objects, by their ids, as they are now."""
        for place in self._places:
            if id(place.owner) in owners:
                place.saved = place.read()

    def _new_class(self, module: object) -> str | None:
        kinds = zip(self._labels, self._objects, self._types, strict=True)
        for label, value, kind in (("the module", module, self._type), *kinds):
            if type(value) is not kind:
                return f"{label} has another class"
        return None

    def _look_closer(self, module: object, places: Sequence[Place]) -> str | None:
        glance, self._glance = self._glance, None  # in case this is interrupted
        self._own.owner = vars(module)
        try:
            change = next(filter(None, map(self._first_change, places)), None)
        finally:
            self._own.owner = None
        self._glance = glance
        return change

    def _first_change(self, place: Place) -> str | None:
        """Text may be a secret, and so is not shown."""
        for key, value in place.changes().items():
            if isinstance(place, Entries) and self._may_exchange(place.saved.get(key), value):
                self._lone[id(value)] = self._lone.pop(id(place.saved[key]))
                place.saved[key] = value
                self.has_exchanged = True
            else:
                is_shown = isinstance(value, bool | int | float | None)
                return f"{place.name(key)} {f'is {value}' if is_shown else 'has changed'}"
        if isinstance(place, Entries) and place.keys is None and [*place.read()] != [*place.saved]:
            return f"the order of {place.label.rstrip('.') or 'the children'} has changed"
        return None

    def _may_exchange(self, old: Any, new: Any) -> bool:
        if not self._lone.get(id(old)) or type(new) is not type(old) or id(new) in self._lone:
            return False
        return form_of(old) == form_of(new)
