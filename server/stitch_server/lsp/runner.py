"""Runs a unit's jobs in workers, with progress, and posts their results."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from stitch_agents.jobs import Build, EditedSteps, JobError, Profiling, Request, Result, Verify
from stitch_agents.jobs.workers.pool import Pool
from stitch_server import wording
from stitch_server.lsp.activities import Activity, Doing
from stitch_server.lsp.board import Report, snapshot
from stitch_server.lsp.jobs import make_job
from stitch_server.lsp.session import Session
from stitch_server.threads import in_thread

AFTER_A_CHECK = Profiling(kernels=1, original=False)
"""Nsight Compute takes seconds for each kernel, and a save has not changed the original's time."""


class Runner:
    def __init__(self, session: Session, pool: Pool) -> None:
        self._session, self.pool = session, pool

    async def prepare(self, activity: Activity, doing: Doing) -> None:
        """Notes the text that the next job is about."""
        index = self._session.index
        activity.unit = await index.describe(index.find(activity.unit.key) or activity.unit)
        activity.doing, activity.files = doing, snapshot(activity.unit.files)
        self._session.show()

    async def execute(
        self, activity: Activity, title: str, request: Request, **fields: Any
    ) -> Result:
        unit, client = activity.unit, self._session.client
        self._session.unseen.update(self._session.unsaved(unit))
        try:
            job = replace(make_job(self._session, request, unit), **fields)
        except JobError as error:
            return Result(error.status, error.findings)
        began, loop = time.monotonic(), asyncio.get_running_loop()

        def show(edited: EditedSteps) -> None:
            activity.edited = edited
            news = f"{wording.edited(edited)}. The full check goes on"
            client.log(f"{title}, after {time.monotonic() - began:.1f} s: {news}.")
            self._session.show()

        def tell(edited: EditedSteps) -> None:
            loop.call_soon_threadsafe(show, edited)

        async with client.progress(title, activity.cancel) as report:
            running = self.pool.start(job)
            result = await in_thread(lambda: running.wait(report, tell), running.cancel)
        is_done = result.correct and isinstance(request, Build | Profiling)
        said = wording.verdict(result), wording.accuracy(result), wording.speed(result)
        facts = ["Done"] if is_done else filter(None, said)
        client.log(f"{title}, in {time.monotonic() - began:.1f} s: {'; '.join(facts)}.")
        return result

    def post(self, report: Report, *, is_profile: bool = False) -> None:
        self._session.board.post(report, is_profile=is_profile)
        self._session.show()

    async def verify(self, activity: Activity, *, build_only: bool = False) -> Result:
        await self.prepare(activity, "building" if build_only else "checking")
        title = f"{'Build' if build_only else 'Verify'} {activity.unit.name}"
        result = await self.execute(activity, title, Build() if build_only else self._check())
        self.post(Report(activity.unit, result, activity.files, build_only, activity.edited))
        return result

    def _check(self) -> Verify:
        return Verify(keep_seconds=self._session.preferences.keep_seconds, edits_first=True)

    async def get_ready(self, activity: Activity) -> None:
        """For a save that is likely to come: checks the saved text, and keeps the result to itself.

        The worker then has the references, the kernels' objects and their times.
        """
        await self.prepare(activity, "preparing")
        with suppress(JobError):  # the save's own check will say what is wrong
            job = make_job(self._session, self._check(), activity.unit)
            if job.keep_seconds and not self.pool.idle.prolong(job):
                running = self.pool.start(job)
                await in_thread(running.wait, running.cancel)
                self._session.client.log(f"Ready for a save of {activity.unit.name}.")

    async def profile(self, activity: Activity, options: Profiling) -> Result:
        """Of the text that the activity has noted."""
        activity.doing = "profiling"
        self._session.show()
        title = f"Profile {activity.unit.name}"
        result = await self.execute(activity, title, options)
        self.post(Report(activity.unit, result, activity.files), is_profile=True)
        return result
