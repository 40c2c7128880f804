"""What one verification has measured so far."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from stitch_agents.jobs import Finding, Gain, Precision, Result, Status, Timing


@dataclass
class Evidence:
    precision: Precision
    findings: list[Finding] = field(default_factory=list)
    error: float | None = None
    bound: float | None = None
    coverage: float | None = None
    trials: int = 0
    steps_checked: int = 0
    timing: Timing | None = None
    gain: Gain | None = None

    def result(self, status: Status, causes: Iterable[Finding] = ()) -> Result:
        return Result(
            status,
            precision=self.precision,
            # JSON has no infinity, and such a failure is spelled out in its finding.
            error=self.error if self.error is None or math.isfinite(self.error) else None,
            bound=self.bound,
            coverage=self.coverage,
            trials=self.trials,
            steps_checked=self.steps_checked,
            timing=self.timing if status == Status.CORRECT else None,
            gain=self.gain if status == Status.CORRECT else None,
        ).noting(*causes, *self.findings)
