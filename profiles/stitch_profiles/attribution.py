"""Charges each nanosecond of a run to a site: as a kernel, a copy, a wait for the GPU or a gap.

Marking lines slows the host, and running steps apart forgoes graphs. So a module's times come from
undisturbed calls, and each launch in them takes the site of its counterpart in the marked call.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from stitch_profiles.marks import Site
from stitch_profiles.nesting import Column
from stitch_profiles.records import TO_DEVICE, TO_HOST, Kind
from stitch_profiles.trace import Events, Trace, Window

MAX_SPANS = 2000


class Key(NamedTuple):
    kind: Kind
    site: Site
    name: str
    """Of the kernel or the copy."""


Spans = list[tuple[int, int, Key]]
"""The start and the length of each."""


class Stretch(NamedTuple):
    """The GPU work and the waits between two times, each with the scope that it is charged to."""

    start: int
    end: int
    work: Events
    waits: Events


@dataclass
class Totals:
    """Nanoseconds and counts, summed over the calls."""

    label: str
    calls: int
    time: int = 0
    idle: int = 0
    times: Counter[Key] = field(default_factory=Counter)
    counts: Counter[Key] = field(default_factory=Counter)
    spans: Spans = field(default_factory=list)
    recorded: int = 0
    """`time` under the profiler, where idle time was scaled down to a call without it."""
    warm_up: int = 0
    """Kernel time that was left out."""
    device: int | None = None
    """Which GPU, where the capture has several."""

    @property
    def charged(self) -> int:
        """More than `time` where kernels ran side by side."""
        return max(self.time, sum(self.times.values()))


def _like(events: Events, marked: Events, trace: Trace) -> Events:
    """The k-th launch of a kernel gets the scope of its k-th in the marked call.

    Where the two calls launch it unequally often, it gets one only if that is beyond doubt.
    """
    known: dict[int, list[int]] = defaultdict(list)
    marked = marked.at(np.argsort(marked.launches, kind="stable"))
    for name, scope in zip(marked.names.tolist(), marked.scopes.tolist(), strict=True):
        known[name].append(scope)
    order = np.argsort(events.launches, kind="stable")
    names = events.names[order].tolist()
    for name, count in Counter(names).items():
        if count != len(scopes := known[name]):
            is_certain = len({trace.scopes[scope].site for scope in scopes}) == 1
            known[name] = [scopes[0] if is_certain else 0] * count
    queues = {name: iter(scopes) for name, scopes in known.items()}
    found = np.zeros_like(events.scopes)
    found[order] = [next(queues[name]) for name in names]
    return events._replace(scopes=found)


def _stretches(trace: Trace, label: str) -> list[Stretch]:
    def during(window: Window) -> Stretch:
        work, waits = (
            events.at((events.launches >= window.start) & (events.launches <= window.end))
            for events in (trace.work, trace.waits)
        )
        return Stretch(window.start, int(work.ends.max(initial=window.end)), work, waits)

    calls, marked = (
        [during(window) for window in trace.windows if (window.kind, window.label) == (kind, label)]
        for kind in ("call", "marked")
    )
    if not (calls and marked):
        return calls or marked
    return [
        call._replace(
            work=_like(call.work, marked[0].work, trace),
            waits=_like(call.waits, marked[0].waits, trace),
        )
        for call in calls
    ]


def _sums(codes: Column, times: Column) -> Iterator[tuple[int, int, int]]:
    """Each distinct code, with its total time and its count."""
    distinct, counts = np.unique(codes, return_counts=True)
    sums = np.bincount(np.searchsorted(distinct, codes), times, len(distinct)).astype(np.int64)
    return zip(distinct.tolist(), sums.tolist(), counts.tolist(), strict=True)


def _charge(trace: Trace, stretch: Stretch, totals: Totals) -> None:
    """Idle time goes to a wait that held the next launch back, or else to that launch."""
    work, waits = stretch.work, stretch.waits.at(np.argsort(stretch.waits.ends))

    def add(kind: Kind, scope: int, name: str, time: int, count: int) -> None:
        key = Key(kind, trace.scopes[scope].site, name)
        totals.times[key] += time
        totals.counts[key] += count

    width = len(trace.names)
    for code, time, count in _sums(work.scopes * width + work.names, work.ends - work.starts):
        name = trace.names[code % width]
        add(name.kind, code // width, name.text, time, count)

    # The end of the stretch is charged like one more launch from the last site, but not counted.
    busy_until = np.maximum.accumulate(np.append(stretch.start, work.ends))
    idle = np.maximum(np.append(work.starts, stretch.end) - busy_until, 0)
    scopes = np.append(work.scopes, work.scopes[-1] if len(work.scopes) else 0)
    ended = np.maximum.accumulate(np.searchsorted(waits.ends, work.launches, "right"))
    before, after = np.append(0, ended), np.append(ended, len(waits.ends))
    is_held = after > before
    stalls = np.zeros_like(waits.ends)
    stalls[before[is_held]] = idle[is_held]
    is_gap = (idle > 0) & ~is_held
    for scope, time, count in _sums(scopes[is_gap], idle[is_gap]):
        add("gap", scope, "", time, count)
    if is_gap[-1]:
        add("gap", scopes[-1], "", 0, -1)
    for scope, time, count in _sums(waits.scopes, stalls):
        add("sync", scope, "", time, count)
    totals.time += stretch.end - stretch.start
    totals.idle += int(idle.sum())


def _charge_waits_to_uploads(totals: Totals) -> None:
    """PyTorch waits after each copy to the GPU: that wait is part of the copy's cost."""
    for key in [key for key in totals.times if key.kind == "sync" and key.site != Site()]:
        upload = Key("copy", key.site, TO_DEVICE)
        if upload in totals.counts and Key("copy", key.site, TO_HOST) not in totals.counts:
            totals.times[upload] += totals.times.pop(key)
            del totals.counts[key]


