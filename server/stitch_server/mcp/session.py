"""What one agent has open, and whether its code may run. Calls take turns."""

import asyncio
import shlex
import threading
from collections.abc import Callable, Coroutine
from dataclasses import replace
from pathlib import Path
from typing import Any

from stitch_agents.jobs import Job, JobError, Result, Run, Status
from stitch_agents.jobs.runners.base import Runner
from stitch_agents.jobs.workers.pool import Progress
from stitch_agents.optimize.opening import UnsoundStartError
from stitch_agents.optimize.workbench import Workbench
from stitch_server import wording
from stitch_server.lsp.consent import Consent
from stitch_server.threads import in_thread

MAX_FINDINGS = 5


def _told(result: Result) -> list[str]:
    findings = [f for f in result.findings if f.severity != "info"][:MAX_FINDINGS]
    lines = [f"{wording.verdict(result)}."]
    lines += [f"Time: {speed}."] if (speed := wording.speed(result)) else []
    for finding in findings:
        place = f"{Path(finding.file).name}:{finding.line or 1}: " if finding.file else ""
        lines.append(f"{place}{finding.message[:700]}")
    return lines


class Session:
    def __init__(self, workspace: Path, runner: Runner) -> None:
        self._workspace, self._runner = workspace, runner
        self._turn, self._cancelled = asyncio.Lock(), threading.Event()
        self._progress: Progress = lambda _: None
        self._bench: Workbench | None = None

    def _require_consent(self, job: Job) -> None:
        """An agent cannot give it, and a file outside the workspace needs its own folder's."""
        pairs = job.settings.pairs
        named = [job.target, job.candidate, job.settings.inputs]
        named += (target for pair in pairs for target in (pair.candidate, pair.inputs))
        files = [*(target.file for target in named if target), *(pair.file for pair in pairs)]
        for path in map(Path, files):
            folder = self._workspace if path.is_relative_to(self._workspace) else path.parent
            if not Consent().is_given(folder):
                message = (
                    f"Stitch may not run the code in {folder} yet. Ask the user to allow that, "
                    f"by running: stitch mcp --allow {shlex.quote(str(folder))}"
                )
                raise JobError.of(Status.BAD_INPUT, "no-consent", message)

    @property
    def bench(self) -> Workbench:
        if self._bench is None:
            raise JobError.of(Status.BAD_INPUT, "usage", "No module is open. Call stitch first.")
        self._require_consent(self._bench.job)
        return self._bench

    def open(self, job: Job, regenerate: bool) -> str:
        self._require_consent(job)
        self.close()
        try:
            if regenerate:
                stitching = replace(job, request=Run())
                result = self._runner.run(stitching, self._report, self._cancelled)
                if not result.correct:
                    raise UnsoundStartError(result)
            self._bench = bench = Workbench(job, self._runner, self._report, self._cancelled)
        except UnsoundStartError as error:
            message = "\n".join(_told(error.result))
            raise JobError.of(error.result.status, "unsound-start", message) from error
        files = ", ".join((bench.result.files or {}).values())
        return "\n".join([*_told(bench.result), f"Files: {files}", f"Log: {bench.log}"])

    def close(self) -> None:
        if bench := self._bench:
            self._bench = None
            bench.close()

    def _report(self, stage: str) -> None:
        self._progress(stage)

    async def do(
        self, work: Callable[[], str], report: Callable[[str], Coroutine[Any, Any, None]]
    ) -> str:
        """In a thread, whose jobs end if the request is cancelled."""
        loop = asyncio.get_running_loop()

        def progress(stage: str) -> None:
            asyncio.run_coroutine_threadsafe(report(stage), loop)

        async with self._turn:
            self._cancelled.clear()
            self._progress = progress
            return await in_thread(work, self._cancelled.set)
