"""The ranges that Stitch leaves in a capture, so that a capture explains itself anywhere.

This is a stored format. Each range is named `stitch:KIND VALUE`:

    call LABEL      one undisturbed call, for its times
    marked LABEL    a call with the ranges below inside it, for its lines
    line FILE:N     a line is running; the file is relative to the profiled one's folder
    module PATH     a submodule is running
    step ID         a step of a generated module is running
    note JSON       a fact about the run

It needs only the standard library, since it is loaded into users' own programs.
"""

import json
import re
from typing import Any, NamedTuple, Protocol
from urllib.parse import quote, unquote

FORMAT = 1
PREFIX = "stitch:"
VARIABLE = "STITCH_PROFILE_REQUEST"
"""Tells a whole program to mark its lines, and how."""
FOREIGN_LINE = re.compile(r"([^\s:]+\.py):(\d{1,9})")
"""A program's own range that holds this counts as that line."""


class Sink(Protocol):
    """Takes nested ranges, on the calling thread."""

    def push(self, mark: str, /) -> object: ...
    def pop(self) -> object: ...


class Site(NamedTuple):
    """Where the host was, by the innermost range of each kind."""

    file: str = ""
    line: int = 0
    module: str = ""
    step: str = ""

    @property
    def identity(self) -> "Site":
        """A step is told by its id alone."""
        return Site(step=self.step) if self.step else self

    def within(self, mark: str) -> "Site":
        kind, value = parse(mark)
        if kind == "line":
            file, _, line = value.rpartition(":")
            return self._replace(file=file, line=int(line)) if line.isdecimal() else self
        if kind == "module":
            return self._replace(module=value)
        return self._replace(step=value) if kind == "step" else self


def spell(kind: str, value: str) -> str:
    # torch.profiler writes names into JSON without escaping them.
    return f"{PREFIX}{kind} {quote(value, safe=' /:,[](){}', errors='surrogateescape')}"


def note(about: str, **facts: Any) -> str:
    return spell("note", json.dumps({"about": about, **facts}, separators=(",", ":")))


def parse(mark: str) -> tuple[str, str]:
    """The kind and the value. Anyone else's range has the kind ""."""
    if not mark.startswith(PREFIX):
        return "", mark
    kind, _, value = mark.removeprefix(PREFIX).partition(" ")
    return kind, unquote(value, errors="surrogateescape")


class Stack:
    """A sink that only knows the current site."""

    def __init__(self) -> None:
        self._sites = [Site()]

    @property
    def site(self) -> Site:
        return self._sites[-1]

    def push(self, mark: str) -> None:
        self._sites.append(self.site.within(mark))

    def pop(self) -> None:
        self._sites.pop()
