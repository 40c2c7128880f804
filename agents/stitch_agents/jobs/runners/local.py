"""Spreads jobs over this machine's GPUs."""

import os
import re
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

from stitch_agents.jobs import Job, Result, Target
from stitch_agents.jobs.runners.base import POLL_SECONDS, Runner, undecided
from stitch_agents.jobs.workers.idle import SLOT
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

    keeps_workers = True

    def __init__(self, pool: Pool, jobs_per_gpu: int = 1, gpus: Sequence[str] = ()) -> None:
        """By default it uses all the visible GPUs."""
        self._pool = pool
        places = [{"CUDA_VISIBLE_DEVICES": gpu} for gpu in gpus or visible_gpus()] * jobs_per_gpu
        places = places or [{}] * max(len(os.sched_getaffinity(0)) // CORES_PER_HOST_JOB, 1)
        self.slots = len(places)
        self._places = [place | {SLOT: str(slot)} for slot, place in enumerate(places)]
        self._changed = threading.Condition()
        self._free: dict[int, Target | None] = dict.fromkeys(range(self.slots))
        """What each free slot last worked on. The first has been free for longest."""

    def _take(self, target: Target) -> int | None:
        """By preference, a slot whose worker may still hold that target's references."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._free, POLL_SECONDS):
                return None
            slot = min(self._free, key=lambda slot: self._free[slot] != target)
            del self._free[slot]
            return slot

    def run(
        self,
        job: Job,
        progress: Progress = lambda _: None,
        cancelled: threading.Event | None = None,
    ) -> Result:
        cancelled = cancelled or threading.Event()
        slot = None
        while slot is None:
            if cancelled.is_set():
                return undecided(job, "cancelled", "Cancelled.")
            slot = self._take(job.target)
        try:
            environment = job.settings.environment | self._places[slot]
            settings = replace(job.settings, environment=environment)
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
            with self._changed:
                self._free[slot] = job.target
                self._changed.notify()
