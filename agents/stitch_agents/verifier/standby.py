"""A candidate's process is started before it is needed, since it takes seconds to get ready.

Until it is given a candidate it starts CUDA, imports the original and constructs it. It is never
used for a second candidate.
"""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Self

from stitch_agents.jobs import Job, Verify
from stitch_agents.jobs.sandbox import Sandbox, can_confine_forks, find_sandbox
from stitch_agents.jobs.workers.channel import ChannelError
from stitch_agents.jobs.workers.forking import Ending, Request, Worker
from stitch_agents.models.context import Context
from stitch_agents.verifier.transport.tensors import Wire


def _is_forked(job: Job) -> bool:
    """Landlock is enough for CUDA that has been screened, within Stitch's own Python."""
    is_screened = isinstance(job.request, Verify) and job.request.trusted_cuda is not None
    return not job.sandbox or (is_screened and can_confine_forks())


class Process:
    def __init__(
        self,
        context: Context,
        under: Sequence[str] = (),
        environment: dict[str, str] | None = None,
    ) -> None:
        job, self._held = context.job, ExitStack()
        environment = job.settings.environment | (environment or {})
        confined_to = None
        if job.sandbox:
            scratch = self._held.enter_context(tempfile.TemporaryDirectory(prefix="stitch-"))
            environment |= Sandbox.environment(Path(scratch))
            if not under and _is_forked(job):
                confined_to = scratch
            else:
                under = [*find_sandbox().command(Path(scratch)), *under]
        module, limit = "stitch_agents.verifier.harness", job.settings.memory_limit_gb
        request = Request(module, job.folder, environment, limit, [*under], confined_to)
        self.worker = Worker(context.template, request)
        self.wire = Wire(self.worker.channel, context.device)
        self._held.callback(self.wire.close_memory)
        self._job, self._is_warmed = asdict(replace(job, request=Verify())), False
        self.owes_reply = False
        """To `warm`. What failed there fails again when it is asked for."""

    def warm(self, *, constructs: bool) -> Self:
        """It `constructs` the original if the candidate will be a generated subclass of that."""
        if not self._is_warmed:
            self._is_warmed = self.owes_reply = True
            fields = {"job": self._job, "device": str(self.wire.device), "constructs": constructs}
            with suppress(ChannelError):
                self.wire.send({"request": "warm", **fields})
        return self

    def stop(self, grace: float = 0) -> Ending:
        with self._held:
            return self.worker.stop(grace)


class Standby:
    """Holds the process for the worker's next candidate."""

    def __init__(self) -> None:
        self._process: Process | None = None
        self._last: tuple[Context, bool] | None = None

    @staticmethod
    def of(context: Context) -> "Standby":
        def make() -> Standby:
            context.kept.stack.callback((standby := Standby()).close)
            return standby

        return context.kept.once("standby", None, make)

    def start(self, context: Context, *, constructs: bool) -> None:
        if context.job.crowded:  # CUDA starts in one process at a time, so none is started in vain
            return
        self._last = context, constructs
        if self._process is None or self._process.worker.has_ended():
            self.close()
            self._process = Process(context)
        self._process.warm(constructs=constructs)

    def start_again(self) -> None:
        """For a job like the last. Only a fork imports no torch, on cores that a CPU run needs."""
        if self._last and (self._last[0].on_gpu or _is_forked(self._last[0].job)):
            self.start(self._last[0], constructs=self._last[1])

    def take(self) -> Process | None:
        """Unless it is a fork, the next starts its imports now, and leaves the GPU alone so far."""
        process, self._process = self._process, None
        if not (process and self._last):
            return None
        context, constructs = self._last
        if context.on_gpu and context.job.keep_seconds and not _is_forked(context.job):
            self._process = Process(context)
        return process.warm(constructs=constructs)

    def close(self) -> None:
        if self._process:
            self._process.stop()
        self._process = None
