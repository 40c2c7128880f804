"""Runs jobs for a client, each in a new process or in one that was kept. Free of torch."""

import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from stitch_agents.jobs import EditedSteps, Job, JobError, Result, Status, parse
from stitch_agents.jobs.files import fingerprint
from stitch_agents.jobs.workers import crash_stack
from stitch_agents.jobs.workers.channel import ChannelError
from stitch_agents.jobs.workers.environment import scrubbed
from stitch_agents.jobs.workers.forking import Request, Template, Worker, packet_pair
from stitch_agents.jobs.workers.idle import IdleWorkers
from stitch_agents.jobs.workers.pausing import Quiet
from stitch_runtime import cache

Progress = Callable[[str], None]

IMPORT_FACTOR = 5
"""Imports and builds get this many times the time limit of a call."""
GRACE_SECONDS = 2
"""For a kept worker to put down a job that was cancelled, or to end. Then it is killed."""


class RunningJob:
    def __init__(self, job: Job, pool: "Pool") -> None:
        self._job, self._pool, self._lock = job, pool, threading.RLock()
        kept = pool.idle.take(job)
        self._worker, self._was_kept = kept or pool.fork(job), kept is not None
        self._displaced = pool.idle.displaced_by(job)
        self._cancelled = self._is_over = False
        self._heeds: bool | None = None if kept else False
        """Whether the worker will soon read a message. None until it has been sent the job."""

    def cancel(self) -> None:
        """From any thread. `wait` returns, and the job's processes end unless they can be kept."""
        with self._lock:
            self._cancelled = True
            if self._heeds is False:
                self._interrupt()
            elif self._heeds and not self._is_over:
                with suppress(ChannelError, TimeoutError):
                    self._worker.channel.send({})
                (timer := threading.Timer(GRACE_SECONDS, self._interrupt)).daemon = True
                timer.start()

    def _interrupt(self) -> None:
        with self._lock:
            if not self._is_over:
                self._worker.interrupt()

    def _first_message(self) -> dict[str, Any]:
        """A kept worker may have ended, or may end now since a file has changed."""
        if self._was_kept:
            with suppress(ChannelError):
                self._worker.channel.send(asdict(self._job))
                with self._lock:
                    self._heeds = True
                    if self._cancelled:
                        self.cancel()
                return self._worker.channel.receive()
            self._worker.stop(GRACE_SECONDS)
            with self._lock:
                if self._cancelled:
                    raise ChannelError
                self._worker, self._heeds = self._pool.fork(self._job), False
        self._worker.channel.send(asdict(self._job))
        return self._worker.channel.receive()

    def wait(
        self,
        progress: Progress = lambda _: None,
        edits_passed: Callable[[EditedSteps], None] = lambda _: None,
    ) -> Result:
        stage, in_user_code, known, is_kept = "Starting", False, {}, False
        try:
            for worker in self._displaced:
                worker.dismiss(GRACE_SECONDS)
            message = self._first_message()
            channel = self._worker.channel
            while "result" not in message:
                if "edited" in message:
                    edits_passed(parse(EditedSteps, message["edited"]))
                else:
                    stage, known = message["stage"], message["known"]
                    in_user_code = message["user_code"]
                    self._heeds = bool(self._job.keep_seconds) and not in_user_code
                    self._pool.quiet.note(self._worker, message["quiet"])
                    progress(stage)
                # Elsewhere the worker keeps time itself, or waits its turn for the GPU.
                channel.allow(self._job.settings.timeout * IMPORT_FACTOR if in_user_code else None)
                message = channel.receive()
            channel.allow(None)
            is_kept = message["is_kept"]
            return parse(Result, message["result"])
        except (ChannelError, TimeoutError) as failure:
            error = self._ended(stage, in_user_code, is_late=isinstance(failure, TimeoutError))
            return Result(error.status, error.findings, **known)
        finally:
            with self._lock:
                self._is_over = True
            self._pool.quiet.forget(self._worker)
            if is_kept:
                self._pool.idle.add(self._job, self._worker)
            else:
                self._worker.stop()

    def _ended(self, stage: str, in_user_code: bool, is_late: bool) -> JobError:
        target = self._job.target
        if is_late:
            self._worker.ask_for_stack()
        ending = self._worker.stop(grace=5)
        if self._cancelled:
            return JobError.of(Status.UNDECIDED, "cancelled", "Cancelled.", target.file)
        folders = [target.path.resolve().parent, Path(self._job.folder).resolve()]
        output, place = crash_stack.read(ending.output or self._pool.output(), folders)
        what = ending.describe()
        if is_late:
            what = (
                f"ran past its time limit of {self._job.settings.timeout * IMPORT_FACTOR:g} s, "
                f"which is {IMPORT_FACTOR} times the `timeout` in [tool.stitch]"
            )
        is_killed = ending.reason == "signal" and ending.code == signal.SIGKILL
        is_users = in_user_code and ending.reason != "memory" and not is_killed
        return JobError.of(
            Status.BAD_INPUT if is_users else Status.UNDECIDED,
            "worker-ended",
            f"{stage}: the worker {what}.\n{output.strip()[-1000:]}".strip(),
            *(place or (target.file, 1)),
        )


class Pool:
    """Keeps a warm template, and starts another if that one dies."""

    def __init__(self) -> None:
        self._lock, self.quiet, self.idle = threading.Lock(), Quiet(), IdleWorkers()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._warm: tuple[subprocess.Popen[bytes], Template] | None = None

    def _template(self) -> Template:
        if self._warm is None or self._warm[0].poll() is not None:
            cache.root()  # if a temporary one must stand in, all workers then share it
            ours, theirs = packet_pair()
            with theirs:
                # -P keeps the workspace off the import path until a job asks for it.
                module = "stitch_agents.worker.template"
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", module, str(theirs.fileno())],
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=self._log,
                    stderr=self._log,
                    env=scrubbed(),
                    start_new_session=True,
                )
            self._warm = (process, Template(ours))
        return self._warm[1]

    def output(self) -> str:
        """What the template has printed."""
        self._log.seek(0)
        return self._log.read().decode(errors="replace")

    def warm(self) -> None:
        """Start importing torch now, for a job that is likely to come."""
        with self._lock:
            self._template()

    def fork(self, job: Job) -> Worker:
        settings = job.settings
        request = Request(
            "stitch_agents.worker.main", job.folder, settings.environment, settings.memory_limit_gb
        )
        with self._lock:
            return Worker(self._template(), request)

    def start(self, job: Job) -> RunningJob:
        seen = {job.target.file: fingerprint(job.target.path)} | job.seen
        return RunningJob(replace(job, seen=seen), self)

    def close(self) -> None:
        for worker in self.idle.displaced_by(None):
            worker.dismiss(GRACE_SECONDS)
        if self._warm:
            process, template = self._warm
            template.close()
            process.kill()
            process.wait()
        self._log.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self.close()
