"""Reads a capture's events, and joins each piece of GPU work to the ranges around its launch.

A capture can hold millions of events, so they are columns of integers and never objects.
"""

import json
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import count
from operator import itemgetter
from typing import Any, Literal, NamedTuple

import numpy as np

from stitch_profiles import database as db
from stitch_profiles import marks
from stitch_profiles.gpus import Device
from stitch_profiles.marks import Site
from stitch_profiles.nesting import Column, Nest
from stitch_profiles.records import GRAPH, TO_DEVICE, TO_HOST, ProfileError

_DIRECTIONS = {1: TO_DEVICE, 2: TO_HOST, 11: TO_DEVICE, 12: TO_HOST}
"""By CUPTI's kind of copy."""
_LAUNCHES = re.compile("Launch|Memcpy|Memset")
_WAITS = re.compile(r"Synchronize|^cudaMemcpy(_v|_ptds|$)|^cudaFree(_v|$)")
_SERIAL = re.compile(r", (seq|op_id|sizes) = .*|(?<=^ProfilerStep)#\d+", re.DOTALL)
_LONGEST = 1 << 51
"""Nanoseconds that no capture lasts. Sums of larger times would overflow."""
_FOR_EVER = 1 << 62
_PROCESS_MASK = (1 << 24) - 1


class Name(NamedTuple):
    kind: Literal["kernel", "copy"]
    text: str


class Window(NamedTuple):
    start: int
    end: int
    kind: str
    label: str


@dataclass
class Scope:
    """One path of nested ranges. Scope 0 is outside all of them, and a parent comes first."""

    parent: int
    site: Site
    visits: list[int] = field(default_factory=list)
    """When its first two visits that launched something began."""


class Events(NamedTuple):
    """In order of start. Times are nanoseconds."""

    starts: Column
    ends: Column
    launches: Column
    """When the host asked for each."""
    scopes: Column
    names: Column
    processes: Column
    devices: Column

    def at(self, chosen: Any) -> "Events":
        return Events(*(column[chosen] for column in self))


@dataclass
class Trace:
    work: Events
    waits: Events
    """The host's calls that wait for the GPU."""
    names: list[Name]
    scopes: list[Scope]
    windows: list[Window]
    notes: list[dict[str, Any]]
    devices: dict[int, Device | None]
    """Those that ran a kernel, by number."""
    has_launches: bool

    def about(self, topic: str) -> list[dict[str, Any]]:
        return [note for note in self.notes if note.get("about") == topic]

    def on_device(self, device: int) -> "Trace":
        """Its work, and the waits of the processes that gave it some."""
        work = self.work.at(self.work.devices == device)
        waits = self.waits.at(np.isin(self.waits.processes, work.processes))
        return replace(self, work=work, waits=waits)


def _process(column: str) -> str:
    return f"(({column} >> {db.THREAD_BITS}) & {_PROCESS_MASK})"


def _key(column: str) -> str:
    """SQL for what ties a launch to its work: the process and the correlation id."""
    return f"({_process(column)} << 32 | coalesce(correlationId, 0))"


