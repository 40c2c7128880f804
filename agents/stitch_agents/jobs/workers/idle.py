"""The workers that have answered a job, and wait for another on the same original."""

import threading
from contextlib import suppress
from dataclasses import replace

from stitch_agents.jobs import Bench, Job, Run, Verify
from stitch_agents.jobs.workers.channel import ChannelError
from stitch_agents.jobs.workers.forking import Worker

SLOT = "STITCH_SLOT"
"""Tells apart the jobs that run side by side on one GPU. Each slot keeps its own worker."""


def _subject(job: Job) -> Job:
    """The same for two jobs that one worker can serve."""
    return replace(job, request=Verify(), candidate=None, out=None, seed=None, seen={})


def _place(job: Job) -> list[str | None]:
    return [job.settings.environment.get(name) for name in ("CUDA_VISIBLE_DEVICES", SLOT)]


class IdleWorkers:
    """Each ends by itself when its time is up, or when it finds that a file has changed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: dict[Worker, Job] = {}

    def add(self, job: Job, worker: Worker) -> None:
        with self._lock:
            self._waiting[worker] = _subject(job)

    def _fitting(self, job: Job) -> Worker | None:
        waiting = self._waiting.items() if job.keep_seconds else ()
        return next((w for w, last in waiting if last == _subject(job) and not w.has_ended()), None)

    def prolong(self, job: Job) -> bool:
        """Whether one waits for such a job. Its time then starts again."""
        with self._lock, suppress(ChannelError):
            if worker := self._fitting(job):
                worker.channel.send({})
                return True
        return False

    def take(self, job: Job) -> Worker | None:
        with self._lock:
            if worker := self._fitting(job):
                del self._waiting[worker]
            return worker

    def displaced_by(self, job: Job | None) -> list[Worker]:
        """Gives up those whose memory the job may need. With None, all."""

        def is_displaced(last: Job) -> bool:
            if job is None:
                return True
            is_other = not job.keep_seconds or last != _subject(job)
            return (
                is_other
                and _place(last) == _place(job)
                and isinstance(job.request, Run | Verify | Bench)
            )

        with self._lock:
            gone = [w for w, last in self._waiting.items() if w.has_ended() or is_displaced(last)]
            self._waiting = {w: last for w, last in self._waiting.items() if w not in gone}
        return gone
