"""Fills the caches that `forward` fills at its first call, and notices when they go stale.

A program computes a cached tensor anew, which is right while the cache holds what that gives. For
so long the cache is hidden from traces. After that they see it, and the original runs and uses it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from stitch_runtime import paths, trees
from stitch_runtime.errors import NotCompiledError
from stitch_runtime.generated import Call, GeneratedClass, Verdict
from stitch_runtime.tracing import Values, trace
from stitch_runtime.tracing.guards import Computed, Entries, Guards, Place


def _held(place: Place, key: Any) -> tuple[object, ...]:
    value = place.read().get(key, paths.MISSING)
    return value, *trees.tensors_in(value)


@dataclass(frozen=True)
class _Entry:
    place: Place
    """It has saved what was there before."""
    key: Any
    value: Any


class LazyCaches:
    """Of one instance."""

    def __init__(self, generated: GeneratedClass) -> None:
        self._forward = generated.original.forward
        self.forget()

    def forget(self) -> None:
        """They stay filled, and traces see them from now on."""
        self.verdicts: list[Verdict] = []
        """One that stands while they are current, if there are any."""
        self._entries: dict[str, _Entry] = {}
        self._sources: dict[str, torch.Tensor] = {}
        self._watched: dict[str, Place] = {}
        self._sizes: dict[str, int] | None = None

    @property
    def owners(self) -> set[int]:
        return {id(entry.place.owner) for entry in self._entries.values()}

    def change(self, module: torch.nn.Module) -> str | None:
        for path, tensor in self._sources.items():
            if paths.resolve(module, path) is not tensor:
                return f"{path}, from which forward filled a cache, was replaced"
        return self.verdicts[0].guards.change(module) if self.verdicts else None

    def check_sizes(self, call: Call) -> None:
        if self._sizes not in (None, call.sizes):
            raise NotCompiledError(f"forward filled {', '.join(self._entries)} at other sizes")

    @contextmanager
    def hidden(self) -> Iterator[None]:
        for entry in reversed(self._entries.values()):
            entry.place.restore(entry.key)
        try:
            yield
        finally:
            for entry in self._entries.values():
                entry.place.put(entry.key, entry.value)

    def fill(self, module: torch.nn.Module, call: Call, is_sized: bool) -> None:
        """If they are `is_sized`, they suit only the sizes of this call."""
        lazy = trace(self._forward, module, call.args, call.kwargs).lazy
        if lazy is None:
            return
        values = lazy.recipe.compute([*lazy.changes.values()])
        watched: list[Place] = []
        for (place, key), value in zip(lazy.changes, values, strict=True):
            place.put(key, value)
            name = place.name(key)
            self._entries[name] = _Entry(place, key, value)
            watched.append(Computed(name, partial(_held, place, key)))
            tensors = enumerate(trees.tensors_in(value))
            watched += (Computed(f"tensor {n} of {name}", Values(t)) for n, t in tensors)
        for path, tensor in lazy.sources.items():
            watched.append(Computed(f"{path}, from which forward filled a cache,", Values(tensor)))
            if paths.resolve(module, path) is tensor:
                self._sources[path] = tensor
        self._watched.update((place.label, place) for place in watched)
        guards = Guards(module, Entries("", {}, set()), self._watched.values(), [])
        self.verdicts = [Verdict(guards, guards, None, reads_layout=False)]
        self._sizes = call.sizes if is_sized else self._sizes
