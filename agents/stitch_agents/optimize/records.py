"""What the loop takes, what it passes around, and what it gives."""

from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from stitch_agents.coder.edits.program import Program
from stitch_agents.jobs import Result

ITERATIONS = 15

Route = Literal["retry", "optimize", "next", "replan", "final"]
Skill = Literal["write", "repair", "optimize"]
Verdict = Literal["kept", "not-faster", "unmeasured", "wrong", "unbuilt", "refused", "undecided"]
Stop = Literal["finished", "iterations", "time", "tokens", "endpoint", "cancelled", "error"]

CORRECT: tuple[Verdict, ...] = ("kept", "not-faster", "unmeasured")


class StopError(Exception):
    """Ends the loop, with the best program so far."""

    def __init__(self, reason: Stop) -> None:
        super().__init__(reason)
        self.reason = reason


@dataclass(frozen=True)
class Options:
    iterations: int | None = None
    seconds: float | None = None
    tokens: int | None = None
    """The three budgets. A resumed run keeps those that are not given again."""
    candidates: int = 1
    """Tried side by side in each iteration."""
    repairs: int = 2
    """Before a failing candidate is dropped."""
    only: tuple[str, ...] = ()
    """Step ids or kernel names."""
    from_scratch: bool = False
    memory: bool = True
    log: str | None = None
    """The run's folder, if not a new one in the user's data folder."""
    resume: bool = False
    """Go on with the run in `log`."""
    replay: str | None = None
    """The folder of a run whose replies take the place of a model."""


@dataclass(frozen=True)
class Task:
    title: str
    steps: tuple[str, ...]
    shapes: str = ""
    constraints: str = ""
    """On layout and precision."""
    technique: str = ""
    expected_gain: str = ""


@dataclass(frozen=True)
class Advice:
    route: Route
    text: str = ""
    """One fix or one optimisation."""
    diagnosis: str = ""
    measured: str = ""

    @property
    def feedback(self) -> str:
        return "\n".join(filter(None, [self.measured, self.diagnosis, self.text]))


@dataclass(frozen=True)
class Candidate:
    """A program that has been checked."""

    id: str
    program: Program
    result: Result
    unwritten: frozenset[str] = frozenset()
    """From scratch: the steps that the Coder has yet to write."""


@dataclass(frozen=True)
class Lead:
    """What the Coder starts from."""

    parent: Candidate
    steps: tuple[str, ...]
    skill: Skill = "write"
    feedback: str = ""
    failed_code: str = ""
    repairs: int = 0
    technique: str = ""
    """The Verifier's optimisation, where that has taken the place of the task's."""

    @property
    def is_blank(self) -> bool:
        return not self.parent.unwritten.isdisjoint(self.steps)

    def to_repair(self, code: str, advice: Advice) -> "Lead":
        lead = replace(self, skill="repair", repairs=self.repairs + 1)
        return replace(lead, feedback=advice.feedback, failed_code=code)


@dataclass(frozen=True)
class Attempt:
    """One reply of the Coder, and what became of it."""

    id: str
    """The iteration, a dot, and which of its candidates."""
    parent: str
    task: str
    steps: tuple[str, ...]
    skill: Skill
    verdict: Verdict
    reason: str
    ms: float | None = None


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

    def summary(self) -> str:
        if not self.result.correct:
            return "Nothing was optimized."
        count, timing = len(self.attempts), self.result.timing
        tried = f"{count} candidate{'s' * (count != 1)}"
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
