"""Starts the recorder, alone or under a profiler, and turns its failures into the job's."""

import json
import os
import sys
import threading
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
from stitch_agents.verifier import gpu_lock
from stitch_profiles.records import ProfileError
from stitch_runtime import cache


def folders_of(job: Job, candidate: Target | None = None) -> list[Path]:
    """The workspace. A capture names its files relative to the first."""
    folders = [job.target.path.parent, Path(job.folder)]
    return list(dict.fromkeys([*folders, *([candidate.path.parent] if candidate else [])]))


def tops_in_tmp(paths: Iterable[str]) -> list[str]:
    """The entries of /tmp that hold them."""
    inside = (Path(path) for path in paths if path.startswith("/tmp/"))
    return sorted({str(Path(*path.parts[:3])) for path in inside if path.parts[2:]})


def _with_own_tmp(bwrap: list[str], scratch: Path, needed: Iterable[str]) -> list[str]:
    """nsys writes to /tmp whatever TMPDIR says, so it gets an empty one, but for what is needed."""
    tops = tops_in_tmp(needed)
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
        self._seconds = context.job.settings.timeout * IMPORT_FACTOR
        self._request: dict[str, Any] = {
            "job": asdict(context.job),
            "device": str(context.device),
            "seed": context.seed,
            "runs": runs,
            "share": share,
            "seconds": self._seconds,
        }
        self.aim_at(candidate)
        self._worker: Worker | None = None
        self._ahead: dict[str, Watched] = {}
        """By their tools."""
        self._preparing: threading.Thread | None = None
        self._is_closed = self._has_begun = False
        self.next_sites: dict[str, dict[str, Any]] | None = None
        """What a prepared ncu examines while nsys is still writing its report."""
        self._examining: Watched | None = None
        self.longest_step: str | None = None
        """Of those that the clock was asked to compare."""
        self.times: dict[str, float] = {}
        """The nanoseconds of each run's call, once the clock has been the tool."""
        self.left_out: list[str] = []
        """Why a generated module that nobody asked for by name is not profiled."""

    def aim_at(self, candidate: Target | None) -> None:
        """Until the first call, no process has loaded one."""
        self._file = (candidate or self._job.target).file
        self._request["candidate"] = asdict(candidate) if candidate else None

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

    def _examine_early(self, nsys: Watched, request: dict[str, Any]) -> None:
        if self._preparing and self.next_sites and "ncu" in self._ahead:
            nsys.wait(self._seconds, nsys.has_left_gpu)
            self._examining = self._ahead["ncu"]
            self._examining.tell("run", request | {"tool": "ncu", "sites": self.next_sites})

    def _examined_early(self, request: dict[str, Any]) -> str | None:
        """What ncu printed, if it has done this already. Either way, it has left the GPU."""
        if self._examining is None:
            return None
        self._examining.wait(2 * self._seconds)
        if request["tool"] != "ncu":
            return None
        with closing(self._ahead.pop("ncu")) as ncu:
            self._examining = None
            return ncu.output() if request["sites"] == self.next_sites else None

    def _watched(self, under: list[str], environment: dict[str, str], request: Any) -> str:
        tool, limit = request["tool"], 2 * self._seconds  # a profiler has its report to write too
        if self._preparing and tool == "clock" and (clock := self._ahead.get(tool)):
            clock.tell("run", request | {"stays": True})  # its exit would disturb the next
            clock.wait(limit, clock.is_idle)
            return clock.output()
        try:
            started = self._ahead.pop(tool, None) or Watched(under, environment, request)
        except OSError as error:
            return f"Error: {error}"
        with closing(started):
            started.tell("run", request)
            if tool == "nsys":
                self._examine_early(started, request)
            started.wait(limit)
            return started.output()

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
        if not self._has_begun:  # side by side, and before any of them takes times
            self._has_begun = True
            self._tell_all("load" if self._preparing else "warm", request)
        if (output := self._examined_early(request)) is not None:
            return output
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

    def _await_all(self) -> None:
        for each in self._ahead.values():
            each.wait(self._seconds, lambda: self._is_closed or each.is_idle())  # noqa: B023

    def _tell_all(self, order: str, request: dict[str, Any]) -> None:
        for tool, each in self._ahead.items():
            each.tell(order, request | {"tool": tool})
        self._await_all()

    def prepare(self) -> None:
        """Has those that were started ahead construct the original, while the caller goes on.

        They then hold it on the GPU all at once, and each takes its turn without a pause.
        """

        def work() -> None:
            self._await_all()
            if not self._is_closed:
                with gpu_lock.lending(self._context.device):
                    self._tell_all("prepare", {})

        if self._preparing is None:
            self._preparing = threading.Thread(target=work, daemon=True)
            self._preparing.start()

    def finish_preparing(self) -> None:
        """Before the caller takes the GPU's lock, which the preparation needs too."""
        if self._preparing:
            self._preparing.join()

    def close(self) -> None:
        self._is_closed = True
        self.finish_preparing()
        while self._ahead:
            self._ahead.popitem()[1].close()

    def __call__(self, under: Sequence[str], request: dict[str, Any]) -> str:
        tool = request["tool"]
        written = Path(request["scratch"], f"{tool}.outcome")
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
            self.times, self.longest_step = outcome["finished"], outcome.get("longest")
        return output
