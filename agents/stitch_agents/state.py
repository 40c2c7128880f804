"""The one state that the Planner, the Coder and the Verifier share during a job."""

import math
import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from stitch_agents.jobs import Finding, Job, Precision, Result, Status, Timing
from stitch_agents.jobs.workers.forking import Template

if TYPE_CHECKING:
    from stitch_agents.profiling.survey import Survey


@dataclass
class Evidence:
    """What the Verifier has measured of the current candidate."""

    findings: list[Finding] = field(default_factory=list)
    error: float | None = None
    bound: float | None = None
    coverage: float | None = None
    trials: int = 0
    steps_checked: int = 0
    timing: Timing | None = None


class State:
    def __init__(
        self, job: Job, template: Template, send: Callable[[dict[str, Any]], None]
    ) -> None:
        self.job, self.template, self._send = job, template, send
        self.seed = secrets.randbelow(10**9) if job.seed is None else job.seed
        self.device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
        self.precision: Precision = job.precision or "match"
        self.files: dict[str, str] | None = None
        self.replaced: dict[Path, bytes | None] = {}
        """What the files that the job wrote held before, if they existed."""
        self.plan: tuple[str, ...] = ()
        self.profile: dict[str, Any] | None = None
        self.survey: Survey | None = None
        """The Planner's profile of the original, under way or done."""
        self.findings: list[Finding] = []
        self.evidence = Evidence()

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def _known(self) -> dict[str, Any]:
        return {"device": "cuda" if self.on_gpu else "host", "seed": self.seed, "files": self.files}

    def report(self, stage: str, *, user_code: bool = False, quiet: bool = False) -> None:
        """Tell the client. If the process dies or hangs in `user_code`, the input is to blame.

        A `quiet` stage has the client's other jobs paused, so it must wait for no lock.
        """
        self._send({"stage": stage, "user_code": user_code, "quiet": quiet, "known": self._known()})

    def result(self, status: Status, causes: Iterable[Finding] = ()) -> Result:
        if self.survey:  # a job that failed before its plan has not waited for it
            self.survey.finish(0)
        seen = self.evidence
        return Result(
            status,
            tuple(dict.fromkeys([*causes, *self.findings, *seen.findings])),
            gpu=torch.cuda.get_device_name(self.device) if self.on_gpu else None,
            precision=self.precision,
            # JSON has no infinity, and such a failure is spelled out in its finding.
            error=seen.error if seen.error is None or math.isfinite(seen.error) else None,
            bound=seen.bound,
            coverage=seen.coverage,
            trials=seen.trials,
            steps_checked=seen.steps_checked,
            timing=seen.timing,
            plan=self.plan,
            profile=self.profile,
            **self._known(),
        )
