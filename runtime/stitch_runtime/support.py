"""The support code that is copied beside each generated program."""

import shutil
import tempfile
from functools import cache
from pathlib import Path

from stitch_runtime.cache import digest

SOURCE = Path(__file__).with_name("include")


@cache
def folder_name() -> str:
    """Named after its contents, so pairs from different releases can share a directory."""
    files = sorted(filter(Path.is_file, SOURCE.rglob("*")))
    return f"stitch_{digest(*map(Path.read_bytes, files))[:8]}"


def install(beside: Path) -> None:
    """Add what is missing, each file whole or not at all. The user's edits stay."""
    for source in filter(Path.is_file, SOURCE.rglob("*")):
        target = beside / folder_name() / source.relative_to(SOURCE)
        if not target.exists():
            write_atomically(target, source.read_bytes())


def write_atomically(path: Path, data: bytes) -> None:
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=".stitch-", dir=path.parent))
    try:
        (scratch / path.name).write_bytes(data)
        (scratch / path.name).replace(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
