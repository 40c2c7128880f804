"""Quick tests that nothing at all has happened to some tensors, or to some Python objects.

Asking PyTorch for an address or a flag takes over 200 ns, and Python for a dict's version or an
object's class 30 ns, which for a model's thousands would be much of a call. Reading the words that
hold them takes about 2 ns each. A glance never decides that something has changed, only that it
must be asked about, and words are read only where a trial shows that they tell of each change.
"""

import ctypes
import functools
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import chain, compress, count, repeat
from operator import is_, ne
from types import CellType
from typing import Any

import numpy as np
import torch

from stitch_runtime.paths import MISSING

_WORD = 8
_CLASS, _DICT_VERSION = 8, 24
"""Offsets in CPython's objects."""
_STORAGE = range(16, 48, _WORD)
"""After a `StorageImpl`'s reference counts, to past its deleter."""

# All of memory as an array, from its second word on. Only this method is kept, so none prints it.
_read = np.ctypeslib.as_array((ctypes.c_uint64 * 2**54).from_address(_WORD)).__getitem__


class _Words:
    """Some words of objects that the caller keeps alive."""

    def __init__(self, *parts: tuple[Iterable[int], Sequence[int]]) -> None:
        """Each part has objects' addresses, and offsets in each of them."""
        each = (np.add.outer(np.fromiter(starts, np.intp), offsets) for starts, offsets in parts)
        self._places = np.concatenate([addresses.ravel() for addresses in each]) // _WORD - 1
        self._seen = _read(self._places).tobytes()

    def is_same(self) -> bool:
        is_same: bool = _read(self._places).tobytes() == self._seen
        return is_same

    def renew(self) -> list[int]:
        """Which have changed since the last time."""
        now = _read(self._places)
        if (seen := now.tobytes()) == self._seen:
            return []
        before, self._seen = np.frombuffer(self._seen, now.dtype), seen
        changed: list[int] = (now != before).nonzero()[0].tolist()
        return changed


