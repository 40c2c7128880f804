"""Where a job runs: all that the Planner, the Coder and the Verifier need of their worker."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from stitch_agents.jobs import Job
from stitch_agents.jobs.workers.forking import Template
from stitch_agents.models.kept import Kept


@dataclass(frozen=True)
class Context:
    job: Job
    device: torch.device
    seed: int
    template: Template
    """Forks processes that have imported nothing of the user's."""
    send: Callable[[dict[str, Any]], None]
    kept: Kept = field(default_factory=Kept)
    heed: Callable[[], None] = field(default=lambda: None)
    """Raises if the client has cancelled the job, and wants the worker kept."""

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def known(self) -> dict[str, Any]:
        """The fields of the result that hold even if the worker dies."""
        return {"device": "cuda" if self.on_gpu else "host", "seed": self.seed}

    def report(self, stage: str, *, user_code: bool = False, quiet: bool = False) -> None:
        """Tell the client. If the process dies or hangs in `user_code`, the input is to blame.

        A `quiet` stage has the client's other jobs paused, so it must wait for no lock.
        """
        self.heed()
        self.send({"stage": stage, "user_code": user_code, "quiet": quiet, "known": self.known})
