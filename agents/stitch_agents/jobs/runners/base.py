"""What every runner offers."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from stitch_agents.jobs import Job, JobError, Result, Status
from stitch_agents.jobs.workers.pool import Progress

POLL_SECONDS = 0.1


def undecided(job: Job, code: str, message: str) -> Result:
    error = JobError.of(Status.UNDECIDED, code, message, job.target.file)
    return Result(error.status, error.findings)


class Runner(ABC):
    slots: int
    """How many jobs run at once."""
    keeps_workers = False
    """Whether a worker can stay for the next job."""

    @abstractmethod
    def run(
        self,
        job: Job,
        progress: Progress = lambda _: None,
        cancelled: threading.Event | None = None,
    ) -> Result:
        """From any thread. The job waits for a free slot, and sees one GPU at most."""

    def map(self, jobs: Iterable[Job]) -> Iterator[Result]:
        """The results in the order of the jobs. Those that are not waited for are cancelled."""
        cancelled = threading.Event()
        with ThreadPoolExecutor(self.slots) as threads:
            try:
                yield from threads.map(lambda job: self.run(job, cancelled=cancelled), jobs)
            finally:
                cancelled.set()
