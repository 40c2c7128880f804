"""Runs jobs on a Ray cluster that the user has started. Stitch never starts one."""

import logging
import socket
import threading
from dataclasses import replace
from functools import cache
from urllib.parse import urlsplit

import ray
from ray import exceptions

from stitch_agents.jobs import Finding, Job, JobError, Result, Status
from stitch_agents.jobs.runners import job_archive
from stitch_agents.jobs.runners.base import POLL_SECONDS, Runner, undecided
from stitch_agents.jobs.runners.local import CORES_PER_HOST_JOB, LocalRunner
from stitch_agents.jobs.workers.pool import Pool, Progress

_LOST = (exceptions.WorkerCrashedError, exceptions.NodeDiedError, exceptions.ObjectLostError)


@cache
def _pool() -> Pool:
    """Stays warm in each Ray worker, and ends with it."""
    return Pool()


def _on_worker(job: job_archive.Parcel) -> job_archive.Parcel:
    return job_archive.carry_out(job, LocalRunner(_pool()))


def _join(address: str) -> None:
    try:
        if address != "auto":
            # Given "local" or nothing, Ray would start a cluster. Given a dead one, it waits long.
            parts = urlsplit(address if "://" in address else f"//{address}")
            if not (parts.hostname and parts.port):
                raise ValueError("it must be HOST:PORT, ray://HOST:PORT or auto")
            socket.create_connection((parts.hostname, parts.port), timeout=10).close()
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ValueError) as error:
        message = f"The Ray cluster at {address!r} cannot be joined: {error}"
        raise JobError.of(Status.BAD_INPUT, "no-cluster", message) from error


class RayRunner(Runner):
    def __init__(self, address: str) -> None:
        _join(address)
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        gpus = sum(int(node.get("GPU", 0)) for node in nodes)
        cores = [int(node.get("CPU", 0)) for node in nodes]
        if not any(cores):
            self.close()
            message = f"The Ray cluster at {address!r} has no worker."
            raise JobError.of(Status.BAD_INPUT, "no-cluster", message)
        each = 1 if gpus else min(CORES_PER_HOST_JOB, *filter(None, cores))
        self.slots = gpus or sum(count // each for count in cores)
        self._task = ray.remote(num_cpus=each, num_gpus=min(gpus, 1), max_retries=0, max_calls=0)(
            _on_worker
        )

    def _try(self, job: Job, packed: job_archive.Parcel, cancelled: threading.Event) -> Result:
        answer = self._task.remote(packed)
        while not ray.wait([answer], timeout=POLL_SECONDS)[0]:
            if cancelled.is_set():
                ray.cancel(answer, force=True)
                return undecided(job, "cancelled", "Cancelled.")
        return job_archive.unpack(job, packed, ray.get(answer))

    def run(
        self,
        job: Job,
        progress: Progress = lambda _: None,
        cancelled: threading.Event | None = None,
    ) -> Result:
        cancelled = cancelled or threading.Event()
        try:
            packed = job_archive.pack(job)
            progress("Running on the cluster")
            try:
                return self._try(job, packed, cancelled)
            except _LOST:
                progress("Running again, after a worker was lost")
                result = self._try(job, packed, cancelled)
                note = Finding(
                    "worker-lost", "info", "A Ray worker was lost, so the job ran again."
                )
                return replace(result, findings=(*result.findings, note))
        except JobError as error:
            return Result(error.status, error.findings)
        except _LOST:
            return undecided(
                job, "worker-lost", "Two Ray workers were lost while running this job."
            )
        except (exceptions.RayError, ConnectionError) as error:
            message = (
                "The Ray cluster could not run this job. Its machines need this release of "
                f"stitch-ls. {str(error).strip().splitlines()[-1]}"
            )
            return undecided(job, "cluster-failed", message)

    def close(self) -> None:
        ray.shutdown()
