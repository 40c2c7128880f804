"""What a worker keeps from one verification to the next."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any, TypeVar

from stitch_agents.models.reads import Reads

T = TypeVar("T")


class Kept:
    def __init__(self, reads: Reads | None = None) -> None:
        """`reads` is for a worker that serves further jobs."""
        self._reads = reads
        self._slots: dict[str, tuple[object, Any]] = {}
        self.jobs = 0
        """How many the worker has answered."""
        self.stack = ExitStack()
        """It is closed when the worker ends."""

    def once(self, slot: str, key: object, make: Callable[[], T]) -> T:
        """What `make` gave when the slot was last asked for, if that was with an equal key."""
        if slot not in self._slots or self._slots[slot][0] != key:
            self._slots.pop(slot, None)
            with self._reads.noting() if self._reads else nullcontext():
                self._slots[slot] = key, make()
        value: T = self._slots[slot][1]
        return value

    def is_stale(self) -> bool:
        """Whether a file has changed that was read in making any of it."""
        return self._reads is not None and self._reads.have_changed()
