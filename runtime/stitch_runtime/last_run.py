"""Why a generated module fell back in its last real run, kept in the cache for the editor."""

from contextlib import suppress
from pathlib import Path

from stitch_runtime import cache
from stitch_runtime.errors import StitchError


def folder() -> Path:
    return cache.root() / "fallbacks"


def _file(cuda: Path) -> Path:
    return folder() / cache.digest(str(cuda.resolve()))


class LastRun:
    """This process's. It replaces the one before at its first call."""

    def __init__(self, cuda: Path) -> None:
        self._cuda = cuda
        self._has_begun = self._has_cause = False

    def begin(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            with suppress(OSError):
                _file(self._cuda).unlink()

    def note(self, cause: str) -> None:
        """Only the first is kept."""
        if not self._has_cause:
            self._has_cause = True
            with suppress(OSError, StitchError):
                cache.folder(folder().name)
                _file(self._cuda).write_text(cause, "utf-8", "replace")


def fallback_cause(cuda: Path, wrapper: Path) -> str | None:
    """None unless a call fell back in the last run since the module was stitched."""
    with suppress(OSError):
        if (file := _file(cuda)).stat().st_mtime >= wrapper.stat().st_mtime:
            return file.read_text("utf-8", "replace") or None
    return None
