"""Sorts out what `forward` changed in Python while it was traced, and undoes it."""

import gc
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _pytree as pytree

from stitch_runtime.errors import AssignmentError
from stitch_runtime.hooks import derived_weights
from stitch_runtime.paths import MISSING
from stitch_runtime.tracing.fingerprint import Recording
from stitch_runtime.tracing.guards import PLAIN, Place, same
from stitch_runtime.tracing.reads import Reads
from stitch_runtime.tracing.sizes import Tracked

Changes = Mapping[tuple[Place, Any], Any]
"""The new value at each key of each place."""


class Effects:
    def __init__(self, module: torch.nn.Module, reads: Reads, recording: Recording) -> None:
        self._reads, self._recording = reads, recording
        self._owners = {id(t): m for m in module.modules() for t in (vars(m), m._buffers)}
        hooks = ((m._forward_hooks, m._forward_pre_hooks) for m in module.modules())
        self._own_tables = {*self._owners, *(id(table) for both in hooks for table in both)}
        self.rebound: dict[str, torch.Tensor] = {}
        """The module's tensors that are replaced by others, by their paths."""
        self.unguarded: list[tuple[Place, Any]] = []
        """What every call changes."""
        self.flags: dict[tuple[Place, Any], Any] = {}
        """Plain values that are set once. A call must set them too, since other code may ask."""
        self.error: AssignmentError | None = None
        self._unexplained: Changes = {}

    def after_first_run(self) -> bool:
        """Whether a second run must tell state from a flag or a cache, which is set once."""
        changes = self._reads.changes().items()
        self._unexplained = {where: new for where, new in changes if not self._allow(*where, new)}
        return bool(self._unexplained)

    def _allow(self, place: Place, key: Any, new: Any) -> bool:
        owner = self._owners.get(id(place.owner))
        old: Any = place.saved.get(key)
        if owner is None:
            return False
        if key in derived_weights(owner):
            self.unguarded.append((place, key))
        elif all(map(torch.is_tensor, (old, new))) and _form(old) == _form(new):
            if self._recording.node(new).current != self._recording.node(old).current:
                self.rebound[place.name(key)] = new
                self.unguarded.append((place, key))
        elif not (_is_torch_detail(owner, key) or (key in place.saved and _is_equal(old, new))):
            where = self._reads.assignments.get((id(owner), key))
            message = f"forward assigns self.{place.name(key)}"
            self.error = self.error or AssignmentError(message, where)
            return False
        return True

    def after_second_run(self) -> None:
        now = self._reads.changes()
        for (place, key), value in self._unexplained.items():
            leaves = [*_leaves(value)]
            has_size = any(isinstance(leaf, Tracked) for leaf in leaves)
            if has_size or not same(now.get((place, key), now), value):
                self.error = self.error or AssignmentError(f"forward changes {place.name(key)}")
                self.unguarded.append((place, key))
            elif value is MISSING or all(type(leaf) in PLAIN for leaf in leaves):
                self.flags[place, key] = value

    def undo(self) -> None:
        """A lone change outside the module may be another thread's, and must not be lost."""
        is_alone = threading.active_count() == 1
        for (place, key), new in self._reads.changes().items():
            is_ours = id(place.owner) in self._own_tables or (place, key) in self.unguarded
            if is_alone or is_ours or _is_traced(new):
                place.restore(key)
            elif (place, key) in self.flags:  # it stays set, and the next call must trace again
                del self.flags[place, key]
                place.saved[key] = object()
        for cache in self._reads.caches:
            if _is_traced(gc.get_referents(cache)):
                cache.cache_clear()


def _leaves(value: object) -> Iterator[object]:
    for leaf in pytree.tree_leaves(value):
        yield from leaf if isinstance(leaf, torch.Size) else [leaf]


def _is_traced(value: object) -> bool:
    return any(isinstance(leaf, FakeTensor | Tracked) for leaf in pytree.tree_leaves(value))


def _is_torch_detail(module: torch.nn.Module, name: str) -> bool:
    return name.startswith("_") and type(module).__module__.startswith("torch.")


def _is_equal(old: object, new: object) -> bool:
    (before, structure), (after, new_structure) = map(pytree.tree_flatten, (old, new))
    return structure == new_structure and same(tuple(before), tuple(after))


def _form(tensor: Any) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype
