"""Builds a `.cu` file into a shared library, for a GPU or for the host, through the cache."""

from pathlib import Path

from stitch_runtime.build import prebuilt
from stitch_runtime.build.compilers import HOST
from stitch_runtime.build.compiling import Reuse, library, objects
from stitch_runtime.build.sources import contents, read_sources, units_of
from stitch_runtime.errors import MissingToolError, StitchError

__all__ = [
    "HOST",
    "Reuse",
    "build",
    "build_ahead",
    "compile_unit",
    "provide",
    "read_sources",
    "units_of",
]

_provided: dict[Path, Path | None] = {}


def provide(source: Path, built: Path | None) -> None:
    """Another process builds `source` for this one. With None, it has not finished."""
    _provided[source.resolve()] = built


def compile_unit(source: Path, target: str, reuse: Reuse = "parts") -> list[Path]:
    """The object files that `build` makes of this one file."""
    return objects([read_sources(source)], target, portable=False, reuse=reuse)


def build(source: Path, target: str, reuse: Reuse = "parts") -> Path:
    """The shared library for `source` as it is on disk now. That may have been built ahead."""
    if source.resolve() in _provided:
        if (built := _provided[source.resolve()]) is None:
            raise StitchError(f"{source.name} is still being built.")
        return built
    units = units_of(source)
    if ready := prebuilt.find(source, target, contents(units.values())):
        return ready
    try:
        return library(units, target, portable=False, reuse=reuse)
    except MissingToolError as error:
        if why := prebuilt.why_none_fits(source, target):
            raise MissingToolError(f"{why}{error}") from None
        raise


def build_ahead(source: Path, target: str) -> Path:
    """Keep the library beside `source`, where `build` finds it without any compiler."""
    units = units_of(source)
    built = library(units, target, portable=True, reuse="parts")
    return prebuilt.keep(source, target, contents(units.values()), built)
