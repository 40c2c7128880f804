"""The support code that is copied beside each generated program."""

import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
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
            write_atomically({target: source.read_bytes()})


def write_atomically(files: Mapping[Path, bytes]) -> None:
    """Replace no file until all are written, so that a full disk changes nothing."""
    with ExitStack() as stack:
        moves = []
        for link, data in files.items():
            path = link.resolve()
            path.parent.mkdir(parents=True, exist_ok=True)
            scratch = tempfile.TemporaryDirectory(prefix=".stitch-", dir=path.parent)
            staged = Path(stack.enter_context(scratch), path.name)
            staged.write_bytes(data)
            moves.append((staged, path))
        for staged, path in moves:
            staged.replace(path)
