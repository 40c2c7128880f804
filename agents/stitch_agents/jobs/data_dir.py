"""Where Stitch keeps what belongs to the user and to no one project."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from platformdirs import user_data_path

from stitch_agents.jobs import JobError, Status


def data_folder() -> Path:
    return Path(os.environ.get("STITCH_DATA_DIR") or user_data_path("stitch")).absolute()


def check_format(path: Path, found: int, known: int) -> None:
    if found > known:
        message = (
            f"{path} has format {found}, and this Stitch reads up to {known}. Upgrade stitch-ls."
        )
        raise JobError.of(Status.BAD_INPUT, "newer-format", message)


@contextmanager
def database(path: Path, version: int, schema: str) -> Iterator[sqlite3.Connection]:
    """One transaction. `schema` must do no harm if it runs twice."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path, timeout=30)) as connection:
            (found,) = connection.execute("PRAGMA user_version").fetchone()
            check_format(path, found, version)
            if found == 0:
                connection.executescript(f"{schema}; PRAGMA user_version = {version}")
            with connection:
                yield connection
    except (OSError, sqlite3.Error) as error:
        message = f"{path} cannot be used: {error}."
        raise JobError.of(Status.BAD_INPUT, "bad-database", message) from error
