"""Nsight Systems' SQLite export: the tables that Stitch reads, any of which may be absent.

A saved capture is such an export with nothing else in it, and a CUPTI trace is converted to one.
"""

import os
import re
import sqlite3
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from stitch_profiles.nesting import Column
from stitch_profiles.records import ProfileError

KERNELS = "CUPTI_ACTIVITY_KIND_KERNEL"
COPIES = "CUPTI_ACTIVITY_KIND_MEMCPY"
FILLS = "CUPTI_ACTIVITY_KIND_MEMSET"
GRAPHS = "CUPTI_ACTIVITY_KIND_GRAPH_TRACE"
CALLS = "CUPTI_ACTIVITY_KIND_RUNTIME"
RANGES = "NVTX_EVENTS"
STRINGS = "StringIds"
DEVICES = "TARGET_INFO_GPU"
ORDINALS = "TARGET_INFO_CUDA_DEVICE"
"""Which GPU a process means by a `deviceId`. Under CUDA_VISIBLE_DEVICES, each may have a 0."""

_ON_GPU = ("start", "end", "deviceId", "correlationId", "globalPid")
COLUMNS = {
    KERNELS: (*_ON_GPU, "demangledName", "streamId"),
    COPIES: (*_ON_GPU, "copyKind"),
    FILLS: _ON_GPU,
    GRAPHS: _ON_GPU,
    CALLS: ("start", "end", "globalTid", "correlationId", "nameId"),
    RANGES: ("start", "end", "globalTid", "text", "textId"),
    STRINGS: ("id", "value"),
    DEVICES: (
        *("id", "name", "computeMajor", "computeMinor"),
        *("smCount", "clockRate", "memoryBandwidth"),
    ),
    ORDINALS: ("pid", "cudaId", "gpuId"),
}
THREAD_BITS = 24
"""A `globalTid` is its process's `globalPid`, with the thread in these low bits."""


class Database:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self.connection = connection
        self._tables = [
            text(row[0]) for row in connection.execute("SELECT name FROM sqlite_master")
        ]

    def _named(self, table: str) -> str:
        """The table itself, or else its newest version, such as `NVTX_EVENTS_V2`."""
        found = (re.fullmatch(rf"{table}_V(\d+)", name, re.ASCII) for name in self._tables)
        versions = {int(match[1]): match[0] for match in found if match}
        return table if table in self._tables or not versions else versions[max(versions)]

    def columns(self, table: str) -> set[str]:
        rows = self.connection.execute(f"PRAGMA table_info({self._named(table)})")
        return {text(row[1]) for row in rows}

    def table(self, name: str) -> str:
        """SQL for this table with exactly `COLUMNS`: null for a missing one, empty if all are."""
        present = self.columns(name)
        listed = ", ".join(f'"{c}"' if c in present else f'NULL AS "{c}"' for c in COLUMNS[name])
        return f"(SELECT {listed} {f'FROM {self._named(name)}' if present else 'WHERE 0'})"

    def integers(self, rows: str, *columns: str) -> list[Column]:
        """These expressions over these rows, with 0 for null.

        Each column crosses as one string, which is several times faster than a tuple for each row.
        """
        listed = ", ".join(f"group_concat(coalesce(CAST({c} AS INTEGER), 0))" for c in columns)
        joined = self.connection.execute(f"SELECT {listed} FROM {rows}").fetchone()
        return [np.fromstring(column or b"", np.int64, sep=",") for column in joined]

    def strings(self) -> dict[int, str]:
        rows = self.connection.execute(f"SELECT * FROM {self.table(STRINGS)} WHERE id NOT NULL")
        return {int(number): text(value) for number, value in rows}


def text(value: object) -> str:
    """A cell's text, which is read as bytes because a profiler does not check its encoding."""
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value or "")


@contextmanager
def reading(path: Path, name: str | None = None) -> Iterator[Database]:
    """`name` is what to call the file in an error."""
    name = name or path.name
    try:
        address = f"{path.absolute().as_uri()}?mode=ro&immutable=1"
        with closing(sqlite3.connect(address, uri=True)) as connection:
            connection.text_factory = bytes
            database = Database(connection)
            if not any(map(database.columns, COLUMNS)):
                raise ProfileError(f"{name} is not an export of Nsight Systems.")
            yield database
    except (sqlite3.DatabaseError, TypeError, ValueError, OverflowError) as error:
        raise ProfileError(
            f"{name} is cut short or damaged ({error}). Copy or export it again."
        ) from error


def create(connection: sqlite3.Connection) -> None:
    for table, columns in COLUMNS.items():
        connection.execute(f"""CREATE TABLE {table} ({", ".join(f'"{c}"' for c in columns)})""")


def insert(connection: sqlite3.Connection, table: str, rows: Iterable[Iterable[object]]) -> None:
    places = ", ".join("?" * len(COLUMNS[table]))
    connection.executemany(f"INSERT INTO {table} VALUES ({places})", map(tuple, rows))


def save(source: Path, destination: Path, notes: Iterable[str] = ()) -> None:
    """Copy only what Stitch reads, and so no environment, command line, output or host name.

    `notes` are further marks to keep in it.
    """
    used = f"SELECT demangledName FROM {KERNELS} UNION SELECT nameId FROM {CALLS} "
    used += f"UNION SELECT textId FROM {RANGES}"
    try:
        with tempfile.TemporaryDirectory(dir=destination.parent) as folder, reading(source) as old:
            old.connection.text_factory = text
            draft = Path(folder, destination.name)
            with closing(sqlite3.connect(draft)) as new, new:
                create(new)
                for table in COLUMNS.keys() - {STRINGS}:
                    insert(new, table, old.connection.execute(f"SELECT * FROM {old.table(table)}"))
                insert(new, RANGES, ((0, 0, 0, note, None) for note in notes))
                wanted = {row[0] for row in new.execute(used)}
                strings = old.connection.execute(f"SELECT * FROM {old.table(STRINGS)}")
                insert(new, STRINGS, (row for row in strings if row[0] in wanted))
            os.replace(draft, destination)
    except OSError as error:
        raise ProfileError(f"{destination} cannot be written: {error.strerror}.") from error