class _Host:
    """The ranges of all threads."""

    def __init__(self, database: db.Database, strings: dict[int, str]) -> None:
        table = f"{database.table(db.RANGES)} WHERE start NOT NULL"
        starts, ends, threads = database.integers(table, "start", '"end"', "globalTid")
        numbers: dict[Any, int] = defaultdict(count().__next__)
        rows = database.connection.execute(f"SELECT coalesce(text, textId) FROM {table}")
        labels = np.fromiter(map(numbers.__getitem__, map(itemgetter(0), rows)), np.int64)
        texts = [db.text(key) if type(key) is bytes else strings.get(key, "") for key in numbers]
        kinds = np.array([marks.parse(text)[0] for text in texts] or [""])

        self.notes: list[dict[str, Any]] = []
        for text in (text for text, kind in zip(texts, kinds, strict=False) if kind == "note"):
            try:
                self.notes.append(dict(json.loads(marks.parse(text)[1])))
            except ValueError:
                continue  # a profiler may cut a long name short
        self.windows = sorted(
            Window(int(starts[i]), int(ends[i]), *marks.parse(texts[labels[i]]))
            for i in np.flatnonzero(np.isin(kinds, ["call", "marked"])[labels] & (ends > starts))
        )

        self._is_marked = any(note.get("about") == "capture" for note in self.notes)
        if self._is_marked:
            is_telling = np.isin(kinds, ["line", "module", "step"])[labels]
            ends[ends == 0] = _FOR_EVER  # the program ended inside it
        else:  # the program's own ranges stand in for Stitch's
            is_telling = (kinds == "") & np.array([bool(text) for text in texts] or [False])
            is_telling = is_telling[labels]
            alike: dict[str, int] = defaultdict(count().__next__)
            renamed = np.array([alike[_SERIAL.sub("", text)] for text in texts], np.int64)
            labels, texts = renamed[labels], list(alike)
        kept = np.flatnonzero(is_telling & (ends > starts))
        kept = kept[np.lexsort((-ends[kept], starts[kept], threads[kept]))]

        self.scopes, self._texts = [Scope(0, Site())], texts
        self._children: dict[tuple[int, int], int] = {}
        self._threads: dict[int, tuple[Nest, Column]] = {}
        for own in np.split(kept, np.flatnonzero(np.diff(threads[kept])) + 1) if len(kept) else ():
            nest = Nest(starts[own], ends[own])
            self._threads[int(threads[own[0]])] = nest, self._scopes_of(nest, labels[own])

    def _child(self, parent: int, label: int) -> int:
        if (parent, label) not in self._children:
            site, text = self.scopes[parent].site, self._texts[label]
            if self._is_marked:
                site = site.within(text)
            elif found := marks.FOREIGN_LINE.search(text):
                site = site._replace(file=found[1], line=int(found[2]))
            else:
                site = site._replace(module=text)
            self._children[parent, label] = len(self.scopes)
            self.scopes.append(Scope(parent, site))
        return self._children[parent, label]

    def _scopes_of(self, nest: Nest, labels: Column) -> Column:
        """Of each range, and last that of no range, which is 0."""
        scopes, width = np.zeros(len(labels) + 1, np.int64), len(self._texts)
        for level in nest.levels:
            pairs = scopes[nest.parents[level]] * width + labels[level]
            distinct = np.unique(pairs)
            children = np.array([self._child(*divmod(pair, width)) for pair in distinct.tolist()])
            scopes[level] = children[np.searchsorted(distinct, pairs)]
        return scopes

    def _note_visits(self, nest: Nest, scopes: Column, launchers: Column) -> None:
        visits = nest.around(launchers)
        for _ in range(2):
            distinct, firsts = np.unique(scopes[visits], return_index=True)
            for scope, start in zip(distinct, nest.starts[visits[firsts]].tolist(), strict=True):
                self.scopes[scope].visits = sorted([*self.scopes[scope].visits, start])[:2]
            visits = np.delete(visits, firsts)

    def scopes_at(self, times: Column, threads: Column, are_launches: bool) -> Column:
        """A thread outside any range, such as autograd's, works for its process's first thread."""
        found, leaders = np.zeros(len(times), np.int64), dict[int, int]()
        for thread in self._threads:
            leaders.setdefault(thread >> db.THREAD_BITS, thread)
        turns = [(thread, 0) for thread in self._threads]
        for thread, shift in [*turns, *((thread, db.THREAD_BITS) for thread in leaders.values())]:
            nest, scopes = self._threads[thread]
            chosen = np.flatnonzero((threads >> shift == thread >> shift) & (found == 0))
            ranges = nest.innermost(times[chosen])
            found[chosen] = scopes[ranges]
            if are_launches and not shift:
                self._note_visits(nest, scopes, ranges)
        return found


def _without_waiting(
    starts: Column, ends: Column, keys: Column, devices: Column, streams: Column
) -> Column:
    """A kernel that starts early waits for the one before it in its stream, whose time that is."""
    order = np.lexsort((starts, streams, devices, processes := keys >> 32))
    before, after = order[:-1], order[1:]
    follows = streams[after] != 0  # older captures name none
    for column in (processes, devices, streams):
        follows &= column[before] == column[after]
    before, after, later = before[follows], after[follows], starts.copy()
    later[after] = np.clip(ends[before], starts[after], ends[after])
    return later


