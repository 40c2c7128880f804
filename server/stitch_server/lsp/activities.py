"""What is under way: at most one thing for each unit, which the next replaces."""

import asyncio
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

from stitch_agents.jobs import EditedSteps, JobError
from stitch_server.lsp.board import Snapshot
from stitch_server.lsp.units import Key, Unit

T = TypeVar("T")
Doing = Literal[
    "preparing", "waiting", "building", "checking", "profiling", "stitching", "optimizing"
]


@dataclass
class Activity:
    unit: Unit
    doing: Doing
    files: Snapshot = field(default_factory=dict)
    """What its job is reading."""
    is_automatic: bool = False
    quiet_until: float = 0
    """Under autosave: when, on the event loop's clock, it may start. Typing puts that off."""
    is_asking: bool = False
    """Whether it waits for the user's answer."""
    edited: EditedSteps | None = None
    """What its check has found so far."""
    task: "asyncio.Task[Any] | None" = None

    def may_write(self, path: Path) -> bool:
        return self.doing in ("stitching", "optimizing") and path in self.unit.outputs

    @property
    def is_cancelled(self) -> bool:
        return self.task is not None and self.task.cancelling() > 0

    def cancel(self) -> None:
        if self.task and not self.is_cancelled:  # a second would cut its cleaning up short
            self.task.cancel()


class Activities:
    def __init__(self, changed: Callable[[], None], failed: Callable[[str], None]) -> None:
        self._changed, self._failed = changed, failed
        self._current: dict[Key, Activity] = {}
        self._tasks = set[asyncio.Task[Any]]()

    def __iter__(self) -> Iterator[Activity]:
        return iter([*self._current.values()])

    def of(self, unit: Unit) -> Activity | None:
        activity = self._current.get(unit.key)
        return None if activity is None or activity.is_cancelled else activity

    def shown(self, unit: Unit) -> Activity | None:
        """Nobody waits for one that only prepares for a save."""
        activity = self.of(unit)
        return None if activity and activity.doing == "preparing" else activity

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """The event loop itself keeps no hold on a task, and says nothing if it fails."""

        def finished(task: asyncio.Task[T]) -> None:
            self._tasks.discard(task)
            error = None if task.cancelled() else task.exception()
            if error and not isinstance(error, JobError):  # the command reports those
                self._failed("".join(traceback.format_exception(error)))

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(finished)
        return task

    async def end_all(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def begin(
        self, activity: Activity, work: Callable[[Activity], Awaitable[T]]
    ) -> asyncio.Task[T]:
        """It starts when the unit's last activity, and all its processes, have ended."""
        key = activity.unit.key
        earlier = self._current.get(key)

        async def run() -> T:
            if earlier and earlier.task:
                await asyncio.wait([earlier.task])
            return await work(activity)

        def finished(_: object) -> None:
            if self._current.get(key) is activity:
                del self._current[key]
                self._changed()

        if earlier:
            earlier.cancel()
        activity.task = task = self.spawn(run())
        task.add_done_callback(finished)
        self._current[key] = activity
        self._changed()
        return task
