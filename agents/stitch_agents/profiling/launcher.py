"""Starts the recorder, alone or under a profiler, and turns its failures into the job's."""

import json
import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from stitch_agents.jobs import Finding, Job, JobError, Status, Target
from stitch_agents.jobs.sandbox import find_sandbox
from stitch_agents.jobs.workers.channel import ChannelError
from stitch_agents.jobs.workers.forking import Request, Worker
from stitch_agents.jobs.workers.pool import IMPORT_FACTOR
from stitch_agents.models.context import Context
from stitch_agents.profiling.watched import RECORDER, TOO_LONG, Watched
from stitch_profiles.records import ProfileError
from stitch_runtime import cache


def folders_of(job: Job, candidate: Target | None = None) -> list[Path]:
    """The workspace. A capture names its files relative to the first."""
    folders = [job.target.path.parent, Path(job.folder)]
    return list(dict.fromkeys([*folders, *([candidate.path.parent] if candidate else [])]))


def _with_own_tmp(bwrap: list[str], scratch: Path, needed: Iterable[str]) -> list[str]:
    """nsys writes to /tmp whatever TMPDIR says, so it gets an empty one, but for what is needed."""
    inside = (Path(path) for path in needed if path.startswith("/tmp/"))
    tops = sorted({str(Path(*path.parts[:3])) for path in inside if path.parts[2:]})
    binds = [word for top in tops for word in ("--ro-bind-try", top, top)]
    return [*bwrap[:-1], "--tmpfs", "/tmp", *binds, "--bind", str(scratch), str(scratch), "--"]


class ModuleLauncher:
    def __init__(
        self,
        context: Context,
        candidate: Target | None,
        runs: list[str],
        share: bool = False,
    ) -> None:
        """With `share`, the caller holds no GPU lock, and the recorder takes a shared one."""
        self._context, self._job = context, context.job
        self._file = (candidate or context.job.target).file
        self._seconds = context.job.settings.timeout * IMPORT_FACTOR
        self._request = {
            "job": asdict(context.job),
            "candidate": asdict(candidate) if candidate else None,
            "device": str(context.device),
            "seed": context.seed,
            "runs": runs,
            "share": share,
            "seconds": self._seconds,
        }
        self._worker: Worker | None = None
        self._ahead: dict[str, Watched] = {}
        """By their tools."""
        self.times: dict[str, float] = {}
        """The nanoseconds of each run's call, once the clock has been the tool."""
        self.left_out: list[str] = []
        """Why a generated module that nobody asked for by name is not profiled."""

    def cancel(self) -> None:
        """From any thread."""
        if self._worker:
            self._worker.interrupt()

    def _forked(self, under: list[str], environment: dict[str, str], request: Any) -> str:
        settings = self._job.settings
        asked = Request(RECORDER, self._job.folder, environment, settings.memory_limit_gb, under)
        worker = self._worker = Worker(self._context.template, asked)
        worker.channel.allow(self._seconds)
        try:
            with suppress(ChannelError):
                worker.channel.send(request)
                worker.channel.receive()
                return ""
            ending = worker.stop(grace=5)
            return f"{ending.output}\nError: it {ending.describe()}."
        except TimeoutError:
            return TOO_LONG
        finally:
            worker.stop()

    def _watched(self, under: list[str], environment: dict[str, str], request: Any) -> str:
        try:
            started = self._ahead.pop(request["tool"], None) or Watched(under, environment, request)
        except OSError as error:
            return f"Error: {error}"
        with closing(started):
            return started.run(request, 2 * self._seconds)  # a profiler has its report to write too

    def _confined(
        self, under: Sequence[str], request: dict[str, Any]
    ) -> tuple[list[str], dict[str, str]]:
        """The whole command to run the recorder under, and its environment."""
        scratch = Path(request["scratch"])
        environment = self._job.settings.environment | {
            "NVCC_APPEND_FLAGS": f"{os.environ.get('NVCC_APPEND_FLAGS', '')} -lineinfo".strip(),
            # Extensions are built apart, since one that is cached without line numbers stays so.
            "TORCH_EXTENSIONS_DIR": str(cache.folder("extensions")),
        }
        if self._job.sandbox:
            sandbox = find_sandbox()
            confining = sandbox.command(scratch)
            if sandbox.name == "bubblewrap" and request["tool"] == "nsys":
                named = [part for value in os.environ.values() for part in value.split(os.pathsep)]
                needed = [*request["folders"], under[0], *sys.path, *named]
                confining = _with_own_tmp(confining, scratch, needed)
            under = [*confining, *under]
            environment |= sandbox.environment(scratch)
        return list(under), environment

    def _start(self, under: Sequence[str], request: dict[str, Any]) -> str:
        is_watched = under or request["tool"] in self._ahead
        return (self._watched if is_watched else self._forked)(
            *self._confined(under, request), request
        )

    def start_ahead(self, under: Sequence[str], request: dict[str, Any]) -> None:
        """Has the process for this call do its imports now, unless it can be forked."""
        command, environment = self._confined(under, request := self._request | request)
        if command:
            with suppress(OSError):  # the call itself then says why
                self._ahead[request["tool"]] = Watched(command, environment, request)

    def close(self) -> None:
        while self._ahead:
            self._ahead.popitem()[1].close()

    def __call__(self, under: Sequence[str], request: dict[str, Any]) -> str:
        tool, written = request["tool"], Path(request["scratch"], "outcome.json")
        written.unlink(missing_ok=True)
        output = self._start(under, self._request | request)
        if tool == "ncu":  # the times are in hand, whatever became of this run
            return output
        if not written.is_file():
            message = f"The profiled process ended early.\n{output.strip()[-1500:]}"
            if tool == "nsys":  # it ran without nsys, so CUPTI gets its turn
                raise ProfileError(message)
            raise JobError.of(Status.UNDECIDED, "worker-ended", message, self._file)
        outcome = json.loads(written.read_text())
        if findings := [Finding(**finding) for finding in outcome.get("findings", ())]:
            if self._job.candidate or tool != "clock" or not outcome["finished"]:
                raise JobError(Status(outcome["status"]), *findings)
            self._request["runs"] = list(outcome["finished"])
            self.left_out.append(f"The generated module is left out. {findings[0].message}")
        if tool == "clock":
            self.times = outcome["finished"]
        return output
