"""Tells when Stitch's own code has changed, and with it what a stored result is worth."""

from functools import cache
from importlib import util
from pathlib import Path

from stitch_runtime.cache import digest


@cache
def code_version(*names: str) -> str:
    """A hash of all the files of these modules and packages."""
    origins = [Path(spec.origin) for spec in map(util.find_spec, names) if spec and spec.origin]
    found = (path.parent.rglob("*.*") if path.stem == "__init__" else [path] for path in origins)
    files = sorted(file for each in found for file in each if "__pycache__" not in file.parts)
    return digest(*map(Path.read_bytes, files))
