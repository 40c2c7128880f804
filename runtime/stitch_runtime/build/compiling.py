"""Compiles a program's files and parts side by side, and links them, all through the cache."""

import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal

from stitch_runtime import cache
from stitch_runtime.build.compilers import Compiler, Nvcc, compiler_for
from stitch_runtime.build.partition import KERNELS, Part, partition
from stitch_runtime.build.sources import Texts, contents, includes, read_sources
from stitch_runtime.errors import BuildError, StitchError
from stitch_runtime.source.waits import races

MAX_COMPILERS = 16

Reuse = Literal["parts", "kernels", "host code"]
"""What a build takes over from that of an earlier text.

With "kernels", each has a part of its own, which is reused wherever it has moved in the file. Its
line numbers can then be wrong, so such a library is for checks, and not for profilers.

With "host code", a kernel of which only the body has changed also goes without the host compiler's
passes, which are over half of nvcc's time. It may then build where those would have failed.
"""


def _compiler(target: str, units: Iterable[Texts], portable: bool) -> Compiler:
    included = {name for text in contents(units) for name in includes(text)}
    return compiler_for(target, included, portable)


class _Unit:
    """One file, with all that it includes."""

    def __init__(self, texts: Texts, target: str, portable: bool) -> None:
        self._texts, self._compiler = texts, _compiler(target, [texts], portable)
        self.source, *headers = texts
        self._base = cache.digest(*self._compiler.identity, *(texts[name] for name in headers))

    def _fetch(self, key: str, part: Part | None, compile_to: Callable[[Path, Path], None]) -> Path:
        def make(out: Path) -> None:
            if part:
                (given := out.with_suffix(".part.cu")).write_bytes(part.text(self.source))
            compile_to(given if part else self.source, out)
            if read_sources(self.source) != self._texts:
                raise StitchError(
                    f"{self.source.name} changed while it was being built. Try again."
                )

        if found := cache.find(key, ".o"):
            return found
        self._compiler.prepare()
        return cache.fetch(key, ".o", make)

    def whole(self) -> Path:
        key = cache.digest(self._base, self._texts[self.source])
        return self._fetch(key, None, self._compiler.compile)

    def part(self, part: Part, reuse: Reuse) -> Path:
        compiler = self._compiler
        line = str(part.line) if reuse == "parts" else ""
        key = cache.digest(self._base, self.source.name, line, part.head, part.body)
        if reuse == "parts" or not isinstance(compiler, Nvcc):
            return self._fetch(key, part, compiler.compile)
        host_key = cache.digest(self._base, "host code", part.host_code())
        if reuse == "host code" and not cache.find(key, ".o"):
            earlier = cache.find(host_key, ".o")
            if earlier and compiler.has_separable_kernels(earlier):
                return self._fetch(
                    cache.digest(key, host_key),
                    part,
                    lambda given, out: compiler.compile_kernels(given, earlier, out),
                )
        compiled = self._fetch(key, part, compiler.compile)
        cache.fetch(host_key, ".o", lambda out: shutil.copyfile(compiled, out))
        return compiled


def _refuse_races(source: Path, content: bytes) -> None:
    """On every target, and in a compiler's words, so that the editor shows the line."""
    found = races(content.decode("utf-8-sig", "replace"))
    if log := "\n".join(f"{source}:{line}:1: error: {message}" for line, message in found):
        raise BuildError(f"{source.name} has a race:", log)


def objects(units: Sequence[Texts], target: str, portable: bool, reuse: Reuse) -> list[Path]:
    """Each unit is cached by its content, so the support code is built once for all programs."""

    def compile_all(work: Iterable[Callable[[], Path]]) -> list[Path]:
        with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), MAX_COMPILERS)) as pool:
            return list(pool.map(lambda job: job(), work))

    _refuse_races(*next(iter(units[0].items())))
    program, *others = (_Unit(texts, target, portable) for texts in units)
    rest, kernels = [unit.whole for unit in others], KERNELS if reuse == "parts" else 1
    if parts := partition(program.source, units[0][program.source], kernels):
        with suppress(BuildError):  # the whole file then says what is wrong, if anything is
            return compile_all([*rest, *(partial(program.part, part, reuse) for part in parts)])
    return compile_all([program.whole, *rest])


def library(units: dict[Path, Texts], target: str, portable: bool, reuse: Reuse) -> Path:
    linker = _compiler(target, units.values(), portable)
    key = cache.digest(reuse, *linker.identity, *contents(units.values()))
    if found := cache.find(key, ".so"):
        return found
    compiled = objects([*units.values()], target, portable, reuse)
    return cache.fetch(key, ".so", partial(linker.link, compiled))
