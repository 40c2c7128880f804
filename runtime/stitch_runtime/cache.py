"""A bounded folder of files that can be made again: builds and tuning choices."""

import atexit
import hashlib
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from stitch_runtime.errors import StitchError

MAX_BYTES = 2 << 30
SHARED_BUILDS = "STITCH_SHARED_BUILDS"
"""Names the builds of another cache, for a process that can read them but not add to them."""
_TRIMS = 64
"""How often the cache is measured, on average, while builds of its whole size are added."""
_ABANDONED_SECONDS = 24 * 3600
_LEAST_FREE = 1 << 20
_CHECKSUM = ".crc"
"""A checksum beside each build shows what a power cut damaged, so builds need no fsync."""


@cache
def _temporary_root() -> Path:
    """For this process and its children. Containers often have no home that can be written."""
    path, owner = tempfile.mkdtemp(prefix="stitch-cache-"), os.getpid()
    atexit.register(lambda: shutil.rmtree(path, True) if owner == os.getpid() else None)
    os.environ["STITCH_CACHE_DIR"] = path
    return Path(path)


def root() -> Path:
    if chosen := os.environ.get("STITCH_CACHE_DIR"):
        return Path(chosen).absolute()
    usual = user_cache_path("stitch")
    with suppress(OSError):
        usual.mkdir(parents=True, exist_ok=True)
    return usual if os.access(usual, os.W_OK) else _temporary_root()


def unusable(cause: str | None) -> StitchError:
    return StitchError(
        f"The cache in {root()} cannot be written: {cause}. STITCH_CACHE_DIR can name another."
    )


def is_full() -> bool:
    """Not every compiler says so when it runs out of room."""
    return shutil.disk_usage(root()).free < _LEAST_FREE


def folder(kind: str) -> Path:
    path = root() / kind
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise unusable(error.strerror) from error
    return path


def digest(*parts: str | bytes) -> str:
    total = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogateescape") if isinstance(part, str) else part
        total.update(len(data).to_bytes(8, "little") + data)
    return total.hexdigest()[:32]


def _lock(entry: Path) -> FileLock:
    # The kernel drops this kind of lock when its holder dies, so a killed build blocks nobody.
    # Entries share 4,096 lock files, which therefore never need deleting.
    return FileLock(folder("locks") / entry.name[:3])


def _checksum_file(entry: Path) -> Path:
    return entry.with_name(entry.name + _CHECKSUM)


def _checksum(path: Path) -> bytes:
    return b"%08x" % zlib.crc32(path.read_bytes())


def _is_whole(entry: Path) -> bool:
    try:
        return _checksum_file(entry).read_bytes() == _checksum(entry)
    except OSError:
        return False


def find(key: str, suffix: str) -> Path | None:
    """The file stored under `key`, unless it is absent or damaged."""
    for place in filter(None, (str(folder("builds")), os.environ.get(SHARED_BUILDS))):
        entry = Path(place, f"{key}{suffix}")
        with suppress(OSError):  # it is absent, or the cache is read-only
            os.utime(entry)
        if _is_whole(entry):
            return entry
    return None


def fetch(key: str, suffix: str, make: Callable[[Path], object]) -> Path:
    """The file stored under `key`. If it is absent or damaged, `make` writes it.

    One process does so, and the others wait.
    `make` must not call `fetch`. It may leave other files beside the path that it is given.
    """
    if found := find(key, suffix):
        return found
    entry = folder("builds") / f"{key}{suffix}"
    try:
        with _lock(entry):
            if not _is_whole(entry):
                _make(entry, make)
    except OSError as error:
        raise unusable(error.strerror) from error
    if zlib.crc32(key.encode()) % max(MAX_BYTES // _TRIMS, 1) <= entry.stat().st_size:
        _trim(keep=entry)
    return entry


def _make(entry: Path, make: Callable[[Path], object]) -> None:
    # The folder is new each time, since the compiler of a killed build may still be writing.
    for left in entry.parent.glob(f"{entry.stem}.*.partial"):
        shutil.rmtree(left, ignore_errors=True)
    with tempfile.TemporaryDirectory(".partial", f"{entry.stem}.", entry.parent) as scratch:
        make(draft := Path(scratch, entry.name))
        (checksum := _checksum_file(draft)).write_bytes(_checksum(draft))
        draft.replace(entry)
        checksum.replace(_checksum_file(entry))


def _trim(keep: Path) -> None:
    """Delete the least recently used builds until the rest fit."""
    entries = []
    for path in keep.parent.iterdir():
        with suppress(FileNotFoundError):
            entries += [] if path.suffix == _CHECKSUM else [(path.stat(), path)]
    for stat, path in entries:
        if path.suffix == ".partial" and time.time() - stat.st_mtime > _ABANDONED_SECONDS:
            shutil.rmtree(path, ignore_errors=True)
    excess = sum(stat.st_size for stat, _ in entries) - MAX_BYTES
    for stat, path in sorted(entries, key=lambda entry: entry[0].st_mtime):
        if excess <= 0:
            break
        if path != keep:
            with suppress(Timeout, OSError), _lock(path).acquire(blocking=False):
                path.unlink()
                _checksum_file(path).unlink(missing_ok=True)
                excess -= stat.st_size
