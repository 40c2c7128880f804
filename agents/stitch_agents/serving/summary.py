"""Counts the calls that ran as CUDA programs, and why the others did not."""

import threading
import time
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from stitch_runtime.dropin import fall_back


@dataclass
class Call:
    """One in progress."""

    graphs: int = 0
    """How many have run."""
    causes: list[str] = field(default_factory=list)
    operators: set[str] = field(default_factory=set)
    """Those that its programs handed to PyTorch."""
    has_compiled: bool = False
    superseded: list[weakref.ref[torch.Tensor]] = field(default_factory=list)
    """The views of buffers that it has appended to."""


class Abandoned(BaseException):
    """Ends a call that has had no effect yet, and turns out not to be wanted."""


class Doubt(Protocol):
    """Whether a call is wanted at all, which the GPU has yet to tell."""

    is_private: bool
    """Whether nobody could see what an unwanted call wrote to its arguments."""

    is_undisturbed: bool
    """Whether nothing that could change the module runs between these calls."""
    last: Any
    """The trace that served the call before, if that left the module as it was."""
    repeat: Any
    """The `Repeat` of the last call, if that has appended in place."""

    def settle(self) -> None:
        """Wait, and raise `Abandoned` if it is not."""


class _Thread(threading.local):
    is_serving = False
    """A flag of its own, since Dynamo guards on it."""
    call: Call | None = None
    doubt: Doubt | None = None
    is_generating = False
    views: Sequence[weakref.ref[torch.Tensor]] = ()
    """Of a cache's buffers, as the last call in `generate()` handed them out."""
    catching_up: Any = None
    """A `Repeat`, whose results its graph is to return in place of running."""
    is_rehearsing = False
    """Graphs then start compiling, and run in PyTorch. Any that would have effects is abandoned."""


thread = _Thread()


@dataclass
class Summary:
    """Times are those that the calling thread spent in the calls."""

    name: str
    calls: int = 0
    cuda_calls: int = 0
    """Those that ran wholly as CUDA programs."""
    seconds: float = 0
    """Of the calls that compiled nothing."""
    cuda_seconds: float = 0
    compiling_seconds: float = 0
    causes: Counter[str] = field(default_factory=Counter)
    """How many of the other calls ran in PyTorch, wholly or in part, for each cause."""

    def __str__(self) -> str:
        share = (
            f", and {self.cuda_seconds / self.seconds:.0%} of their time" if self.seconds else ""
        )
        lines = [f"{self.name}: {self.cuda_calls} of {self.calls} calls ran in CUDA{share}."]
        lines += [f"Calls that traced or compiled took {self.compiling_seconds:.1f} s more."]
        for cause, count in self.causes.most_common():
            lines.append(f"{count} ran wholly or partly in PyTorch, because {cause}.")
        return "\n".join(lines)

    def miss(self, call: Call, cause: str) -> None:
        """Before the call runs in PyTorch. Warns of each cause once, or raises if strict."""
        if thread.is_rehearsing:
            raise Abandoned
        if thread.doubt is not None:
            thread.doubt.settle()
        if cause not in call.causes:
            fall_back(self.name, self.causes, cause)
            call.causes.append(cause)

    def note(self, call: Call, cause: str) -> None:
        """Of a call that ran in PyTorch as it should, and needs no warning."""
        self.causes[cause] += 1
        call.causes.append(cause)

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        """Calls within it do not count, and its time is that of compiling."""
        start, before = time.perf_counter(), (thread.call, thread.is_rehearsing)
        thread.call, thread.is_rehearsing = Call(), True
        try:
            yield
        finally:
            thread.call, thread.is_rehearsing = before
            if not thread.call:
                self.compiling_seconds += time.perf_counter() - start

    @contextmanager
    def counting(self) -> Iterator[Call]:
        """A call within another counts as part of it, and one that raises does not count."""
        if thread.call:
            yield thread.call
            return
        start = time.perf_counter()
        call = thread.call = Call()
        try:
            yield call
        except BaseException:
            self.causes -= Counter(call.causes)
            raise
        finally:
            thread.call = None
        if call.operators:
            self.causes[f"{', '.join(sorted(call.operators))} cannot be compiled"] += 1
        seconds, is_cuda = time.perf_counter() - start, not (call.causes or call.operators)
        self.calls += 1
        self.cuda_calls += is_cuda
        if call.has_compiled:
            self.compiling_seconds += seconds
        else:
            self.seconds += seconds
            self.cuda_seconds += seconds * is_cuda
