"""Keeps each verdict of "wrong" across sessions, outside the workspace.

A pass is not kept: it holds for one torch and one GPU, and a new session may have others.
"""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from platformdirs import user_state_path

from stitch_agents.jobs import Result, Status, parse
from stitch_runtime.cache import digest
from stitch_runtime.support import write_atomically
from stitch_server.lsp.units import Key


@dataclass(frozen=True)
class Failure:
    result: Result
    files: dict[str, str | None]
    """The fingerprints of the text that it is about."""


def _file(key: Key) -> Path:
    return user_state_path("stitch") / "failures" / f"{digest(repr(key))}.json"


def keep(key: Key, result: Result, files: dict[Path, str | None]) -> None:
    """Any other verdict ends the one that was kept."""
    with suppress(OSError):
        if result.status == Status.WRONG:
            failure = Failure(result, {str(path): was for path, was in files.items()})
            write_atomically({_file(key): json.dumps(asdict(failure)).encode()})
        else:
            _file(key).unlink()


def recall(key: Key) -> Failure | None:
    with suppress(OSError, ValueError):
        return parse(Failure, json.loads(_file(key).read_bytes()))
    return None
