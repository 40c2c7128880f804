"""Spreads jobs over this machine's GPUs."""

import os
import queue
import re
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace

from stitch_agents.jobs import Job, Result
from stitch_agents.jobs.runners.base import POLL_SECONDS, Runner, undecided
from stitch_agents.jobs.workers.pool import Pool, Progress
from stitch_runtime.build.toolchain import output_of

CORES_PER_HOST_JOB = 2
"""Without a GPU, a job runs nvcc and the host compiler side by side."""


def visible_gpus() -> list[str]:
    """Each as `CUDA_VISIBLE_DEVICES` would name it."""
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in map(str.strip, chosen.split(",")) if name not in ("", "-1")]
    listing = output_of("nvidia-smi", "-L")
    return re.findall(r"UUID: (MIG-[^)]+)", listing) or re.findall(r"UUID: (GPU-[^)]+)", listing)


class LocalRunner(Runner):
    """With several jobs on a GPU, builds and checks overlap, and timings still take turns."""

    def __init__(self, pool: Pool, jobs_per_gpu: int = 1, gpus: Sequence[str] = ()) -> None:
        """By default it uses all the visible GPUs."""
        self._pool = pool
        places = [{"CUDA_VISIBLE_DEVICES": gpu} for gpu in gpus or visible_gpus()] * jobs_per_gpu
        places = places or [{}] * max(len(os.sched_getaffinity(0)) // CORES_PER_HOST_JOB, 1)
        self.slots = len(places)
        self._free: queue.SimpleQueue[dict[str, str]] = queue.SimpleQueue()
        for place in places:
            self._free.put(place)

    def run(
        self,
        job: Job,
        progress: Progress = lambda _: None,
        cancelled: threading.Event | None = None,
    ) -> Result:
        cancelled = cancelled or threading.Event()
        place = None
        while place is None:
            if cancelled.is_set():
                return undecided(job, "cancelled", "Cancelled.")
            with suppress(queue.Empty):
                place = self._free.get(timeout=POLL_SECONDS)
        try:
            settings = replace(job.settings, environment=job.settings.environment | place)
            running = self._pool.start(replace(job, settings=settings))
            with ThreadPoolExecutor(1) as thread:
                waiting = thread.submit(running.wait, progress)
                try:
                    while not (waiting.done() or cancelled.is_set()):
                        wait([waiting], POLL_SECONDS)
                finally:
                    if not waiting.done():
                        running.cancel()
            return waiting.result()
        finally:
            self._free.put(place)
