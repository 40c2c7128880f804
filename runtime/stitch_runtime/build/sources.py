"""The files that a program is built from."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from stitch_runtime.errors import StitchError

Texts = dict[Path, bytes]

_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)[">]', re.MULTILINE)


def includes(text: bytes) -> list[bytes]:
    return _INCLUDE.findall(text.removeprefix(b"\xef\xbb\xbf"))


def included_by(path: Path, text: bytes) -> list[Path]:
    """Directly, of the files beside or below it."""
    named = (os.path.join(path.parent, os.fsdecode(name)) for name in includes(text))
    return [Path(os.path.realpath(file)) for file in named if os.path.isfile(file)]


def read_sources(source: Path) -> Texts:
    """The file, and every file beside or below it that it includes, directly or not."""
    texts: Texts = {}
    waiting = [Path(os.path.realpath(source))]
    while waiting:
        if (path := waiting.pop()) in texts:
            continue
        try:
            texts[path] = path.read_bytes()
        except OSError as error:
            raise StitchError(f"{path} cannot be read: {error.strerror}") from error
        waiting += included_by(path, texts[path])
    return texts


def units_of(source: Path) -> dict[Path, Texts]:
    """The files that are compiled for a program, its own first, each with its `read_sources`.

    An included `NAME.cuh` brings `NAME.cu` with it, if that exists.
    """
    source, own = source.resolve(), read_sources(source)
    beside = {path.with_suffix(".cu") for path in own if path.suffix == ".cuh"} - {source}
    return {source: own} | {unit: read_sources(unit) for unit in sorted(beside) if unit.is_file()}


def contents(units: Iterable[Texts]) -> list[bytes]:
    return [text for texts in units for text in texts.values()]
