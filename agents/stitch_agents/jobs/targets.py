"""The file, and the class or function in it, that a user names."""

import os
import stat
from dataclasses import dataclass
from pathlib import Path

from stitch_agents.jobs.findings import JobError, Status

MAX_SOURCE_BYTES = 10**7
_NOT_SOURCES = {
    ".ipynb": "a notebook",
    **dict.fromkeys((".pt", ".pth", ".ckpt", ".safetensors", ".onnx"), "a saved model"),
}


def _absent(path: Path) -> str | None:
    """Why there is no file to read."""
    try:
        facts = path.stat()
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return (
            "is a link to a file that does not exist" if os.path.islink(path) else "does not exist"
        )
    except OSError as error:
        return f"cannot be read: {error.strerror}"
    if not stat.S_ISREG(facts.st_mode):
        return f"is {'a folder' if path.is_dir() else 'a device or a pipe'}, not a Python file"
    return None


def _unfit(path: Path) -> str | None:
    """Why this file cannot be a source."""
    if path.suffix in _NOT_SOURCES:
        return f"is {_NOT_SOURCES[path.suffix]}. Stitch needs a .py file that defines the module"
    if (size := path.stat().st_size) > MAX_SOURCE_BYTES:
        return (
            f"has {size / 1e6:.1f} MB, and a source file may have "
            f"{MAX_SOURCE_BYTES / 1e6:.0f}. Keep data in files that it loads"
        )
    return None


@dataclass(frozen=True)
class Target:
    """`FILE` or `FILE:NAME`, where the name is a class or a function."""

    file: str
    name: str | None = None

    @staticmethod
    def parse(text: str, base: Path | None = None) -> "Target":
        file, colon, name = text.rpartition(":")
        base = base or Path.cwd()
        if not (colon and name.isidentifier()) or os.path.exists(base / text):
            file, name = text, ""
        path = (base / file).absolute()
        for code, check in (("no-such-file", _absent), ("bad-module", _unfit)):
            if problem := check(path):
                raise JobError.of(Status.BAD_INPUT, code, f"{file} {problem}.")
        return Target(str(path.parent.resolve() / path.name), name or None)

    @property
    def path(self) -> Path:
        return Path(self.file)
