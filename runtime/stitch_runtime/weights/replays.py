"""Follows the replays of the caller's CUDA graphs, which run no Python and ask for no address.

A graph may write to weights, as an optimizer's does. Or it may hold a program's launches, which
read prepared weights. PyTorch has no hook for either, so two methods of `CUDAGraph` are wrapped.
"""

import functools
from typing import Any, Protocol
from weakref import WeakKeyDictionary, WeakSet

import torch


class Captured(Protocol):
    def was_written(self) -> bool:
        """Whether anything has asked to write to its weights since they were prepared."""

    def before_replay(self) -> None: ...

    def after_harmless_replay(self) -> None: ...


_replays = 0
_capturing: "WeakSet[Captured]" = WeakSet()
_held: "WeakKeyDictionary[object, WeakKeyDictionary[Captured, bool]]" = WeakKeyDictionary()
"""For each graph, the programs that it launches, and whether it also writes to their weights."""


def count() -> int:
    _follow()
    return _replays


def note_capture(captured: Captured) -> None:
    """It has been launched into the graph that is being captured."""
    _follow()
    _capturing.add(captured)


@functools.cache
def _follow() -> None:
    kind: Any = torch.cuda.CUDAGraph
    capture_end, replay = kind.capture_end, kind.replay

    @functools.wraps(capture_end)
    def end_and_note(graph: object) -> None:
        _held[graph] = WeakKeyDictionary({each: each.was_written() for each in _capturing})
        _capturing.clear()
        capture_end(graph)

    @functools.wraps(replay)
    def replay_and_count(graph: object) -> None:
        global _replays
        programs = list(_held.get(graph, {}).items())
        for program, _ in programs:
            program.before_replay()
        replay(graph)
        _replays += 1
        for program, is_written in programs:
            if not is_written:
                program.after_harmless_replay()

    kind.capture_end, kind.replay = end_and_note, replay_and_count
