"""How a run of `stitch optimize` ended."""

from dataclasses import asdict, dataclass
from typing import Any

from stitch_agents.jobs import Result
from stitch_agents.llm.records import CORRECT, Attempt, Stop


@dataclass(frozen=True)
class Outcome:
    result: Result
    """Of the best program."""
    stopped: Stop = "error"
    log: str | None = None
    tokens: int = 0
    attempts: tuple[Attempt, ...] = ()
    best: str | None = None
    """The id of the attempt that is the best program. None if that is still the first."""
    start_ms: float | None = None
    speedup: float | None = None
    """Of the best program over the first, from paired timings."""

    def summary(self) -> str:
        if not self.result.correct:
            return "Nothing was optimized."
        count, timing = len(self.attempts), self.result.timing
        tried = f"{count} candidate{'s' * (count != 1)}"
        if self.best and self.speedup:
            return f"{self.speedup:.3f}x as fast in paired timings, after {tried}."
        if self.best and timing and self.start_ms:
            gain = f"{self.start_ms:.3f} to {timing.ms:.3f} ms, {self.start_ms / timing.ms:.2f}x"
            return f"From {gain}, after {tried}."
        if self.best:  # its last check was on a machine without a GPU
            return f"{self.best} is the best of {tried}."
        if self.result.device == "host":
            passed = sum(attempt.verdict in CORRECT for attempt in self.attempts)
            return f"Unchanged: {passed} of {tried} passed, and without a GPU none can be timed."
        return f"Unchanged: none of {tried} was both correct and faster."

    def to_json(self) -> dict[str, Any]:
        own = asdict(self)
        del own["result"]
        return self.result.to_json() | own
