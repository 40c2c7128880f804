"""Pauses a pool's other workers while one takes times, which a busy CPU would lengthen."""

import threading

from stitch_agents.jobs.workers.forking import Worker


class Quiet:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._wanted_by: dict[Worker, bool] = {}
        self._paused: set[Worker] = set()

    def note(self, worker: Worker, wants_quiet: bool) -> None:
        """Several may want it at once, on different GPUs. None of those is paused."""
        with self._lock:
            self._wanted_by[worker] = wants_quiet
            self._apply()

    def forget(self, worker: Worker) -> None:
        with self._lock:
            self._wanted_by.pop(worker, None)
            self._apply()

    def _apply(self) -> None:
        others = {worker for worker, wants in self._wanted_by.items() if not wants}
        paused = others if any(self._wanted_by.values()) else set()
        for worker in paused ^ self._paused:
            worker.set_paused(worker in paused)
        self._paused = paused
