"""Writes into a user's folders, where nothing may be lost: the support code, and any other file."""

import errno
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from stitch_runtime.cache import digest

SOURCE = Path(__file__).with_name("include")
_PREFIX, _DRAFT, _READY = ".stitch-", ".draft", ".ready"
_ABANDONED_SECONDS = 600


@cache
def folder_name() -> str:
    """Named after its contents, so modules of different releases can share a folder."""
    files = sorted(filter(Path.is_file, SOURCE.rglob("*")))
    return f"stitch_{digest(*map(Path.read_bytes, files))[:8]}"


def install(beside: Path) -> None:
    """Add what is missing, each file whole or not at all. The user's edits stay."""
    sources = filter(Path.is_file, SOURCE.rglob("*"))
    places = {beside / folder_name() / source.relative_to(SOURCE): source for source in sources}
    write_atomically({to: source.read_bytes() for to, source in places.items() if not to.exists()})


def _sync(path: Path) -> None:
    """Else a power cut after a rename can leave an empty file in place of the old one."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def write_atomically(files: Mapping[Path, bytes]) -> None:
    """Replace no file until all are written, so that a full disk changes nothing.

    Files of one folder change together: after a kill between two, `finish_writes` does the rest.
    They are moved in reverse order of name, so that a wrapper comes before its `.cu` file, and can
    finish the write when it is imported.
    """
    drafts: dict[Path, Path] = {}
    try:
        for link, data in files.items():
            path = link.resolve()
            if path.parent not in drafts:
                path.parent.mkdir(parents=True, exist_ok=True)
                drafts[path.parent] = Path(tempfile.mkdtemp(_DRAFT, _PREFIX, path.parent))
            (staged := drafts[path.parent] / path.name).write_bytes(data)
            if path.is_dir():
                raise IsADirectoryError(errno.EISDIR, f"{path.name} is a folder", str(path))
            with suppress(OSError):
                shutil.copymode(path, staged)
            _sync(staged)
        for draft in drafts.values():
            _sync(draft)
            _move_out(draft.rename(draft.with_suffix(_READY)), lambda _, __: True)
            _sync(draft.parent)
    finally:
        for draft in drafts.values():
            shutil.rmtree(draft, ignore_errors=True)


def _move_out(ready: Path, is_wanted: Callable[[Path, Path], bool]) -> None:
    """Another process may be doing the same."""
    with suppress(FileNotFoundError):
        for staged in sorted(ready.iterdir(), reverse=True):
            with suppress(FileNotFoundError):
                if is_wanted(staged, path := ready.parent / staged.name):
                    staged.replace(path)
    shutil.rmtree(ready, ignore_errors=True)


def _is_newer(staged: Path, path: Path) -> bool:
    return not path.exists() or staged.stat().st_mtime_ns >= path.stat().st_mtime_ns


def finish_writes(folder: Path) -> None:
    """Complete what a killed `write_atomically` had begun to replace, and clear its drafts.

    A file that was saved since then stays as it is.
    """
    for left in folder.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if left.is_symlink():
                continue
            age = time.time() - left.stat().st_mtime
            if left.suffix == _READY:
                _move_out(left, _is_newer)
            elif left.suffix == _DRAFT and age > _ABANDONED_SECONDS:
                shutil.rmtree(left)
