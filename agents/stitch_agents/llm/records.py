"""The options of a run, and the records that its log holds."""

from dataclasses import dataclass
from typing import Literal

ITERATIONS = 15

Route = Literal["retry", "optimize", "next", "replan", "final"]
Skill = Literal["write", "repair", "optimize"]
Verdict = Literal[
    "kept", "faster", "not-faster", "unmeasured", "wrong", "unbuilt", "refused", "undecided"
]
Stop = Literal["finished", "iterations", "time", "tokens", "endpoint", "cancelled", "error"]

CORRECT: tuple[Verdict, ...] = ("kept", "faster", "not-faster", "unmeasured")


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
