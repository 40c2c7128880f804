"""A user's files: finding them, telling whether one has changed, and keeping a copy."""

import itertools
import os
import shutil
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

from stitch_runtime.cache import digest
from stitch_runtime.errors import StitchError
from stitch_runtime.record import read_record, text_hash
from stitch_runtime.support import write_atomically

MAX_ENTRIES = 200_000
"""Where a search ends, since a project may hold a data set of millions of files."""
_FOREIGN = ("node_modules", "site-packages", "__pycache__")


def fingerprint(content: Path | bytes) -> str | None:
    """None for a file that cannot be read."""
    try:
        return digest(content.read_bytes() if isinstance(content, Path) else content)
    except OSError:
        return None


def edited_files(wrapper: Path, cuda: Path | None = None) -> list[Path]:
    """Those of a generated module's files that exist and are not what Stitch wrote."""
    try:
        record = read_record(wrapper)
    except StitchError:
        record = None
    hashes = record.generated if record else {}
    return [
        path
        for key, path in (("cuda", cuda or wrapper.with_suffix(".cu")), ("module", wrapper))
        if path.exists() and text_hash(path.read_text("utf-8", "replace")) != hashes.get(key)
    ]


def keep_copy(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.{number}.bak") for number in itertools.count(1))
    copy = next(name for name in names if not os.path.lexists(name))
    write_atomically({copy: path.read_bytes()})
    shutil.copystat(path, copy)
    return copy


def package_root(path: Path) -> Path:
    """The folder above the outermost package that a file is in, or else the file's own."""
    return next((f for f in path.parents if not (f / "__init__.py").is_file()), path.parent)


def module_name(path: Path, folder: Path | None = None) -> str:
    """What imports a file. Outside any package, that depends on the importing program's folder."""
    root = package_root(path)
    if root == path.parent and folder and path.is_relative_to(folder):
        root = folder if all(map(str.isidentifier, path.parent.relative_to(folder).parts)) else root
    return ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")


def project_files(root: Path, wanted: Callable[[str], bool]) -> Iterator[Path]:
    """The files with wanted names, nearest first, outside hidden folders and environments."""
    folders, left = deque([root]), MAX_ENTRIES
    while folders and left > 0:
        try:
            with os.scandir(folders.popleft()) as listing:
                entries = list(itertools.islice(listing, MAX_ENTRIES // 20))
        except OSError:
            continue
        left -= len(entries)
        if any(entry.name in ("pyvenv.cfg", "conda-meta") for entry in entries):
            continue
        for entry in entries:
            if not entry.is_dir(follow_symlinks=False):
                yield from [Path(entry.path)] * wanted(entry.name)
            elif not (entry.name.startswith(".") or entry.name in _FOREIGN):
                folders.append(Path(entry.path))
