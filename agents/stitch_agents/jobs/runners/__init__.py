"""Runs many jobs side by side, on the local GPUs or on a Ray cluster. Free of torch."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from stitch_agents.jobs import JobError, Status
from stitch_agents.jobs.runners.base import Runner
from stitch_agents.jobs.runners.local import LocalRunner
from stitch_agents.jobs.workers.pool import Pool
from stitch_runtime.build.toolchain import pip_command


@contextmanager
def open_runner(
    ray_address: str | None = None, gpus: Sequence[str] = (), jobs_per_gpu: int = 1
) -> Iterator[Runner]:
    if ray_address is None:
        with Pool() as pool:
            yield LocalRunner(pool, jobs_per_gpu, gpus)
        return
    try:
        from stitch_agents.jobs.runners.cluster import RayRunner
    except ModuleNotFoundError as error:
        message = f"--ray needs {error.name}. Run: {pip_command('stitch-ls[ray]')}"
        raise JobError.of(Status.BAD_INPUT, "missing-tool", message) from error
    with closing(RayRunner(ray_address)) as runner:
        yield runner
