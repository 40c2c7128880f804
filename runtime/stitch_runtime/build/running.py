"""Runs a compiler, and tells a fault in the source from a full disk or a lack of memory."""

import os
import re
import subprocess
from collections.abc import Iterable
from pathlib import Path

from stitch_runtime import cache
from stitch_runtime.errors import BuildError, StitchError

SHELL_CHARACTERS = re.compile(r"[$`\"\\\n]")
_NO_SPACE = re.compile("No space left on device|Disk quota exceeded")


def check_nvcc_arguments(arguments: Iterable[str]) -> None:
    """nvcc hands them to a shell, within double quotes."""
    for odd in filter(SHELL_CHARACTERS.search, arguments):
        raise StitchError(f"nvcc cannot take a path with a quote, $, ` or \\ in it: {odd}")


def run(command: list[str], doing: str, out: Path, naming: Iterable[str] = ("-o",)) -> None:
    """`naming` comes before `out` on the command line."""
    environment = {**os.environ, "LC_ALL": "C"}
    if "," not in str(out):  # nvcc would cut the names of its temporary files there
        environment["TMPDIR"] = str(out.parent)  # where the next build clears what a kill leaves
    done = subprocess.run(
        [*command, *naming, str(out)],
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        env=environment,
    )
    if done.returncode == 0:
        return
    program, log = Path(command[0]).name, done.stdout + done.stderr
    if _NO_SPACE.search(log) or cache.is_full():
        raise cache.unusable("No space left on device")
    if done.returncode < 0 or "Killed signal terminated" in log:
        raise StitchError(f"{program} was killed, and could not {doing}. Is memory short?")
    raise BuildError(f"{program} failed to {doing}:", log)


def run_nvcc(command: list[str], doing: str, out: Path) -> None:
    check_nvcc_arguments([*command, str(out)])
    run(command, doing, out)
