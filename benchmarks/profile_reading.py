"""Times `stitch profile --from` on a capture of a million kernels, and measures its memory.

The capture is a recorded program, with its events repeated until there are enough.
"""

import argparse
import json
import resource
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from stitch_profiles import database

RECORDED = Path(__file__).parent.parent / "tests" / "profiles" / "captures" / "generate.sqlite"
LOOP = "stitch:line generate.py:24"
_EVENTS = (database.KERNELS, database.COPIES, database.FILLS, database.CALLS, database.RANGES)


def lengthen(capture: Path, kernels: int) -> dict[str, int]:
    """Repeats the main loop from its second iteration. Returns each table's rows."""
    with closing(sqlite3.connect(capture)) as connection, connection:

        def one(query: str) -> int:
            return int(connection.execute(query).fetchone()[0])

        begin = one(
            f"SELECT start FROM {database.RANGES} WHERE text = '{LOOP}' ORDER BY 1 LIMIT 1, 1"
        )
        period = one(f'SELECT max("end") FROM {database.RANGES}') - begin
        ids = one(f"SELECT max(correlationId) FROM {database.CALLS}")
        iterations = kernels // one(
            f"SELECT count(*) FROM {database.KERNELS} WHERE start >= {begin}"
        )
        shifts = {"start": period, "end": period, "correlationId": ids}
        for table in _EVENTS:
            present = (row[1] for row in connection.execute(f"PRAGMA table_info({table})"))
            columns = (f'"{c}" + n * {shifts[c]}' if c in shifts else c for c in present)
            connection.execute(
                f"WITH RECURSIVE steady AS MATERIALIZED (SELECT * FROM {table} "
                f"WHERE start >= {begin}), iteration(n) AS "
                f"(SELECT 1 UNION ALL SELECT n + 1 FROM iteration LIMIT {iterations}) "
                f"INSERT INTO {table} SELECT {', '.join(columns)} FROM iteration CROSS JOIN steady"
            )
        return {table: one(f"SELECT count(*) FROM {table}") for table in _EVENTS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", type=int, default=1_000_000)
    with tempfile.TemporaryDirectory() as folder:
        capture = Path(shutil.copy(RECORDED, folder))
        rows = lengthen(capture, parser.parse_args().kernels)
        command = ["profile", str(RECORDED.with_suffix(".py")), "--from", str(capture), "--json"]
        start = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-m", "stitch_server", *command], capture_output=True, check=True
        )
        seconds = time.perf_counter() - start
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    run = json.loads(done.stdout)["profile"]["runs"][0]
    print(", ".join(f"{count:,} rows of {table}" for table, count in rows.items()))
    print(
        f"{seconds:.1f} s ({usage.ru_utime + usage.ru_stime:.1f} s of CPU) and "
        f"{usage.ru_maxrss / 1024:.0f} MB; {run['attributed']:.1%} of kernel time has a line"
    )


if __name__ == "__main__":
    main()
