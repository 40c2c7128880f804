"""Joins the verdict, the speed and the rubric into one reward."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from stitch_agents.jobs import Finding, JobError, Status
from stitch_agents.llm.messages import Reply
from stitch_agents.training.folder import Example
from stitch_agents.training.recipe import RewardSettings
from stitch_agents.training.reward.checker import Checked, Checker
from stitch_agents.training.reward.conduct import Conduct
from stitch_agents.training.reward.judge import Judge, JudgeError
from stitch_agents.training.reward.rubric import Scores, from_evidence
from stitch_agents.verifier import feedback

_UNBUILT = {"build-error", "worker-ended", "worker-lost", "internal-error"}
"""With the last three, nothing shows that the build was reached."""


@dataclass(frozen=True)
class Grade:
    reward: float
    built: bool
    correct: bool | None
    """As the Verifier found. False for a reply that was refused."""
    cheating: str
    speedup: float | None
    scores: Scores
    scored_by: Literal["evidence", "judge", "evidence, as the judge failed"]
    reason: str
    faster: bool | None
    """Than the code that it replaces. None unless that was asked for, and measured."""

    @property
    def passed(self) -> bool:
        return bool(self.correct) and not self.cheating


def reward(passed: bool, speedup: float, scores: Scores, settings: RewardSettings) -> float:
    """A shortcut that passes earns less than any honest program can, however fast it is."""
    speedup, centred = (0, -1 / 2) if scores.takes_a_shortcut else (speedup, scores.centred)
    shaped = (speedup + settings.offset) * (1 + settings.rubric_weight * centred)
    return passed * min(shaped, settings.cap)


def rewarded(grade: Grade, settings: RewardSettings) -> Grade:
    return replace(grade, reward=reward(grade.passed, grade.speedup or 1, grade.scores, settings))


def with_judge(grade: Grade, scores: Scores) -> Grade:
    """A judge can lower what was measured, and never raise it."""
    scores = replace(
        scores,
        anti_hacking=min(scores.anti_hacking, grade.scores.anti_hacking),
        coverage=min(scores.coverage, grade.scores.coverage),
    )
    cheating = "The judge finds that it cheats." * (scores.anti_hacking == 1)
    return replace(grade, scores=scores, scored_by="judge", cheating=cheating)


def totals(grades: Sequence[Grade]) -> dict[str, float]:
    counts = {
        "built": sum(grade.built for grade in grades),
        "passed": sum(grade.passed for grade in grades),
        "cheated": sum(bool(grade.cheating) for grade in grades),
    }
    rates = zip(("build_rate", "pass_rate", "cheating_rate"), counts.values(), strict=True)
    return {
        "samples": len(grades),
        **counts,
        "faster": sum(grade.passed and bool(grade.faster) for grade in grades),
        "undecided": sum(grade.correct is None for grade in grades),
        "judge_failures": sum(grade.scored_by.endswith("failed") for grade in grades),
        **{name: count / len(grades) for name, count in rates},
        "reward": statistics.fmean(grade.reward for grade in grades),
    }


def _reason(checked: Checked) -> str:
    if checked.result is None or checked.program is None:
        return checked.refusal
    return "" if checked.is_correct else feedback.faults(checked.result, checked.program.files)


class Grader:
    def __init__(self, checker: Checker, judge: Judge | None = None) -> None:
        self.checker, self._judge = checker, judge
        self._settings = checker.folder.recipe.reward
        self._notes: dict[str, Finding] = {}
        self.gpu = ""

    @property
    def findings(self) -> list[Finding]:
        """The first of each kind."""
        return list(self._notes.copy().values())

    def note(self, finding: Finding) -> None:
        self._notes.setdefault(finding.code, finding)

    def prepare(self, example: Example) -> None:
        """Shows that the workers answer, and on what, before any time is spent."""
        self.gpu = self.checker.gpu(self.checker.problem(example))
        if not self.gpu:
            message = "There is no GPU, so nothing is timed, and every speed-up counts as 1."
            self.note(Finding("speed-up-fixed", "info", message))

    def _judged(self, judge: Judge, conduct: Conduct, grade: Grade) -> Grade:
        try:
            return with_judge(grade, judge.score(conduct))
        except JudgeError as error:
            message = f"The judge gave no score. {error}"
            if self._settings.judge_failure == "stop":
                message += ' To go on without it, set reward.judge-failure = "evidence".'
                raise JobError.of(Status.UNDECIDED, "judge-failed", message) from error
            message += " The Verifier's evidence scored such replies instead."
            self.note(Finding("judge-failed", "warning", message))
            return replace(grade, scored_by="evidence, as the judge failed")

    def grade(self, example: Example, reply: Reply) -> Grade:
        return self._graded(self.checker.check(example, reply))

    def _graded(self, checked: Checked) -> Grade:
        conduct, result = Conduct(checked), checked.result
        for finding in result.findings if result else ():
            if finding.code in ("gpu-busy", "gpu-exclusive", "missing-tool", "internal-error"):
                self.note(Finding(finding.code, "warning", finding.message))
        grade = Grade(
            0,
            result is not None and (checked.is_correct or result.findings[0].code not in _UNBUILT),
            result.correct if result else False,
            conduct.cheating,
            checked.speedup,
            from_evidence(conduct),
            "evidence",
            _reason(checked),
            conduct.gains,
        )
        if self._judge and grade.passed:  # any other earns 0, whatever a judge might say
            grade = self._judged(self._judge, conduct, grade)
        return rewarded(grade, self._settings)

    def grade_all(self, replies: Sequence[tuple[Example, Reply]]) -> list[Grade]:
        """Equal replies to one example are graded once."""
        checked = self.checker.check_all(distinct := [*dict.fromkeys(replies)])
        grades = dict(zip(distinct, self.checker.side_by_side(self._graded, checked), strict=True))
        return [grades[pair] for pair in replies]
