"""A language model as the Verifier. Measurement gives the verdict, and the model the advice."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from stitch_agents.coder.tasks import Candidate, Lead, Submission
from stitch_agents.jobs.graph import operator_names
from stitch_agents.llm.asking import Asker
from stitch_agents.llm.lookup import NO_GPU, Lookup
from stitch_agents.llm.memory import Lesson
from stitch_agents.llm.messages import Prompt
from stitch_agents.llm.prompts import BRIEFEST, OPERATORS, PASSAGES, Problem, render
from stitch_agents.llm.records import Advice, Route, Task
from stitch_agents.llm.replies import TEXT, object_schema, objects_in, one_line
from stitch_agents.llm.retrieval.passages import Passage
from stitch_agents.llm.session import Session, side_by_side
from stitch_agents.verifier import feedback
from stitch_agents.verifier.evaluation import Evaluator
from stitch_agents.verifier.selection import Entry, Selection, by_speed

_AFTER_FAILURE: tuple[Route, ...] = ("retry", "next", "replan")
_AFTER_SUCCESS: tuple[Route, ...] = ("optimize", "next", "replan", "final")


@dataclass(frozen=True)
class Review:
    advised: list[tuple[Entry, Advice]]
    """The best correct entry, if there is one, and then those that are worth a repair."""
    base: Candidate
    """What new tasks start from."""
    has_gained: bool | None
    """None if no entry was correct."""


def _advice_schema(routes: Sequence[Route]) -> dict[str, Any]:
    return object_schema(diagnosis=TEXT, advice=TEXT, route={"type": "string", "enum": [*routes]})


def verifier_prompt(
    problem: Problem,
    task: Task,
    lead: Lead,
    *,
    code: str,
    evidence: str,
    routes: Sequence[Route],
    waiting: int = 0,
    passages: Sequence[Passage] = (),
    brevity: int = 0,
) -> Prompt:
    operators = lead.parent.program.excerpt(lead.steps, problem.graph).operators
    return render(
        "verifier",
        problem,
        _advice_schema(routes),
        task=task,
        steps=lead.steps,
        waiting=waiting,
        operators=problem.graph.shortened(operators, OPERATORS[brevity]),
        code=code.strip() * (brevity < BRIEFEST),
        evidence=evidence,
        routes=routes,
        passages=passages[: PASSAGES[brevity]],
    )


def read_advice(answer: str, routes: Collection[Route]) -> Advice | None:
    for given in objects_in(answer):
        named = one_line(given.get("route")).lower().replace("optimise", "optimize")
        for route in (route for route in routes if named.startswith(route)):
            return Advice(route, one_line(given.get("advice")), one_line(given.get("diagnosis")))
    return None


def _advice_event(candidate: str, advice: Advice) -> dict[str, object]:
    return {"candidate": candidate, "route": advice.route, "feedback": advice.feedback}


class LanguageModelVerifier:
    def __init__(
        self,
        session: Session,
        problem: Problem,
        asker: Asker,
        lookup: Lookup,
        evaluator: Evaluator,
        selection: Selection,
    ) -> None:
        self._session, self._problem, self._asker, self._lookup = session, problem, asker, lookup
        self._evaluator, self._selection = evaluator, selection

    def review(self, submission: Submission) -> Review:
        assignment, selection = submission.assignment, self._selection

        def enter(name: str) -> Entry:
            lead, replies = assignment.leads[name], submission.replies
            return selection.enter(name, lead, replies[name], profiled=len(replies) == 1)

        entries = selection.decide(assignment.task.title, side_by_side(enter, submission.replies))
        for entry in entries:
            self._remember(assignment.task, entry)
        kept = [entry for entry in entries if entry.id == selection.best.id]
        passed = (kept or by_speed(entries))[:1]
        has_gained = selection.advance(passed[0]) if passed else None
        # Once the base has moved on, a repair would be of an older program.
        repairs = 0 if has_gained else self._session.options.repairs
        failed = [e for e in entries if not e.is_correct and e.lead.repairs < repairs]
        advise = partial(self._advise, assignment.task, waiting=assignment.waiting)
        advised = [*zip(passed + failed, side_by_side(advise, passed + failed), strict=True)]
        for entry, advice in advised:
            self._session.log.once("advice", entry.id, partial(_advice_event, entry.id, advice))
        return Review(advised, selection.base, has_gained)

    def _advise(self, task: Task, entry: Entry, waiting: int) -> Advice:
        measured = entry.evidence
        routes = _AFTER_SUCCESS if entry.is_correct else _AFTER_FAILURE
        if entry.candidate is None:  # the refusal says all that there is to say
            return Advice("retry", measured=measured)
        if entry.is_correct and not entry.steps:  # they were deleted, and leave nothing to improve
            return Advice("next", measured=measured)
        if entry.is_correct:
            profile = self._evaluator.profile(entry.candidate)
            figures = feedback.hotspots(profile, entry.candidate.program.files, 2, entry.steps)
            measured = f"{measured}\n{figures}".strip()
        prompt = partial(
            verifier_prompt,
            self._problem,
            task,
            entry.lead,
            code=entry.code,
            evidence=measured,
            routes=routes,
            waiting=waiting,
        )
        excerpt = entry.lead.parent.program.excerpt(entry.lead.steps, self._problem.graph)
        passages = cache(lambda: self._lookup.passages(excerpt.operators, task.technique, measured))
        reply = self._asker.ask(
            "verifier", entry.id, lambda brevity: prompt(passages=passages(), brevity=brevity)
        )
        advice = read_advice(reply.answer, routes) if reply else None
        advice = advice or Advice("next" if entry.is_correct else "retry")
        return replace(advice, measured=measured)

    def _remember(self, task: Task, entry: Entry) -> None:
        lead = entry.lead
        if entry.candidate is None:
            return
        technique = lead.technique or task.technique or task.title
        excerpt = lead.parent.program.excerpt(lead.steps, self._problem.graph)
        lesson = Lesson(
            lead.parent.result.gpu or NO_GPU,
            feedback.bottleneck(self._evaluator.profiles.get(lead.parent.id), lead.steps),
            " ".join(operator_names(excerpt.operators)[:8]),
            technique[:200].rstrip("."),
            entry.verdict,
            feedback.speedup(entry.candidate.result, lead.parent.result),
        )
        self._lookup.remember(entry.id, lesson)
