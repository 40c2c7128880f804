"""Runs jobs for a client, each in a process of its own. Free of torch."""

import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from types import TracebackType
from typing import Self

from stitch_agents.jobs import Job, JobError, Result, Status, parse
from stitch_agents.jobs.files import fingerprint
from stitch_agents.jobs.workers import crash_stack
from stitch_agents.jobs.workers.channel import ChannelError
from stitch_agents.jobs.workers.environment import scrubbed
from stitch_agents.jobs.workers.forking import Request, Template, Worker, packet_pair
from stitch_agents.jobs.workers.pausing import Quiet
from stitch_runtime import cache

Progress = Callable[[str], None]

IMPORT_FACTOR = 5
"""Imports and builds get this many times the time limit of a call."""


class RunningJob:
    def __init__(
        self, job: Job, worker: Worker, quiet: Quiet, start_up_output: Callable[[], str]
    ) -> None:
        self._job, self._worker, self._start_up_output = job, worker, start_up_output
        self._quiet, self._cancelled = quiet, False

    def cancel(self) -> None:
        """From any thread. The job's processes end, and `wait` returns."""
        self._cancelled = True
        self._worker.interrupt()

    def wait(self, progress: Progress = lambda _: None) -> Result:
        channel, stage, known = self._worker.channel, "Starting", {}
        in_user_code = False
        try:
            channel.allow(None)
            channel.send(asdict(self._job))
            while "result" not in (message := channel.receive()):
                stage, in_user_code, known = (
                    message["stage"],
                    message["user_code"],
                    message["known"],
                )
                self._quiet.note(self._worker, message["quiet"])
                progress(stage)
                # Elsewhere the worker keeps time itself, or waits its turn for the GPU.
                channel.allow(self._job.settings.timeout * IMPORT_FACTOR if in_user_code else None)
            return parse(Result, message["result"])
        except (ChannelError, TimeoutError) as failure:
            error = self._ended(stage, in_user_code, is_late=isinstance(failure, TimeoutError))
            return Result(error.status, error.findings, **known)
        finally:
            self._quiet.forget(self._worker)
            self._worker.stop()

    def _ended(self, stage: str, in_user_code: bool, is_late: bool) -> JobError:
        target = self._job.target
        if is_late:
            self._worker.ask_for_stack()
        ending = self._worker.stop(grace=5)
        if self._cancelled:
            return JobError.of(Status.UNDECIDED, "cancelled", "Cancelled.", target.file)
        folders = [target.path.resolve().parent, Path(self._job.folder).resolve()]
        output, place = crash_stack.read(ending.output or self._start_up_output(), folders)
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
        self._lock, self._quiet = threading.Lock(), Quiet()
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

    def _output(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace")

    def warm(self) -> None:
        """Start importing torch now, for a job that is likely to come."""
        with self._lock:
            self._template()

    def start(self, job: Job) -> RunningJob:
        job = replace(job, seen={job.target.file: fingerprint(job.target.path)} | job.seen)
        settings = job.settings
        request = Request(
            "stitch_agents.worker.main", job.folder, settings.environment, settings.memory_limit_gb
        )
        with self._lock:
            return RunningJob(job, Worker(self._template(), request), self._quiet, self._output)

    def close(self) -> None:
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
