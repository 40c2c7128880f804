"""What a language model in the Coder's role is asked for, and what it hands in."""

from dataclasses import dataclass, replace

from stitch_agents.coder.edits.program import Program
from stitch_agents.jobs import Result
from stitch_agents.llm.messages import Reply
from stitch_agents.llm.records import Advice, Skill, Task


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
class Assignment:
    """One iteration's work."""

    task: Task
    leads: dict[str, Lead]
    """By the id of the attempt that each becomes."""
    waiting: int
    """How many tasks of the plan have not begun."""


@dataclass(frozen=True)
class Submission:
    assignment: Assignment
    replies: dict[str, Reply]
