"""Finds a capture's files in this workspace, and kernels and steps in those files."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path

from stitch_profiles.records import Place
from stitch_runtime.source.definitions import read_source
from stitch_runtime.source.steps import kernel_lines, outline

MAX_FILES = 2000
MAX_BYTES = 16 << 20
_TRITON = re.compile(r"@triton\.jit\b.*\n(?:\s*@.*\n)*\s*def (\w+)")
_COMMENT = re.compile(r"^[ \t]*//.*", re.MULTILINE)
_SKIPPED = re.compile(r"\..*|node_modules|(site|dist)-packages|__pycache__|stitch_[0-9a-f]{8}")


def text_of(path: Path) -> str:
    """With plain line ends. "" if the file cannot be read."""
    try:
        fits = path.is_file() and path.stat().st_size <= MAX_BYTES
        return read_source(path) if fits else ""
    except (OSError, ValueError):
        return ""


def fingerprint(path: Path) -> str:
    """Changes with any edit that could move a line."""
    return hashlib.sha256(text_of(path).encode()).hexdigest()[:16]


def short_name(kernel: str) -> str:
    """A demangled name without its result, namespaces, template arguments and parameters."""
    text, count = kernel.replace("(anonymous namespace)", "").replace("<unnamed>", ""), 1
    while count:
        text, count = re.subn(r"<[^<>]*>|\([^()]*\)", "", text)
    return text.removeprefix("void ").rpartition("::")[2].strip() or kernel


def _walk(folder: Path) -> Iterator[Path]:
    for parent, folders, files in islice(os.walk(folder), MAX_FILES):
        folders[:] = sorted(name for name in folders if not _SKIPPED.fullmatch(name))
        yield from (Path(parent, name) for name in sorted(files) if name.endswith((".cu", ".cuh")))


class Workspace:
    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders = [folder.resolve() for folder in folders]
        self._found: dict[str, Path] = {}

    def find(self, file: str) -> Path:
        """A path from another machine matches by its longest tail that exists here."""
        if file not in self._found:
            parts = Path(file).parts
            tails = (Path(*parts[first:]) for first in range(len(parts)))
            tried = (folder / tail for tail in tails for folder in self._folders)
            found = next((path for path in tried if os.path.isfile(path)), self._folders[0] / file)
            self._found[file] = Path(os.path.normpath(found))
        return self._found[file]

    def holds(self, file: str) -> bool:
        """Whether this absolute path is a file of the user's own, and no installed header."""
        path = Path(os.path.realpath(file))
        below = (path.relative_to(top) for top in self._folders if path.is_relative_to(top))
        return any(not any(map(_SKIPPED.fullmatch, rest.parts)) for rest in below)

    def relative(self, file: str) -> str:
        """As a mark names it."""
        return os.path.relpath(os.path.realpath(file), self._folders[0])

    def place(self, file: str, line: int) -> Place | None:
        return Place(str(self.find(file)), line) if file else None

    def cuda_files(self, near: Iterable[Path]) -> list[Path]:
        """Those beside the files `near` come first."""
        folders = {file.parent for file in near}
        found = (file for top in self._folders for file in islice(_walk(top), MAX_FILES))
        return sorted(found, key=lambda file: file.parent not in folders)


class Definitions:
    """The kernels and steps in some files. The earlier file wins a name that two of them define."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._texts = {path: text_of(path) for path in dict.fromkeys(files)}

    @cached_property
    def _kernels(self) -> dict[str, Place]:
        kernels: dict[str, Place] = {}
        for path, text in reversed(self._texts.items()):
            lines = kernel_lines(_COMMENT.sub("", text))  # Python's strings may hold kernels
            lines |= {f[1]: text.count("\n", 0, f.end()) + 1 for f in _TRITON.finditer(text)}
            kernels |= {name: Place(str(path), line) for name, line in lines.items()}
        return kernels

    @cached_property
    def _steps(self) -> dict[str, Place]:
        return {
            step.id: Place(str(path), step.site.line)
            for path, text in islice(self._texts.items(), 1)
            for step in outline(text).steps
        }

    def kernel(self, name: str) -> Place | None:
        is_library = re.match(r"(void )?(at|at_cuda_detail|cudnn|cublas\w*|cutlass\w*)::", name)
        return None if is_library else self._kernels.get(short_name(name))

    def step(self, step: str) -> Place | None:
        """The line of the first file that adds this step to its program."""
        return self._steps.get(step)

    def embedded(self, code: str, kernel: Place) -> Place | None:
        """Where a line of CUDA stands below a kernel that is written inside a Python string."""
        lines = _COMMENT.sub("", self._texts.get(Path(kernel.file), "")).split("\n")
        below = enumerate(lines[kernel.line - 1 :], kernel.line)
        found = (number for number, line in below if code.strip() and code.strip() in line)
        return next((Place(kernel.file, number) for number in found), None)
