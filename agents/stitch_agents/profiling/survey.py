"""A quick profile of the original for the Planner, taken while the module is being captured.

It has a process of its own, because CUPTI slows every later launch in a process, and the job's own
process goes on to time the original.
"""

import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import Self

from stitch_agents.jobs import JobError, Profiling
from stitch_agents.models.context import Context
from stitch_agents.profiling.launcher import ModuleLauncher, folders_of
from stitch_agents.profiling.session import Session
from stitch_profiles.records import Profile, ProfileError

PATIENCE = 5
"""Seconds that a finished plan waits for it."""


class Survey:
    def __init__(self, context: Context) -> None:
        self._launcher = ModuleLauncher(context, None, ["original"], share=True)
        self._folders = folders_of(context.job)
        self._profile: Profile | None = None
        self._thread = threading.Thread(target=self._take, daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.finish(0)

    def _take(self) -> None:
        options = Profiling(tool="cupti", kernels=0)
        # Whatever is wrong with the module, the Verifier will say, and say it better.
        with (
            tempfile.TemporaryDirectory(prefix="stitch-") as name,
            suppress(JobError, ProfileError),
        ):
            session = Session(
                self._launcher, self._folders, Path(name), options, lambda _: None, []
            )
            self._profile = session.profile()

    def finish(self, patience: float = PATIENCE) -> Profile | None:
        self._thread.join(patience)
        while self._thread.is_alive():
            self._launcher.cancel()
            self._thread.join(0.1)
        return self._profile
