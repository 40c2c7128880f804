"""The commands. Invoking one is what lets the server run a workspace's code."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from lsprotocol import types
from pygls.exceptions import JsonRpcInvalidParams

from stitch_agents.jobs import JobError, Profiling, Result, Status
from stitch_agents.llm.choice import Models, choose_models
from stitch_server.lsp.activities import Activity, Doing
from stitch_server.lsp.board import is_current
from stitch_server.lsp.checks import Checks
from stitch_server.lsp.choosing import choose, for_class
from stitch_server.lsp.documents import path_of
from stitch_server.lsp.optimizing import optimize, required_models
from stitch_server.lsp.runner import Runner
from stitch_server.lsp.session import Session
from stitch_server.lsp.stitching import Stitcher, announce, require_saved
from stitch_server.lsp.units import Unit

RUN, VERIFY, PROFILE = "stitch.run", "stitch.verify", "stitch.profile"
OPTIMIZE, REPORT, CANCEL = "stitch.optimize", "stitch.report", "stitch.cancel"
NAMES = (RUN, VERIFY, PROFILE, OPTIMIZE, REPORT, CANCEL)


class Answer(Protocol):
    def to_json(self) -> dict[str, Any]: ...


def _parse(arguments: list[Any]) -> tuple[Path, str | int | None, str | None]:
    match [*arguments, None, None][:3]:
        case [str() as uri, str() | int() | None as which, str() | None as detail]:
            if path := path_of(uri):
                return path, which, detail
    raise JsonRpcInvalidParams("Stitch's commands take a file URI, and then a name or a line.")


class Commands:
    def __init__(self, session: Session, runner: Runner) -> None:
        self._session, self._runner = session, runner
        self._stitcher = Stitcher(session, runner)
        self.checks = Checks(session, runner, self._stitch)

    async def execute(self, name: str, arguments: list[Any]) -> Any:
        if name not in NAMES:
            raise JsonRpcInvalidParams(f"There is no command {name}.")
        if name == CANCEL and not arguments:
            return self._cancel(None)
        path, which, detail = _parse(arguments)
        await self._session.index.look_around(path)
        try:
            unit = choose(self._session, path, which)
            if name in (CANCEL, REPORT):
                return self._cancel(unit) if name == CANCEL else self._report(unit)
            return await self._perform(name, unit, detail)
        except JobError as error:
            self._session.client.say(str(error), types.MessageType.Error)
            failure = Result(error.status, error.findings)
            return None if name in (CANCEL, REPORT) else failure.to_json()

    async def _perform(self, name: str, unit: Unit, detail: str | None) -> dict[str, Any] | None:
        """None if it was cancelled, or if something newer took its place."""
        runs_it = name != VERIFY and not (name == PROFILE and detail)
        if unit.candidate is None and (name == OPTIMIZE or (unit.is_lone_cuda and runs_it)):
            message = f"{unit.name} is in no pair. Stitch it, or name it in [[tool.stitch.pairs]]."
            raise JobError.of(Status.BAD_INPUT, "no-pair", message, unit.target.file)
        if name == RUN and unit.declared:
            unit = for_class(self._session, unit.target, hand_written=False)
        ways: dict[str, tuple[Doing, Callable[[Activity], Awaitable[Answer]]]] = {
            RUN: ("stitching", self._stitch),
            VERIFY: ("checking", self._verify),
            PROFILE: ("profiling", partial(self._profile, capture=detail)),
            OPTIMIZE: ("optimizing", partial(self._optimize, only=detail)),
        }
        self._session.allow(unit)
        activity = Activity(unit, ways[name][0])
        task = self.checks.begin(activity, ways[name][1])
        try:
            await asyncio.wait([task])
        finally:
            activity.cancel()  # the request itself may have been cancelled
        return None if task.cancelled() else task.result().to_json()

    def _carry_on(self, done: Activity, result: Result, models: Models | None = None) -> None:
        """The verdict is the command's answer. What follows from it goes on in the background."""
        session, depth = self._session, self._session.preferences.on_save

        async def follow(activity: Activity) -> None:
            await self.checks.profile_after(activity, result, depth)
            if models and is_current(activity.files) and not session.unsaved(activity.unit):
                await self._optimize(activity, None)

        def start(task: asyncio.Task[Any]) -> None:
            if not (task.cancelled() or session.activities.of(done.unit)):
                self.checks.begin(replace(done, doing="profiling", task=None), follow)

        if done.task and result.correct and (models or result.device == "cuda"):
            done.task.add_done_callback(start)

    async def _stitch(self, activity: Activity) -> Result:
        result, models = await self._stitcher.stitch(activity), None
        try:
            if result.correct and self._session.preferences.optimize_after_stitching:
                models = choose_models()
        except JobError as error:
            self._session.client.say(str(error), types.MessageType.Warning)
        self._carry_on(activity, result, models)
        return result

    async def _optimize(self, activity: Activity, only: str | None) -> Answer:
        models = required_models()
        await self._saved(activity)
        outcome = await optimize(self._session, self._runner, activity, models, only)
        if outcome.best:
            self._carry_on(activity, outcome.result)
        return outcome

    async def _saved(self, activity: Activity) -> None:
        self._session.unfinished.pop(activity.unit.key, None)
        await require_saved(self._session, await self._session.index.describe(activity.unit))

    async def _verify(self, activity: Activity) -> Result:
        await self._saved(activity)
        is_lone = activity.unit.is_lone_cuda
        result = await self._runner.verify(activity, build_only=is_lone)
        if is_lone and result.correct:
            self._session.client.say(f"{activity.unit.name} compiles. It is in no pair to check.")
            return replace(result, status=Status.UNDECIDED)
        announce(self._session, activity.unit, result)
        self._carry_on(activity, result)
        return result

    async def _profile(self, activity: Activity, capture: str | None) -> Result:
        await self._saved(activity)
        await self._runner.prepare(activity, "profiling")
        folder = self._session.workspace_of(activity.unit.target.path)
        path = capture and str(folder / (path_of(capture) or capture))
        result = await self._runner.profile(activity, Profiling(capture=path))
        if result.profile is None:
            announce(self._session, activity.unit, result)
        elif notes := [finding.message for finding in result.findings if finding.file is None]:
            if result.profile.changed_files:
                notes.append("No times are shown in a file that has changed.")
            self._session.client.say(" ".join(notes))
        return result

    def _report(self, unit: Unit) -> dict[str, str]:
        report = self._session.board.profiles.get(unit.key)
        if report is None or report.profile is None or report.is_outdated:
            message = f"{unit.name} has no profile of its present text. Run Profile first."
            raise JobError.of(Status.BAD_INPUT, "no-profile", message)
        from stitch_profiles.page import render  # Jinja is slow to import

        return {"title": f"Profile of {unit.name}", "html": render(report.profile)}

    def _cancel(self, unit: Unit | None) -> None:
        session = self._session
        for activity in session.activities:
            if unit is None or activity.unit.key == unit.key:
                activity.cancel()
        session.unfinished = {k: u for k, u in session.unfinished.items() if unit and k != unit.key}
        session.show()