def _gpu_work(database: db.Database, strings: dict[int, str]) -> tuple[list[Column], list[Name]]:
    """Columns of start, end, key, `deviceId` and name."""
    names: dict[Name, int] = defaultdict(count().__next__)
    kinds: dict[str, tuple[str, Any]] = {
        db.KERNELS: ("demangledName", lambda n: Name("kernel", strings.get(n, f"kernel {n}"))),
        db.COPIES: ("copyKind", lambda n: Name("copy", _DIRECTIONS.get(n, "copy within the GPU"))),
        db.FILLS: ("0", lambda _: Name("copy", "memset")),
        db.GRAPHS: ("0", lambda _: Name("kernel", GRAPH)),
    }
    parts = []
    for table, (detail, name) in kinds.items():
        rows = f'{database.table(table)} WHERE CAST("end" AS INTEGER) >= CAST(start AS INTEGER)'
        wanted = ("start", '"end"', _key("globalPid"), "deviceId", detail)
        stream = "streamId" if table == db.KERNELS else "0"
        starts, ends, keys, devices, details, streams = database.integers(rows, *wanted, stream)
        columns = [_without_waiting(starts, ends, keys, devices, streams), ends, keys, devices]
        distinct = np.unique(details)
        numbers = np.array([names[name(n)] for n in distinct.tolist()], np.int64)
        parts.append([*columns, numbers[np.searchsorted(distinct, details)]])
    order = np.argsort(np.concatenate([part[0] for part in parts]), kind="stable")
    return [np.concatenate(column)[order] for column in zip(*parts, strict=True)], list(names)


def _gpu_numbers(database: db.Database, processes: Column, ordinals: Column) -> Column:
    """The machine's number for each GPU, in place of its process's own."""
    numbers, rows = ordinals.copy(), f"{database.table(db.ORDINALS)} WHERE gpuId NOT NULL"
    for process, ordinal, gpu in zip(
        *database.integers(rows, "pid", "cudaId", "gpuId"), strict=True
    ):
        numbers[(processes == process) & (ordinals == ordinal)] = gpu
    return numbers


def _devices(
    database: db.Database, notes: list[dict[str, Any]], used: list[int]
) -> dict[int, Device | None]:
    if told := [note["device"] for note in notes if note.get("device")]:
        return dict.fromkeys(used, Device(**told[0]))
    listed = {}
    rows = database.connection.execute(f"SELECT * FROM {database.table(db.DEVICES)}")
    for number, name, *figures in rows:
        major, minor, *rates = (f if type(f) in (int, float) and f >= 1 else 0 for f in figures)
        listed[number] = Device(db.text(name), (major, minor), *rates)
    return {number: listed.get(number, next(iter(listed.values()), None)) for number in used}


def read(database: db.Database) -> Trace:
    strings = database.strings()
    host = _Host(database, strings)
    if any(note.get("format", 0) > marks.FORMAT for note in host.notes):
        raise ProfileError("A newer Stitch made this capture. Upgrade stitch-ls to read it.")

    def calls(pattern: re.Pattern[str], *columns: str) -> list[Column]:
        ids = ",".join(str(number) for number, text in strings.items() if pattern.search(text))
        rows = f"{database.table(db.CALLS)} WHERE nameId IN ({ids})"
        starts, threads, *others = database.integers(rows, "start", "globalTid", *columns)
        return [starts, host.scopes_at(starts, threads, pattern is _LAUNCHES), *others]

    began, scopes, ended, processes = calls(_WAITS, '"end"', _process("globalTid"))
    none = np.zeros_like(began)
    waits = Events(began, ended, began, scopes, none, processes, none).at(np.argsort(began))
    asked, scopes, keys = calls(_LAUNCHES, _key("globalTid"))
    (starts, ends, wanted, ordinals, name_ids), names = _gpu_work(database, strings)
    edges = np.array([edge for window in host.windows for edge in window[:2]], np.int64)
    times = [column for column in (starts, ends, began, asked, edges) if len(column)]
    if times and max(int(t.max()) for t in times) - min(int(t.min()) for t in times) > _LONGEST:
        raise ValueError("its times lie weeks apart")
    gpus = _gpu_numbers(database, processes := wanted >> 32, ordinals)
    work = Events(starts, ends, starts.copy(), np.zeros_like(starts), name_ids, processes, gpus)
    if len(keys):
        order = np.argsort(keys, kind="stable")
        nearest = order[np.minimum(np.searchsorted(keys[order], wanted), len(keys) - 1)]
        matched = keys[nearest] == wanted
        work.launches[matched] = asked[nearest[matched]]
        work.scopes[matched] = scopes[nearest[matched]]
    is_kernel = np.array([name.kind == "kernel" for name in names], bool)[name_ids]
    devices = _devices(database, host.notes, np.unique(gpus[is_kernel]).tolist())
    return Trace(work, waits, names, host.scopes, host.windows, host.notes, devices, len(keys) > 0)
