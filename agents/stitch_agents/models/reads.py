"""Notes the files that the user's code depends on, to tell later whether one has changed.

Python announces each file that it opens and each folder that it lists. Native code does not, as
when safetensors or OpenCV reads a file. So the paths that are spelled out in the user's Python
count too, and so do the weights that lie beside a checkpoint's configuration.
"""

import ast
import itertools
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import source_from_cache
from pathlib import Path
from typing import Any

from stitch_compiler.frontends.origins import is_users_file

MAX_ENTRIES = 1000
"""Of one folder, which may hold a data set."""
_VOLATILE = ("/proc/", "/sys/", "/dev/")
_CODE = (".py", ".pyc", ".cu", ".cuh", ".bak", ".failed", "~")
"""No data, and saved often. One that is really read counts all the same."""


def _stamp(path: str) -> object:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    if os.path.isdir(path):
        return _data_in(path)
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _data_in(folder: str) -> list[str]:
    with suppress(OSError, ValueError), os.scandir(folder) as entries:
        names = (entry.name for entry in itertools.islice(entries, MAX_ENTRIES))
        return sorted(n for n in names if not (n.startswith((".", "__")) or n.endswith(_CODE)))
    return []


def _spelled_paths(source: Path) -> Iterator[str]:
    with suppress(OSError, SyntaxError, ValueError):
        for node in ast.walk(ast.parse(source.read_bytes())):
            text = node.value if isinstance(node, ast.Constant) else None
            if isinstance(text, str) and text.strip("./") and "\n" not in text:
                yield from (os.path.expanduser(text), os.path.join(source.parent, text))


class Reads:
    def __init__(self) -> None:
        self._stamps: dict[str, object] = {}
        self._imported = set[str]()
        self._importable: dict[str, set[str]] = {}
        self._thread: int | None = None
        """The one that is listened to."""
        sys.addaudithook(self._hear)

    @contextmanager
    def noting(self) -> Iterator[None]:
        outer, self._thread = self._thread, threading.get_ident()
        known = set(sys.modules)
        try:
            yield
        finally:
            self._imported |= {name.partition(".")[0] for name in sys.modules.keys() - known}
            self._thread = None
            self._importable = {folder: self._modules_in(folder) for folder in sys.path}
            self._thread = outer

    def _modules_in(self, folder: str) -> set[str]:
        """A new one may hide the one that was imported, or answer an import that failed."""
        with suppress(OSError):
            return {n for n in os.listdir(folder or ".") if n.partition(".")[0] in self._imported}
        return set()

    def _hear(self, event: str, details: tuple[Any, ...]) -> None:
        if event not in ("open", "import", "os.listdir", "os.scandir"):
            return
        if self._thread != threading.get_ident() or isinstance(details[0], int):
            return
        self._thread = None
        try:
            if event == "import":
                self._imported.add(details[0].partition(".")[0])
                self._note(filter(None, details[1:2]))  # an extension's file
            elif event != "open":
                if "importlib" not in sys._getframe(1).f_code.co_filename:
                    self._note([os.fsdecode(details[0] or ".")])
            elif details[2] & os.O_ACCMODE == os.O_RDONLY:
                self._opened(os.path.abspath(os.fsdecode(details[0])))
        finally:
            self._thread = threading.get_ident()

    def _opened(self, path: str) -> None:
        with suppress(ValueError):
            path = source_from_cache(path) if path.endswith(".pyc") else path
        if path in self._stamps:
            return
        self._note([path])
        if path.endswith(".py") and is_users_file(path):
            self.note_with_contents(_spelled_paths(Path(path)))
        elif path.endswith(".json") and is_users_file(path):  # as a checkpoint's configuration is
            self._note(map(str, Path(path).parent.glob("*.safetensors")))

    def note_with_contents(self, paths: Iterable[str]) -> None:
        for path in paths:
            inside = (os.path.join(path, name) for name in _data_in(path))
            self._note([path, *inside])

    def _note(self, paths: Iterable[str]) -> None:
        for path in map(os.path.abspath, paths):
            if path not in self._stamps and not f"{path}/".startswith(_VOLATILE):
                self._stamps[path] = _stamp(path)

    def have_changed(self) -> bool:
        return any(_stamp(path) != was for path, was in self._stamps.items()) or any(
            self._modules_in(folder) != was for folder, was in self._importable.items()
        )
