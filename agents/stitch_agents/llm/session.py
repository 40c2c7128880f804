"""What every part of one run shares: its log, its budgets, and its line to the user."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from stitch_agents.jobs import Finding
from stitch_agents.jobs.workers.pool import Progress
from stitch_agents.llm.log import RunLog
from stitch_agents.llm.records import Options, StopError

Item = TypeVar("Item")
Answer = TypeVar("Answer")


class Session:
    def __init__(
        self, options: Options, log: RunLog, progress: Progress, cancelled: threading.Event
    ) -> None:
        self.options, self.log, self.cancelled = options, log, cancelled
        self._progress = progress
        self.stage = ""
        self._is_out_of_time = False
        self.findings: list[Finding] = []
        self.arriving: dict[str, int] = {}
        """About how many tokens each reply that is under way has so far."""

    def say(self, doing: str) -> None:
        spent = f" ({self.log.tokens:,} tokens spent)" if self.log.tokens else ""
        if arriving := sum(self.arriving.copy().values()):
            doing = f"{doing}, {arriving:,} tokens so far"
        self._progress(f"{self.stage}{spent}: {doing}" if self.stage else doing)

    def note(self, *findings: Finding) -> None:
        self.findings += findings

    @contextmanager
    def on_the_clock(self) -> Iterator[None]:
        """Cancels whatever is under way when the time is used up."""

        def ring() -> None:
            self._is_out_of_time = True
            self.cancelled.set()

        alarm = threading.Timer((self.options.seconds or 0) - self.log.seconds, ring)
        if self.options.seconds is not None:
            alarm.start()
        try:
            yield
        finally:
            alarm.cancel()

    def check(self) -> None:
        if self.cancelled.is_set():
            raise StopError("time" if self._is_out_of_time else "cancelled")


def side_by_side(work: Callable[[Item], Answer], items: Iterable[Item]) -> list[Answer]:
    items = list(items)
    with ThreadPoolExecutor(max(len(items), 1)) as threads:
        return list(threads.map(work, items))