def _remove_overhead(totals: Totals, unprofiled: float) -> None:
    """A profiler slows the host but not the kernels, so all that it adds to a call is idle time."""
    wanted = max(round(unprofiled * totals.calls) - (totals.time - totals.idle), 0)
    if wanted < totals.idle:
        for key in totals.times:
            if key.kind in ("gap", "sync"):
                totals.times[key] = totals.times[key] * wanted // totals.idle
        totals.recorded = totals.time
        totals.time, totals.idle = totals.time - totals.idle + wanted, wanted


def _closed_up(spans: Spans, idle: float) -> Spans:
    """With their gaps scaled to no more than this in all."""
    until, gaps = 0, []
    for start, time, _ in spans:
        gaps.append(max(start - until, 0))
        until = max(until, start + time)
    cut = 1 - min(idle / (sum(gaps) or 1), 1)
    shifts = accumulate(gap * cut for gap in gaps)
    return [(round(s[0] - shift), s[1], s[2]) for s, shift in zip(spans, shifts, strict=True)]


def _spans(trace: Trace, stretch: Stretch) -> Spans:
    """Where there are too many to draw, neighbours join under the name of their longest."""
    work, spans = stretch.work, []
    times, size = work.ends - work.starts, -(-len(work.starts) // MAX_SPANS) or 1
    for first in range(0, len(times), size):
        joined = times[first : first + size]
        longest = first + joined.argmax()
        name = trace.names[work.names[longest]]
        key = Key(name.kind, trace.scopes[work.scopes[longest]].site, name.text)
        spans.append((int(work.starts[first]) - stretch.start, int(joined.sum()), key))
    return spans


def _total(trace: Trace, label: str, stretches: list[Stretch]) -> Totals:
    totals = Totals(label, len(stretches))
    for stretch in stretches:
        _charge(trace, stretch, totals)
    for note in trace.about("unprofiled"):
        if note["run"] == label:
            _remove_overhead(totals, note["nanoseconds"])
    _charge_waits_to_uploads(totals)
    by_length = sorted(stretches, key=lambda stretch: stretch.end - stretch.start)
    totals.spans = _spans(trace, by_length[(len(stretches) - 1) // 2])
    if totals.recorded:
        totals.spans = _closed_up(totals.spans, totals.idle / totals.calls)
    return totals


def _end_of_warm_up(trace: Trace, kernel_times: Column) -> int | None:
    """When the main loop, the repeated scope with most kernel time, began its second iteration."""
    times = np.bincount(trace.work.scopes, kernel_times, len(trace.scopes)).tolist()
    for scope in range(len(times) - 1, 0, -1):
        times[trace.scopes[scope].parent] += times[scope]
    repeated = [n for n, scope in enumerate(trace.scopes) if len(scope.visits) > 1 and times[n]]
    return trace.scopes[max(repeated, key=times.__getitem__)].visits[1] if repeated else None


def _program(trace: Trace, keep_warm_up: bool) -> Totals:
    work, waits = trace.work, trace.waits
    is_kernel = np.array([name.kind == "kernel" for name in trace.names])
    kernel_times = (work.ends - work.starts) * is_kernel[work.names]
    begin = None if keep_warm_up else _end_of_warm_up(trace, kernel_times)
    first = 0 if begin is None else int(np.argmax(work.launches >= begin))
    start, end = int(work.starts[first]), int(work.ends.max())
    waits = waits.at((waits.ends >= start) & (waits.starts < end))
    totals = _total(trace, "program", [Stretch(start, end, work.at(slice(first, None)), waits)])
    totals.warm_up = int(kernel_times[:first].sum())
    return totals


def _runs(trace: Trace, keep_warm_up: bool) -> list[Totals]:
    """A capture without marked calls is of a whole program."""
    if labels := dict.fromkeys(window.label for window in trace.windows):
        return [_total(trace, label, _stretches(trace, label)) for label in labels]
    return [_program(trace, keep_warm_up or not trace.about("capture"))] if trace.names else []


def attribute(trace: Trace, keep_warm_up: bool = False) -> list[Totals]:
    """The totals of each run in the capture, on each GPU that it used."""
    if len(trace.devices) < 2:
        return _runs(trace, keep_warm_up)
    return [
        replace(totals, device=device)
        for device in trace.devices
        for totals in _runs(trace.on_device(device), keep_warm_up)
        if any(key.kind == "kernel" for key in totals.times)
    ]
