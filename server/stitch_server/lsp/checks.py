"""Decides what a save, an edit or a change on disk sets going, and what it stops."""

import asyncio
import math
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from lsprotocol import types

from stitch_agents.jobs import Result, Target
from stitch_agents.jobs.files import fingerprint
from stitch_server.lsp.activities import Activity
from stitch_server.lsp.preferences import DEPTHS, Depth
from stitch_server.lsp.runner import AFTER_A_CHECK, Runner
from stitch_server.lsp.session import Session
from stitch_server.lsp.units import Key, Unit

T = TypeVar("T")

BURST_SECONDS = 0.15
"""Changes that are closer together than this are one."""
SAVE_SECONDS = 0.03
"""The same after a save in the editor, whose user is waiting."""
MAX_INTERRUPTIONS = 5
"""In a row, from outside the editor. A check that rewrites its own sources would never end."""
_SOURCES = (".py", ".toml", ".cu", ".cuh", ".h", ".hpp", ".c", ".cc", ".cpp", ".cxx")


class Checks:
    def __init__(
        self, session: Session, runner: Runner, stitch: Callable[[Activity], Awaitable[object]]
    ) -> None:
        self._session, self._runner, self._stitch = session, runner, stitch
        self._turn = asyncio.Lock()
        """A checkout may change fifty pairs, and they are checked one at a time."""
        self._last_seen: dict[Path, str | None] = {}
        self._being_autosaved = set[Path]()
        self._burst: dict[Path, bool] = {}
        """Whether each was autosaved."""
        self._burst_ends = 0.0
        self._interruptions = Counter[Key]()
        self._readied: dict[Key, float] = {}
        """When each last got ready for a save."""

    def will_save(self, path: Path, *, is_automatic: bool) -> None:
        (self._being_autosaved.add if is_automatic else self._being_autosaved.discard)(path)

    def saved(self, path: Path) -> None:
        self._changed(path, SAVE_SECONDS)
        self._being_autosaved.discard(path)
        self._interruptions.clear()

    def changed_on_disk(self, path: Path) -> None:
        """A save in the editor is reported here too, and counts once."""
        is_relevant = path.suffix in _SOURCES or self._session.index.depending_on(path)
        if is_relevant and self._last_seen.get(path, "") != fingerprint(path):
            self._changed(path)

    def edited(self, path: Path) -> None:
        session, now = self._session, asyncio.get_running_loop().time()
        for activity in session.activities:
            if activity.quiet_until and path in activity.unit.files:
                activity.quiet_until = now + session.preferences.quiet_seconds
            is_threatened = activity.may_write(path) and session.documents.is_unsaved(path)
            if is_threatened and not activity.is_cancelled:
                self._stop(activity, f"you are editing {path.name}")
        if path.suffix in (".cu", ".cuh") and session.documents.is_unsaved(path):
            self._get_ready(path, now)

    def _get_ready(self, path: Path, now: float) -> None:
        """Only while nothing else runs, whose times it would disturb."""
        session, preferences = self._session, self._session.preferences
        units = (unit for unit in session.index.depending_on(path) if unit.record)
        unit = next(filter(session.may_run, units), None)
        if unit is None or preferences.on_save in ("off", "build") or any(session.activities):
            return
        if now - self._readied.get(unit.key, -math.inf) > preferences.keep_seconds / 4:
            self._readied[unit.key] = now
            activity = Activity(unit, "preparing", is_automatic=True)
            session.activities.begin(activity, self._runner.get_ready)

    def _stop(self, activity: Activity, reason: str) -> None:
        activity.cancel()
        message = f"{activity.doing.title()} {activity.unit.name} stopped, because {reason}."
        self._session.client.say(message, types.MessageType.Warning)

    def _changed(self, path: Path, patience: float = BURST_SECONDS) -> None:
        session = self._session
        now = self._last_seen[path] = fingerprint(path)
        session.board.note_change(path)
        session.unseen.discard(path)
        for activity in session.activities:
            is_stale = activity.files.get(path, now) != now and not activity.may_write(path)
            if not is_stale or activity.is_cancelled:
                continue
            if activity.doing == "stitching":
                session.unfinished[activity.unit.key] = activity.unit
            if activity.doing == "optimizing":
                self._stop(activity, f"{path.name} changed")
            self._interruptions[activity.unit.key] += 1
            activity.cancel()
        if not self._burst:
            session.activities.spawn(self._after_debounce())
        self._burst[path] = path in self._being_autosaved
        self._burst_ends = asyncio.get_running_loop().time() + patience
        session.show()

    async def _affected(self, paths: set[Path]) -> list[Unit]:
        """Open `.cu` files stand alone unless they are in a pair that may be checked."""
        session, index = self._session, self._session.index
        await index.update(paths)
        pairs = [u for u in index.pairs if not u.files.isdisjoint(paths) and session.may_run(u)]
        taken = {path for unit in pairs for path in unit.files}
        lone = (p for p in session.documents.opened if p.suffix == ".cu" and p not in taken)
        others = [*session.unfinished.values(), *(Unit(Target(str(path))) for path in lone)]
        described = [await index.describe(unit) for unit in others]
        units = [*(unit for unit in described if not unit.files.isdisjoint(paths)), *pairs]
        return [*{unit.key: unit for unit in units}.values()]

    async def _after_debounce(self) -> None:
        loop, preferences = asyncio.get_running_loop(), self._session.preferences
        while (left := self._burst_ends - loop.time()) > 0:
            await asyncio.sleep(min(left, SAVE_SECONDS))
        burst, self._burst = self._burst, {}
        for unit in await self._affected({*burst}):
            if all(burst[path] for path in unit.files & burst.keys()):
                depth = min(preferences.on_save, preferences.on_auto_save, key=DEPTHS.index)
                self._schedule(unit, depth, loop.time() + preferences.quiet_seconds)
            else:
                self._schedule(unit, preferences.on_save)
        self._session.show()

    def _schedule(self, unit: Unit, depth: Depth, quiet_until: float = 0) -> None:
        session = self._session
        is_resumed = unit.key in session.unfinished
        depth = min(depth, "build", key=DEPTHS.index) if unit.is_lone_cuda else depth
        lesser = ("preparing", "waiting", *["building"] * (depth in ("verify", "profile")))
        if (running := session.activities.of(unit)) and running.doing not in lesser:
            return  # it is about this very text, or it would have been cancelled
        if self._interruptions[unit.key] > MAX_INTERRUPTIONS:
            del self._interruptions[unit.key]
            message = f"{unit.name} is left unchecked: its files change during every check."
            session.client.say(message, types.MessageType.Warning)
            return
        last = session.board.verdicts.get(unit.key)
        is_known = last and not last.is_outdated and last.result.correct is not None
        if last and is_known and (depth == "build" or not last.is_build_only):
            depth = "off"
        if is_resumed or depth != "off":
            activity = Activity(unit, "waiting", is_automatic=True, quiet_until=quiet_until)
            self.begin(activity, partial(self._check, depth=depth, is_resumed=is_resumed))

    async def _check(self, activity: Activity, depth: Depth, is_resumed: bool) -> None:
        while (left := activity.quiet_until - asyncio.get_running_loop().time()) > 0:
            await asyncio.sleep(left)
        if is_resumed:
            activity.doing = "stitching"
            await self._stitch(activity)
            return
        async with self._turn:
            result = await self._runner.verify(activity, build_only=depth == "build")
        await self.profile_after(activity, result, depth)

    async def profile_after(self, activity: Activity, result: Result, depth: Depth) -> None:
        """Only where there are times to show. A part's profile would be its parent's."""
        is_timed = result.correct and result.device == "cuda" and not activity.unit.parent
        if depth == "profile" and is_timed:
            activity.doing = "profiling"
            async with self._turn:
                await self._runner.profile(activity, AFTER_A_CHECK)

    def begin(
        self, activity: Activity, work: Callable[[Activity], Awaitable[T]]
    ) -> asyncio.Task[T]:
        """Afterwards, makes up for any check that this activity has displaced."""
        session = self._session

        def catch_up(task: asyncio.Task[T]) -> None:
            key = activity.unit.key
            if task.cancelled() or task.exception() or key in session.unfinished:
                return
            unit, last = session.index.find(key), session.board.verdicts.get(key)
            if not (unit and last and last.is_outdated):
                del self._interruptions[key]
            elif unit.files.isdisjoint(self._burst):  # else that burst is about to bring one
                self._interruptions[key] += 1
                self._schedule(unit, session.preferences.on_save)

        task = session.activities.begin(activity, work)
        task.add_done_callback(catch_up)
        return task
