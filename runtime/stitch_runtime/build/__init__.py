"""Builds a `.cu` file into a shared library, for a GPU or for the host, through the cache."""

import os
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from stitch_runtime import cache
from stitch_runtime.build import prebuilt
from stitch_runtime.build.compilers import HOST, Compiler, compiler_for
from stitch_runtime.build.partition import Part, partition
from stitch_runtime.errors import BuildError, MissingToolError, StitchError
from stitch_runtime.source.waits import races

__all__ = ["HOST", "build", "build_ahead", "compile_unit", "read_sources", "units_of"]

Texts = dict[Path, bytes]

MAX_COMPILERS = 16

_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)[">]', re.MULTILINE)


def _includes(text: bytes) -> list[bytes]:
    return _INCLUDE.findall(text.removeprefix(b"\xef\xbb\xbf"))


def read_sources(source: Path) -> Texts:
    """The file, and every file beside or below it that it includes, directly or not."""
    texts: Texts = {}
    waiting = [os.path.realpath(source)]
    while waiting:
        if (path := Path(waiting.pop())) in texts:
            continue
        try:
            texts[path] = path.read_bytes()
        except OSError as error:
            raise StitchError(f"{path} cannot be read: {error.strerror}") from error
        named = (os.path.join(path.parent, os.fsdecode(name)) for name in _includes(texts[path]))
        waiting += map(os.path.realpath, filter(os.path.isfile, named))
    return texts


def units_of(source: Path) -> dict[Path, Texts]:
    """The files that are compiled for a program, its own first, each with its `read_sources`.

    An included `NAME.cuh` brings `NAME.cu` with it, if that exists.
    """
    source, own = source.resolve(), read_sources(source)
    beside = {path.with_suffix(".cu") for path in own if path.suffix == ".cuh"} - {source}
    return {source: own} | {unit: read_sources(unit) for unit in sorted(beside) if unit.is_file()}


def _contents(units: Iterable[Texts]) -> list[bytes]:
    return [text for texts in units for text in texts.values()]


def _compiler(target: str, units: Iterable[Texts], portable: bool) -> Compiler:
    included = {name for text in _contents(units) for name in _includes(text)}
    return compiler_for(target, included, portable)


def _compile(texts: Texts, part: Part | None, target: str, portable: bool) -> Path:
    """`texts` is a unit's `read_sources`. Its own text counts only as far as `part` holds it."""
    compiler, (source, *headers) = _compiler(target, [texts], portable), texts

    def make(out: Path) -> None:
        if part:
            (given := out.with_suffix(".part.cu")).write_bytes(part.text(source))
        compiler.compile(given if part else source, out)
        if read_sources(source) != texts:
            raise StitchError(f"{source.name} changed while it was being built. Try again.")

    own: Sequence[str | bytes]
    own = [source.name, str(part.line), part.head, part.body] if part else [texts[source]]
    key = cache.digest(*compiler.identity, *own, *(texts[header] for header in headers))
    return cache.fetch(key, ".o", make)


def _refuse_races(source: Path, content: bytes) -> None:
    """On every target, and in a compiler's words, so that the editor shows the line."""
    found = races(content.decode("utf-8-sig", "replace"))
    if log := "\n".join(f"{source}:{line}:1: error: {message}" for line, message in found):
        raise BuildError(f"{source.name} has a race:", log)


def _objects(units: Sequence[Texts], target: str, portable: bool) -> list[Path]:
    """Each unit is cached by its content, so the support code is built once for all programs."""

    def compile_all(work: Iterable[tuple[Texts, Part | None]]) -> list[Path]:
        with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), MAX_COMPILERS)) as pool:
            return list(pool.map(lambda job: _compile(job[0], job[1], target, portable), work))

    program, *others = units
    _refuse_races(*next(iter(program.items())))
    if parts := partition(*next(iter(program.items()))):
        with suppress(BuildError):  # the whole file then says what is wrong, if anything is
            return compile_all([*((unit, None) for unit in others), *((program, p) for p in parts)])
    return compile_all((unit, None) for unit in units)


def compile_unit(source: Path, target: str) -> list[Path]:
    """The object files that `build` makes of this one file."""
    return _objects([read_sources(source)], target, portable=False)


def _library(units: dict[Path, Texts], target: str, portable: bool) -> Path:
    linker = _compiler(target, units.values(), portable)
    objects = _objects([*units.values()], target, portable)
    key = cache.digest(*linker.identity, *(path.name for path in objects))
    return cache.fetch(key, ".so", lambda out: linker.link(objects, out))


def build(source: Path, target: str) -> Path:
    """The shared library for `source` as it is on disk now. That may have been built ahead."""
    units = units_of(source)
    if ready := prebuilt.find(source, target, _contents(units.values())):
        return ready
    try:
        return _library(units, target, portable=False)
    except MissingToolError as error:
        if why := prebuilt.why_none_fits(source, target):
            raise MissingToolError(f"{why}{error}") from None
        raise


def build_ahead(source: Path, target: str) -> Path:
    """Keep the library beside `source`, where `build` finds it without any compiler."""
    units = units_of(source)
    library = _library(units, target, portable=True)
    return prebuilt.keep(source, target, _contents(units.values()), library)
