"""Where marks go under each profiler. Runs in the profiled process, beside torch."""

import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from stitch_profiles import marks

MAX_VISITS = 2


@contextmanager
def within(sink: marks.Sink, *ranges: str) -> Iterator[None]:
    for mark in ranges:
        sink.push(mark)
    try:
        yield
    finally:
        for _ in ranges:
            sink.pop()


def tell(sink: marks.Sink, about: str, **facts: Any) -> None:
    sink.push(marks.note(about, **facts))
    sink.pop()


def device_facts() -> dict[str, Any]:
    """The fields of a `stitch_profiles.gpus.Device`."""
    device: Any = torch.cuda.get_device_properties(torch.cuda.current_device())
    bits_per_second = 2e3 * device.memory_clock_rate * device.memory_bus_width
    return {
        "name": device.name,
        "capability": [device.major, device.minor],
        "multiprocessors": device.multi_processor_count,
        "clock_hz": 1e3 * device.clock_rate,
        "bytes_per_second": bits_per_second / 8,
    }


class Nvtx:
    """For Nsight Systems."""

    def push(self, mark: str) -> None:
        torch._C._nvtx.rangePushA(mark)

    def pop(self) -> None:
        torch._C._nvtx.rangePop()


class Kineto(threading.local):
    """For `torch.profiler`."""

    def __init__(self) -> None:
        self._open: list[Any] = []

    def push(self, mark: str) -> None:
        self._open.append(torch._C._autograd._record_function_with_args_enter(mark))

    def pop(self) -> None:
        torch._C._autograd._record_function_with_args_exit(self._open.pop())


@contextmanager
def under_cupti(trace: str) -> Iterator[None]:
    """Record with `torch.profiler`, and write its trace to this file."""
    kinds = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    profile = torch.profiler.profile(activities=kinds)
    try:
        with profile:
            yield
    finally:  # what was recorded before a failure is still of use
        profile.export_chrome_trace(trace)


class Spotlight(threading.local):
    """For Nsight Compute: turns it on only at the chosen sites, inside a range that names each."""

    def __init__(self, chosen: Mapping[str, Sequence[Any]]) -> None:
        """`chosen` maps the name of a range to the fields of a site."""
        self._names = {marks.Site(*site).identity: name for name, site in chosen.items()}
        self._stack = marks.Stack()
        self._visits: Counter[str] = Counter()
        self._lit: list[str | None] = [None]

    def _switch(self, old: str | None, new: str | None) -> None:
        if old and old != new:
            Nvtx().pop()
            torch.cuda.profiler.stop()
        if new and old != new:
            torch.cuda.profiler.start()
            Nvtx().push(new)

    def push(self, mark: str) -> None:
        self._stack.push(mark)
        name = self._names.get(self._stack.site.identity)
        if name and name != self._lit[-1]:
            self._visits[name] += 1
        self._lit.append(name if name and self._visits[name] <= MAX_VISITS else None)
        self._switch(*self._lit[-2:])

    def pop(self) -> None:
        self._stack.pop()
        self._switch(self._lit.pop(), self._lit[-1])