def _offset(owner: object, address: int) -> int:
    """Where in the object a pointer lies."""
    words = (ctypes.c_uint64 * (type(owner).__basicsize__ // _WORD)).from_address(id(owner))
    return [*words].index(address) * _WORD


@functools.cache
def _implementation_offset() -> int:
    """Where a tensor's Python object points at its `TensorImpl`."""
    tensor = torch.empty(0, device="cpu")
    return _offset(tensor, tensor._cdata)


@functools.cache
def _tensor_offsets() -> range:
    """After a `TensorImpl`'s reference counts, to its last field, which has its dispatch keys."""
    tensor = torch.empty(0, device="cpu")
    keys, last = torch._C._dispatch_keys(tensor).raw_repr(), 160
    while last < 208 and ctypes.c_uint64.from_address(tensor._cdata + last).value != keys:
        last += _WORD
    return range(16, last + _WORD if last < 208 else 168, _WORD)


def _tensor_test(tensors: Sequence[torch.Tensor], storages: Sequence[Any]) -> Callable[[], bool]:
    of_tensors = (tensor._cdata for tensor in tensors), _tensor_offsets()
    words = _Words(of_tensors, ((storage._cdata for storage in storages), _STORAGE))
    if not tensors:
        return words.is_same
    # After `swap_tensors` the old `TensorImpl` may be gone.
    owners = _Words((map(id, tensors), [_implementation_offset()]))
    return lambda: owners.is_same() and words.is_same()


@functools.cache
def _sees_tensors() -> bool:
    def sees(change: str) -> bool:
        whole = torch.empty(4, device="cpu")
        if change == "write":
            torch._lazy_clone(whole)
        is_same = _tensor_test([part := whole[:2].data], [whole.untyped_storage()])
        if change == "write":
            part.data_ptr()
        elif change == "resize":
            whole.untyped_storage().resize_(0)
        elif change == "type":
            part.data = part.view(torch.int32)
        else:
            part.data = whole[2:] if change == "offset" else part.clone()
        return not is_same()

    return all(map(sees, ("write", "resize", "type", "offset", "storage")))


class Glance:
    """At the tensors and their storages, or at the storages alone."""

    def __init__(self, tensors: Sequence[torch.Tensor], only_storages: bool = False) -> None:
        self._alive = [] if only_storages else tensors, [t.untyped_storage() for t in tensors]
        self.is_same = _tensor_test(*self._alive) if _sees_tensors() else lambda: False


dict_version: Callable[[Any], int] = torch._C._dynamo.guards.dict_version


@functools.cache
def _sees_objects() -> bool:
    """Up to Python 3.12, a dict holds a number that every change renews."""
    if sys.implementation.name != "cpython" or sys.version_info >= (3, 13):
        return False
    first, second = (type("Trial", (), {}) for _ in range(2))
    attributes, seen = vars(trial := first()), []
    for number in range(64):  # by when the interpreter has specialised the assignment
        version = _Words(([id(attributes)], [_DICT_VERSION]))
        trial.number = number
        seen.append(not version.is_same())
    kind = _Words(([id(trial)], [_CLASS]))
    trial.__class__ = second
    return all(seen) and not kind.is_same()


@functools.cache
def _fields() -> dict[str, tuple[type, int]]:
    """The attributes that are just a pointer in their object, with its class and the offset."""

    def function(first: int = 0, *, second: int = 0) -> None: ...

    names = dict.fromkeys(("__code__", "__defaults__", "__kwdefaults__"), function)
    owners = {**names, "cell_contents": CellType(function), "__bases__": _Words}
    return {k: (type(owner), _offset(owner, id(getattr(owner, k)))) for k, owner in owners.items()}


class ObjectGlance:
    """At the entries of dicts, the classes of objects, some attributes, and the items of lists."""

    def __init__(
        self,
        dicts: Sequence[dict[Any, Any]],
        objects: Sequence[object],
        attributes: Sequence[tuple[object, str]],
        lists: Sequence[Collection[object]],
    ) -> None:
        # While these live, no other object can take the address of one.
        values = [getattr(owner, name, MISSING) for owner, name in attributes]
        self._alive = dicts, objects, [*map(type, objects)], attributes, values
        self._words, self._dicts = _Words(((), [0])), dicts
        asked = [*((each, "__class__") for each in objects), *attributes]
        if _sees_objects():
            fields, asked = dict[int, list[int]](), []
            for owner, name in attributes:
                kind, offset = _fields().get(name, (None, 0))
                if kind and issubclass(type(owner), kind):
                    fields.setdefault(offset, []).append(id(owner))
                else:
                    asked.append((owner, name))
            parts = (map(id, dicts), [_DICT_VERSION]), (map(id, objects), [_CLASS])
            self._words = _Words(*parts, *((owners, [at]) for at, owners in fields.items()))
            self._dicts = ()
        self._owners, self._names = [owner for owner, _ in asked], [name for _, name in asked]
        self._lists, self._dict_count = lists, len(dicts)
        self._versions, self._lengths = [*map(dict_version, self._dicts)], [*map(len, lists)]
        self._values = [*self._ask()]

    def _ask(self) -> Iterable[object]:
        return chain(map(getattr, self._owners, self._names, repeat(MISSING)), *self._lists)

    def touched(self) -> list[int] | None:
        """Which dicts have been written to since the last time. None if anything else has."""
        if (self._owners or self._lists) and not (
            [*map(len, self._lists)] == self._lengths and all(map(is_, self._ask(), self._values))
        ):
            return None
        if not self._dicts:
            changed = self._words.renew()
            return None if changed and changed[-1] >= self._dict_count else changed
        before, self._versions = self._versions, [*map(dict_version, self._dicts)]
        return [*compress(count(), map(ne, before, self._versions))]
