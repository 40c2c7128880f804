"""Keeps references that a later trial or job will need again, as far as there is room."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import is_dataclass
from typing import Any, TypeVar

import torch

T = TypeVar("T")

HOST_BYTES = 1 << 30
GPU_SHARE = 1 / 8
"""Of its memory, in a worker that is kept."""
BRIEF_SHARE = 1 / 5
"""Of those, in a worker that is not. It repeats few references, and others may share its GPU."""


def _tensors(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict):
        yield from _tensors([*value.values()])
    elif is_dataclass(value):
        yield from _tensors(vars(value))
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _tensors(each)


class Memo:
    """What is in it must not be written to."""

    def __init__(self, device: torch.device, *, is_lasting: bool) -> None:
        self.is_lasting, limit = is_lasting, float(HOST_BYTES)
        if device.type == "cuda":
            limit = GPU_SHARE * torch.cuda.get_device_properties(device).total_memory
        self._limit = self.room = limit * (1 if is_lasting else BRIEF_SHARE)
        """In bytes."""
        self._known: dict[Hashable, Any] = {}
        self._counted = set[int]()

    @property
    def is_half_full(self) -> bool:
        return self.room < self._limit / 2

    def clear(self) -> None:
        self._known, self._counted, self.room = {}, set(), self._limit

    def get(self, key: Hashable) -> Any:
        return self._known.get(key)

    def offer(self, key: Hashable, value: object) -> None:
        new = {id(t): t.nbytes for t in _tensors(value) if id(t) not in self._counted}
        if sum(new.values()) <= self.room:
            self._known[key] = value
            self._counted |= new.keys()
            self.room -= sum(new.values())

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        value: T = self.get(key)
        if value is None:
            self.offer(key, value := make())
        return value
