"""A run's log: one JSON event a line, only ever appended to. This is a stored format.

Whatever costs time or tokens is logged under a key. A resumed run takes the same steps again, finds
each in the log, and so arrives where it was without repeating any.
"""

import json
import os
import secrets
import threading
import time
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from stitch_agents.jobs import JobError, Status, parse
from stitch_agents.jobs.data_dir import check_format, data_folder
from stitch_agents.llm.records import Attempt

FORMAT = 1
FILE = "log.jsonl"

Event = dict[str, Any]


def _bad(message: str) -> JobError:
    return JobError.of(Status.BAD_INPUT, "bad-log", message)


def new_folder() -> Path:
    return data_folder() / "runs" / f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"


def all_runs() -> list[Path]:
    """Those in the data folder."""
    return sorted(log.parent for log in (data_folder() / "runs").glob(f"*/{FILE}"))


def find_run(name: str) -> Path:
    """A run's folder or log file, its name in the data folder, or "last"."""
    runs = data_folder() / "runs"
    if name == "last" and (logs := list(runs.glob(f"*/{FILE}"))):
        return max(logs, key=lambda path: path.stat().st_mtime_ns).parent
    for folder in (Path(name.removesuffix(FILE) or "."), runs / name):
        if (folder / FILE).is_file():
            return folder.resolve()
    raise _bad(f"There is no run {name!r}, here or in {runs}.")


class Transcript:
    """A log, to read. A last line that a kill cut short is left out."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.events: list[Event] = []
        path = folder / FILE
        data = path.read_bytes()
        self._whole = data.rfind(b"\n") + 1
        for number, line in enumerate(data[: self._whole].splitlines(), 1):
            try:
                event = json.loads(line) if line.strip() else None
                if event and not self.events:
                    check_format(path, event["format"], FORMAT)
                self.events += [event] if event and event["event"] else []
            except (ValueError, LookupError, TypeError) as error:
                raise _bad(f"Line {number} of {path} is not an event of a run.") from error

    def of(self, kind: str) -> list[Event]:
        return [event for event in self.events if event["event"] == kind]

    @property
    def end(self) -> Event | None:
        """None while it runs, and after a kill."""
        return next((event for event in self.events[-1:] if event["event"] == "end"), None)

    @property
    def spreads(self) -> bool:
        """Whether its replies reach every like sequence of steps."""
        return any(header.get("spreads") for header in self.of("run")[:1])

    @property
    def tokens(self) -> int:
        answered = sum(e["prompt_tokens"] + e["reply_tokens"] for e in self.of("exchange"))
        return int(answered + sum(event["tokens"] for event in self.of("unanswered")))

    @property
    def candidates(self) -> list[Event]:
        """The last word on each attempt. An agent's has two, if it was tried and then kept."""
        return [*{event["attempt"]["id"]: event for event in self.of("candidate")}.values()]

    @property
    def attempts(self) -> tuple[Attempt, ...]:
        return tuple(parse(Attempt, event["attempt"]) for event in self.candidates)


class RunLog(Transcript):
    """For any number of threads, and one process at a time."""

    def __init__(self, folder: Path, resume: bool, redact: Callable[[str], str]) -> None:
        self._redact, self._mutex = redact, threading.Lock()
        self._lock = FileLock(folder / "lock", thread_local=False)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(blocking=False)
        except Timeout:
            raise _bad(f"The run in {folder} is still going on.") from None
        try:
            (folder / FILE).touch()
            super().__init__(folder)
            if self.events and not resume:
                raise _bad(f"{folder} holds a run already. Resume it, or name another folder.")
            os.truncate(folder / FILE, self._whole)
        except BaseException:
            self.close()
            raise
        self._keyed = {event["key"]: event for event in self.events if "key" in event}
        self._began = time.monotonic() - (self.events[-1]["seconds"] if self.events else 0)

    @property
    def seconds(self) -> float:
        """Since the run began, without the time between a kill and a resumption."""
        return time.monotonic() - self._began

    def _clean(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._clean(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._clean(item) for item in value]
        return self._redact(value) if isinstance(value, str) else value

    def add(self, kind: str, fields: Event) -> Event:
        event = {"event": kind, "seconds": round(self.seconds, 2), **fields}
        with self._mutex, (self.folder / FILE).open("a") as file:
            file.write(json.dumps(self._clean(event)) + "\n")
            self.events.append(event)
        return event

    def once(self, kind: str, name: str, make: Callable[[], Event]) -> Event:
        """The logged event of this kind and name. If there is none, `make` gives its fields."""
        key = f"{kind} {name}"
        if key not in self._keyed:
            self._keyed[key] = self.add(kind, {"key": key, **make()})
        return self._keyed[key]

    def close(self) -> None:
        self._lock.release()
