"""Converts a trace of `torch.profiler` into the tables of Nsight Systems, for the one reader."""

import gzip
import json
import re
import sqlite3
import zlib
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from typing import Any

from stitch_profiles import database, marks
from stitch_profiles.records import ProfileError

_DIRECTIONS = {"HtoD": 1, "DtoH": 2, "DtoD": 8, "PtoP": 10}
_PROCESS = 1 << database.THREAD_BITS
_OLD_CATEGORIES = {
    "Kernel": "kernel",
    "Memcpy": "gpu_memcpy",
    "Memset": "gpu_memset",
    "Runtime": "cuda_runtime",
}
_OPERATOR = re.compile(r"::|Backward\d*$")
"""Older traces file `record_function`'s ranges with PyTorch's operators."""


def _tables(trace: dict[str, Any]) -> dict[str, list[tuple[object, ...]]]:
    tables: dict[str, list[tuple[object, ...]]] = defaultdict(list)
    strings: dict[str, int] = {}
    threads: dict[str, int] = {}
    events = [event for event in trace["traceEvents"] if event.get("ph") == "X"]
    zero = min((float(event["ts"]) for event in events), default=0)
    is_old = any(event.get("cat") == "Kernel" for event in events)
    for event in events:
        kind, name, facts = event.get("cat"), event["name"], event.get("args", {})
        if is_old:
            is_annotation = kind in ("Operator", "cpu_op") and not _OPERATOR.search(name)
            kind = "user_annotation" if is_annotation else _OLD_CATEGORIES.get(kind, kind)
        start = round((float(event["ts"]) - zero) * 1000)
        times = (start, start + round(float(event["dur"]) * 1000))
        on_gpu = (*times, facts.get("device", event.get("pid")), facts.get("correlation"), _PROCESS)
        on_host = (*times, _PROCESS + threads.setdefault(str(event.get("tid")), len(threads)))
        if kind == "kernel":
            number = strings.setdefault(name, len(strings))
            tables[database.KERNELS].append((*on_gpu, number, facts.get("stream")))
        elif kind == "gpu_memcpy":
            direction = next((code for word, code in _DIRECTIONS.items() if word in name), 0)
            tables[database.COPIES].append((*on_gpu, direction))
        elif kind == "gpu_memset":
            tables[database.FILLS].append(on_gpu)
        elif kind in ("cuda_runtime", "cuda_driver"):
            call = (facts.get("correlation"), strings.setdefault(name, len(strings)))
            tables[database.CALLS].append((*on_host, *call))
        elif kind == "user_annotation":
            tables[database.RANGES].append((*on_host, name, None))
    tables[database.RANGES].append((0, 0, 0, marks.note("tool", name="cupti"), None))
    tables[database.STRINGS] = [(number, text) for text, number in strings.items()]
    keys = ("id", "name", "computeMajor", "computeMinor", "numSms", "clockRate", "bandwidth")
    tables[database.DEVICES] = [tuple(map(d.get, keys)) for d in trace.get("deviceProperties", [])]
    return tables


def convert(trace: Path, destination: Path) -> None:
    try:
        data = trace.read_bytes()
        text = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        tables = _tables(json.loads(text.decode("utf-8-sig", "replace"), strict=False))
        with closing(sqlite3.connect(destination)) as connection, connection:
            connection.execute("PRAGMA synchronous = OFF")  # it is read once, and thrown away
            database.create(connection)
            for table, rows in tables.items():
                database.insert(connection, table, rows)
    except (ValueError, OverflowError, EOFError, OSError, RecursionError, zlib.error) as error:
        raise ProfileError(f"{trace.name} is cut short or damaged ({error}).") from error
    except (KeyError, TypeError, AttributeError, sqlite3.ProgrammingError) as error:
        raise ProfileError(f"{trace.name} is not a trace of torch.profiler.") from error
